"""The real Actions runner, before and after its rehearsal."""

import pytest

from lab import actions_runner
from lab import github as github_lab
from lab.process import wait_for
from narc.guest.rehearsal import rehearse

RECORDS = {".narc-jit", "bin/.narc-jit"}


@pytest.fixture
def folder(tmp_path):
    return actions_runner.install(tmp_path)


def contents(folder):
    return {str(path.relative_to(folder)) for path in folder.rglob("*")}


def test_it_leaves_only_a_record_for_each_of_the_two_processes(folder):
    before = contents(folder)
    assert rehearse(folder)
    assert {name.partition("/profile")[0] for name in contents(folder) ^ before} == RECORDS


@pytest.mark.parametrize("worker", ["exit 0", "sleep 600"], ids=["does nothing", "hangs"])
def test_a_runner_that_does_not_run_the_job_is_left_as_it_was(folder, worker):
    (folder / "bin/Runner.Worker").write_text(f"#!/bin/sh\n{worker}\n")
    before = contents(folder)
    assert not rehearse(folder, timeout=3)
    assert contents(folder) == before


def test_a_rehearsed_runner_compiles_ahead_of_its_job_and_the_jobs_dotnet_is_unaffected(folder, tmp_path):
    assert rehearse(folder)
    compiled = tmp_path / "compiled"
    compiled.touch()
    env = {"DOTNET_JitStdOutFile": str(compiled), "DOTNET_JitDisasmSummary": "1", "DOTNET_MultiCoreJitMinNumCpus": "1"}
    with github_lab.served() as github, actions_runner.started(tmp_path, github.mint("acme", "linux", "one"), **env):
        wait_for(lambda: "JobDispatcher:RunAsync" in compiled.read_text(), "a job's methods, with no job yet")
        script = f'mkdir .narc-jit; {folder}/bin/Runner.Listener --version; test -z "$(find -type f)"'
        job = github.queue("acme", "linux", script)
        assert wait_for(lambda: job.result, "the job") == "succeeded", job.log
