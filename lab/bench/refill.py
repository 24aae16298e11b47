"""A full scale set, 100 ms from the forge: from an allocation's end until its slot is refilled"""

from lab import plain
from lab.bench.rig import dispatch_times, distant_github, percentile
from lab.process import wait_for
from lab.service import leftovers, running, scale_set, target

SAMPLES = 30


def run() -> dict[str, float]:
    with distant_github() as (nomad, hub):
        job = plain.register_light(nomad, logs=False)
        with running(nomad, target(hub, "acme", scale_set("linux", job, max=1))):
            jobs = [hub.queue("acme", "linux", "sleep 0.3") for _ in range(SAMPLES + 1)]
            wait_for(lambda: jobs[-1].result and not leftovers(nomad, job), "the jobs", 300, every=0.5)
        allocations = nomad.call("GET", "/allocations")
        events = (event for each in allocations for event in each["TaskStates"]["runner"]["Events"])
        ends = sorted(event["Time"] / 1e9 for event in events if event["Type"] == "Terminated")
        waits = [start - end for end, start in zip(ends, dispatch_times(nomad, job, SAMPLES + 1)[1:], strict=False)]
    return {"refill.p50_s": percentile(waits, 50), "refill.p95_s": percentile(waits, 95)}
