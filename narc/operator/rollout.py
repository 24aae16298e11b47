"""Whether the service's job is up, as Nomad sees it. This works where the replicas' own ports are out of reach."""

import asyncio
import contextlib
import json
import time
from typing import Any

from narc.errors import NarcError
from narc.http import ApiError
from narc.nomad.placement import why_unplaced
from narc.operator.session import SERVICE, Session

# Checks pass until the new files have been rendered and loaded, the leader has met its troubles, and Nomad has looked.
_SETTLED = 6


async def wait_until_up(session: Session, timeout: float) -> None:
    began = well_since = time.monotonic()
    while (trouble := await service_trouble(session)) or time.monotonic() < well_since + _SETTLED:
        if trouble and time.monotonic() > began + timeout:
            raise NarcError(f"All is registered, but after {timeout:g} s {trouble}. `narc doctor` says more.")
        well_since = time.monotonic() if trouble else well_since
        await asyncio.sleep(0.25)


async def service_trouble(session: Session) -> str | None:
    job = await session.job(SERVICE)
    if not job or job["Stop"]:
        return f"the job {SERVICE} is {'stopped' if job else 'not registered'}"
    count = sum(group["Count"] for group in job["TaskGroups"])
    allocations = await session.read(f"job/{SERVICE}/allocations")
    current = [each for each in allocations if each["JobVersion"] == job["Version"]]
    running = [each for each in current if each["DesiredStatus"] == "run" and each["ClientStatus"] == "running"]
    if len(running) < max(count, 1):
        why = await _why_not_running(session, [each for each in current if each not in running])
        return f"{len(running)} of {count} replicas run{': ' if why else ''}{why}"
    for allocation in running:
        if trouble := await _failing_check(session, allocation["ID"]):
            return f"the replica on {allocation['NodeName']} is not healthy: {trouble}"
    return None


async def _why_not_running(session: Session, allocations: list[Any]) -> str:
    for allocation in sorted(allocations, key=lambda each: -each["CreateIndex"]):
        events = [event for task in (allocation["TaskStates"] or {}).values() for event in task["Events"] or []]
        for event in reversed(events):
            if "Fail" in event["Type"] or event["Type"] == "Terminated":
                said = event["DisplayMessage"].removeprefix("rpc error: code = Unknown desc = ")
                if "65534" in said:
                    return f"{said}; take 65534, which is nobody, out of denied_host_uids in the node's raw_exec plugin"
                logs = f"nomad alloc logs -stderr -namespace {session.nomad.namespace} {allocation['ID'][:8]}"
                return f"on {allocation['NodeName']}: {said}; see `{logs}`"
    unplaced = why_unplaced(await session.read(f"job/{SERVICE}/evaluations"))
    return f"{unplaced}; a node needs `narc node install`" if "narc_bin" in unplaced else unplaced


async def _failing_check(session: Session, allocation: str) -> str | None:
    try:
        checks = await session.read(f"client/allocation/{allocation}/checks")
    except ApiError as error:
        return str(error)
    for check in (checks or {}).values():
        if check["Status"] != "success":
            with contextlib.suppress(ValueError, LookupError, TypeError):
                return "; ".join(dict.fromkeys(json.loads(check["Output"])["troubles"].values()))
            return str(check["Output"])
    return None
