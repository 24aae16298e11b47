"""The same expectations of the real Nomad and Gitea and of those in memory, so that the simulation cannot drift."""

import asyncio
import contextlib
import json
from types import SimpleNamespace

import pytest

from lab import plain
from lab.gitea import play
from lab.memory import gitea as memory_gitea
from lab.memory.nomad import MemoryNomad
from lab.memory.process import ENV, Wire
from narc.config import Target
from narc.core.model import Phase
from narc.core.names import scale_set_key
from narc.forges.gitea.client import Client
from narc.http import ApiError
from narc.http.network import Network
from narc.nomad.client import Nomad
from narc.nomad.cluster import Cluster
from narc.nomad.lease import Lease
from narc.nomad.mirror import Mirror


async def until(condition):
    async with asyncio.timeout(60):
        while not (value := condition()):
            await asyncio.sleep(0.01)
    return value


@pytest.fixture
async def network():
    async with contextlib.aclosing(Network()) as network:
        yield network


@pytest.fixture(params=["real", "memory"])
async def a_nomad(request, nomad, network, name):
    """With three runner jobs: one that idles, one that exits with 3, and one that fits no node."""
    idles, fails, huge = jobs = [f"{name}-{kind}" for kind in ("idles", "fails", "huge")]
    if request.param == "real":
        plain.register_light(nomad, idles, never_online=True)
        plain.register_light(nomad, fails, exit_code=3)
        plain.register_light(nomad, huge, memory=10**6)
        client = Nomad(nomad.env(nomad.service_token(*jobs)), "narc", network)
        return client, jobs, lambda child: nomad.call("POST", f"/allocation/{child.allocation}/stop")

    async def machine(child):
        return await asyncio.sleep(0 if child["ParentID"] == fails else 1000, 3)

    memory = MemoryNomad(machine)
    for job in jobs:
        memory.register(job, size=10**6 if job == huge else 1)
    client = Nomad(ENV, "narc", Wire(memory.faults, memory))
    return client, jobs, lambda child: memory.evict(memory.live(child.id)[0])


async def test_nomad(a_nomad, name):
    client, (idles, fails, huge), evict = a_nomad
    mirror = Mirror(client, lambda key: None)
    cluster, owner = Cluster(client, mirror), scale_set_key("target", name)
    for job in idles, fails, huge:
        await mirror.follow_job(job)
    watch = asyncio.create_task(mirror.watch())
    await mirror.relist()
    assert [job.problem for job in mirror.runner_jobs.values()] == [None] * 3

    async def reaches(runner, *phases):
        return await until(lambda: (child := mirror.children(owner)[runner]).phase in phases and child)

    for runner, job in ("a", idles), ("b", idles), ("c", fails), ("d", huge):
        await cluster.write_credential(job, runner, "github", "secret")
        assert await cluster.dispatch(job, runner, "target", name) == await cluster.dispatch(
            job, runner, "target", name
        )
    with pytest.raises(ApiError, match="403"):
        await client.call("read", "GET", f"var/nomad/jobs/{idles}/a")

    failed = (await reaches("c", Phase.OVER)).outcome
    assert (failed.failed, failed.code, failed.stopped) == (True, 3, False)
    a, b = await reaches("a", Phase.RUNNING), await reaches("b", Phase.RUNNING)
    assert a.dispatched >= mirror.runner_jobs[idles].changed
    evict(b)
    await until(lambda: mirror.children(owner)["b"].outcome.stopped)
    assert (await reaches("b", Phase.RUNNING)).allocation == b.allocation  # running again, on a replacement
    d = await reaches("d", Phase.UNPLACED)
    assert await cluster.why_unplaced(d) == "no node has the memory free"

    followed = mirror.children(owner)
    fresh = Mirror(client, lambda key: None)
    relisting = asyncio.create_task(fresh.watch())
    await fresh.relist()
    assert fresh.children(owner) == {runner: followed[runner] for runner in "abd"}
    assert fresh.variables == {"a": idles, "b": idles, "c": fails, "d": huge}

    for child in a, b, d:
        await cluster.stop(child)
        await cluster.stop(child)
        assert (await reaches(child.runner, Phase.OVER)).outcome.stopped
        await cluster.delete_credential(child.job, child.runner)
        await cluster.delete_credential(child.job, child.runner)
    await fresh.relist()
    assert {child.phase for child in fresh.children(owner).values()} == {Phase.OVER}
    assert fresh.variables == {"c": fails}
    watch.cancel()
    relisting.cancel()


async def test_nomads_lock(a_nomad, name):
    first, second = Lease(a_nomad[0], f"narc/{name}"), Lease(a_nomad[0], f"narc/{name}")
    assert [await first.acquire(), await first.acquire(), await second.acquire()] == [True, True, False]
    await first.release()
    assert [await second.acquire(), await first.acquire()] == [True, False]


@pytest.fixture(params=["real", "memory"])
async def a_gitea(request, gitea, network, name, tmp_path):
    (tmp_path / "token").write_text(gitea.token)
    settings = {"forge": "gitea", "auth": {"token_file": tmp_path / "token"}}
    settings["scaleset"] = [{"name": "x", "job": "x", "max": 1}]
    if request.param == "real":
        repo = gitea.add_repo(f"{name}/app")
        return SimpleNamespace(
            client=Client(Target(url=f"{gitea.url}/{name}", **settings), network, None),
            queue=lambda labels, count=1: gitea.queue(repo, labels, count=count)[0],
            fetch=lambda runner: play(json.dumps(runner | {"address": gitea.url})).fetch(),
            cancel=gitea.cancel,
        )
    memory = memory_gitea.MemoryGitea()
    return SimpleNamespace(
        client=Client(Target(url=f"{memory_gitea.URL}/acme", **settings), Wire(memory.faults, None), None),
        queue=lambda labels, count=1: [memory.queue(labels) for _ in range(count)].pop(),
        fetch=lambda runner: memory.fetch(memory.registered[int(runner["id"])]),
        cancel=memory.cancel,
    )


async def test_gitea(a_gitea):
    client = a_gitea.client

    async def jobs(status):
        rows, whole = await client.everything("jobs", status=status)
        assert whole
        return list(rows.values())

    a_gitea.queue(["linux", "BIG"], count=60)
    assert [row["labels"] for row in await jobs("queued")] == [["linux", "BIG"]] * 60
    page = await client.page("jobs", status="queued", page=2, limit=1000)
    assert (len(page.rows), page.total) == (10, 60)

    wanted = a_gitea.queue(["linux"])
    first, second = await client.register("first", ["linux", "big"]), await client.register("second", ["linux", "BIG"])
    listed, whole = await client.runners()
    assert (whole, listed["first"].online, listed["first"].labels) == (True, False, {"linux", "big"})
    assert [bool(a_gitea.fetch(first)) for _ in range(2)] == [True, False]
    assert [(row["runner_name"], row["labels"]) for row in await jobs("in_progress")] == [("first", ["linux"])]
    a_gitea.cancel(wanted)
    assert await client.runner(int(first["id"])) is None

    voice = {"x-runner-uuid": second["uuid"], "x-runner-token": second["token"]}
    assert not await client.disable_runner(int(second["id"]))
    await client.as_runner("Declare", {"labels": []}, voice)
    fenced = await client.runner(int(second["id"]))
    assert (fenced.online, fenced.labels, a_gitea.fetch(second)) == (True, set(), None)
    await client.as_runner("Declare", {"labels": ["linux", "BIG"]}, voice)
    assert a_gitea.fetch(second)
    assert [await client.delete_runner(int(second["id"])) for _ in range(2)] == [True, False]
    assert [row["runner_name"] for row in await jobs("in_progress")] == ["second"]
    with pytest.raises(ApiError, match="unregistered"):
        await client.as_runner("Declare", {"labels": []}, voice)
