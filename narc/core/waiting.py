"""Says in a sentence why a scale set's jobs wait."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum, auto

from narc.core.model import Phase, Policy, State
from narc.core.planner import FAILURES_BEFORE_PROBING, SETTLE, SUPPLY, count
from narc.core.runners import Runner
from narc.core.trend import Trend


class Cause(StrEnum):
    NOMAD_UNREACHABLE = auto()
    FORGE_UNREACHABLE = auto()
    BAD_RUNNER_JOB = auto()
    DRAINED = auto()
    BACKING_OFF = auto()
    NO_NODE = auto()
    BUILDING_IMAGE = auto()
    AT_MAX = auto()
    NOT_HANDED_OUT = auto()
    SCALE_UP_DELAY = auto()
    STARTING = auto()


@dataclass(frozen=True, slots=True)
class Why:
    cause: Cause
    sentence: str


def explain(policy: Policy, runners: Sequence[Runner], trend: Trend, unplaced: str, now: float) -> Why | None:
    """What holds up a scale set that is in touch with its forge and Nomad. `unplaced` is Nomad's own account."""
    waiting = len(trend.waits)
    backoff = trend.pause(now)
    preparing = {r.child.node for r in runners if r.child and r.phase is Phase.PREPARING and now - r.since >= SETTLE}
    busy = count(runners, State.BUSY)

    if policy.max == 0:
        return Why(Cause.DRAINED, "max is 0, so no runner is launched")
    if backoff:
        pause = f"launches are backing off for {math.ceil(backoff.until - now)} s"
        return Why(Cause.BACKING_OFF, f"{pause} after this failure: {backoff.cause}")
    if trend.boots.failures >= FAILURES_BEFORE_PROBING:
        return Why(Cause.BACKING_OFF, f"launches go one at a time after this failure: {trend.boots.cause}")
    if unplaced and count(runners, State.PENDING):
        return Why(Cause.NO_NODE, f"Nomad cannot place a runner: {unplaced}")
    if preparing:
        return Why(Cause.BUILDING_IMAGE, f"the image is being built or fetched on {', '.join(sorted(preparing))}")
    # GitHub keeps to itself the jobs beyond max, so a full set may have jobs waiting that narc cannot count.
    if busy >= policy.max or (len(runners) >= policy.max and waiting > count(runners, *SUPPLY)):
        return Why(Cause.AT_MAX, f"the scale set is at max = {policy.max}; further jobs wait for a runner to finish")
    if not waiting:
        return None
    if trend.stalls or any(r.state is State.IDLE and now - max(r.since, trend.waits[0]) > 5 * SETTLE for r in runners):
        return Why(Cause.NOT_HANDED_OUT, "the forge counts jobs as waiting but gives none to the idle runners")
    if trend.lasting(policy.scale_up_delay, now) < waiting:
        return Why(Cause.SCALE_UP_DELAY, f"demand has not yet lasted scale_up_delay = {policy.scale_up_delay:g} s")
    return Why(Cause.STARTING, "runners are starting")
