"""Joins Nomad's view of each runner with the forge's, and gives it one state.

Every timer starts when this process first sees the condition. A restart can so delay a timeout, but neither a restart
nor another machine's clock can bring one forward.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from narc.core.model import Child, Job, Phase, Reason, Registration, Snapshot, State


@dataclass(frozen=True, slots=True, kw_only=True)
class Runner:
    name: str
    state: State
    since: float  # when it entered this state; while starting, when its main task started
    child: Child | None = None  # None until the dispatch is known
    registration: Registration | None = None
    job: Job | None = None
    verdict: Reason | None = None
    was_online: bool = False
    adopted: bool = False  # first seen in mid-life, so its timings are unknown

    @property
    def phase(self) -> Phase:
        return self.child.phase if self.child else Phase.UNPLACED


def track(before: Mapping[str, Runner], seen: Snapshot, now: float) -> dict[str, Runner]:
    """The scale set's runners now, given what they were at the last pass."""
    names = [*seen.children, *sorted(seen.launching - seen.children.keys())]
    return {name: _track(name, before.get(name), seen, now) for name in names}


def _track(name: str, before: Runner | None, seen: Snapshot, now: float) -> Runner:
    child, registration = seen.children.get(name), seen.forge.registrations.get(name)
    phase = child.phase if child else Phase.UNPLACED
    job = _job(before, seen.forge.jobs.get(name), now)
    verdict = seen.verdicts.get(name)
    deregistered = seen.forge.complete and not registration and name not in seen.launching
    online = bool(registration and registration.online)

    if phase in (Phase.EVICTED, Phase.STOPPING, Phase.OVER) or verdict:
        state = State.ENDING
    elif job:
        state = State.ENDING if job.over else State.BUSY
    elif deregistered or name in seen.retiring:
        state = State.ENDING
    elif online and phase is not Phase.UNPLACED:
        state = State.IDLE
    else:
        state = State.PENDING if phase is Phase.UNPLACED else State.STARTING

    unchanged = before and before.state is state and (state is not State.STARTING or before.phase is phase)
    return Runner(
        name=name,
        state=state,
        since=before.since if before and unchanged else now,
        child=child,
        registration=registration,
        job=job,
        verdict=verdict,
        was_online=online or bool(job) or bool(before and before.was_online),
        adopted=before.adopted if before else name not in seen.launching,
    )


def _job(before: Runner | None, told: Job | None, now: float) -> Job | None:
    known = before.job if before else None
    if not told:
        # A runner is single-use: once it has had a job, it is never supply again.
        return known and replace(known, over=True)
    if known and known.id == told.id:
        return known if known.over == told.over else replace(known, over=told.over)
    return replace(told, started=now)


def ending(runner: Runner, *, left_registered: bool) -> Reason:
    """Why a runner ended. One that finishes its job is deregistered by the forge, which `left_registered` tests."""
    outcome = runner.child.outcome if runner.child else None
    if outcome is None:
        return Reason.FAILED_TO_START
    if outcome.oom:
        return Reason.OOM_KILLED
    if outcome.lost:
        return Reason.NODE_LOST
    if runner.verdict:
        return runner.verdict
    if outcome.stopped:
        return Reason.EVICTED
    if not left_registered and (not outcome.failed or (runner.job and runner.job.over)):
        return Reason.COMPLETED
    return Reason.DIED if runner.job else Reason.FAILED_TO_START
