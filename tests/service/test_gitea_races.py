"""Retiring against fetching, on a real Gitea, which deletes a busy runner without refusing."""

import asyncio
import contextlib

from lab.gitea import play
from lab.gitea_runner import RunnerError
from lab.service import scale_set, target, write_config
from narc.config import load
from narc.forges import open_forge
from narc.http.network import Network
from narc.operator.probe import UnsavedNotes

RACES = 60


async def test_no_job_is_stranded(gitea, repo, name, tmp_path):
    (settings,) = load(write_config(tmp_path, [target(gitea, name, scale_set(name, "unused"))])).target
    gitea.queue(repo, name, count=RACES)
    async with contextlib.aclosing(Network()) as network:
        queue = open_forge(settings, network).queue(settings.scaleset[0], UnsavedNotes(), lambda: None)

        def fetch(runner):
            with contextlib.suppress(RunnerError):
                return runner.fetch()

        async def race(number):
            await asyncio.sleep(number * 0.1)
            runner = play(await queue.mint(f"racer-{number}"))
            await asyncio.to_thread(runner.declare)

            async def fetch_soon():
                # Around the fence, which comes at once, or around the deletion 5 s later.
                await asyncio.sleep(number % 10 * 0.002 + (4.99 if number % 3 == 0 else 0))
                return await asyncio.to_thread(fetch, runner)

            async def retire_soon():
                await asyncio.sleep(0.008)
                return await queue.retire(f"racer-{number}")

            return await asyncio.gather(fetch_soon(), retire_soon())

        results = await asyncio.gather(*map(race, range(RACES)))

    assert not [task for task, retired in results if task and retired]
    assert {(bool(task), retired) for task, retired in results} >= {(True, False), (False, True)}
    registered = {runner["id"] for runner in gitea.runners(name)}
    assert {job["runner_id"] for job in gitea.jobs(name, "in_progress")} <= registered
