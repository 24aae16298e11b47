"""One Gitea job: from queued to dispatched

The baseline models gongfoo's method on the same jobs: list every 5 s, and act on the second sighting, at no cost.
"""

import random
import threading
import time
from collections import defaultdict

from lab import gitea
from lab.bench.rig import cpu_percent, dispatch_times, mock_job, percentile
from lab.nomad import Nomad, cluster
from lab.process import wait_for
from lab.service import running, scale_set, target

SAMPLES, TICK = 30, 5
WORKFLOW = "on: workflow_dispatch\njobs: {test: {runs-on: LABEL, steps: [{run: 'true'}]}}\n"


def run() -> dict[str, float]:
    with cluster() as nomad, gitea.served() as forge:
        nomad.add_client()
        short, long = mock_job(nomad, "short"), mock_job(nomad, "long")
        with running(nomad, target(forge, "", *(scale_set(job, job, max=SAMPLES) for job in (short, long)))):
            sightings, done = defaultdict[int, list[float]](list), threading.Event()

            def tick() -> None:
                while not done.wait(TICK):
                    for job in forge.jobs("", "queued"):
                        sightings[job["id"]].append(time.time())

            threading.Thread(target=tick, daemon=True).start()
            queued, waits = _time_jobs(nomad, forge, short)
            wait_for(lambda: len(sightings[SAMPLES]) >= 2, "the baseline's last tick")
            done.set()
            baseline = [sightings[number][1] - start for number, start in enumerate(queued, 1)]

            crowded = forge.add_repo("acme/crowded")
            for _ in range(5):
                forge.queue(crowded, "theirs", count=200)
            _, crowded_waits = _time_jobs(nomad, forge, long)
            time.sleep(15)
            burden = cpu_percent(forge.daemon.process.pid, 65)
    return {
        "gitea.p50_s": percentile(waits, 50),
        "gitea.p95_s": percentile(waits, 95),
        "gitea.baseline_p50_s": percentile(baseline, 50),
        "gitea.speedup": percentile(baseline, 50) / percentile(waits, 50),
        "gitea.beside_1000.p50_s": percentile(crowded_waits, 50),
        "gitea.beside_1000.p95_s": percentile(crowded_waits, 95),
        "gitea.beside_1000.gitea_cpu_percent": burden,
    }


def _time_jobs(nomad: Nomad, forge: gitea.Gitea, job: str) -> tuple[list[float], list[float]]:
    """When each job was asked for, and how long from then until its runner was dispatched."""
    repo, queued = forge.add_repo(f"acme/{job}"), []
    for number in range(SAMPLES):
        forge.push(repo, f"{number}.yml", WORKFLOW.replace("LABEL", job))
    for number in range(SAMPLES):
        time.sleep(random.uniform(0.7, 1.7))
        queued.append(time.time())
        forge.call("POST", f"/repos/{repo}/actions/workflows/{number}.yml/dispatches", {"ref": "main"})
    return queued, [end - start for start, end in zip(queued, dispatch_times(nomad, job, SAMPLES), strict=True)]
