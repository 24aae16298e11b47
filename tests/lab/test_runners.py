"""Real Gitea and the plain runner jobs, on a real Nomad."""

import json
import signal
import subprocess
import sys
import threading

import httpx
import pytest

from lab import gitea as lab_gitea
from lab import gitea_runner, plain, wire
from lab import github as lab_github
from lab.gitea import play
from lab.process import wait_for


@pytest.fixture(scope="module")
def cluster(nomad):
    nomad.add_client()
    plain.register_real(nomad, "real")
    plain.register_light(nomad, "light")
    return nomad


@pytest.fixture(scope="module")
def gitea(isolated):
    with lab_gitea.served("/git") as gitea:
        gitea.add_repo("acme/app")
        yield gitea


@pytest.fixture
def github():
    with lab_github.served() as github:
        yield github


def exit_code(nomad, child):
    def ended():
        return [a for a in nomad.allocations(child) if a["ClientStatus"] in ("complete", "failed")]

    events = wait_for(ended, f"{child} to end")[0]["TaskStates"]["runner"]["Events"]
    codes = [event["ExitCode"] for event in events if event["Type"] == "Terminated"]
    assert codes, [event["DisplayMessage"] for event in events]
    return codes[0]


@pytest.mark.parametrize("kind", ["real", "light"])
def test_github_jobs_pass_fail_and_are_canceled(cluster, github, kind):
    scripts = {"pass": "echo $((6 * 7)) ü; sleep 0.3", "fail": "exit 3", "cancel": "exec sleep 600"}
    jobs = {label: github.queue("acme", label, script) for label, script in scripts.items()}
    children = [cluster.dispatch(kind, f"{kind}-{label}", github.mint("acme", label, label)) for label in jobs]
    wait_for(lambda: jobs["cancel"].state == "running", "the long job")
    github.cancel(jobs["cancel"])

    assert [exit_code(cluster, child) for child in children] == [0, 0, 0]
    assert [job.result for job in jobs.values()] == ["succeeded", "failed", "canceled"]
    assert jobs["pass"].ended_at - jobs["pass"].started_at >= 0.3
    assert kind == "light" or "42 ü" in jobs["pass"].log
    assert github.runners() == github.reused == []


@pytest.mark.parametrize(("kind", "code"), [("real", 1), ("light", 0)])
def test_a_removed_github_runner_exits_and_its_config_is_spent(cluster, github, kind, code):
    config = github.mint("acme", "linux", "idle")
    child = cluster.dispatch(kind, f"{kind}-idle", config)
    wait_for(lambda: github.runners()[0].online, "the runner")
    github.remove_runner("idle")
    assert exit_code(cluster, child) == code
    assert github.reused == []
    assert exit_code(cluster, cluster.dispatch(kind, f"{kind}-again", config)) == 1
    assert set(github.reused) == {"idle"}


def test_a_job_canceled_before_its_first_renewal_ends_with_no_report(cluster, github):
    job = github.queue("acme", "linux")
    github.faults.add(path="renewjob", before=lambda: github.cancel(job), hang=True)
    assert exit_code(cluster, cluster.dispatch("real", "early", github.mint("acme", "linux", "early"))) == 0
    assert (job.result, github.faults.seen(path="completejob"), github.runners()) == ("canceled", [], [])


def test_a_light_runner_outlasts_an_outage(cluster, github):
    child = cluster.dispatch("light", "outage", github.mint("acme", "linux", "outage"))
    wait_for(lambda: github.faults.seen("GET", "broker/message"), "the runner")
    github.server.down()
    job = github.queue("acme", "linux")
    github.server.up()
    assert (exit_code(cluster, child), job.result) == (0, "succeeded")


def test_broken_light_runners(cluster, github):
    config = github.mint("acme", "linux", "broken")
    hung = cluster.dispatch(plain.register_light(cluster, "hangs", never_online=True), "hung", config)
    assert exit_code(cluster, cluster.dispatch(plain.register_light(cluster, "exits", exit_code=73), "x", config)) == 73
    wait_for(lambda: [a["ClientStatus"] for a in cluster.allocations(hung)] == ["running"], "the hung runner")
    assert github.faults.calls == []


@pytest.mark.parametrize("kind", ["real", "light"])
def test_gitea_jobs_pass_and_fail(cluster, gitea, kind):
    scripts = {f"{kind}-ok": "echo $((6 * 7)) $GITHUB_REPOSITORY", f"{kind}-bad": "exit 3"}
    jobs = [gitea.queue("acme/app", label, script)[0] for label, script in scripts.items()]
    children = [cluster.dispatch(kind, label, gitea.mint("acme", label, [label]), "gitea") for label in scripts]

    assert [exit_code(cluster, child) for child in children] == [0, 0]
    assert [gitea.job(job)["conclusion"] for job in jobs] == ["success", "failure"]
    assert kind == "light" or "42 acme/app" in gitea.log(jobs[0])
    assert gitea.runners("acme") == []


def test_playing_a_gitea_runner_across_a_restart(gitea):
    jobs = gitea.queue("acme/app", ["a", "b"], count=3)
    assert [job["labels"] for job in gitea.jobs("acme", "queued")] == [["a", "b"]] * 3
    runner = play(gitea.mint("acme/app", "played", ["a", "b"]))
    runner.declare()
    task = runner.fetch()
    gitea.kill()
    gitea.start()
    assert runner.update(task, "success") == "success"
    gitea.cancel(jobs[0])
    assert sorted(gitea.job(job)["conclusion"] for job in jobs) == ["cancelled", "cancelled", "success"]


def test_a_long_queue_is_split_into_runs_and_starts_no_other_workflow(gitea):
    repo = gitea.add_repo("many/app")
    gitea.push(repo, "ci.yml", "on: push\njobs:\n  test:\n    runs-on: pushed\n    steps:\n      - run: echo\n")
    wait_for(lambda: gitea.jobs(repo), "the pushed job")
    jobs = gitea.queue(repo, "many", count=51)
    assert (len(jobs), len({job["run_id"] for job in jobs})) == (51, 2)
    assert len(gitea.jobs(repo)) == len(gitea.jobs(repo, "queued")) == 52


def test_a_user_reaches_only_what_the_token_allows(gitea):
    gitea.add_repo(f"{gitea.add_user('someone')}/own")
    headers = {"Authorization": f"token {gitea.add_token('someone', ['read:repository'])}"}
    assert gitea.http.get("/repos/someone/own/actions/runners", headers=headers).status_code == 200
    assert gitea.http.get("/admin/actions/runners", headers=headers).status_code == 403


def test_the_stand_in_runs_on_after_a_cancel_until_it_is_stopped(gitea, tmp_path):
    (job,) = gitea.queue("acme/app", "long", f"while :; do echo >> {tmp_path}/beats; sleep 0.1; done")
    (tmp_path / "config.yaml").write_text("runner:\n  file: own.json\n")
    command = [sys.executable, "-IS", gitea_runner.__file__, "daemon", "--config", "config.yaml"]
    beats, turn = tmp_path / "beats", threading.Lock()

    async def relay(request):
        """A report that overlaps the cancellation would be told of it."""
        headers = {name: value for name, value in request.headers.items() if name.startswith(("x-", "content-type"))}
        with turn:
            reply = httpx.post(gitea.url + request.url.path, content=request.body, headers=headers, trust_env=False)
        return wire.Response(reply.status_code, {}, reply.content)

    with wire.serve(relay) as server:
        credential = json.loads(gitea.mint("", "long", ["long"])) | {"address": server.url}
        (tmp_path / "own.json").write_text(json.dumps(credential))
        with subprocess.Popen(command, cwd=tmp_path, env={"PATH": f"{plain.TOOLS}:/usr/bin:/bin"}) as runner:
            try:
                wait_for(beats.exists, "the job")
                with turn:
                    gitea.cancel(job)
                assert gitea.runners() == []
                seen = beats.stat().st_size
                wait_for(lambda: beats.stat().st_size > seen + 12, "the job to outlive a report")
            finally:
                runner.send_signal(signal.SIGTERM)
    assert runner.returncode == 0


def test_the_stand_in_reads_its_configuration():
    wanted = {"file": "/run/a b", "labels": ["linux:host", "big"], "shutdown_timeout": "3h"}
    text = """log:\n  file: no\nrunner: # why\n  file: "/run/a b"\n\n  labels:\n    - "linux:host"\n    - big
  shutdown_timeout: 3h # long\ncache:\n  enabled: false"""
    assert gitea_runner.read_config(text) == gitea_runner.read_config(json.dumps({"runner": wanted})) == wanted
