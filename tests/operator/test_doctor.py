"""Each of the doctor's checks, against the fault that it is there to find."""

import contextlib
import signal
import subprocess
import time
from email.utils import formatdate

import pytest

from lab import gitea as gitea_lab
from lab import github as github_lab
from lab import service, wire
from lab.plain import register_light
from lab.process import wait_for
from lab.programs import installed_narc
from lab.service import leftovers, scale_set, target, write_config
from narc.policies import runner_policy, service_policy

NOWHERE = "127.0.0.1:1"


@pytest.fixture(scope="module")
def github(nomad):
    nomad.add_client("node1", 'client { meta { narc_labels = "small" } }', memory=4000)
    register_light(nomad)
    with github_lab.served() as github:
        yield github


@pytest.fixture(scope="module")
def gitea(github):
    with gitea_lab.served() as gitea:
        gitea.add_repo("acme/app")
        yield gitea


@pytest.fixture
def configure(narc, nomad, github):
    """Write a configuration, and give the service the rights to it."""

    def configure(job="light", forge=github, settings=None, **more):
        table = target(forge, "acme", scale_set("linux", job, **settings or {}), **more)
        write_config(narc.folder, [table], listen=NOWHERE)
        narc("deploy", "--no-service", code=None)
        return table

    configure()
    return configure


def found(narc, check, *options, **env):
    """What one check says, as "level: text remedy" on a line each."""
    report = narc.json("doctor", *options, code=None, **env)
    assert report["ok"] == all(each["level"] != "fail" for each in report["checks"])
    return "\n".join("{level}: {text} {remedy}".format(**each) for each in report["checks"] if each["check"] == check)


def change(nomad, name, edit):
    """Register the light runner job under another name, after `edit(job, group, task)`."""
    job = nomad.call("GET", f"/job/{register_light(nomad, name)}")
    edit(job, job["TaskGroups"][0], job["TaskGroups"][0]["Tasks"][0])
    nomad.call("POST", "/jobs", {"Job": job})
    return name


@contextlib.contextmanager
def policy(nomad, name, rules, job=None, **part):
    home = {"JobACL": {"Namespace": "narc", "JobID": job, **part}} if job is not None else {}
    nomad.call("POST", f"/acl/policy/{name}", {"Name": name, "Rules": rules} | home)
    try:
        yield
    finally:
        nomad.call("DELETE", f"/acl/policy/{name}")


def test_a_sound_set_up_passes_every_check(narc, nomad, configure):
    with service.running(nomad, table := configure()) as running:
        write_config(narc.folder, [table], listen=running.listen)
        checks = narc.json("doctor")["checks"]
        shown = narc("doctor").output
    passed = {each["check"] for each in checks if each["level"] == "ok"}
    assert passed == {
        "forge",
        "clock",
        "nomad",
        "version",
        "rights",
        "scheduler",
        "job",
        "drivers",
        "placement",
        "service",
    }
    # The light runner is a plain process.
    assert {each["check"] for each in checks if each["level"] != "ok"} == {"job"}
    assert "0 failure(s), 2 warning(s)." in shown


def test_forge_credentials_and_permissions(narc, github, configure):
    configure(token="wrong")
    assert "fail: github-rest: get registration token: HTTP 401" in found(narc, "forge")
    narc("doctor", code=1)
    configure(settings={"runner_group": "absent"})
    assert "no runner group 'absent'" in found(narc, "forge")
    configure(url=f"http://{NOWHERE}/acme")
    assert "Check url, forge and ca_file" in found(narc, "forge")
    configure()
    github.switches.forbidden = True
    try:
        assert "have admin:org" in found(narc, "forge")
    finally:
        github.switches.forbidden = False


def test_a_gitea_token_that_may_only_read(narc, gitea, configure):
    configure(forge=gitea, token=gitea.add_token(scopes=["read:organization"]))
    assert "an owner's token with write:organization" in found(narc, "forge")


@pytest.mark.parametrize(("skew", "said"), [(100, "warn: this machine is"), (-900, "s ahead of the forge")])
def test_clock_skew(narc, configure, skew, said):
    async def forge(_):
        return wire.reply({}, 401, {"Date": formatdate(time.time() + skew, usegmt=True)})

    with wire.serve(forge) as server:
        configure(url=f"{server.url}/acme")
        assert said in found(narc, "clock")


def test_an_old_nomad(narc, nomad, configure):
    async def older(request):
        reply = nomad.http.request(request.method, f"{nomad.address}{request.url.raw_path_qs}", content=request.body)
        return wire.Response(reply.status_code, {}, reply.content.replace(b'"build":"1.11.3', b'"build":"1.6.2'))

    with wire.serve(older) as proxy:
        assert "fail: Nomad 1.6.2" in found(narc, "version", NOMAD_ADDR=proxy.url)


def test_nomad_out_of_reach_or_not_deployed_to(narc, nomad, configure):
    assert "Check NOMAD_ADDR" in found(narc, "nomad", NOMAD_ADDR=f"http://{NOWHERE}")
    assert "Set NOMAD_TOKEN" in found(narc, "nomad", NOMAD_TOKEN=None)
    assert "fail: it does not exist Run `narc deploy`" in found(narc, "nomad", NOMAD_NAMESPACE="absent")
    assert "is not Nomad's API" in found(narc, "nomad", NOMAD_ADDR=f"{nomad.address}/v1")


def test_another_job_in_the_namespace(narc, nomad, configure):
    task = 'task "web" {\n driver = "absent"\n }'
    nomad.register(f'job "shop" {{\n {task}\n }}')
    assert "warn: narc could stop shop" in found(narc, "nomad")
    nomad.call("DELETE", "/job/shop", purge="true")


def test_service_rights_that_are_missing(narc, nomad, configure):
    rules = service_policy("narc", ["other"]).replace('"scale-job",', "")
    with policy(nomad, "narc-service", rules, "narc"):
        assert "fail: the job narc lacks scale-job; destroy, list, write on nomad/jobs/light/*" in found(narc, "rights")


def test_service_rights_that_are_too_broad(narc, nomad, configure):
    rules = """
        namespace "narc" {
          capabilities = ["submit-job"]
          variables { path "nomad/jobs/light/*" { capabilities = ["read"] } }
        }
        node { policy = "read" }
    """
    with policy(nomad, "extra", rules, "narc"):
        said = found(narc, "rights")
    assert "warn: the job narc needs none of submit-job in the namespace narc; read on nomad/jobs/light/*" in said
    assert "a rule for Node" in said


def test_the_services_own_token_is_judged_and_gets_no_false_failure(narc, nomad, configure):
    token = nomad.service_token("light")
    narc("doctor", NOMAD_TOKEN=token)
    assert "ok: this token has the rights" in found(narc, "rights", NOMAD_TOKEN=token)
    assert "warn: not checked" in found(narc, "placement", NOMAD_TOKEN=token)
    assert "fail: this token lacks" in found(narc, "rights", NOMAD_TOKEN=nomad.service_token("other"))


def test_credentials_that_anyone_can_read(narc, nomad, configure):
    with policy(nomad, "anonymous", runner_policy("narc", "light")):
        assert "nomad/jobs/light/* is open to requests with no token" in found(narc, "rights")
    with policy(nomad, "anonymous", 'namespace "*" { policy = "write" }'):
        assert "warn: requests with no token have alloc-exec" in found(narc, "rights")


def test_a_runner_policy_that_is_missing_or_too_broad(narc, nomad, configure):
    configure(register_light(nomad, "unread"))
    for name in "unread", "narc-job-unread":
        nomad.call("DELETE", f"/acl/policy/{name}")
    assert "fail: it cannot read its credentials" in found(narc, "rights")
    (group,) = nomad.call("GET", "/job/unread")["TaskGroups"]
    for task, said in (group["Tasks"][0]["Name"], "ok: it can read"), ("typo", "fail: it cannot read"):
        with policy(nomad, "narrow", runner_policy("narc", "unread"), "unread", Group=group["Name"], Task=task):
            assert said in found(narc, "rights")
    with policy(nomad, "wide", runner_policy("narc", "unread").replace("unread/*", "*"), "unread"):
        assert "warn: it needs none of list, read on nomad/jobs/*" in found(narc, "rights")


def test_a_runner_job_that_is_absent_or_breaks_the_contract(narc, nomad, configure):
    configure("absent")
    assert "fail: the runner job absent does not exist" in found(narc, "job")
    configure(change(nomad, "restarts", lambda job, group, task: task["RestartPolicy"].update(Attempts=1)))
    assert "it needs restart { attempts = 0" in found(narc, "job")


def test_a_runner_job_that_is_unsafe(narc, nomad, configure):
    def spoil(job, group, task):
        group.update(Count=2, Networks=[{"Mode": "cni/narc"}])
        task.update(Templates=[], Identity=task["Identity"] | {"Env": True})

    assert "warn: its runners are outside narc's firewall" in found(narc, "job")
    configure(change(nomad, "unsafe", spoil))
    said = found(narc, "job")
    for fault in "count = 2", "where the firewall is down", "no template reads", "holds a Nomad token", "agent's user":
        assert fault in said
    assert "fail: the network cni/narc is missing on node1" in (said := found(narc, "network"))
    assert "fail: the CNI plugins are missing on node1" in said


def test_a_missing_driver(narc, nomad, configure):
    configure(change(nomad, "driverless", lambda job, group, task: task.update(Driver="podman")))
    assert "fail: the podman driver is missing or unhealthy on node1" in found(narc, "drivers")


def test_no_node_that_fits(narc, nomad, configure):
    configure(register_light(nomad, "huge", memory=8000))
    assert "fail: no node has the memory free" in found(narc, "placement")
    labelled = [{"LTarget": "${meta.narc_labels}", "Operand": "set_contains_any", "RTarget": "*,gpu"}]
    configure(change(nomad, "labelled", lambda job, group, task: job.update(Constraints=labelled)))
    assert "with --labels that cover the job's" in found(narc, "placement")


def test_a_cluster_that_is_only_full_of_runners_is_a_warning(narc, nomad, configure):
    configure(register_light(nomad, "large", memory=3000, never_online=True))
    child = nomad.dispatch("large", "one", "unused")
    wait_for(lambda: nomad.allocations(child), "the runner to be placed")
    assert "warn: no room for one more runner now" in found(narc, "placement")
    nomad.call("DELETE", f"/job/{child}")


def test_a_service_that_is_absent_or_in_trouble(narc, nomad, configure):
    assert "warn: it runs neither on Nomad nor here" in found(narc, "service")
    table = configure()
    with service.running(nomad, table | {"token": "wrong"}, wait=False) as running:
        wait_for(lambda: "401" in str(running.status().get("troubles")), "the service to be refused")
        running.config.write_text("nonsense")
        running.daemon.process.send_signal(signal.SIGHUP)
        wait_for(lambda: running.status()["config_error"], "the reload to be refused")
        write_config(narc.folder, [table], listen=running.listen)
        said = found(narc, "service")
    assert "HTTP 401" in said and "fail: it refused its last reload" in said


def test_a_service_of_another_version_whose_runners_all_die(narc, nomad, github, configure, monkeypatch):
    monkeypatch.setattr("narc.operator.doctor.__version__", "99")
    with service.running(
        nomad, configure(register_light(nomad, "dying", exit_code=65), settings={"warm": 1})
    ) as running:
        wait_for(lambda: len(running.log("runner ended")) >= 3, "launches to keep failing")
        said = found(narc, "service", NARC_LISTEN=running.listen)
        narc("status", code=1, NARC_LISTEN=running.listen)
        running.reload(target(github, "acme", scale_set("linux", "dying")))
        wait_for(lambda: not running.scale_set("linux")["wanted"] and not leftovers(nomad, "dying"), "demand to end")
        narc("status", NARC_LISTEN=running.listen)
    assert "firewall is not in force" in said and "and this is 99" in said and "ok: " not in said


def test_a_service_with_no_leader_in_reach(narc, nomad, configure):
    with (
        service.running(nomad, table := configure()) as leader,
        service.running(nomad, table, state=leader.state, wait=False) as standby,
    ):
        wait_for(standby.status, "the standby")
        assert "fail: no replica that answers is the leader" in found(narc, "service", NARC_LISTEN=standby.listen)


def is_clear(nomad, github, job="light"):
    probes = [each for each in [*github.scale_sets(), *github.runners()] if each.name.startswith("probe-")]
    return not probes and not leftovers(nomad, job)


def test_a_probe_comes_online_at_github_and_takes_no_job(narc, nomad, github, configure):
    job = github.queue("acme", "linux")
    assert "came online on node1" in found(narc, "probe", "--probe")
    assert is_clear(nomad, github) and not job.result
    github.cancel(job)


def test_a_probe_comes_online_at_gitea_and_takes_no_job(narc, nomad, gitea, configure):
    configure(forge=gitea)
    (job,) = gitea.queue("acme/app", "linux")
    assert "came online on node1" in found(narc, "probe", "--probe")
    assert not gitea.runners() and not leftovers(nomad, "light")
    (unlabelled,) = gitea.queue("acme/app", [])
    assert "warn: not tried: a job with no labels waits" in found(narc, "probe", "--probe")
    assert [gitea.job(each)["status"] for each in (job, unlabelled)] == ["queued", "queued"]
    assert not gitea.runners() and not leftovers(nomad, "light")


@pytest.mark.parametrize(
    ("fault", "patience", "said"),
    [({"exit_code": 65}, "1m", "firewall is not in force"), ({"never_online": True}, "1s", "is not online")],
)
def test_a_probe_that_fails_says_how(narc, nomad, github, configure, fault, patience, said):
    configure(register_light(nomad, "broken", **fault), settings={"start_timeout": patience})
    assert said in (probed := found(narc, "probe", "--probe")) and "fail: " in probed and "narc logs probe-" in probed
    assert is_clear(nomad, github, "broken")


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=lambda how: how.name)
def test_an_interrupted_probe_is_cleared_away(narc, nomad, github, configure, how):
    configure(register_light(nomad, "stuck", never_online=True))
    with subprocess.Popen([installed_narc(), "doctor", "--probe"], cwd=narc.folder, env=nomad.env()) as doctor:
        wait_for(lambda: len(leftovers(nomad, "stuck")) > 1, "the probe to be dispatched")
        doctor.send_signal(how)
    assert doctor.returncode != 0
    if how is signal.SIGKILL:
        assert "warn: a probe is running or was cut off" in found(narc, "probe")
        register_light(nomad, "stuck")
        assert "ok: cleared away the earlier probe-" in found(narc, "probe", "--probe")
    assert is_clear(nomad, github, "stuck")


def test_the_scheduler_algorithm_and_preemption(narc, nomad, configure):
    nomad.add_client("node2")
    assert "warn: binpack fills one node" in found(narc, "scheduler")
    settings = {"SchedulerAlgorithm": "spread", "PreemptionConfig": {"ServiceSchedulerEnabled": True}}
    nomad.call("POST", "/operator/scheduler/configuration", settings)
    assert "ok: spread" in (said := found(narc, "scheduler"))
    assert "warn: service jobs of higher priority may preempt a runner" in said
