"""The installed service on a real Nomad, serving a real Gitea under a sub-path."""

import json

import pytest

from lab import plain
from lab.gitea import play
from lab.process import wait_for
from lab.service import leftovers, running, scale_set, target

WORKFLOW = """
on: push
jobs:
  build:
    runs-on: LABEL
    strategy: {matrix: {part: [a, b]}}
    steps: [{run: "echo built-${{ matrix.part }}"}]
  ship:
    needs: build
    runs-on: LABEL
    steps: [{run: "echo shipped-$((6 * 7))"}]
"""


def conclusion(gitea, job):
    return wait_for(lambda: gitea.job(job).get("conclusion"), "the job", every=0.2)


def wait_tidy(nomad, gitea, job):
    def tidy():
        return not leftovers(nomad, job) and not any(each["name"].startswith(f"{job}-") for each in gitea.runners())

    wait_for(tidy, "everything to be cleared away", every=0.2)


def credential(nomad, job, runner):
    return nomad.call("GET", f"/var/nomad/jobs/{job}/{runner}")["Items"]["jitconfig"]


def test_a_pushed_workflow_goes_green_beside_a_github_target(nomad, gitea, github, repo, name):
    job = plain.register_real(nomad, name)
    with running(nomad, *(target(forge, name, scale_set(name, job)) for forge in (gitea, github))) as narc:
        ci = github.queue(name, name)
        gitea.push(repo, "ci.yml", WORKFLOW.replace("LABEL", name))
        jobs = wait_for(lambda: len(done := gitea.jobs(repo, "success")) == 3 and done, "the workflow", every=0.2)
        assert "shipped-42" in gitea.log(jobs[-1])
        assert wait_for(lambda: ci.result, "the GitHub job") == "succeeded"
        wait_tidy(nomad, gitea, job)
        assert len(narc.log("runner launched")) == 4  # none for the job that was waiting on others


@pytest.mark.parametrize(
    ("scope", "rights"),
    [
        ("", "admin"),
        ("{org}", "organization"),
        ("{user}", "user"),
        ("{org}/app", "repository"),
        ("{ORG}/APP.git/", "repository"),
    ],
)
def test_every_kind_of_target_with_the_least_rights(nomad, gitea, job, repo, name, scope, rights):
    user = gitea.add_user(f"{name}-user")
    home = gitea.add_repo(f"{user}/app") if rights == "user" else repo
    token = gitea.add_token(user if rights == "user" else "lab", [f"write:{rights}"])
    scope = scope.format(org=name, ORG=name.upper(), user=user)
    with running(nomad, target(gitea, scope, scale_set(name, job), token=token)):
        (ci,) = gitea.queue(home, name)
        assert conclusion(gitea, ci) == "success"
        wait_tidy(nomad, gitea, job)


def test_a_cancelled_job_and_a_dead_guest_are_cleared_away(nomad, gitea, job, repo, name):
    with running(nomad, target(gitea, name, scale_set(name, job, end_timeout="1s"))) as narc:
        (cancelled,), (dying,) = gitea.queue(repo, name, "sleep 600"), gitea.queue(repo, name, "sleep 600")
        wait_for(lambda: len(narc.runners("busy")) == 2, "both jobs to start")
        busy = {each["name"]: each for each in narc.runners("busy")}
        victim = gitea.job(dying)["runner_name"]
        registration_token = gitea.call("POST", f"/orgs/{name}/actions/runners/registration-token")["token"]
        assert registration_token not in credential(nomad, job, victim)

        gitea.cancel(cancelled)
        nomad.call("POST", f"/client/allocation/{busy[victim]['allocation']}/signal", {"Signal": "SIGKILL"})
        wait_tidy(nomad, gitea, job)
        wait_for(lambda: len(narc.log("runner ended")) == 2, "both endings to be logged")
        endings = {entry["reason"]: entry for entry in narc.log("runner ended")}
        assert endings.keys() == {"lingered", "died"}
        assert (endings["died"]["job"], endings["died"]["job_id"]) == (f"{repo}: test", str(dying["id"]))


def test_an_idle_runner_that_does_not_fetch_is_replaced(nomad, gitea, repo, name):
    job = plain.register_light(nomad, name, never_online=True)
    with running(nomad, target(gitea, name, scale_set(name, job, max=1, stall_timeout="2s"))) as narc:
        (ci,) = gitea.queue(repo, name)
        (runner,) = wait_for(lambda: narc.runners("starting"), "a runner")
        play(credential(nomad, job, runner["name"])).declare()
        wait_for(lambda: narc.runners("ending"), "the runner to be given up on")
        assert narc.scale_set(name)["cause"] in ("not_handed_out", "at_max")
        plain.register_light(nomad, name)
        assert conclusion(gitea, ci) == "success"
        assert narc.log("runner ended")[0]["reason"] == "stalled"


def test_a_job_in_a_repo_without_actions_is_reported(nomad, gitea, job, repo, name):
    gitea.queue(repo, name)
    gitea.queue(repo, "[bold]nobody")
    gitea.call("PATCH", f"/repos/{repo}", {"has_actions": False})
    with running(nomad, target(gitea, name, scale_set(name, job, stall_timeout="2s"))) as narc:
        wait_for(lambda: narc.scale_set(name)["cause"] == "not_handed_out", "the report")
        assert list(narc.status()["unmatched"].values()) == [[["[bold]nobody"]]]
        assert len(narc.log("runner launched")) <= 2


def test_jobs_behind_a_thousand_that_drain_are_counted_once(nomad, gitea, job, repo, name):
    theirs = [gitea.queue(repo, "theirs", count=200)[0] for _ in range(5)]
    with running(nomad, target(gitea, name, scale_set(name, job, max=50))) as narc:
        ours = gitea.queue(repo, name, "sleep 3", count=12)
        for run in theirs[:2]:
            gitea.cancel(run)
        assert {conclusion(gitea, ci) for ci in ours} == {"success"}
        wait_tidy(nomad, gitea, job)
        assert len(narc.log("runner launched")) == 12


def test_a_token_without_rights_is_explained_and_a_rotated_one_is_taken_up(nomad, gitea, job, repo, name):
    weak = gitea.add_token(scopes=["read:issue"])
    with running(nomad, target(gitea, name, scale_set(name, job), token=weak), wait=False) as narc:
        wait_for(lambda: "write:organization" in json.dumps(narc.status().get("troubles")), "the remedy")
        (narc.folder / "token-0").write_bytes(f"\ufeff{gitea.token}\r\n".encode())
        narc.wait_leading()
