"""One GitHub job, 100 ms from the forge: from demand to dispatch

The baseline is the one round trip that minting a credential must take.
"""

import statistics
import time

import httpx

from lab.bench.rig import dispatch_times, distant_github, mock_job, percentile
from lab.service import running, scale_set, target

SAMPLES = 30


def run() -> dict[str, float]:
    with distant_github() as (nomad, hub), httpx.Client(trust_env=False) as http:
        job, queued, trips = mock_job(nomad), [], []
        with running(nomad, target(hub, "acme", scale_set("linux", job, max=SAMPLES))):
            for _ in range(SAMPLES):
                time.sleep(0.6)
                trips.append(http.get(f"{hub.url}/api/v3/rate_limit").elapsed.total_seconds())
                queued.append(hub.queue("acme", "linux").queued_at)
            waits = [end - start for start, end in zip(queued, dispatch_times(nomad, job, SAMPLES), strict=True)]
    p50, trip = percentile(waits, 50), statistics.median(trips)
    return {
        "github.p50_ms": p50 * 1000,
        "github.p95_ms": percentile(waits, 95) * 1000,
        "github.baseline_ms": trip * 1000,
        "github.overhead_ms": (p50 - trip) * 1000,
    }
