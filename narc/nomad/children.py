"""Reads a child's phase and outcome from its allocations."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from narc.core.model import Child, Outcome, Phase
from narc.core.names import scale_set_key
from narc.exits import MEANING
from narc.nomad.runner_job import RunnerJob


@dataclass(frozen=True, slots=True, kw_only=True)
class Allocation:
    id: str
    node: str
    created: int
    index: int
    live: bool
    wanted: bool
    disconnected: bool
    unstarted: frozenset[str] | None  # its tasks that have not started; None before the node has reported any
    outcome: Outcome


def read_allocation(raw: Mapping[str, Any]) -> Allocation:
    tasks = raw.get("TaskStates") or {}
    status, wanted = raw["ClientStatus"], raw["DesiredStatus"] == "run"
    # On a disconnected node, an allocation that has been stopped stays unknown until the node returns, if it ever does.
    status = "lost" if status == "unknown" and not wanted else status
    live = status not in ("complete", "failed", "lost")
    return Allocation(
        id=raw["ID"],
        node=raw["NodeName"],
        created=raw["CreateIndex"],
        index=raw["ModifyIndex"],
        live=live,
        wanted=wanted and status != "lost",
        disconnected=status == "unknown",
        unstarted=frozenset(name for name, task in tasks.items() if task["State"] == "pending") if tasks else None,
        outcome=Outcome() if live else _outcome(status, wanted, tasks),
    )


def _outcome(status: str, wanted: bool, tasks: Mapping[str, Any]) -> Outcome:
    events = [event for task in tasks.values() if task.get("Failed") for event in task.get("Events") or []]
    exits = [event for event in events if event["Type"] == "Terminated"]
    code = exits[0].get("ExitCode") if exits else None if events else 0
    faults = [event for event in events if "Fail" in event["Type"] or event.get("FailsTask")]
    signalled = any(event["Type"] == "Signaling" for event in events)
    said = next((event.get("DisplayMessage", "") for event in exits + faults), "")
    return Outcome(
        code=code if wanted else None,
        failed=status != "complete",
        oom=any((event.get("Details") or {}).get("oom_killed") == "true" for event in exits),
        killed=wanted and not signalled and any(event.get("Signal") == 9 for event in exits),
        lost=status == "lost",
        stopped=not wanted,
        detail=MEANING.get(code or 0) or said[:300],
    )


@dataclass(slots=True, kw_only=True)
class Dispatch:
    """All that is known of one child job."""

    id: str
    job: str
    runner: str
    owner: str  # the key of its scale set
    submitted: float
    changed: float = 0
    stopped: bool = False
    allocations: dict[str, Allocation] = field(default_factory=dict)

    def learn(self, allocation: Allocation) -> None:
        known = self.allocations.get(allocation.id)
        if known is None or known.index <= allocation.index:
            self.allocations[allocation.id] = allocation

    def child(self, job: RunnerJob) -> Child:
        first = min(self.allocations.values(), key=lambda allocation: allocation.created, default=None)
        outcome = first.outcome if first else Outcome(stopped=True)
        if outcome.killed and job.is_qemu:
            # Nomad's qemu driver never sets oom_killed, so the signal is all there is to go by.
            outcome = replace(outcome, oom=True, detail="QEMU got SIGKILL, as from the node's OOM killer")
        return Child(
            id=self.id,
            job=self.job,
            runner=self.runner,
            dispatched=self.submitted,
            phase=self._phase(job.side_tasks),
            allocation=first.id if first else "",
            node=first.node if first else "",
            disconnected=bool(first and first.disconnected),
            outcome=outcome,
        )

    def _phase(self, side_tasks: frozenset[str]) -> Phase:
        allocations = self.allocations.values()
        live = [each for each in allocations if each.live]
        # A job that is scaled to 0 is dead at once, while its allocation may run on until kill_timeout.
        if self.stopped:
            return Phase.STOPPING if live else Phase.OVER
        if not allocations:
            return Phase.UNPLACED
        if any(each.wanted and each.unstarted is not None and each.unstarted <= side_tasks for each in live):
            return Phase.RUNNING
        # Nomad replaces a stopped or lost allocation whatever the job's reschedule block says.
        if not all(each.wanted for each in allocations):
            return Phase.EVICTED
        return Phase.PREPARING if live else Phase.OVER


def read_dispatch(job: Mapping[str, Any]) -> Dispatch | None:
    """A runner's child job, from a listing or in full. None for any other job."""
    meta = job.get("Meta") or {}
    if not (job.get("ParentID") and meta.get("runner_name") and meta.get("narc_target") and meta.get("narc_scaleset")):
        return None
    scaled_to_zero = "TaskGroups" in job and not any(group["Count"] for group in job["TaskGroups"])
    return Dispatch(
        id=job["ID"],
        job=job["ParentID"],
        runner=meta["runner_name"],
        owner=scale_set_key(meta["narc_target"], meta["narc_scaleset"]),
        submitted=job["SubmitTime"] / 1e9,
        stopped=job["Stop"] or scaled_to_zero,
    )
