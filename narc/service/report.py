"""What a replica tells of itself: the body of /status, and the source of /healthz and the gauges.

It holds no secret and no job's name.
"""

from typing import Literal, TypedDict

from narc import __version__
from narc.core import planner
from narc.core.model import State
from narc.core.waiting import Cause, Why, explain
from narc.service.leader import Leader
from narc.service.replica import Replica
from narc.service.scaler import Scaler


class RunnerReport(TypedDict):
    name: str
    state: State
    age: float
    node: str
    allocation: str


class ScaleSetReport(TypedDict):
    target: str
    name: str
    job: str
    max: int
    warm: int
    wanted: int
    waiting: int | None
    running: int
    waited: float  # for how long jobs have waited with none starting
    leaving: bool
    trouble: str | None
    notice: str | None
    cause: Cause | None
    why: str | None
    runners: list[RunnerReport]


class Report(TypedDict):
    version: str
    role: Literal["leader", "standby"]
    config_error: str | None
    troubles: dict[str, str]  # by scale set; empty while healthy
    unmatched: dict[str, list[list[str]]]  # by target: the labels of jobs that no scale set takes
    scalesets: list[ScaleSetReport]


def report(replica: Replica, now: float) -> Report:
    leader = replica.leader
    scalers = list(leader.scalers.values()) if leader else []
    scale_sets = [_scale_set(leader, scaler, now) for scaler in scalers if leader]
    if scale_sets:
        troubles = {f"{s['target']} {s['name']}": s["trouble"] for s in scale_sets if not s["leaving"]}
    else:
        trouble = (leader or replica.lease).link.trouble
        troubles = {f"{target.url} {s.name}": trouble for target in replica.config.target for s in target.scaleset}
    return Report(
        version=__version__,
        role="leader" if leader else "standby",
        config_error=replica.config_error,
        troubles={name: trouble for name, trouble in troubles.items() if trouble},
        unmatched={scaler.identity.target: list(map(list, scaler.forge.unmatched)) for scaler in scalers},
        scalesets=scale_sets,
    )


def _scale_set(leader: Leader, scaler: Scaler, now: float) -> ScaleSetReport:
    policy, forge = scaler.policy(now), scaler.queue.view()
    runners = list(filter(planner.holds_a_slot, scaler.runners.values()))
    troubles = {
        Cause.NOMAD_UNREACHABLE: leader.mirror.link.trouble or leader.link.trouble,
        Cause.FORGE_UNREACHABLE: scaler.queue.trouble,
        Cause.BAD_RUNNER_JOB: leader.mirror.runner_jobs[policy.job].problem,
    }
    trouble = next((Why(cause, sentence) for cause, sentence in troubles.items() if sentence), None)
    why = trouble or explain(policy, runners, scaler.trend, scaler.unplaced, now)
    return ScaleSetReport(
        target=scaler.identity.target,
        name=scaler.identity.name,
        job=policy.job,
        max=policy.max,
        warm=policy.warm,
        wanted=planner.target(policy, runners, len(scaler.trend.waits)),
        waiting=forge.waiting,
        running=forge.running,
        waited=round(scaler.trend.waited(now), 1),
        leaving=scaler.leaving,
        trouble=trouble.sentence if trouble else None,
        notice=scaler.queue.notice,
        cause=why.cause if why else None,
        why=why.sentence if why else None,
        runners=[
            RunnerReport(
                name=runner.name,
                state=runner.state,
                age=round(max(0, now - (runner.child.dispatched if runner.child else runner.since)), 1),
                node=runner.child.node if runner.child else "",
                allocation=runner.child.allocation if runner.child else "",
            )
            for runner in runners
        ],
    )
