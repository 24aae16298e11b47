"""What the shipped policies let the service and a runner job do, on a real Nomad."""

import httpx
import pytest

from lab.nomad import NAMESPACE
from lab.process import wait_for

RUNNER = """
variable "name" {}
job "runner" {
  id   = var.name
  type = "batch"
  parameterized { meta_required = ["runner_name", "narc_target", "narc_scaleset"] }
  group "runner" {
    task "show-identity" {
      driver = "raw_exec"
      identity { env = true }
      config {
        command = "/bin/sh"
        args    = ["-c", "echo $NOMAD_TOKEN; exec sleep 600"]
      }
    }
  }
}
"""
SECRET = "the-credential"
CREDENTIAL = "/var/nomad/jobs/runner/one"
META = {"Meta": {"runner_name": "two", "narc_target": "t", "narc_scaleset": "s"}}
ITEMS = {"Items": {"jitconfig": "x"}}
STOP = {"Count": 0, "Target": {"Group": "runner"}}


@pytest.fixture(scope="module")
def allocation(nomad):
    nomad.add_client()
    for name in "runner", "sibling":
        nomad.register(RUNNER, {"name": name})
    nomad.call("POST", "/namespace/production", {"Name": "production"})
    job = nomad.call("GET", "/job/runner") | {"Namespace": "production"}
    nomad.call("POST", "/jobs", {"Job": job}, namespace="production")
    nomad.call("PUT", CREDENTIAL, {"Items": {"password": SECRET}}, namespace="production")
    nomad.call("PUT", "/var/nomad/jobs/sibling/one", ITEMS)
    nomad.call("PUT", "/var/nomad/jobs/narc", ITEMS)
    child = nomad.dispatch("runner", "one", SECRET)
    allocation = wait_for(lambda: nomad.allocations(child), "an allocation")[0]
    wait_for(lambda: nomad.logs(allocation["ID"], "show-identity").startswith("ey"), "the task")
    return allocation


def caller(nomad, token):
    def call(method, path, body=None, **params):
        url, params = f"{nomad.address}/v1{path}", {"namespace": NAMESPACE} | params
        return httpx.request(method, url, json=body, params=params, headers={"X-Nomad-Token": token}, trust_env=False)

    return call


@pytest.fixture(scope="module")
def service(nomad, allocation):
    return caller(nomad, nomad.service_token("runner"))


@pytest.fixture(scope="module")
def runner_job(nomad, allocation):
    return caller(nomad, nomad.logs(allocation["ID"], "show-identity").strip())


def test_the_service_can_launch_stop_and_reap(service):
    assert service("PUT", "/var/nomad/jobs/runner/two", ITEMS).is_success
    child = service("POST", "/job/runner/dispatch", META).json()["DispatchedJobID"]
    assert service("POST", f"/job/{child}/scale", STOP).is_success
    assert service("DELETE", "/var/nomad/jobs/runner/two").is_success


def test_the_service_cannot_register_change_or_remove_a_job(nomad, service):
    job = nomad.call("GET", "/job/runner")
    assert service("POST", "/jobs", {"Job": job | {"ID": "new"}}).status_code == 403
    assert service("POST", "/job/runner", {"Job": job | {"Priority": 99}}).status_code == 403
    assert service("POST", "/job/runner/revert", {"JobID": "runner", "JobVersion": 0}).status_code == 403
    assert service("DELETE", "/job/runner").status_code == 403
    assert (
        service("POST", "/acl/policy/more", {"Name": "more", "Rules": 'node { policy = "write" }'}).status_code == 403
    )


def test_the_service_cannot_read_a_credential(service, allocation):
    assert service("GET", CREDENTIAL).status_code == 403
    number, task = allocation["ID"], "show-identity"
    assert "Permission denied" in service("GET", f"/client/fs/logs/{number}", task=task, type="stdout").text
    assert service("GET", f"/client/fs/ls/{number}").status_code == 403
    conflicts = [service("PUT", CREDENTIAL, ITEMS, cas="0"), service("DELETE", CREDENTIAL, cas="1")]
    assert [reply.status_code for reply in conflicts] == [409, 409]
    views = [service("GET", path) for path in ["/vars", f"/allocation/{number}", f"/job/{allocation['JobID']}"]]
    assert all(reply.is_success for reply in views)
    for reply in conflicts + views:
        assert SECRET not in reply.text
    assert not views[1].json().get("SignedIdentities")


def test_the_service_cannot_touch_other_jobs_variables(service):
    for path in "/var/nomad/jobs/sibling/one", "/var/nomad/jobs/narc":
        assert [service(method, path, ITEMS).status_code for method in ["GET", "PUT", "DELETE"]] == [403] * 3


@pytest.mark.parametrize(
    ("method", "path", "body"),
    [
        ("GET", "/jobs", None),
        ("GET", "/job/runner", None),
        ("POST", "/job/runner/dispatch", META),
        ("POST", "/job/runner/scale", STOP),
        ("GET", CREDENTIAL, None),
        ("PUT", CREDENTIAL, ITEMS),
        ("DELETE", CREDENTIAL, None),
        ("PUT", "/var/narc/state", ITEMS),
    ],
)
def test_the_service_cannot_act_in_another_namespace(service, method, path, body):
    assert service(method, path, body, namespace="production").status_code == 403


def test_the_service_cannot_see_or_drain_nodes(service, allocation):
    assert service("GET", "/nodes").status_code == 403
    assert service("POST", f"/node/{allocation['NodeID']}/drain", {"DrainSpec": {}}).status_code == 403


def test_a_runner_job_can_only_read_its_own_jobs_credentials(runner_job):
    assert runner_job("GET", CREDENTIAL).json()["Items"]["jitconfig"] == SECRET
    assert runner_job("PUT", CREDENTIAL, ITEMS).status_code == 403
    assert runner_job("GET", CREDENTIAL, namespace="production").status_code == 403
    for path in "/var/nomad/jobs/sibling/one", "/var/nomad/jobs/narc":
        assert runner_job("GET", path).status_code == 403
    assert runner_job("POST", "/job/runner/dispatch", META).status_code == 403
