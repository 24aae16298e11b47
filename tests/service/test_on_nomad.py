"""The installed service on a real Nomad, serving the GitHub simulator."""

import signal
from urllib.parse import quote

import pytest

from lab import plain
from lab.github import PAT
from lab.process import wait_for
from lab.service import leftovers, running, scale_set, target


def wait_tidy(nomad, github, job):
    wait_for(lambda: not leftovers(nomad, job) and not github.runners(), "everything to be cleared away")


def test_the_real_runner_runs_a_job_and_nothing_is_left(nomad, github):
    job = plain.register_real(nomad)
    with running(nomad, target(github, "acme", scale_set("linux", job))) as narc:
        assert narc.http.get("/healthz").status_code == 200
        ci = github.queue("acme", "linux", "echo $((6 * 7)); sleep 2", name='a "private"\nname')
        wait_for(lambda: narc.metric("narc_runners", state="busy") == 1, "a busy runner")
        (variable,) = nomad.call("GET", "/vars", prefix=f"nomad/jobs/{job}/")
        credential = nomad.call("GET", f"/var/{variable['Path']}")["Items"]["jitconfig"]
        public = narc.http.get("/status").text + narc.http.get("/metrics").text
        (ending,) = wait_for(lambda: narc.log("runner ended"), "the runner to end")

        assert (ci.result, "Z 42\n" in ci.log) == ("succeeded", True)
        assert (ending["runner"], ending["job"], ending["reason"]) == (ci.runner, f"acme/app: {ci.name}", "completed")
        wait_tidy(nomad, github, job)
        for histogram in "dispatch_to_online", "dispatch_to_job", "queue_to_job":
            assert narc.metric(f"narc_{histogram}_seconds_count") == 1
        assert narc.metric("narc_api_calls_total", api="github", operation="mint") == 1
        assert narc.metric("narc_api_errors_total") == 0
        assert "private" not in public
        visible = public + narc.daemon.log.read_text() + str(nomad.call("GET", "/jobs", meta="true"))
        assert credential[-100:] not in visible
        assert PAT not in visible


def test_a_job_outlives_a_stop_of_narc_and_a_restart_of_the_agent(nomad, github, job):
    with running(nomad, target(github, "acme", scale_set("linux", job))) as narc:
        ci = github.queue("acme", "linux", "sleep 600")
        wait_for(lambda: narc.runners("busy"), "the job to start")
        assert narc.daemon.stop() == 0
        narc.daemon.start()
        wait_for(lambda: narc.runners(), "the runner to be adopted")
        nomad.clients["node1"].stop(signal.SIGKILL)
        nomad.clients["node1"].start()
        later = github.queue("acme", "linux")
        assert wait_for(lambda: later.result, "the node to work again") == "succeeded"
        assert (ci.state, github.minted) == ("running", 2)
        github.cancel(ci)
        wait_tidy(nomad, github, job)
        assert ci.result == "canceled"


def test_two_targets_share_a_runner_job_across_a_restart(nomad, github, job):
    targets = [target(github, scope, scale_set("linux", job)) for scope in ("acme", "bob/blog")]
    with running(nomad, *targets) as narc:
        long = github.queue("acme", "linux", "sleep 600")
        wait_for(lambda: narc.runners("busy"), "the job to start")
        narc.restart()
        wait_for(lambda: narc.runners("busy"), "the runner to be adopted")
        assert [len(each["runners"]) for each in narc.status()["scalesets"]] == [1, 0]
        other = github.queue("bob/blog", "linux")
        assert wait_for(lambda: other.result, "the other target's job") == "succeeded"
        github.cancel(long)
        wait_tidy(nomad, github, job)


def test_a_runner_that_never_comes_online_is_replaced(nomad, github, name):
    job = plain.register_light(nomad, name, never_online=True)
    with running(nomad, target(github, "acme", scale_set("linux", job, start_timeout="4s"))) as narc:
        ci = github.queue("acme", "linux")
        wait_for(lambda: narc.runners("starting"), "a runner to start")
        plain.register_light(nomad, name)
        assert wait_for(lambda: ci.result, "the job") == "succeeded"
        wait_tidy(nomad, github, job)
        wait_for(lambda: narc.metric("narc_runner_endings_total", reason="start_timeout"), "the ending to be counted")


def test_runners_that_exit_at_once_are_explained(nomad, github, name):
    job = plain.register_light(nomad, name, exit_code=65)
    with running(nomad, target(github, "acme", scale_set("linux", job))) as narc:
        ci = github.queue("acme", "linux")
        wait_for(lambda: "firewall is not in force" in (narc.scale_set("linux")["why"] or ""), "the cause")
        plain.register_light(nomad, name)
        assert wait_for(lambda: ci.result, "the job") == "succeeded"


@pytest.mark.parametrize("how", ["stop the allocation", "drain the node", "stop the child", "purge the child"])
def test_a_runner_that_an_operator_ends_is_replaced_afresh(nomad, github, job, how):
    with running(nomad, target(github, "acme", scale_set("linux", job, warm=1, max=1))) as narc:
        (runner,) = wait_for(lambda: narc.runners("idle"), "a warm runner")
        child, node = quote(narc.log("runner launched")[0]["child"], safe=""), nomad.node("node1")["ID"]
        if how == "stop the allocation":
            nomad.call("POST", f"/allocation/{runner['allocation']}/stop")
        elif how == "drain the node":
            nomad.call("POST", f"/node/{node}/drain", {"DrainSpec": {"Deadline": -1}})
            wait_for(lambda: not nomad.node("node1")["Drain"], "the drain")
            nomad.call("POST", f"/node/{node}/eligibility", {"Eligibility": "eligible"})
        else:
            nomad.call("DELETE", f"/job/{child}", purge=str(how == "purge the child"))
        wait_for(lambda: narc.log("runner ended") and narc.runners("idle"), "a new warm runner")
        wait_for(lambda: runner["name"] not in " ".join(leftovers(nomad, job)), "the old one to be gone")
        assert [entry["reason"] for entry in narc.log("runner ended")] == ["evicted"]
        assert [each.name for each in github.runners()] == [narc.runners("idle")[0]["name"]]


def test_a_runner_that_fits_no_node_is_explained_and_passed(nomad, github, job, name):
    large = plain.register_light(nomad, f"{name}-large", memory=10**6)
    with running(nomad, target(github, "acme", scale_set("large", large), scale_set("small", job))) as narc:
        stuck, ci = github.queue("acme", "large"), github.queue("acme", "small")
        assert wait_for(lambda: ci.result, "the small job") == "succeeded"
        wait_for(lambda: narc.scale_set("large")["cause"] == "no_node", "the reason")
        assert "no node has the memory" in narc.scale_set("large")["why"]
        github.cancel(stuck)
        wait_tidy(nomad, github, large)
        assert github.minted == 2


def test_the_runner_job_is_refused_mended_changed_and_purged(nomad, github, name):
    hcl = (plain.LAB / "plain.nomad.hcl").read_text().replace("NAME", name)
    bad = hcl.replace("attempts = 0", "attempts = 2").replace('"narc_target", ', "")
    nomad.register(bad, {"command": ["true"], "env": {}, "cpu": 10, "memory": 64})
    with running(nomad, target(github, "acme", scale_set("linux", name, warm=1)), wait=False) as narc:
        wait_for(lambda: narc.scale_set("linux").get("cause") == "bad_runner_job", "the refusal")
        health = narc.http.get("/healthz")
        assert health.status_code == 503
        assert "must accept the meta narc_target; it needs restart { attempts = 0" in health.text

        plain.register_light(nomad, name)
        ci = github.queue("acme", "linux", "sleep 600")
        wait_for(lambda: narc.runners("busy") and narc.runners("idle"), "the job and a warm runner")
        plain.register_light(nomad, name, memory=65)
        wait_for(lambda: narc.log("runner ended", reason="outdated") and narc.runners("idle"), "a newer warm runner")
        nomad.call("DELETE", f"/job/{name}", purge="true")
        assert ci.state == "running"
        github.cancel(ci)
        wait_for(lambda: narc.log("runner ended", runner=ci.runner), "the orphaned child to be reaped")
        assert ci.runner not in " ".join(leftovers(nomad, name))


def test_a_bad_reload_leaves_the_old_configuration_in_force(nomad, github, job):
    with running(nomad, target(github, "acme", scale_set("linux", job))) as narc:
        narc.reload(target(github, "acme", scale_set("linux", job, wram=1)))
        (entry,) = wait_for(lambda: narc.log(level="error"), "the refusal")
        assert "did you mean warm" in entry["error"]
        assert narc.metric("narc_config_ok") == 0
        ci = github.queue("acme", "linux")
        assert wait_for(lambda: ci.result, "the job") == "succeeded"
        narc.reload(target(github, "acme", scale_set("linux", job, warm=1)))
        wait_for(lambda: narc.runners("idle"), "a warm runner")
        assert narc.metric("narc_config_ok") == 1
