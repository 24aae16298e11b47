"""Decides what to do about a scale set's runners."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from narc.core.model import ForgeView, Phase, Policy, Reason, State
from narc.core.runners import Runner
from narc.core.trend import Trend

LAUNCHES_AT_ONCE = 40  # below a target's bound on calls, so that a burst leaves room for other scale sets
SETTLE = 3.0  # seconds for the forge's counts and its runners' states, which arrive apart, to agree
FAILURES_BEFORE_PROBING = 3  # after this many in a row, one runner at a time tests whether the fault is over
_PROVEN_AFTER, _STUCK_AFTER = 10, 30
_FAILURES = {
    Reason.FAILED_TO_START: "it exited without taking a job",
    Reason.START_TIMEOUT: "it was not online in time",
    Reason.OOM_KILLED: "it ran out of memory",
    Reason.MISLABELLED: "it lacked the scale set's labels; the runner's own configuration must not set any",
}

SUPPLY = (State.PENDING, State.STARTING, State.IDLE)


@dataclass(frozen=True, slots=True)
class Launch:
    """Mint a credential, write it and dispatch."""


@dataclass(frozen=True, slots=True)
class Retire:
    """Deregister the runner, unless the forge says that it has a job."""

    runner: str
    reason: Reason


@dataclass(frozen=True, slots=True)
class Stop:
    """Scale the child job to 0."""

    runner: str
    reason: Reason


@dataclass(frozen=True, slots=True)
class Reap:
    """Delete the variable and any registration left."""

    runner: str


Action = Launch | Retire | Stop | Reap


def plan(policy: Policy, runners: Sequence[Runner], forge: ForgeView, trend: Trend, now: float) -> list[Action]:
    actions: list[Action] = []
    supply = []
    for runner in runners:
        if action := _fate(policy, runner, forge, trend, now):
            actions.append(action)
        elif runner.state in SUPPLY:
            supply.append(runner)
    if forge.waiting is not None:
        if forge.complete:
            actions += _trim(policy, runners, supply, forge.waiting, trend, now)
        actions += [Launch()] * _shortfall(policy, runners, trend, now)
    return actions


def follow(trend: Trend, policy: Policy, runners: Sequence[Runner], forge: ForgeView, now: float) -> Trend:
    """The trend, brought up to date with what this pass has seen."""
    if forge.waiting is not None:
        trend = trend.after_seeing(forge.waiting, surplus=excess(policy, runners, forge.waiting) > 0, now=now)
    # A quick job starts and ends between two polls. Its runner is then gone while the job still counts as waiting.
    gone = {(r.name, r.since) for r in runners if r.state is State.ENDING and not r.job and not r.verdict}
    trend = replace(trend, vanished=frozenset(each for each in trend.vanished | gone if each[1] > forge.counted))
    # Coming online proves little: GitHub refuses an old runner only after that.
    idle = (runner.since for runner in runners if runner.state is State.IDLE and now - runner.since >= _PROVEN_AFTER)
    last_start = max([trend.last_start, *(runner.job.started for runner in runners if runner.job)])
    recovered = max([last_start, *idle]) > trend.boots.failed
    return replace(trend, last_start=last_start, boots=trend.boots.after_success() if recovered else trend.boots)


def after_ending(trend: Trend, runner: Runner, reason: Reason, now: float) -> Trend:
    if reason is Reason.COMPLETED:
        return replace(trend, boots=trend.boots.after_success())
    if runner.job or not runner.child or reason not in _FAILURES:
        return trend
    child = runner.child
    detail = child.outcome.detail if reason is Reason.FAILED_TO_START else ""
    cause = f"{runner.name} on {child.node}: {detail or _FAILURES[reason]}"
    return replace(trend, boots=trend.boots.after_failure(cause, launched=child.dispatched, now=now))


def is_stuck(policy: Policy, runners: Sequence[Runner], trend: Trend, now: float) -> bool:
    """Whether its jobs should look elsewhere too: its launches keep failing, or its runners find no node."""
    backoff, unplaced = trend.pause(now), longest_unplaced(runners, now)
    if unplaced and now - unplaced.since >= _STUCK_AFTER and trend.lasting(_STUCK_AFTER, now):
        return True
    return policy.job_changed is None or bool(backoff and backoff.failures >= FAILURES_BEFORE_PROBING)


def is_booting(runners: Sequence[Runner]) -> bool:
    return any(runner.state is State.STARTING and runner.phase is Phase.RUNNING for runner in runners)


def longest_unplaced(runners: Sequence[Runner], now: float) -> Runner | None:
    stuck = (r for r in runners if r.child and r.state is State.PENDING and now - r.since >= 1)
    return min(stuck, key=lambda runner: runner.since, default=None)


def target(policy: Policy, runners: Sequence[Runner], waiting: int) -> int:
    """How many runners the scale set should have.

    Running jobs are counted by their runners, not by the forge, which still counts a job whose runner has died.
    """
    return min(policy.max, waiting + count(runners, State.BUSY) + policy.warm)


def excess(policy: Policy, runners: Sequence[Runner], waiting: int) -> int:
    return count(runners, State.BUSY, *SUPPLY) - target(policy, runners, waiting)


def holds_a_slot(runner: Runner) -> bool:
    """One that ended with no job keeps its slot until it is reaped, which tells whether launches must back off."""
    return runner.phase is not Phase.OVER or not runner.job


def count(runners: Sequence[Runner], *states: State) -> int:
    return sum(runner.state in states for runner in runners)


def _fate(policy: Policy, runner: Runner, forge: ForgeView, trend: Trend, now: float) -> Action | None:
    """What must happen to this runner, however many others there are."""
    if runner.phase is Phase.OVER:
        return Reap(runner.name)
    if runner.child is None or runner.phase is Phase.STOPPING:
        return None
    if runner.verdict or runner.phase is Phase.EVICTED:
        return Stop(runner.name, runner.verdict or Reason.EVICTED)
    if runner.job and runner.state is State.BUSY:
        return Stop(runner.name, Reason.MAX_DURATION) if now - runner.job.started >= policy.max_duration else None
    reason = _unfit(policy, runner, trend, now) if forge.complete else None
    return Retire(runner.name, reason) if reason else None


def _unfit(policy: Policy, runner: Runner, trend: Trend, now: float) -> Reason | None:
    age = now - runner.since
    if runner.child and runner.child.disconnected:
        return Reason.NODE_LOST
    if runner.state is State.ENDING:
        has_run = runner.was_online or runner.phase is Phase.RUNNING
        if age >= (policy.end_timeout if has_run else SETTLE):
            return Reason.LINGERED if runner.job else Reason.DEREGISTERED
        return None
    if runner.state is State.STARTING:
        limit = policy.start_timeout if runner.phase is Phase.RUNNING else policy.prepare_timeout
        return Reason.START_TIMEOUT if age >= limit else None
    if reason := _outdated(policy, runner):
        return reason
    beside_a_job = min(age, now - trend.waits[0]) if trend.waits else 0
    if runner.state is State.IDLE and beside_a_job >= trend.patience(policy.stall_timeout):
        return Reason.STALLED
    return None


def _outdated(policy: Policy, runner: Runner) -> Reason | None:
    if runner.child is None or policy.job_changed is None:
        return None
    if runner.child.job != policy.job or runner.child.dispatched < policy.job_changed:
        return Reason.OUTDATED
    labels = runner.registration.labels if runner.registration else None
    if labels is None or labels >= policy.labels:
        return None
    return Reason.MISLABELLED if labels else Reason.SURPLUS  # with none, an earlier pass has begun to retire it


def _trim(
    policy: Policy, runners: Sequence[Runner], supply: Sequence[Runner], waiting: int, trend: Trend, now: float
) -> Iterator[Retire]:
    """Retire what is not needed, least useful first: unplaced, then booting, then longest idle."""
    busy = count(runners, State.BUSY)
    over_max = busy + len(supply) - policy.max
    surplus = busy + len(supply) - target(policy, runners, waiting)
    settled = trend.surplus_since is not None and now - trend.surplus_since >= SETTLE
    for runner in sorted(supply, key=lambda runner: (SUPPLY.index(runner.state), runner.since)):
        if surplus <= 0:
            return
        if runner.child is None:
            continue
        unused = runner.state is State.IDLE or runner.phase is Phase.PREPARING
        if over_max > 0 or (settled and runner.state is State.PENDING):
            yield Retire(runner.name, Reason.SURPLUS)
        elif unused and now - runner.since >= policy.idle_timeout:
            if settled:
                yield Retire(runner.name, Reason.IDLE_TIMEOUT)
        elif runner.state is not State.PENDING:
            continue
        over_max, surplus = over_max - 1, surplus - 1


def _shortfall(policy: Policy, runners: Sequence[Runner], trend: Trend, now: float) -> int:
    if policy.job_changed is None or trend.pause(now):
        return 0
    in_flight = sum(runner.child is None for runner in runners)
    bounds = [
        -excess(policy, runners, max(0, trend.lasting(policy.scale_up_delay, now) - len(trend.vanished))),
        policy.max - sum(map(holds_a_slot, runners)),
        (1 if trend.calls.failures >= FAILURES_BEFORE_PROBING else LAUNCHES_AT_ONCE) - in_flight,
    ]
    if trend.boots.failures >= FAILURES_BEFORE_PROBING:
        bounds.append(1 - sum(not runner.was_online for runner in runners))
    return max(0, min(bounds))
