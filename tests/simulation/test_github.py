"""GitHub's editions, quirks and faults."""

from asyncio import sleep

import pytest

from lab.github import API, APP_CLIENT_ID, APP_PEM, POLL, SHORT_CALLS, installation_id


@pytest.mark.parametrize("host", ["github.com", "acme.ghe.com", "git.example.test"])
@pytest.mark.parametrize(
    ("scope", "auth"),
    [("acme", "pat"), ("acme", "app"), ("acme/app", "app"), ("acme/app", "installed app"), ("enterprises/big", "pat")],
)
async def test_every_edition_scope_and_credential(world, host, scope, auth):
    world.github.__init__(f"https://{host}")
    target = world.target("github") | {"url": f"https://{host}/{scope}"}
    if auth != "pat":
        (key := world.token_file.with_name("key")).write_text(APP_PEM)
        target["auth"] = {"app_client_id": APP_CLIENT_ID, "private_key_file": key}
    if auth == "installed app":
        target["auth"]["installation_id"] = installation_id(scope)
    await world.start(target)
    await world.succeed(world.github.queue(scope, "linux"))
    assert bool(world.github.faults.seen("GET", "/installation$")) == (auth == "app")


async def test_jobs_that_must_be_acquired_in_replies_of_odd_shapes(world):
    switches = world.github.switches
    switches.acquire = switches.bom = switches.nulls = switches.flip_key_case = switches.numeric_status = True
    switches.lose_acquires = 0.3
    await world.start(world.target("github"))
    await world.succeed(*[world.queue("github") for _ in range(30)], within=60)
    await world.tidy()


async def test_a_set_moves_between_runner_groups(world):
    narc = world.spawn(world.target("github", runner_group="Builds"))
    await sleep(5)
    assert "no runner group 'Builds'" in narc.scale_set()["why"]
    group = world.github.add_group("acme", "Builds")
    await world.until(lambda: narc.leads)
    assert [each.group for each in world.github.scale_sets()] == [group]
    world.reload(narc, world.target("github"))
    await world.until(lambda: [each.group for each in world.github.scale_sets()] == [1])


async def test_runs_on_may_name_the_set_or_its_labels(world):
    await world.start(world.target("github", labels=["gpu"]))
    await world.succeed(world.queue("github", labels="linux"), world.queue("github", labels="GPU"))


async def test_a_set_that_narc_did_not_create_is_never_deleted(world):
    theirs = world.github.add_scale_set("acme", "linux")
    narc = await world.start(world.target("github", labels=["linux", "more"]))
    assert "GitHub keeps the labels linux" in narc.scale_set()["notice"]
    await world.succeed(world.queue("github"))
    world.reload(narc, world.target("github", name="other"))
    await world.until(lambda: world.log("scale set wound down"))
    assert not theirs.deleted


async def test_two_targets_with_one_job_and_one_set_id_adopt_only_their_own(world):
    targets = [world.target("github") | {"url": f"https://github.com/{scope}"} for scope in ("acme", "bob/blog")]
    narc = await world.start(*targets)
    assert [each.id for each in world.github.scale_sets()] == [1, 1]
    job = world.github.queue("acme", "linux", "sleep 60")
    await world.until(lambda: narc.runners("busy"))
    await narc.stop()
    narc = await world.start(*targets)
    await sleep(1)
    assert [len(each["runners"]) for each in narc.report["scalesets"]] == [1, 0]
    await world.succeed(world.github.queue("bob/blog", "linux"), within=10)
    await world.succeed(job, within=60)


async def test_a_held_session_is_waited_out_while_other_sets_are_served(world):
    world.github.add_scale_set("acme", "linux")
    world.github.hold_session("acme", "linux")
    narc = world.spawn(world.target("github", {"name": "linux"}, {"name": "other"}))
    held = world.queue("github")
    await world.succeed(world.queue("github", labels="other"), within=5)
    assert "another process holds" in narc.scale_set()["why"]
    await world.succeed(held, within=world.github.switches.session_lapse + 5)


@pytest.mark.parametrize(("last_call", "saved"), [("/sessions", False), ("/acquirablejobs", True)])
async def test_a_crash_just_after_opening_a_session_costs_its_lapse_at_most(world, last_call, saved):
    world.github.switches.statistics = {"totalAvailableJobs": 1}
    first = world.spawn(world.target("github"))
    first.wire.on_send = lambda request: request.url.path.endswith(last_call) and first.kill()
    await world.until(first.task.done)
    world.github.switches.statistics = {}
    world.spawn(world.target("github"))
    await world.succeed(world.queue("github"), within=30 if saved else world.github.switches.session_lapse + 10)
    assert (409 in {call.status for call in world.github.faults.seen("POST", "/sessions$")}) != saved


@pytest.mark.parametrize("loss", ["evict_session", "delete_scale_set"])
async def test_a_lost_session_or_set_is_made_again(world, loss):
    narc = await world.start(world.target("github", warm=1))
    await world.until(lambda: narc.runners("idle"))
    getattr(world.github, loss)("acme", "linux")
    await world.succeed(world.queue("github"), world.queue("github"), within=15)
    assert narc.leads


async def test_a_session_with_no_queue_is_opened_again(world):
    world.github.switches.empty_queue_url = True
    world.spawn(world.target("github"))
    await sleep(10)
    world.github.switches.empty_queue_url = False
    await world.succeed(world.queue("github"), within=10)


async def test_hung_polls_make_it_unhealthy_until_one_returns(world):
    narc = await world.start(world.target("github"))
    world.github.faults.add("GET", POLL, hang=True)
    await sleep(120)
    for _ in range(200):
        assert narc.report["troubles"]
        await sleep(1)
    world.github.faults.clear()
    await world.succeed(world.queue("github"), within=70)
    await world.until(lambda: narc.leads, 70)


@pytest.mark.parametrize("call", range(1, 12))
async def test_tokens_may_expire_at_any_call(world, call):
    world.github.switches.moving_service = world.github.switches.acquire = True
    calls = iter(range(call - 1, -1000, -1))
    world.github.faults.add(path=API, before=lambda: next(calls) or world.github.expire_tokens())
    world.spawn(world.target("github"))
    await world.succeed(world.queue("github"), within=15)
    await world.tidy()


async def test_an_idle_target_spends_little_rest_quota(world):
    narc = await world.start(world.target("github", {"name": "a"}, {"name": "b", "warm": 1}))
    await sleep(3 * 3600)
    assert narc.leads
    assert world.github.rest_calls <= 10


async def test_a_refused_token_is_tried_sparingly_and_a_new_one_at_once(world):
    good = world.token_file.read_text()
    world.token_file.write_text("revoked")
    narc = world.spawn(world.target("github", {"name": "a"}, {"name": "b"}))
    await sleep(3600)
    assert "admin:org" in narc.scale_set("a")["why"]
    assert len(world.github.faults.calls) < 100
    world.token_file.write_text(good)
    await world.until(lambda: narc.leads, 5)


async def test_odd_messages_block_nothing_and_start_nothing(world):
    await world.start(world.target("github"))
    await world.succeed(job := world.queue("github"))
    await world.tidy()
    late = [{"messageType": kind, "jobId": job.id, "runnerName": job.runner} for kind in ("JobStarted", "JobAssigned")]
    junk = [7, None, {"messageType": "JobPaused"}, {"messageType": "JobStarted", "runnerRequestId": []}]
    for body in None, "", "{", "null", '"text"', junk, late, late:
        world.github.send("acme", "linux", body)
    world.github.send("acme", "linux", [{"messageType": "JobAssigned", "jobId": "new"}], kind="Unheard of")
    await sleep(10)
    assert world.launches == 1
    assert not world.github.scale_set("acme", "linux").messages
    await world.succeed(world.queue("github"), within=5)


async def test_repeated_and_reordered_events_waste_no_runner(world):
    world.github.switches.repeat_events, world.github.switches.delay_events = 0.5, 0.5
    await world.start(world.target("github"))
    for _ in range(10):
        await world.succeed(world.queue("github", "sleep 2"))
        await sleep(2)
    assert world.launches == 10


async def test_statistics_stuck_at_0(world):
    world.github.switches.statistics = {"totalAssignedJobs": 0, "totalRunningJobs": 0}
    await world.start(world.target("github"))
    await world.succeed(world.queue("github"), world.queue("github"), within=5)
    await world.tidy()


async def test_statistics_stuck_too_high(world):
    world.github.switches.phantom_jobs = 2
    narc = await world.start(world.target("github"))
    await sleep(3600)
    assert (len(narc.runners()), narc.scale_set()["cause"]) == (2, "not_handed_out")
    assert world.launches <= 16
    await world.succeed(world.queue("github"), within=5)


@pytest.mark.parametrize("form", ["429", "retry-after", "exhausted", "secondary"])
async def test_a_rate_limit_is_waited_out_while_reaping_goes_on(world, form):
    narc = await world.start(world.target("github"))
    world.queue("github", "sleep 10")
    await world.until(lambda: narc.runners("busy"))
    world.github.rate_limit(50, form)
    job = world.queue("github")
    await world.until(lambda: world.endings() == ["completed"], 15)
    await world.succeed(job, within=130)
    assert world.github.impatient_calls == 0
    await world.tidy()


@pytest.mark.parametrize("fault", [{"lose_reply": True}, {"status": 503}, {"status": 200, "body": b"<html>"}])
async def test_a_failed_mint_leaks_no_registration(world, fault):
    narc = await world.start(world.target("github"))
    world.github.faults.add("POST", "generatejitconfig", times=2, **fault)
    await world.succeed(world.queue("github"))
    await world.tidy()
    labels = {"target": "https://github.com/acme", "scaleset": "linux"}
    assert narc.metrics.registry.get_sample_value("narc_dispatch_failures_total", labels) == 2


async def test_a_job_that_lands_on_a_retiring_runner_finishes(world):
    world.github.switches.never_busy = True
    world.github.switches.lose_events = 1
    narc = await world.start(world.target("github", warm=1, idle_timeout="1s"))
    await world.until(lambda: narc.runners("idle"))
    world.github.faults.add("DELETE", "/agents/", times=1, before=lambda: world.queue("github", "sleep 100"))
    world.reload(narc, world.target("github", idle_timeout="1s"))
    await world.until(lambda: narc.runners("busy"))
    await world.succeed(*world.github.jobs, within=110)
    await world.tidy()


async def test_a_wrongly_empty_listing_stops_no_adopted_runner(world):
    narc = await world.start(world.target("github"))
    job = world.queue("github", "sleep 200")
    await world.until(lambda: narc.runners("busy"))
    await narc.stop()
    world.github.switches.empty_runner_list = True
    await world.start(world.target("github"))
    await world.succeed(job, within=210)


async def test_a_burst_stays_within_githubs_limits(world):
    world.github.switches.registration_cap = 1500
    world.github.faults.add(path=SHORT_CALLS, latency=0.1)
    world.nomad.resize(2000)
    names = ["a", "b", "c", "d"]
    await world.start(world.target("github", *({"name": name, "max": 400} for name in names)))
    jobs = [world.queue("github", "sleep 5", name) for name in names for _ in range(390)]
    await world.succeed(*jobs, within=400)
    assert world.github.peak_calls + len(names) <= 100
    assert {call.status for call in world.github.faults.seen("POST", "generatejitconfig")} == {200}


@pytest.mark.parametrize(("method", "path"), [("DELETE", "/sessions/"), ("GET", "/acquirablejobs")])
async def test_a_call_that_only_helps_may_fail_for_ever(world, method, path):
    world.github.switches.statistics = {"totalAvailableJobs": 1}
    await (await world.start(world.target("github"))).stop()
    world.github.faults.add(method, path, status=500)
    world.spawn(world.target("github"))
    await world.succeed(world.queue("github"), within=10)


async def test_a_set_removed_while_its_polls_fail_is_wound_down(world):
    narc = await world.start(world.target("github"))
    world.github.faults.add("GET", POLL, status=500)
    await sleep(70)
    world.reload(narc, world.target("github", name="rest"))
    await world.until(lambda: world.log("scale set wound down"))


async def test_statistics_stuck_at_0_beside_a_job_that_is_assigned_again(world):
    world.github.switches.statistics = {"totalAssignedJobs": 0, "totalRunningJobs": 0}
    await world.start(world.target("github"))
    world.nomad.resize(0)
    job = world.queue("github")
    await sleep(320)
    world.nomad.resize(10)
    await world.succeed(job, within=5)


async def test_statistics_that_lag_behind_an_event(world):
    narc = await world.start(world.target("github"))
    world.queue("github", "sleep 3000")
    await world.until(lambda: narc.runners("busy"))
    world.github.switches.statistics = {"totalAssignedJobs": 1}
    await world.succeed(world.queue("github"), within=5)


@pytest.mark.parametrize(("path", "status"), [("runner-registration$", 403), ("^/_(service|queue)/", 401)])
async def test_a_lasting_refusal_spends_little_rest_quota(world, path, status):
    world.github.faults.add(path=path, status=status)
    narc = world.spawn(world.target("github", {"name": "a"}, {"name": "b"}))
    await sleep(3600)
    assert len(world.github.faults.seen(path="^/(?!_)")) < 100
    world.github.faults.clear()
    await world.until(lambda: narc.leads, 130)


async def test_launches_back_off_even_while_runners_cannot_be_listed(world):
    await world.start(world.target("github"))
    world.github.faults.add("GET", "/agents$", status=500)
    await sleep(20)
    world.breakdown = lambda: 0
    world.queue("github")
    await sleep(60)
    assert world.launches < 10
