"""The little that narc stores: its deployment's id, and a record of each scale set that it serves.

    <state_variable>             format, deployment
    <state_variable>/sets/<key>  format, settings, and the forge's notes

A record lets a later process wind down a scale set that has left the configuration. It is first stored just before
narc makes anything at the forge, so a set without one, as at a mistyped URL, can go without the forge's word.
"""

import asyncio
import random
from collections.abc import Mapping
from typing import Any

from narc.config import Target
from narc.errors import NarcError
from narc.nomad.client import Nomad

FORMAT = "1"
# All that winding down needs. Files are named, never stored.
_KEPT: dict[str, Any] = {
    "url": True,
    "forge": True,
    "ca_file": True,
    "auth": True,
    "scaleset": {0: {"name", "job", "max", "labels", "runner_group", "max_duration"}},
}


class Record:
    """One scale set's variable. It meets the forges' `Notes` protocol."""

    def __init__(self, nomad: Nomad, path: str, items: Mapping[str, str]) -> None:
        self._nomad, self._path, self._items = nomad, f"var/{path}", dict(items)
        self._writing = asyncio.Lock()

    @property
    def stored(self) -> bool:
        return "format" in self._items  # every write adds it

    @property
    def target(self) -> Target:
        """The target as it was last configured, with this scale set alone."""
        return Target.model_validate_json(self._items["settings"])

    def get(self, name: str) -> str:
        return self._items.get(name, "")

    async def save(self, **changes: str) -> None:
        async with self._writing:
            items = {**self._items, **changes, "format": FORMAT}
            if items != self._items:
                await self._nomad.call("write state", "PUT", self._path, {"Items": items})
                self._items = items

    async def set_target(self, target: Target) -> None:
        settings = target.model_dump_json(include=_KEPT, exclude_none=True)
        async with self._writing:
            if not self.stored:
                self._items["settings"] = settings
                return
        await self.save(settings=settings)


class Store:
    def __init__(self, nomad: Nomad, state_variable: str) -> None:
        self.deployment = ""
        self.loaded = False
        self.records: dict[str, Record] = {}
        self._nomad, self._root = nomad, state_variable

    async def load(self) -> None:
        root = Record(self._nomad, self._root, await self._read(self._root))
        await root.save(deployment=root.get("deployment") or f"{random.getrandbits(64):016x}")
        self.deployment = root.get("deployment")
        for variable in await self._nomad.call("list state", "GET", "vars", prefix=f"{self._root}/sets/") or []:
            path = variable["Path"]
            self.records[path.rpartition("/")[2]] = Record(self._nomad, path, await self._read(path))
        self.loaded = True

    async def delete(self, key: str) -> None:
        await self._nomad.call("delete state", "DELETE", f"var/{self._root}/sets/{key}", absent=[404])
        self.records.pop(key, None)

    def record(self, key: str) -> Record:
        return self.records.setdefault(key, Record(self._nomad, f"{self._root}/sets/{key}", {}))

    async def _read(self, path: str) -> Mapping[str, str]:
        variable = await self._nomad.call("read state", "GET", f"var/{path}", absent=[404])
        items: dict[str, str] = variable["Items"] if variable else {}
        if items.get("format", FORMAT) != FORMAT:
            raise NarcError(f"the variable {path} has format {items['format']}, from a newer narc; upgrade this one")
        return items
