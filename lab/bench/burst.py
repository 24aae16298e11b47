"""200 GitHub jobs at once, 100 ms from the forge: until all are dispatched

The baseline models the Go narc's method: the same three calls, through narc's own clients, one launch at a time.
"""

import asyncio
import contextlib
import statistics
import time

from lab.bench.rig import dispatch_times, distant_github, mock_job
from lab.process import scratch
from lab.service import running, scale_set, target, write_config
from narc.config import load
from narc.forges.github.client import Client
from narc.http.network import Network
from narc.nomad.client import Nomad
from narc.nomad.cluster import Cluster
from narc.nomad.mirror import Mirror

JOBS = 200


def run() -> dict[str, float]:
    narc, baseline = statistics.median(_narc() for _ in range(3)), asyncio.run(_one_at_a_time())
    return {"burst.narc_s": narc, "burst.baseline_s": baseline, "burst.speedup": baseline / narc}


def _narc() -> float:
    with distant_github() as (nomad, hub):
        job = mock_job(nomad)
        with running(nomad, target(hub, "acme", scale_set("linux", job, max=JOBS))):
            time.sleep(1)
            jobs = hub.call(lambda: [hub.queue("acme", "linux") for _ in range(JOBS)])
            return dispatch_times(nomad, job, JOBS)[-1] - jobs[0].queued_at


async def _one_at_a_time() -> float:
    with distant_github() as (nomad, hub), scratch() as folder:
        job, set_id = mock_job(nomad), hub.add_scale_set("acme", "linux").id
        (settings,) = load(write_config(folder, [target(hub, "acme", scale_set("linux", job))])).target
        async with contextlib.aclosing(Network()) as network:
            client, api = Client(settings, network, None), Nomad(nomad.env(), "narc", network)
            cluster = Cluster(api, Mirror(api, lambda key: None))
            await cluster.mirror.follow_job(job)
            await client.runners()  # signs in
            began = time.time()
            for name in (f"runner-{number}" for number in range(JOBS)):
                await cluster.write_credential(
                    job, name, "github", (await client.mint(set_id, name)).encoded_jit_config
                )
                await cluster.dispatch(job, name, settings.url, "linux")
            return time.time() - began
