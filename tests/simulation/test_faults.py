"""Faults of runners, of Nomad and of narc itself."""

import functools
import itertools
import time
from asyncio import sleep

import pytest

from lab.memory.world import URLS
from narc.core.names import scale_set_key


async def test_a_runner_that_never_comes_online_is_replaced(world, forge):
    world.boot = 10_000
    narc = await world.start(world.target(forge, start_timeout="1m"))
    job = world.queue(forge)
    await sleep(55)
    assert narc.scale_set()["cause"] == "starting"
    world.boot = 1
    await world.succeed(job)
    await world.tidy()
    assert sorted(world.endings()) == ["completed", "start_timeout"]


async def test_cancelled_jobs_leave_the_warm_pool_and_unplaced_children_go_first(world, forge):
    world.boot = 20
    world.nomad.resize(5)
    narc = await world.start(world.target(forge, max=30, warm=2, idle_timeout="30s"))
    jobs = [world.queue(forge) for _ in range(20)]
    await world.until(lambda: len(narc.runners("pending")) == 17)
    for job in jobs:
        world.cancel(job)
    await world.until(lambda: len(narc.runners()) == 5, 15)
    assert not any("node" in entry for entry in world.log("runner ended"))
    await world.until(lambda: [runner["state"] for runner in narc.runners()] == ["idle"] * 2, 60)
    assert world.launches == 22


async def test_a_runner_whose_registration_vanishes_is_stopped_and_replaced(world, forge):
    narc = await world.start(world.target(forge, warm=1))
    (runner,) = await world.until(lambda: narc.runners("idle"))
    if forge == "github":
        world.puppets[runner["name"]].runner.notify = lambda: None  # it does not notice
        world.github.remove_runner(runner["name"])
    else:
        world.gitea.registered.clear()
    await sleep(25)
    assert sorted(each["state"] for each in narc.runners()) == ["ending", "idle"]
    await world.until(lambda: world.endings() == ["deregistered"])


@pytest.mark.parametrize(("code", "cause"), [(0, "without taking a job"), (73, "refuses this version")])
async def test_launches_back_off_while_every_runner_exits_at_once(world, forge, code, cause):
    world.breakdown = lambda: code
    narc = await world.start(world.target(forge))
    jobs = [world.queue(forge) for _ in range(5)]
    await sleep(280)
    assert world.launches < 40
    assert narc.scale_set()["cause"] == "backing_off"
    assert cause in narc.scale_set()["why"]
    world.breakdown = lambda: None
    await world.succeed(*jobs, within=70)


@pytest.mark.parametrize(("oom", "reason"), [(False, "died"), (True, "oom_killed")])
async def test_a_guest_that_dies_in_its_job_is_reaped_and_not_replaced(world, forge, oom, reason):
    world.github.switches.lost_job_after = 60
    narc = await world.start(world.target(forge))
    job = world.queue(forge, "sleep 100")
    await world.until(lambda: narc.runners("busy"))
    world.nomad.crash(world.allocation(job.runner), oom=oom)
    await world.until(lambda: not narc.runners() and world.endings(), 1)
    (entry,) = world.log("runner ended")
    assert (entry["reason"], entry["job"], entry["exit_code"]) == (reason, "acme/app: test", 137)
    await world.tidy(90 if forge == "github" else 1)  # GitHub keeps a busy runner until it gives up on the job
    assert world.launches == 1


@pytest.mark.parametrize("landed", [False, True])
@pytest.mark.parametrize("writes", range(1, 8))
async def test_a_kill_at_any_step_of_a_launch_retirement_or_reaping(world, forge, writes, landed):
    target = world.target(forge, max=1, idle_timeout="1s", end_timeout="2s")
    first, count = await world.start(target), itertools.count(1)

    def kill_at_the_step(request):
        if request.method != "GET" and not request.url.path.endswith("/lock") and next(count) == writes:
            first.kill()
            if not landed:
                raise ConnectionError

    first.wire.on_send = kill_at_the_step
    job = world.queue(forge)
    await world.until(lambda: first.task.done() or world.launches)
    world.cancel(job)
    await world.until(lambda: first.task.done() or not world.leftovers())
    first.kill()
    await world.start(target)
    await world.tidy(30)
    assert world.launches <= 1


async def test_a_lost_reply_to_a_dispatch_makes_one_child(world, forge):
    await world.start(world.target(forge))
    world.nomad.faults.add("POST", "/dispatch$", lose_reply=True, times=3)
    await world.succeed(world.queue(forge, "sleep 20"))
    await world.tidy()
    assert world.launches == 1


@pytest.mark.parametrize(("lost", "reason"), [(False, "evicted"), (True, "node_lost")])
async def test_an_evicted_runner_gets_no_second_life(world, forge, lost, reason):
    narc = await world.start(world.target(forge, warm=1, max=1))
    (runner,) = await world.until(lambda: narc.runners("idle"))
    world.nomad.evict(world.allocation(runner["name"]), lost=lost)
    await world.until(lambda: world.endings() == [reason] and narc.runners("idle"), 6)
    assert runner["name"] not in " ".join(world.leftovers())
    assert not world.github.reused


async def test_a_full_cluster_churns_nothing_and_lets_smaller_runners_pass(world, forge):
    world.nomad.register("large", size=2000)
    narc = await world.start(world.target(forge, {"name": "large", "job": "large"}, {"name": "small"}))
    large = world.queue(forge, labels="large")
    await sleep(280)
    await world.succeed(world.queue(forge, labels="small"))
    assert narc.scale_set("large")["cause"] == "no_node"
    assert "no node has the memory" in narc.scale_set("large")["why"]
    world.nomad.resize(4000)
    await world.succeed(large)
    assert world.launches == 2


@pytest.mark.parametrize("down", ["nomad", "forge"])
async def test_an_outage_spares_running_jobs_and_is_made_up_within_seconds(world, forge, down):
    narc = await world.start(world.target(forge))
    long, short = world.queue(forge, "sleep 250"), world.queue(forge, "sleep 30")
    await world.until(lambda: len(narc.runners("busy")) == 2)
    server = world.nomad if down == "nomad" else getattr(world, forge)
    server.faults.add(reset=True)
    world.nomad.drop_streams()
    await sleep(1)
    late = world.queue(forge)
    await sleep(5)
    assert narc.scale_set()["cause"] == f"{down}_unreachable"
    await sleep(195)
    assert narc.report["troubles"]
    server.faults.clear()
    world.nomad.variables.restart_timers()
    await world.succeed(late, short, within=10)
    await world.succeed(long, within=60)
    await world.tidy()


async def test_lost_events_are_made_good_by_a_listing(world, forge):
    await world.start(world.target(forge, max=1))
    world.nomad.lose_events = 1
    await world.succeed(world.queue(forge), world.queue(forge), within=40)
    await world.tidy()


@pytest.mark.parametrize(("fate", "within"), [("stopped", 3), ("killed", 30), ("cut off", 30)])
async def test_a_standby_takes_over(world, forge, fate, within):
    leader = await world.start(world.target(forge))
    standby = world.spawn(world.target(forge))
    job = world.queue(forge, "sleep 60")
    await sleep(10)
    assert (standby.report["role"], standby.report["troubles"]) == ("standby", {})
    began = time.time()
    {"stopped": leader.stopping.set, "killed": leader.kill, "cut off": lambda: setattr(leader.wire, "cut", True)}[
        fate
    ]()
    await world.until(lambda: standby.leads, within)
    assert leader.replica.leader is None
    assert time.time() - began > 10 or fate == "stopped"
    await world.succeed(job, world.queue(forge), within=60)
    assert world.launches == 2


async def test_orphans_go_soon_after_a_takeover(world, forge):
    first = await world.start(world.target(forge))
    world.nomad.faults.add("POST", "/dispatch$", before=first.kill, reset=True, times=1)
    job = world.queue(forge)
    await world.until(first.task.done)
    world.cancel(job)
    assert len(world.leftovers()) == 2
    second = world.spawn(world.target(forge))
    await world.until(lambda: second.replica.leader)
    await world.tidy(10)


@pytest.mark.parametrize("restart", [False, True])
async def test_a_job_on_an_old_warm_runner_gets_its_whole_max_duration(world, forge, restart):
    target = world.target(forge, warm=1, max=1, max_duration="100s")
    narc = await world.start(target)
    await sleep(300)
    job = world.queue(forge, "sleep 98")
    await sleep(50)
    if restart:
        await narc.stop()
        await world.start(target)
    await world.succeed(job, within=60)


@pytest.mark.parametrize("by", ["reload", "restart"])
@pytest.mark.parametrize("target_stays", [True, False])
async def test_a_scale_set_that_leaves_is_wound_down(world, forge, by, target_stays):
    narc = await world.start(world.target(forge, warm=1))
    job = world.queue(forge, "sleep 60")
    await world.until(lambda: narc.runners("busy") and narc.runners("idle"))
    rest = world.target(forge if target_stays else {"github": "gitea", "gitea": "github"}[forge], name="rest")
    if by == "reload":
        world.reload(narc, rest)
    else:
        await narc.stop()
        narc = await world.start(rest)
    await sleep(20)
    assert (narc.scale_set()["leaving"], len(narc.runners())) == (True, 1)
    await world.succeed(job, within=60)
    await world.until(lambda: len(narc.report["scalesets"]) == 1)
    assert not world.leftovers()
    assert not world.github.scale_set("acme", "linux")
    await world.succeed(world.queue(rest["forge"], labels="rest"))  # a Gitea set is on record from its first runner
    assert sum("/sets/" in path for path in world.nomad.variables.items) == 1


@pytest.mark.parametrize("by", ["reload", "restart"])
async def test_a_target_with_a_mistyped_url_goes_once_it_is_corrected(world, forge, by):
    target = world.target(forge)
    getattr(world, forge).faults.add(path="amce", status=404)
    narc = world.spawn(target | {"url": target["url"].replace("acme", "amce")})
    await world.until(lambda: "404" in str(narc.report["troubles"]))
    if by == "reload":
        world.reload(narc, target)
    else:
        await narc.stop()
        narc = await world.start(target)
    await world.until(lambda: [each["target"] for each in narc.report["scalesets"]] == [target["url"]])
    await world.succeed(world.queue(forge))


async def test_a_new_runner_job_replaces_idle_runners_only(world, forge):
    narc = await world.start(world.target(forge, warm=1))
    job = world.queue(forge, "sleep 40")
    await world.until(lambda: narc.runners("busy") and narc.runners("idle"))
    world.nomad.register("runner")
    await world.until(lambda: world.endings() == ["outdated"] and narc.runners("idle"), 15)
    world.nomad.purge("runner")
    await world.succeed(job, within=40)
    await world.until(lambda: world.endings() == ["outdated", "completed"])
    assert len(narc.runners("idle")) == 1


async def test_a_purged_child_frees_its_slot_at_once(world, forge):
    narc = await world.start(world.target(forge, warm=1, max=1))
    (runner,) = await world.until(lambda: narc.runners("idle"))
    world.nomad.purge(world.allocation(runner["name"])["JobID"])
    await world.until(lambda: world.endings() == ["evicted"] and narc.runners("starting", "idle"), 5)


async def test_a_runner_from_another_autoscaler_is_adopted_by_its_meta(world):
    world.nomad.variables.items["nomad/jobs/runner/old-1"] = {
        "jitconfig": world.github.mint("acme", "linux", "old-1"),
        "forge": "github",
    }
    meta = {"runner_name": "old-1", "narc_target": URLS["github"].upper() + "/", "narc_scaleset": "linux"}
    world.nomad.dispatch("runner", meta)
    job = world.queue("github", "sleep 20")
    narc = await world.start(world.target("github"))
    await world.until(lambda: narc.runners("busy"))
    await world.succeed(job)
    await world.tidy()
    assert world.launches == 1


async def test_a_runner_stuck_before_its_main_task_is_replaced(world, forge):
    await world.start(world.target(forge, prepare_timeout="2m"))
    world.nomad.prestart = 1e6
    job = world.queue(forge)
    await sleep(5)
    world.nomad.prestart = 0.1
    await world.succeed(job, within=130)
    await world.tidy()


async def test_a_surplus_runner_stuck_before_its_main_task_is_retired(world, forge):
    await world.start(world.target(forge, idle_timeout="1m"))
    world.nomad.prestart = 1e6
    job = world.queue(forge)
    await sleep(5)
    world.cancel(job)
    await world.tidy(70)


async def test_a_credential_that_narc_may_not_delete_holds_no_slot(world, forge):
    await world.start(world.target(forge, max=1))
    world.nomad.faults.add("DELETE", "/var/nomad/jobs/", status=403)
    await world.succeed(world.queue(forge), world.queue(forge))
    assert world.log("credential left behind")


async def test_a_forge_outage_does_not_make_narc_hammer_nomad(world, forge):
    narc = await world.start(world.target(forge))
    for number in range(10):
        world.queue(forge, f"sleep {10 + number}")
    await world.until(lambda: len(narc.runners("busy")) == 10)
    getattr(world, forge).faults.add(reset=True)
    await sleep(200)
    assert len(world.nomad.faults.seen("GET", "^/v1/allocations")) < 20


async def test_a_job_on_a_node_that_is_only_cut_off_can_finish(world, forge):
    narc = await world.start(world.target(forge, max=1))
    job = world.queue(forge, "sleep 60")
    await world.until(lambda: narc.runners("busy"))
    world.nomad.cut_off(world.allocation(job.runner))
    await world.succeed(job, within=60)
    assert world.endings() == ["node_lost"]
    await world.tidy()


async def test_another_deployments_children_are_forgotten(world):
    narc = await world.start(world.target("github"))
    world.breakdown = lambda: 0
    world.nomad.variables.items["nomad/jobs/runner/theirs"] = {}
    world.nomad.dispatch("runner", {"runner_name": "theirs", "narc_target": "elsewhere", "narc_scaleset": "linux"})
    children = functools.partial(narc.replica.leader.mirror.children, scale_set_key("elsewhere", "linux"))
    await world.until(children)
    await world.until(lambda: not children(), 700, every=10)
    assert world.leftovers() == ["nomad/jobs/runner/theirs"]


async def test_replayed_events_bring_no_runner_back(world, forge):
    await world.start(world.target(forge))
    await world.succeed(world.queue(forge))
    await world.tidy()
    world.nomad.drop_streams()
    await sleep(1)
    world.nomad.replay_history()
    await sleep(30)
    assert world.endings() == ["completed"]
