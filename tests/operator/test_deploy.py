"""`narc deploy` against a Nomad server. It has no client, so nothing runs."""

import itertools
import json
import re
import subprocess

import httpx
import pytest

from lab.nomad import QUIET, cluster
from lab.process import Daemon, free_port, scratch, wait_for
from lab.programs import REPO, program

SHAPE = "runners/qemu/narc-runner-qemu.vars.hcl"
IMAGE = "http://127.0.0.1:1/cloud.img"
DEPLOY = "deploy", "--wait=0"
numbers = itertools.count()


def start(narc, namespace):
    narc("init", "http://127.0.0.1:1/acme", "--image", IMAGE, "--namespace", namespace)
    narc.edit(SHAPE, 'image_sha256 = ""', f'image_sha256 = "{"a" * 64}"')
    narc.write("secrets/token", "first-secret\n")
    return namespace


@pytest.fixture
def namespace(narc):
    return start(narc, f"ci{next(numbers)}")


def changes(narc, *options, **more):
    steps = narc.json(*DEPLOY, *options, **more)["steps"]
    return [(step["action"], step["kind"], step["name"]) for step in steps if step["action"] != "keep"]


def everything(nomad):
    """What tells that anything has been written."""
    listings = (nomad.call("GET", path, namespace="*") for path in ["/namespaces", "/acl/policies", "/vars", "/jobs"])
    return [
        (each.get("ID") or each.get("Name") or each["Path"], each.get("JobModifyIndex") or each["ModifyIndex"])
        for listing in listings
        for each in listing or []
        if not each.get("ParentID")
    ]


def example(page, language, holding):
    blocks = re.findall(rf"```{language}\n(.*?)```", (REPO / f"docs/{page}.md").read_text(), re.S)
    return next(block for block in blocks if holding in block)


def stored(nomad, namespace):
    return nomad.call("GET", "/var/nomad/jobs/narc", namespace=namespace)["Items"]


def test_a_dry_run_shows_the_steps_that_a_deploy_then_takes_once(narc, nomad, namespace):
    before = everything(nomad)
    planned = changes(narc, "--dry-run")
    assert everything(nomad) == before
    assert planned == changes(narc)
    assert planned == [
        ("create", "namespace", namespace),
        ("create", "policy", f"{namespace}-job-narc-runner-qemu"),
        ("create", "policy", f"{namespace}-service"),
        ("create", "job", "narc-runner-qemu"),
        ("create", "job", "narc-runner-qemu-upkeep"),
        ("create", "variable", "nomad/jobs/narc"),
        ("create", "job", "narc"),
    ]
    assert nomad.call("GET", "/jobs", namespace=namespace, prefix="narc-runner-qemu-upkeep/periodic-")

    before = everything(nomad)
    assert changes(narc) == []
    assert everything(nomad) == before


def test_a_changed_secret_touches_only_the_variable_and_is_never_shown(narc, nomad, namespace):
    shown = narc(*DEPLOY).output
    narc.write("secrets/token", "second-secret")
    shown += narc(*DEPLOY, "--dry-run").output + narc(*DEPLOY, "--dry-run", "--json").output
    assert "secrets/token" in shown and "-secret" not in shown
    assert changes(narc) == [("update", "variable", "nomad/jobs/narc")]
    assert stored(nomad, namespace)["secrets/token"] == "second-secret"


def test_a_removed_target_keeps_its_token_and_never_gets_anothers(narc, nomad, namespace):
    narc(*DEPLOY)
    settings = {"url": "http://127.0.0.1:1/acme", "auth": {"token_file": "/secrets/unpacked/secrets%2Ftoken"}}
    nomad.call("PUT", "/var/narc/state/sets/a", {"Items": {"settings": json.dumps(settings)}}, namespace=namespace)
    narc.write("secrets/token", "rotated")
    narc(*DEPLOY)

    narc.edit("narc.toml", "127.0.0.1:1/acme", "127.0.0.1:2/acme")
    narc.write("secrets/token", "anothers")
    assert "the removed target http://127.0.0.1:1/acme needs the old one" in narc(*DEPLOY, code=1).output
    (narc.folder / "secrets/token").rename(narc.folder / "secrets/new")
    narc.edit("narc.toml", 'token_file = "secrets/token"', 'token_file = "secrets/new"')
    narc(*DEPLOY)
    assert stored(nomad, namespace).items() >= {("secrets/token", "rotated"), ("secrets/new", "anothers")}

    nomad.call("DELETE", "/var/narc/state/sets/a", namespace=namespace)
    narc.write("secrets/new", "again")
    narc(*DEPLOY)
    assert "secrets/token" not in stored(nomad, namespace)


def test_a_changed_shape_shows_what_differs(narc, namespace):
    narc(*DEPLOY)
    narc.edit(SHAPE, "cpus   = 2", "cpus = 3")
    assert "runner.vm.Resources.CPU: 2000 -> 3000" in narc(*DEPLOY, "--dry-run").output
    assert [name for *_, name in changes(narc)] == ["narc-runner-qemu", "narc-runner-qemu-upkeep"]


def test_a_stopped_job_is_started_again(narc, nomad, namespace):
    narc(*DEPLOY)
    nomad.call("DELETE", "/job/narc", namespace=namespace)
    assert changes(narc) == [("update", "job", "narc")]


def test_a_second_shape_takes_a_few_lines_and_keeps_its_rights_until_it_is_purged(narc, nomad, namespace):
    narc(*DEPLOY)
    first = (narc.folder / "narc.toml").read_text()
    narc.write("runners/podman/small.hcl", f'\ufeffname = "small_1"\r\nnamespace = "{namespace}"\r\nmemory = 512')
    narc.write("narc.toml", f'{first}[[target.scaleset]]\nname = "small"\njob = "small_1"\nmax = 1\n')
    assert [kind for _, kind, _ in changes(narc)] == ["policy", "policy", "job", "variable"]

    (narc.folder / "runners/podman/small.hcl").unlink()
    narc.write("narc.toml", first)
    assert changes(narc) == [("update", "variable", "nomad/jobs/narc")]
    nomad.call("DELETE", "/job/small_1", namespace=namespace, purge="true")
    assert changes(narc) == [("update", "policy", f"{namespace}-service")]


def test_the_manuals_plain_nomad_commands_make_the_same_from_the_same_files(narc):
    with cluster() as bare:
        start(narc, "narc")
        script = example("deploying", "sh", "nomad namespace apply").replace("job run", "job run -detach")
        env = bare.env() | {"PATH": str(program("nomad").parent)}
        subprocess.run(["/bin/sh", "-ec", script], cwd=narc.folder, env=env, check=True, capture_output=True)
        assert changes(narc, **bare.env()) == []


def test_a_runner_job_of_ones_own_gets_a_policy_and_is_left_alone(narc, nomad):
    start(narc, "narc")
    (narc.folder / SHAPE).unlink()
    narc.edit("narc.toml", '"narc-runner-qemu"', '"mine"')
    assert "the runner job mine does not exist" in narc(*DEPLOY, "--no-service", code=1).output
    assert nomad.call("GET", "/acl/policy/narc-job-mine")["JobACL"]["JobID"] == "mine"
    job = nomad.call("POST", "/jobs/parse", {"JobHCL": example("runner-jobs", "hcl", 'job "mine"')})
    nomad.call("POST", "/jobs", {"Job": job})
    assert changes(narc, "--no-service") == []
    assert [job["ID"] for job in nomad.call("GET", "/jobs")] == ["mine"]
    checks = narc.json("doctor", code=1, NARC_LISTEN="127.0.0.1:1")["checks"]
    assert {each["level"] for each in checks if each["check"] in ("job", "rights")} == {"ok"}


@pytest.mark.parametrize(
    ("file", "old", "new", "said"),
    [
        (SHAPE, "memory =", "memroy =", "has no variable memroy. Did you mean memory?"),
        (SHAPE, "cpus   = 2", 'cpus = "many"', "a number is required"),
        (SHAPE, "cpus   = 2", "cpus = {", SHAPE),
        (SHAPE, "a" * 64, "", "must be 64 hexadecimal digits"),
        (SHAPE, 'namespace = "', 'namespace = "other', "Give it namespace ="),
        (SHAPE, 'name      = "narc-runner-qemu"', 'name = "narc"', "Give it another `name`"),
        ("jobs/narc-runner-qemu.nomad.hcl", "attempts  = 0", "attempts = 1", "as a credential works once"),
        ("narc.toml", 'job = "narc-runner-qemu"', 'job = "narc"', "the service's own job"),
        ("secrets/token", "first-secret", "", "is empty"),
        ("secrets/token", "first-secret", "x" * 70_000, "Trim secrets/token"),
    ],
    ids=lambda value: value[:20],
)
def test_a_mistake_is_named_before_anything_changes(narc, nomad, namespace, file, old, new, said):
    before = everything(nomad)
    narc.edit(file, old, new)
    assert said in narc(*DEPLOY, code=1).output
    assert everything(nomad) == before


def test_keys_inside_a_value_are_not_taken_for_variables(narc, namespace):
    narc.edit(SHAPE, "cpus ", 'env = {\nRUST_LOG = "x"\n}\nscripts = [<<EOT\ncount=1\nEOT\n]\ncpus ')
    assert ("create", "job", "narc-runner-qemu") in changes(narc)


def test_a_policy_of_someone_elses_is_not_overwritten(narc, nomad, namespace):
    name = f"{namespace}-service"
    nomad.call("POST", f"/acl/policy/{name}", {"Name": name, "Rules": 'node { policy = "read" }'})
    assert f"The ACL policy {name} exists" in narc(*DEPLOY, code=1).output


def test_a_variable_of_someone_elses_is_not_overwritten(narc, nomad, namespace):
    narc(*DEPLOY, "--no-service")
    nomad.call("PUT", "/var/nomad/jobs/narc", {"Items": {"github_token": "only copy"}}, namespace=namespace)
    assert "holds something else" in narc(*DEPLOY, code=1).output
    assert stored(nomad, namespace) == {"github_token": "only copy"}


def test_a_missing_token_or_address_is_named(narc, namespace):
    assert "Set NOMAD_TOKEN" in narc(*DEPLOY, code=1, NOMAD_TOKEN=None).output
    assert "Check NOMAD_ADDR" in narc(*DEPLOY, code=1, NOMAD_ADDR="http://127.0.0.1:1").output


def test_a_service_that_does_not_come_up_is_a_failure(narc, namespace):
    for command in ["deploy", "--wait=1"], ["doctor"]:
        assert "0 of 2 replicas run: no node is ready" in narc(*command, code=1, NARC_LISTEN="127.0.0.1:1").output


def test_without_acls_deploy_writes_no_policy_and_doctor_warns(narc, namespace):
    port = free_port()
    with scratch() as folder:
        (folder / "agent.hcl").write_text(f"""{QUIET}
            data_dir  = "{folder}"
            bind_addr = "127.0.0.1"
            ports     = {{ http = {port}, rpc = {free_port()}, serf = {free_port()} }}
            advertise = {{ http = "127.0.0.1", rpc = "127.0.0.1", serf = "127.0.0.1" }}
            server {{ enabled = true, bootstrap_expect = 1 }}
        """)
        agent = Daemon([program("nomad"), "agent", "-config", folder / "agent.hcl"], folder / "log")
        env = {"NOMAD_ADDR": f"http://127.0.0.1:{port}", "NOMAD_TOKEN": None, "NARC_LISTEN": "127.0.0.1:1"}
        try:
            wait_for(lambda: "initialized keyring" in agent.log.read_text(), "Nomad")
            assert httpx.get(f"{env['NOMAD_ADDR']}/v1/jobs", trust_env=False).is_success
            assert {kind for _, kind, _ in changes(narc, **env)} == {"namespace", "job", "variable"}
            assert "Nomad has no ACLs" in narc("doctor", code=1, **env).output
        finally:
            agent.stop()
