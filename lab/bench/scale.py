"""200 and 2,000 live runners in 50 scale sets: what they cost, and adopting them

The runners are unplaced, as the machine cannot hold them. Two targets share them, for GitHub's limit on registrations.
"""

import time

from lab.bench.rig import cpu_percent, distant_github, memory_mb, mock_job
from lab.process import wait_for
from lab.service import running, scale_set, target

SETS = 50


def run() -> dict[str, float]:
    return {f"scale.{count}.{name}": value for count in (200, 2000) for name, value in _measure(count).items()}


def _measure(count: int) -> dict[str, float]:
    with distant_github(client=False) as (nomad, hub):
        job = mock_job(nomad)
        sets = [scale_set(f"set{number}", job, warm=count // SETS, max=100) for number in range(SETS // 2)]
        with running(nomad, target(hub, "one", *sets), target(hub, "two", *sets)) as narc:
            wait_for(lambda: len(narc.log("runner launched")) == count, "the runners", 300, every=1)
            time.sleep(5)
            cpu, memory = cpu_percent(narc.daemon.process.pid, 40), memory_mb(narc)
            narc.daemon.stop()
            began = time.time()
            narc.daemon.start()
            wait_for(lambda: narc.leads() and len(narc.runners()) == count, "adoption", every=0.2)
            adoption = time.time() - began
            return {"cpu_percent": cpu, "memory_mb": memory, "adoption_s": adoption, "relaunched": hub.minted - count}
