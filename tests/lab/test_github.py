"""The simulator, called directly and on virtual time."""

import asyncio
import codecs
import functools
import json
import random
import selectors
import time
from unittest import mock

import jwt
import pytest
from yarl import URL

from lab.github import APP_CLIENT_ID, APP_PEM, PAT, GitHub
from lab.wire import Request

SETS, AGENTS = "_apis/runtime/runnerscalesets", "_apis/distributedtask/pools/0/agents"


class Skipping(selectors.SelectSelector):
    now = 0.0

    def select(self, timeout):
        self.now += timeout
        return []


def virtual(test):
    @functools.wraps(test)
    def run(*args, **kwargs):
        clock = Skipping()
        loop = asyncio.SelectorEventLoop(clock)
        loop.time = lambda: clock.now
        random.seed(1)
        with mock.patch("time.time", lambda: 1.8e9 + clock.now), asyncio.Runner(loop_factory=lambda: loop) as runner:
            runner.run(test(*args, **kwargs))

    return run


async def send(github, method, url, authorization, body=None, **headers):
    headers = {"user-agent": "test", "content-type": "application/json", "authorization": authorization} | headers
    return await github(Request(method, URL(url), headers, json.dumps(body).encode()))


class Autoscaler:
    """Holds one scale set, "linux", and its session."""

    @classmethod
    async def start(cls, github, scope="acme"):
        self = cls()
        self.github = github
        api = "https://api.github.com"
        token = await send(github, "POST", f"{api}/orgs/{scope}/actions/runners/registration-token", f"Bearer {PAT}")
        body = {"url": f"{github.url}/{scope}", "runner_event": "register"}
        login = f"RemoteAuth {token.json()['token']}"
        self.admin = (await send(github, "POST", f"{api}/actions/runner-registration", login, body)).json()
        wanted = {"name": "linux", "runnerGroupId": 1, "labels": [{"name": "linux"}, {"name": "big"}]}
        self.set = f"{SETS}/{(await self.call('POST', SETS, wanted)).json()['id']}"
        await self.open()
        return self

    async def call(self, method, path, body=None, token=None):
        url = f"{self.admin['url']}{path}?api-version=6.0-preview"
        return await send(self.github, method, url, f"Bearer {token or self.admin['token']}", body)

    async def open(self):
        reply = await self.call("POST", f"{self.set}/sessions", {"ownerName": "test"})
        if reply.status == 200:
            self.use(reply)
        return reply.status

    def use(self, reply):
        session = reply.json()
        self.session, self.queue = f"{self.set}/sessions/{session['sessionId']}", URL(session["messageQueueUrl"])
        self.token = session["messageQueueAccessToken"]

    async def poll(self, capacity=10):
        headers = {"accept": "application/json; api-version=6.0-preview", "x-scalesetmaxcapacity": str(capacity)}
        return await send(self.github, "GET", self.queue, f"Bearer {self.token}", **headers)

    async def events(self, capacity=10):
        """The next message's events, acknowledged."""
        reply = await self.poll(capacity)
        if reply.status == 202:
            return []
        message = reply.json()
        url = self.queue.with_path(f"{self.queue.path}/{message['messageId']}", keep_query=True)
        assert (await send(self.github, "DELETE", url, f"Bearer {self.token}")).status == 204
        self.statistics = message["statistics"]
        return json.loads(message["body"])

    async def mint(self, name):
        return await self.call("POST", f"{self.set}/generatejitconfig", {"name": name})

    async def runner(self, name, **options):
        return self.github.connect((await self.mint(name)).json()["encodedJITConfig"], **options)


def kinds(events):
    return [event["messageType"] for event in events]


def refusal(reply):
    return reply.status, reply.json()["typeName"].split(",")[0].split(".")[-1]


@virtual
async def test_a_job_from_queue_to_result():
    github = GitHub()
    scaler = await Autoscaler.start(github)
    job, other = github.queue("acme", "LINUX", "sleep 20; exit 1"), github.queue("acme", ["linux", "arm"])
    assert kinds(await scaler.events()) == ["JobAssigned"]
    config = (await scaler.mint("r1")).json()["encodedJITConfig"]
    assert len(config) > 4096
    assert refusal(await scaler.mint("R1")) == (409, "TaskAgentExistsException")
    runner = github.connect(config)
    assert refusal(await scaler.call("DELETE", f"{AGENTS}/1")) == (400, "TaskAgentJobStillRunningException")
    assert (await scaler.call("DELETE", scaler.set)).status == 400
    assert (github.connect(config).exit_code, github.reused) == (1, ["r1"])
    assert await runner.wait() == 0
    assert kinds(await scaler.events()) == ["JobStarted", "JobCompleted"]
    assert (job.runner, job.result, job.ended_at - job.started_at, other.state) == ("r1", "failed", 20, "queued")
    assert (github.runners(), github.minted, github.rest_calls) == ([], 1, 2)


@pytest.mark.parametrize(
    ("url", "api", "status"),
    [
        ("https://github.com", "https://api.github.com", 200),
        ("https://github.com", "https://github.com/api/v3", 404),
        ("https://x.ghe.com", "https://api.x.ghe.com", 200),
        ("https://ghes.test", "https://ghes.test/api/v3", 200),
        ("https://ghes.test", "https://ghes.test", 404),
    ],
)
@virtual
async def test_where_rest_is(url, api, status):
    assert (await send(GitHub(url), "GET", f"{api}/orgs/acme/actions/runners", f"Bearer {PAT}")).status == status


@virtual
async def test_an_app_needs_timely_claims_and_reaches_only_its_account():
    github, api, now = GitHub(), "https://api.github.com", int(time.time())

    def signed(**claims):
        return "Bearer " + jwt.encode(
            {"iss": APP_CLIENT_ID, "iat": now - 60, "exp": now + 480} | claims, APP_PEM, "RS256"
        )

    for claims in {"iss": "other"}, {"iat": now + 1}, {"exp": now + 601}, {"exp": now}:
        assert (await send(github, "GET", f"{api}/orgs/acme/installation", signed(**claims))).status == 401
    number = (await send(github, "GET", f"{api}/orgs/acme/installation", signed())).json()["id"]
    token = (await send(github, "POST", f"{api}/app/installations/{number}/access_tokens", signed())).json()["token"]
    for scope, status in {"repos/acme/app": 201, "orgs/other": 403, "enterprises/acme": 403}.items():
        url = f"{api}/{scope}/actions/runners/registration-token"
        assert (await send(github, "POST", url, f"Bearer {token}")).status == status


@virtual
async def test_tokens_have_a_kind_a_scope_and_an_end():
    github = GitHub()
    one, two = await Autoscaler.start(github), await Autoscaler.start(github, "other")
    assert one.set == two.set
    for token in two.admin["token"], one.token, PAT:
        assert (await one.call("GET", one.set, token=token)).status == 401
    github.expire_tokens("queue")
    assert (await one.poll()).status == 401
    one.use(await one.call("PATCH", one.session))
    assert (await one.poll()).status == 202
    await asyncio.sleep(3600)
    assert (await one.call("GET", one.set)).status == 401


@pytest.mark.parametrize(("serve_lapsed", "status"), [(False, 401), (True, 200)])
@virtual
async def test_a_session_lapses_and_its_message_comes_again(serve_lapsed, status):
    github = GitHub(serve_lapsed=serve_lapsed)
    scaler = await Autoscaler.start(github)
    github.queue("acme", "linux")
    first, old = await scaler.poll(), vars(scaler).copy()
    await asyncio.sleep(69)
    assert await scaler.open() == 409
    await asyncio.sleep(2)
    assert await scaler.open() == 200
    assert (await scaler.poll()).body == first.body
    vars(scaler).update(old)
    assert (await scaler.poll()).status == status
    assert refusal(await scaler.call("PATCH", scaler.session)) == (400, "RunnerScaleSetSessionExpiredException")


@virtual
async def test_eviction_and_deletion_end_an_open_poll():
    github = GitHub()
    scaler, loop = await Autoscaler.start(github), asyncio.get_running_loop()
    loop.call_later(5, github.evict_session, "acme", "linux")
    assert (await scaler.poll()).status == 401
    assert refusal(await scaler.call("PATCH", scaler.session)) == (404, "RunnerAdminException")
    await scaler.open()
    job = github.queue("acme", "linux")
    await scaler.events()
    loop.call_later(5, github.delete_scale_set, "acme", "linux")
    assert refusal(await scaler.poll()) == (404, "RunnerScaleSetNotFoundException")
    assert (job.state, loop.time()) == ("queued", 10)
    assert kinds(await (await Autoscaler.start(github)).events()) == ["JobAssigned"]


@virtual
async def test_ghes_offers_jobs_until_they_are_acquired():
    github = GitHub(acquire=True, single_label=True, bom=True, lose_acquires=1)
    scaler, job = await Autoscaler.start(github), github.queue("acme", "linux")
    runner = await scaler.runner("r1")
    for won in [], [job.request_id]:
        assert (await scaler.poll()).body.startswith(codecs.BOM_UTF8)
        assert [event["runnerRequestId"] for event in await scaler.events()] == [job.request_id]
        assert job.state == "available"
        assert (await scaler.call("POST", f"{scaler.set}/acquirejobs", [job.request_id], scaler.token)).json()[
            "value"
        ] == won
        github.switches.lose_acquires = 0
    await runner.wait()
    assert (job.result, github.scale_set("acme", "linux").labels) == ("succeeded", ["linux"])


@pytest.mark.parametrize(("rematch", "assigned"), [(True, 2), (False, 0)])
@virtual
async def test_capacity_holds_jobs_back(rematch, assigned):
    github = GitHub(rematch_on_raise=rematch)
    scaler = await Autoscaler.start(github)
    for _ in range(3):
        github.queue("acme", "linux")
    assert await scaler.events(capacity=0) == []
    assert len(await scaler.events(capacity=2)) == assigned


@virtual
async def test_an_untaken_job_is_assigned_again_three_times():
    github = GitHub()
    scaler, job = await Autoscaler.start(github), github.queue("acme", "linux")
    await scaler.events()
    await asyncio.sleep(2000)
    github.cancel(job)
    assert kinds(await scaler.events()) == ["JobCompleted", "JobAssigned"] * 3 + ["JobCompleted"]
    assert scaler.statistics["totalAssignedJobs"] == 0


@virtual
async def test_a_job_lands_just_before_a_delete_and_its_runner_dies():
    github = GitHub(never_busy=True)
    scaler, job = await Autoscaler.start(github), github.queue("acme", "linux")
    await scaler.events()
    runner = await scaler.runner("r1", takes=False, finishes=False)
    github.faults.add("DELETE", "agents", before=runner.take)
    assert (await scaler.call("DELETE", f"{AGENTS}/1")).status == 400
    runner.die()
    await asyncio.sleep(599)
    listed = (await scaler.call("GET", f"{AGENTS}/1")).json()
    assert (job.state, listed["status"], listed["busy"]) == ("running", "offline", False)
    await asyncio.sleep(2)
    assert (job.result, job.lost, github.runners()) == ("failed", True, [])


@virtual
async def test_a_registration_can_vanish_unnoticed():
    github = GitHub()
    told, unaware = (github.connect(github.mint("acme", "linux", name)) for name in ("told", "unaware"))
    github.remove_runner("told")
    github.remove_runner("unaware", unnoticed=True)
    assert (told.exit_code, unaware.exit_code, github.queue("acme", "linux").state) == (0, None, "assigned")


@virtual
async def test_a_rate_limit_counts_the_impatient():
    github = GitHub()
    scaler = await Autoscaler.start(github)
    github.rate_limit(30)
    for pause, wait in (10, "30"), (20, "20"):
        assert (await scaler.mint("r1")).headers["retry-after"] == wait
        await asyncio.sleep(pause)
    assert ((await scaler.mint("r1")).status, github.impatient_calls) == (200, 1)


@virtual
async def test_odd_shapes_and_wrong_statistics():
    github = GitHub()
    scaler = await Autoscaler.start(github)
    github.queue("acme", "linux")
    github.switches.statistics = {"totalAssignedJobs": 0}
    github.switches.flip_key_case = github.switches.nulls = github.switches.no_time_zone = True
    message = (await scaler.poll()).json()
    (event,) = json.loads(message["Body"])
    assert (message["Statistics"]["TotalAssignedJobs"], event["QueueTime"]) == (0, None)
    assert event["ScaleSetAssignTime"] == "2027-01-15T08:00:00.000000123"


async def crowd(count, **switches):
    github = GitHub(**switches)
    scaler = await Autoscaler.start(github)
    github.faults.add(path="generatejitconfig", latency=1)
    jobs = [github.queue("acme", "linux", f"sleep {1 + number % 7}") for number in range(count)]
    await asyncio.gather(*(scaler.runner(f"r{number}") for number in range(count)))
    seen = []
    while events := await scaler.events(capacity=count):
        assert len(events) <= 50
        seen += [(event["messageType"], event["jobId"], event.get("runnerName")) for event in events]
    assert {job.result for job in jobs} == {"succeeded"}
    assert (len({job.runner for job in jobs}), github.peak_calls, github.runners()) == (count, count, [])
    return seen


@virtual
async def test_two_thousand_jobs_overflow_the_backlog():
    assert len(await crowd(2000)) < 3 * 2000


@virtual
async def test_a_seed_repeats_its_run():
    runs = []
    for seed in 1, 1, 2:
        random.seed(seed)
        runs.append(await crowd(20, lose_events=0.2, repeat_events=0.2, delay_events=10))
    assert runs[0] == runs[1] != runs[2]
