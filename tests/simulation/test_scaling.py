"""The loop's everyday work, for both forges."""

from asyncio import sleep

import pytest

from lab.memory import clock


async def test_a_job_gets_a_runner_and_nothing_is_left(world, forge):
    await world.start(world.target(forge))
    await world.succeed(world.queue(forge, "sleep 3"))
    await world.tidy()
    await sleep(60)  # for later listings and streams, which must not bring the runner back
    assert (world.launches, world.endings()) == (1, ["completed"])
    assert world.log("runner ended")[0]["job"] == "acme/app: test"


async def test_a_burst_fills_max_and_wastes_no_runner(world, forge):
    narc = await world.start(world.target(forge, max=8))
    jobs = [world.queue(forge, "sleep 5") for _ in range(20)]
    await world.until(lambda: len(narc.runners("busy")) == 8)
    assert narc.scale_set()["cause"] == "at_max"
    await world.succeed(*jobs, within=60)
    await world.tidy()
    assert world.launches == 20


async def test_a_warm_runner_is_replaced_when_it_takes_a_job(world, forge):
    world.boot = 5
    narc = await world.start(world.target(forge, warm=2, idle_timeout="10s"))
    await sleep(100)
    warm = {runner["name"] for runner in narc.runners("idle")}
    job = world.queue(forge, "sleep 20")
    await world.until(lambda: len(narc.runners("idle")) == 2 and narc.runners("busy"))
    assert job.runner in warm
    await sleep(100)
    assert (world.launches, len(narc.runners())) == (3, 2)


async def test_a_surplus_runner_waits_out_idle_timeout(world, forge):
    world.boot = 5
    narc = await world.start(world.target(forge, idle_timeout="1m"))
    job = world.queue(forge)
    await world.until(lambda: narc.runners("starting"))
    world.cancel(job)
    await sleep(60)
    assert narc.runners("idle")
    await world.tidy(15)
    assert world.endings() == ["idle_timeout"]


async def test_scale_up_delay_absorbs_a_blip(world, forge):
    narc = await world.start(world.target(forge, scale_up_delay="10s"))
    blip = world.queue(forge)
    await sleep(8)
    assert narc.scale_set()["cause"] == "scale_up_delay"
    world.cancel(blip)
    await sleep(20)
    assert world.launches == 0
    await world.succeed(world.queue(forge))


async def test_max_duration_stops_a_job(world, forge):
    narc = await world.start(world.target(forge, max_duration="1m"))
    world.queue(forge, "sleep 1000")
    await sleep(60)
    assert narc.runners("busy")
    await world.until(lambda: world.endings() == ["max_duration"], 10)


async def test_max_0_drains(world, forge):
    narc = await world.start(world.target(forge, warm=2))
    job = world.queue(forge, "sleep 60")
    await world.until(lambda: len(narc.runners("idle")) == 2 and narc.runners("busy"))
    world.reload(narc, world.target(forge, warm=2, max=0))
    await world.until(lambda: len(narc.runners()) == 1, 10)
    late = world.queue(forge)
    await world.succeed(job, within=60)
    await world.tidy()
    assert (late.state, narc.scale_set()["cause"]) == ("queued", "drained")
    world.reload(narc, world.target(forge))
    await world.succeed(late, within=10)


async def test_a_schedule_raises_warm_and_lowers_max_without_stopping_a_job(world, forge):
    assert clock.EPOCH % 3600 == 0
    schedule = [{"cron": "1 * * * *", "warm": 3}, {"cron": "2-4 * * * *", "max": 0}]
    narc = await world.start(world.target(forge, schedule=schedule))
    job = world.queue(forge, "sleep 150")
    await sleep(55)
    assert len(narc.runners()) == 1
    await world.until(lambda: len(narc.runners("idle")) == 3, 20)
    await world.until(lambda: len(narc.runners()) == 1, 70)
    await world.succeed(job, within=60)


async def test_a_reload_leaves_other_scale_sets_alone(world, forge):
    steady = {"name": "steady", "warm": 1}
    narc = await world.start(world.target(forge, steady, {"name": "changing"}))
    (runner,) = await world.until(lambda: narc.runners("idle"))
    world.reload(narc, world.target(forge, steady, {"name": "changing", "labels": ["new"]}, {"name": "added"}))
    await sleep(2)
    await world.succeed(world.queue(forge, labels="new"), world.queue(forge, labels="added"))
    assert [each["name"] for each in narc.scale_set("steady")["runners"]] == [runner["name"]]
    assert len(world.github.faults.seen("POST", "/1/sessions")) <= 1


async def test_one_targets_trouble_holds_up_no_other(world, forge):
    other = {"github": "gitea", "gitea": "github"}[forge]
    getattr(world, other).faults.add(hang=True)
    narc = world.spawn(world.target(other), world.target(forge))
    await world.succeed(world.queue(forge), within=6)
    await sleep(20)
    assert [each["cause"] for each in narc.report["scalesets"]] == ["forge_unreachable", None]
    assert len(narc.report["troubles"]) == 1


async def test_a_slow_image_is_not_taken_for_a_dead_runner(world, forge):
    world.nomad.prestart = 200
    narc = await world.start(world.target(forge, start_timeout="30s"))
    job = world.queue(forge)
    await sleep(100)
    assert narc.scale_set()["why"] == "the image is being built or fetched on node1"
    await world.succeed(job, within=120)
    assert world.launches == 1


@pytest.mark.parametrize("registered", [False, True])
async def test_a_bad_runner_job_is_refused_until_it_is_mended(world, forge, registered):
    if registered:
        world.nomad.register("mine", restarts=2)
    narc = world.spawn(world.target(forge, job="mine"))
    job = world.queue(forge)
    await sleep(30)
    assert narc.scale_set()["cause"] == "bad_runner_job"
    assert ("attempts = 0" if registered else "does not exist") in narc.scale_set()["why"]
    assert not world.leftovers()
    world.nomad.register("mine")
    await world.succeed(job, within=5)
