"""A full scale set, 100 ms from the forge: from an allocation's end until it is reaped and its slot refilled

An allocation has ended when the servers hear so. The node tells them in batches, so the task's own exit is timed too.
"""

import random
from datetime import datetime

from lab import plain
from lab.bench.rig import dispatch_times, distant_github, percentile
from lab.process import wait_for
from lab.service import running, scale_set, target

SAMPLES = 30


def run() -> dict[str, float]:
    with distant_github() as (nomad, hub):
        job = plain.register_light(nomad, logs=False)
        with running(nomad, target(hub, "acme", scale_set("linux", job, max=1))) as narc:
            for _ in range(SAMPLES + 1):
                hub.queue("acme", "linux", f"sleep {random.uniform(0.3, 1.3):.3f}")
            wait_for(lambda: len(narc.log("runner ended")) > SAMPLES, "the jobs", 300, every=1)
            reaped = [datetime.fromisoformat(entry["timestamp"]).timestamp() for entry in narc.log("runner ended")]
        done = list(map(max, reaped, dispatch_times(nomad, job, SAMPLES + 1)[1:]))
        allocations = sorted(nomad.call("GET", "/allocations"), key=lambda each: each["CreateTime"])[:SAMPLES]
    ended = [each["ModifyTime"] / 1e9 for each in allocations]
    exited = [datetime.fromisoformat(each["TaskStates"]["runner"]["FinishedAt"]).timestamp() for each in allocations]
    return {
        f"refill.{name}p{percent}_s": percentile([b - a for a, b in zip(starts, done, strict=True)], percent)
        for name, starts in (("", ended), ("from_exit.", exited))
        for percent in (50, 95)
    }
