"""Gitea's routing, quirks and faults."""

import asyncio
import itertools
import random
import time
from asyncio import sleep

import pytest


@pytest.fixture(params=["1.25.5", "1.26.0"])
def version(request):
    return request.param


async def test_a_job_goes_to_the_set_with_the_fewest_extra_labels_then_by_name(world):
    sets = {"c": ["linux", "z"], "b": ["linux", "y"], "a": ["linux", "x", "y"]}
    narc = await world.start(world.target("gitea", *({"name": name, "labels": sets[name]} for name in sets)))
    for labels, home in (["linux"], "b"), (["z", "linux"], "c"), (["x"], "a"), ([], "b"):
        await world.succeed(job := world.queue("gitea", labels=labels))
        assert job.runner.startswith(f"{home}-")
    world.queue("gitea", labels="Linux")
    await sleep(5)
    assert narc.report["unmatched"] == {"https://gitea.test/acme": [["Linux"]]}
    assert world.launches == 4


async def test_no_job_starves_when_sets_overlap(world):
    narrow, wide = (
        {"name": "narrow", "labels": ["linux"], "max": 1},
        {"name": "wide", "labels": ["linux", "gpu"], "max": 1},
    )
    await world.start(world.target("gitea", narrow, wide))
    jobs = [world.queue("gitea", "sleep 3", random.choice([["linux"], ["gpu"]])) for _ in range(20)]
    await world.succeed(*jobs, within=120)


async def test_a_drained_set_leaves_its_jobs_to_the_next_best(world):
    await world.start(world.target("gitea", {"name": "linux", "max": 0}, {"name": "wide", "labels": ["linux", "gpu"]}))
    await world.succeed(world.queue("gitea"))


@pytest.mark.parametrize("order", ["abc", "cba", "bca"])
async def test_sets_with_older_work_launch_first(world, order):
    await world.start(world.target("gitea", *({"name": name} for name in "abc")))
    await world.succeed(*[world.queue("gitea", labels=name) for name in order])
    assert "".join(entry["scaleset"] for entry in world.log("runner launched")) == order


@pytest.mark.parametrize("adopted", [False, True])
@pytest.mark.parametrize("step", range(4))
async def test_a_job_fetched_at_any_step_of_a_retirement_is_not_stranded(world, version, adopted, step):
    world.gitea.version = version
    narc = await world.start(world.target("gitea", warm=1))
    await world.until(lambda: narc.runners("idle"))
    if adopted:
        await narc.stop()
        narc = await world.start(world.target("gitea", warm=1))
    (runner,) = world.gitea.registered.values()
    steps = itertools.count()

    def race():
        if next(steps) == step:
            world.queue("gitea")
            world.gitea.fetch(runner)

    if adopted and version == "1.25.5":
        # Nothing can fence this runner off, so the job must be queued before narc's last look at the queue.
        asyncio.get_running_loop().call_later(1.6 * step, world.queue, "gitea")
        world.gitea.faults.add("DELETE", before=lambda: world.gitea.fetch(runner))
    else:
        world.gitea.faults.add(path=r"/runners/\d|Declare", before=race)
    world.reload(narc, world.target("gitea", max=0))
    await sleep(20)
    (job,) = world.gitea.jobs
    assert job.state != "in_progress" or runner.id in world.gitea.registered


async def test_jobs_that_start_and_end_between_two_polls_waste_no_runner(world):
    world.boot = 0.05
    await world.start(world.target("gitea"))
    for _ in range(20):
        await world.succeed(world.queue("gitea", "true"))
        await sleep(random.uniform(1, 2))
    assert world.launches == 20


async def test_a_cancelled_jobs_guest_is_stopped(world):
    narc = await world.start(world.target("gitea"))
    job = world.queue("gitea", "sleep 1000")
    await world.until(lambda: narc.runners("busy"))
    world.cancel(job)
    await sleep(25)
    assert narc.runners("ending")
    await world.tidy(15)
    assert world.endings() == ["lingered"]


async def test_a_job_whose_runner_was_deleted_by_hand_runs_on(world):
    narc = await world.start(world.target("gitea"))
    world.queue("gitea", "sleep 1000")
    await world.until(lambda: narc.runners("busy"))
    world.gitea.registered.clear()
    await sleep(200)
    assert narc.runners("busy")


@pytest.mark.parametrize("adopted", [False, True])
async def test_idle_runners_beside_a_job_they_match_are_replaced(world, version, adopted):
    world.gitea.version = version
    target = world.target("gitea", warm=2, max=2)
    narc = await world.start(target)
    await world.until(lambda: len(narc.runners("idle")) == 2)
    if adopted:
        await narc.stop()
        await world.start(target)
    for runner in world.gitea.registered.values():
        runner.stuck = True
    await world.succeed(world.queue("gitea"), within=80)
    assert world.endings()[:2] == ["stalled"] * 2


async def test_a_job_that_is_never_handed_out_wastes_little(world):
    narc = await world.start(world.target("gitea"))
    world.queue("gitea").phantom = True
    await sleep(1800)
    assert (len(narc.runners()), narc.scale_set()["cause"]) == (1, "not_handed_out")
    assert world.launches <= 6
    await world.succeed(world.queue("gitea"), within=5)


async def test_a_thousand_shifting_jobs_are_counted_once_and_none_starves(world, version):
    world.gitea.version = version
    theirs = [world.queue("gitea", labels="theirs") for _ in range(940)]
    ours = [world.queue("gitea", "sleep 30") for _ in range(60)]
    world.gitea.faults.add("GET", "/jobs", before=lambda: theirs and world.cancel(theirs.pop(0)))
    await world.start(world.target("gitea", max=100))
    await world.succeed(*ours, within=45)
    await world.tidy()
    assert world.launches == 60


async def test_finished_jobs_in_a_long_queue_are_not_counted_again(world, version):
    world.gitea.version = version
    ours = [world.queue("gitea", "sleep 1") for _ in range(12)]
    for _ in range(1000):
        world.queue("gitea", labels="theirs")
    await world.start(world.target("gitea", max=4))
    await world.succeed(*ours, within=30)
    await world.tidy()
    assert world.launches == 12


async def test_a_long_queue_is_polled_lightly_and_a_new_job_still_starts_at_once(world, version):
    world.gitea.version = version
    for _ in range(1000):
        world.queue("gitea", labels="theirs")
    await world.start(world.target("gitea", {"name": "linux"}, {"name": "second"}))
    began, rows = time.time(), world.gitea.rows_listed
    for launches in range(1, 11):
        world.queue("gitea", "sleep 5")
        await world.until(lambda launches=launches: world.launches == launches, 1)
        await sleep(12)
    assert (world.gitea.rows_listed - rows) / (time.time() - began) < 120  # a row costs Gitea about 1 ms


async def test_new_labels_replace_idle_runners(world):
    narc = await world.start(world.target("gitea", warm=1, max=1))
    await world.until(lambda: narc.runners("idle"))
    world.reload(narc, world.target("gitea", warm=1, max=1, labels=["linux", "gpu"]))
    await world.succeed(world.queue("gitea", labels="gpu"), within=15)


async def test_two_deployments_on_one_gitea_leave_each_other_alone(world):
    world.gitea.add_runner("linux-0123abcd-0123456789", ["linux"])
    await world.start(world.target("gitea"))
    await sleep(60)
    assert len(world.gitea.registered) == 1


async def test_a_runner_that_declares_other_labels_is_explained_and_not_churned(world):
    fetch = world.gitea.fetch

    def fetch_with_other_labels(runner):
        runner.labels = runner.labels and ["ubuntu-latest"]
        return fetch(runner)

    world.gitea.fetch = fetch_with_other_labels
    narc = await world.start(world.target("gitea"))
    world.queue("gitea")
    await sleep(300)
    assert world.launches < 15
    assert "lacked the scale set's labels" in narc.scale_set()["why"]


@pytest.mark.parametrize(("fault", "within"), [("missing", 30), ("broken", 30), ("huge", 40)])
async def test_a_set_that_cannot_start_a_runner_shares_its_jobs_with_the_next_best(world, fault, within):
    world.nomad.register("broken")
    world.nomad.register("huge", size=world.nomad.memory + 1)
    world.breakdown = lambda: 1 if world.nomad.children()[-1]["ParentID"] == "broken" else None
    world.spawn(world.target("gitea", {"name": "linux", "job": fault}, {"name": "wide", "labels": ["linux", "gpu"]}))
    await world.succeed(world.queue("gitea"), within=within)
    await world.tidy()


async def test_overlapping_sets_on_a_full_cluster_wait_without_churn(world):
    world.nomad.resize(0)
    narc = await world.start(world.target("gitea", {"name": "linux"}, {"name": "wide", "labels": ["linux", "gpu"]}))
    job = world.queue("gitea")
    await sleep(600)
    assert [each["cause"] for each in narc.report["scalesets"]] == ["no_node"] * 2
    assert len(world.log("runner launched")) == 2
    world.nomad.resize(1)
    await world.succeed(job)


async def test_a_warm_pool_that_fits_in_part_keeps_its_jobs(world):
    world.nomad.resize(1)
    await world.start(world.target("gitea", {"name": "linux", "warm": 2}, {"name": "wide", "labels": ["linux", "gpu"]}))
    await sleep(100)
    await world.succeed(world.queue("gitea"))
    assert {entry["scaleset"] for entry in world.log("runner launched")} == {"linux"}


async def test_a_cancelled_job_may_clean_up_for_as_long_as_gitea_keeps_its_runner(world):
    world.gitea.version = "1.27.0"
    narc = await world.start(world.target("gitea"))
    job = world.queue("gitea", "sleep 120")
    await world.until(lambda: narc.runners("busy"))
    job.state = "cancelling"
    await world.succeed(job, within=120)


async def test_a_mass_retirement_holds_up_no_other_set(world):
    big, small = {"name": "big", "max": 60, "warm": 60}, {"name": "linux", "max": 1, "warm": 1}
    narc = await world.start(world.target("gitea", big, small))
    await world.until(lambda: len(narc.runners("idle")) == 61)
    world.gitea.faults.add(latency=0.1)
    world.reload(narc, world.target("gitea", big | {"max": 0}, small))
    await sleep(2)
    world.reload(narc, world.target("gitea", big | {"max": 0}, small | {"labels": ["linux", "new"]}))
    await world.succeed(world.queue("gitea", labels="new"), within=15)
