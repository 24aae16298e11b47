"""The contract that a runner job must meet."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

META = ("runner_name", "narc_target", "narc_scaleset")


@dataclass(frozen=True, slots=True, kw_only=True)
class RunnerJob:
    problem: str | None = None
    changed: float = 0
    is_qemu: bool = False
    side_tasks: frozenset[str] = frozenset()  # those with a lifecycle block, whose start is not the runner's


def read_runner_job(name: str, job: Mapping[str, Any] | None) -> RunnerJob:
    """Judge a job as Nomad's API gives it, or its absence."""
    if job is None:
        return RunnerJob(problem=f"the runner job {name} does not exist; register it, or run `narc deploy`")
    breaches = "; ".join(dict.fromkeys(_breaches(job)))
    tasks = [task for group in job["TaskGroups"] for task in group["Tasks"]]
    return RunnerJob(
        problem=f"the runner job {name} cannot be used: {breaches}" if breaches else None,
        changed=job["SubmitTime"] / 1e9,
        is_qemu=any(task.get("Driver") == "qemu" for task in tasks),
        side_tasks=frozenset(task["Name"] for task in tasks if task.get("Lifecycle")),
    )


def _breaches(job: Mapping[str, Any]) -> Iterator[str]:
    if job["Stop"]:
        yield "it is stopped, so register it again"
    if job["Type"] != "batch" or job.get("Periodic"):
        yield 'it needs type = "batch" and no periodic block'
    parameters = job.get("ParameterizedJob") or {}
    required, optional = parameters.get("MetaRequired") or [], parameters.get("MetaOptional") or []
    if missing := [key for key in META if key not in required + optional]:
        yield f"its parameterized block must accept the meta {', '.join(missing)}"
    if unsent := [key for key in required if key not in META]:
        yield f"it requires the meta {', '.join(unsent)}, which narc does not send"
    if parameters.get("Payload") == "required":
        yield "it requires a payload, which narc does not send"
    for group in job["TaskGroups"]:
        reschedule = group.get("ReschedulePolicy") or {}
        if reschedule.get("Attempts") or reschedule.get("Unlimited"):
            yield "it needs reschedule { attempts = 0, unlimited = false }, as a credential works once"
        for task in group["Tasks"]:
            restart = task.get("RestartPolicy") or group["RestartPolicy"]
            if restart["Attempts"] or restart["Mode"] != "fail":
                yield 'it needs restart { attempts = 0, mode = "fail" }, as a credential works once'
