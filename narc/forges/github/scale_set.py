"""Keeps a scale set at GitHub as the configuration describes it."""

import json

import structlog

from narc.config import ScaleSet
from narc.errors import NarcError
from narc.forges.github.client import SETS, Client
from narc.forges.github.replies import Named, Set
from narc.forges.protocol import Notes

log = structlog.get_logger()
_DEFAULT_GROUP = 1


async def group_id(client: Client, name: str) -> int:
    if name.lower() == "default":
        return _DEFAULT_GROUP
    groups = await client.items("find runner group", "_apis/runtime/runnergroups/", groupName=name)
    if not groups:
        raise NarcError(f"GitHub has no runner group {name!r} here; create it, or change runner_group")
    return Named.model_validate(groups[0]).id


async def ensure(client: Client, settings: ScaleSet, notes: Notes) -> Set:
    """Find or create the scale set, and update it as far as GitHub allows."""
    group = await group_id(client, settings.runner_group)
    # The name goes first, since runs-on may name it and an older GHES keeps only one label.
    names = [settings.name, *(label for label in settings.labels if label.lower() != settings.name.lower())]
    wanted = {
        "name": settings.name,
        "runnerGroupId": group,
        "labels": [{"type": "System", "name": label} for label in names],
        "RunnerSetting": {"disableUpdate": True},
    }
    labels = json.dumps(sorted(label.lower() for label in settings.labels))

    found = await _find(client, settings.name, group, notes)
    if found and (found.runner_group_id != group or not has_labels(found, settings)):
        await client.call("update scale set", "PATCH", f"{SETS}/{found.id}", wanted)
        found = await read(client, found.id)
    # GitHub may ignore new labels in an update. Making the set anew puts its waiting jobs back in the queue.
    relabelled = notes.get("created") not in ("", labels)
    if found and relabelled and not has_labels(found, settings) and await client.delete_scale_set(found.id):
        found = None
    if not found:
        # Noted first, so that a crash cannot leave a set that narc made but takes for someone else's.
        await notes.save(created=labels, id="", session="")
        found = Set.model_validate(await client.call("create scale set", "POST", SETS, wanted))
        log.info("scale set created", id=found.id)
    await notes.save(id=str(found.id))
    return found


async def dissolve(client: Client, settings: ScaleSet, notes: Notes) -> None:
    if not notes.get("created"):
        return
    found = await _find(client, settings.name, await group_id(client, settings.runner_group), notes)
    if found and notes.get("created"):  # _find clears that note if the set is now someone else's
        if not await client.delete_scale_set(found.id):
            raise NarcError("GitHub keeps the scale set while it counts a job as running there")
        log.info("scale set deleted", id=found.id)


async def read(client: Client, id: int | str) -> Set | None:
    reply = await client.call("read scale set", "GET", f"{SETS}/{id}", absent=[404])
    return Set.model_validate(reply) if reply else None


def has_labels(found: Set, settings: ScaleSet) -> bool:
    name = {settings.name.lower()}
    return {label.name.lower() for label in found.labels} | name == {label.lower() for label in settings.labels} | name


async def _find(client: Client, name: str, group: int, notes: Notes) -> Set | None:
    # The noted id finds a set that is still in the group it was configured for before.
    noted = await read(client, notes.get("id")) if notes.get("id") else None
    if noted and noted.name.lower() == name.lower():
        return noted
    sets = await client.items("find scale set", SETS, runnerGroupId=group, name=name)
    found = Set.model_validate(sets[0]) if sets else None
    if found and notes.get("id") not in ("", str(found.id)):
        await notes.save(created="", id="", session="")  # someone else has made a set of that name since
    return found
