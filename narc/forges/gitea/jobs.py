"""Keeps a listing of Gitea's jobs current without burdening it."""

import math
import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from narc.forges.gitea.client import Client

# Gitea spends about 1 ms on each row that it lists. Resting for this long per row keeps listings under a tenth of its
# time while a long queue changes, and under a thirtieth while it does not.
_REST_CHANGING, _REST_STILL = 0.01, 0.03
_TAIL_ROWS, _TAIL_PAGES = 10, 5


@dataclass(frozen=True, slots=True, kw_only=True)
class Row:
    id: int
    name: str
    labels: tuple[str, ...]
    runner: str
    seen: float  # when narc first saw it in this listing


class Listing:
    """The jobs that have one status. A short list is read whole every time; of a long one, mostly just the end."""

    def __init__(self, client: Client, status: str) -> None:
        self.rows: dict[int, Row] = {}  # in the order of their ids
        self._client, self._status = client, status
        self.total = 0
        self._read_at = -math.inf

    async def refresh(self) -> None:
        rest = _REST_STILL if self.total == len(self.rows) else _REST_CHANGING
        if len(self.rows) <= 2 * _TAIL_ROWS or time.time() >= self._read_at + rest * len(self.rows):
            await self.read_all()
        else:
            await self._read_tail()

    async def read_all(self) -> bool:
        """Returns whether the listing is sure to have missed nothing."""
        rows, whole = await self._client.everything("jobs", status=self._status)
        self.rows = {id: self._row(raw) for id, raw in rows.items()}
        self.total, self._read_at = len(rows), time.time()
        return whole

    def drop(self, ids: Iterable[int]) -> None:
        """Forget jobs that are known to have left, which a read of the end would not notice."""
        for id in ids:
            self.rows.pop(id, None)

    async def _read_tail(self) -> None:
        """New jobs have the highest ids: read back from the last page until a known job turns up."""
        number, fresh = _last_page(self.total), dict[int, Row]()
        for _ in range(_TAIL_PAGES):
            page = await self._client.page("jobs", status=self._status, page=number, limit=_TAIL_ROWS)
            self.total = page.total
            if not fresh and number != _last_page(page.total):
                number = _last_page(page.total)
                continue
            fresh |= {raw["id"]: self._row(raw) for raw in page.rows}
            if number == 1 or not fresh or min(fresh) in self.rows:
                break
            number -= 1
        if fresh or not self.total:
            start = min(fresh) if fresh and number > 1 else 0
            self.rows = {id: row for id, row in self.rows.items() if id < start} | dict(sorted(fresh.items()))
        if self.total < len(self.rows) / 2:
            await self.read_all()  # most of what is known has gone, so a whole listing is cheap again

    def _row(self, raw: Mapping[str, Any]) -> Row:
        known = self.rows.get(raw["id"])
        repository = "/".join(raw["url"].split("/")[-5:-3])  # it appears only inside the URLs
        return Row(
            id=raw["id"],
            name=f"{repository}: {raw['name']}",
            labels=tuple(raw["labels"] or ()),
            runner=raw.get("runner_name", ""),
            seen=known.seen if known else time.time(),
        )


def _last_page(total: int) -> int:
    return max(1, math.ceil(total / _TAIL_ROWS))
