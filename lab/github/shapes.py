"""The JSON of the scale set service."""

import codecs
import json
import re
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any

from lab.github.switches import Switches
from lab.wire import Refusal, Response, reply

if TYPE_CHECKING:
    from lab.github.state import Job, Runner, ScaleSet

Json = dict[str, Any]
UNSET = "0001-01-01T00:00:00Z"


def stamp(moment: float | None, fraction: str = ".%f123") -> str:
    return UNSET if moment is None else datetime.fromtimestamp(moment, UTC).strftime(f"%Y-%m-%dT%H:%M:%S{fraction}Z")


def error(status: int, name: str, message: str) -> Refusal:
    kind = f"GitHub.DistributedTask.WebApi.{name}, GitHub.DistributedTask.WebApi"
    return Refusal(reply({"typeName": kind, "message": message}, status))


def encode(data: object, switches: Switches) -> str:
    def distort(value: object) -> object:
        if isinstance(value, dict):
            flip = switches.flip_key_case
            return {key[0].swapcase() + key[1:] if flip else key: distort(item) for key, item in value.items()}
        if switches.nulls and value in ("", UNSET, []):
            return None
        if switches.no_time_zone and isinstance(value, str) and re.fullmatch(r"[\d-]+T[\d:.]+Z", value):
            return value[:-1]
        return [distort(item) for item in value] if isinstance(value, list) else value

    return json.dumps(distort(data) if switches.flip_key_case or switches.nulls or switches.no_time_zone else data)


def answer(data: object, switches: Switches) -> Response:
    body = codecs.BOM_UTF8 * switches.bom + encode(data, switches).encode()
    return Response(200, {"content-type": "application/json; charset=utf-8"}, body)


def listing(values: list[Any], switches: Switches) -> Response:
    return answer({"count": len(values), "value": values}, switches)


def statistics(scale_set: "ScaleSet") -> Json:
    switches, running = scale_set.switches, len(scale_set.running)
    return {
        "totalAvailableJobs": len(scale_set.available),
        "totalAcquiredJobs": len(scale_set.assigned) * switches.acquire,
        "totalAssignedJobs": len(scale_set.assigned) + running + switches.phantom_jobs,
        "totalRunningJobs": running,
        "totalRegisteredRunners": len(scale_set.runners),
        "totalBusyRunners": running,
        "totalIdleRunners": len(scale_set.idle),
    } | switches.statistics


def scale_set(scale_set: "ScaleSet") -> Json:
    frozen = scale_set.switches.frozen_set_statistics
    return {
        "id": scale_set.id,
        "name": scale_set.name,
        "runnerGroupId": scale_set.group,
        "runnerGroupName": scale_set.scope.groups[scale_set.group],
        "labels": [{"type": "System", "name": label} for label in scale_set.labels],
        "runnerSetting": {"disableUpdate": scale_set.disable_update},
        "createdOn": stamp(scale_set.created_at),
        "statistics": scale_set.last_statistics if frozen else statistics(scale_set),
    }


def runner(runner: "Runner") -> Json:
    switches = runner.scale_set.switches
    return {
        "id": runner.id,
        "name": runner.name,
        "runnerScaleSetId": runner.scale_set.id,
        "runnerGroupId": runner.scale_set.group,
        "status": 1 + runner.online if switches.numeric_status else "online" if runner.online else "offline",
        "busy": runner.busy and not switches.never_busy,
        "ephemeral": True,
        "createdOn": runner.created_on,
    }


def event(kind: str, job: "Job", switches: Switches, **more: object) -> Json:
    owner, _, name = job.repository.partition("/")
    return {
        "messageType": kind,
        "jobId": job.id,
        "runnerRequestId": job.request_id if switches.acquire else 0,
        "ownerName": owner,
        "repositoryName": name,
        "jobWorkflowRef": f"{job.repository}/.github/workflows/ci.yml@refs/heads/main",
        "jobDisplayName": job.name,
        "workflowRunId": job.request_id,
        "eventName": "push",
        "requestLabels": job.labels,
        "queueTime": stamp(job.queued_at if switches.acquire else None),
        "scaleSetAssignTime": stamp(job.assigned_at),
        "runnerAssignTime": stamp(job.started_at),
        "finishTime": stamp(job.ended_at),
    } | more
