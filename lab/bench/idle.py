"""An idle service with a GitHub target and a Gitea target

The hour of REST calls is the same code on the simulation's clock.
"""

import asyncio
import time

from lab import gitea
from lab.bench.rig import cpu_percent, distant_github, memory_mb, mock_job
from lab.memory.world import World, simulate
from lab.service import running, scale_set, target


def run() -> dict[str, float]:
    with distant_github() as (nomad, hub), gitea.served() as forge:
        linux = scale_set("linux", mock_job(nomad))
        with running(nomad, target(hub, "acme", linux), target(forge, "", linux)) as narc:
            time.sleep(2)
            figures = {"idle.cpu_percent": cpu_percent(narc.daemon.process.pid, 60), "idle.memory_mb": memory_mb(narc)}
    return figures | {"idle.rest_calls_per_hour": simulate(_an_hour).github.rest_calls}


async def _an_hour(world: World) -> None:
    await world.start(world.target("github"))
    await asyncio.sleep(3600)
