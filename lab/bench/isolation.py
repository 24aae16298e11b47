"""One job in a quiet scale set, alone and during another's 500-job burst: from demand to dispatch"""

import statistics
import time

from lab.bench.rig import dispatch_times, distant_github, mock_job
from lab.service import running, scale_set, target

BURST, SAMPLES = 500, 5


def run() -> dict[str, float]:
    with distant_github() as (nomad, hub):
        quiet, busy = mock_job(nomad, "quiet"), mock_job(nomad, "busy")
        with running(nomad, target(hub, "acme", scale_set(quiet, quiet), scale_set(busy, busy, max=BURST))):
            queued = []
            for number in range(2 * SAMPLES):
                if number == SAMPLES:
                    time.sleep(1)
                    hub.call(lambda: [hub.queue("acme", busy) for _ in range(BURST)])
                time.sleep(0.45)
                queued.append(hub.queue("acme", quiet).queued_at)
            burst_ended = dispatch_times(nomad, busy, BURST)[-1]
            waits = [end - start for start, end in zip(queued, dispatch_times(nomad, quiet, 2 * SAMPLES), strict=True)]
    alone = statistics.median(waits[:SAMPLES])
    during = [wait for wait, start in zip(waits[SAMPLES:], queued[SAMPLES:], strict=True) if start < burst_ended]
    return {
        "isolation.alone_ms": alone * 1000,
        "isolation.during_p50_ms": statistics.median(during) * 1000,
        "isolation.during_worst_ms": max(during) * 1000,
        "isolation.slower_by_ms": (statistics.median(during) - alone) * 1000,
    }
