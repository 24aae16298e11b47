"""Removing what a node's cache no longer needs."""

import time
from collections.abc import Iterable
from typing import NamedTuple

from narc.node.cache import KINDS, Cache, Entry
from narc.node.supply import UPKEEP_LAPSES

# Covers the time from `narc node prepare` until QEMU opens the disk.
JUST_CLAIMED = 300


class Item(NamedTuple):
    id: str
    size: int
    last_used: float
    held: str = ""  # why it must stay
    needs: str = ""  # the id of a template's image


def plan(items: Iterable[Item], *, unused_since: float, budget: float) -> list[Item]:
    """What to remove, least recently used first. An image takes its templates with it, and stays while one is held."""
    kept = sorted(items, key=lambda item: (item.last_used, not item.needs))
    doomed: list[Item] = []
    for item in kept.copy():
        family = [*(other for other in kept if other.needs == item.id), item]
        unwanted = max(member.last_used for member in family) < unused_since or sum(i.size for i in kept) > budget
        if item in kept and unwanted and not any(member.held for member in family):
            doomed += family
            kept = [other for other in kept if other not in family]
    return doomed


def survey(cache: Cache) -> dict[Item, Entry]:
    now = time.time()
    kept_up = {name for names in cache.notes("upkeep-", since=now - UPKEEP_LAPSES) for name in names}

    def item(entry: Entry) -> Item:
        holds = {"in use": entry.is_open(), "kept up": entry.id in kept_up}
        holds["just used"] = entry.last_used() > now - JUST_CLAIMED
        image = entry.info().get("image")
        held = next((reason for reason, applies in holds.items() if applies), "")
        return Item(entry.id, entry.size(), entry.last_used(), held, f"image/{image}" if image else "")

    return {item(entry): entry for kind in KINDS for entry in cache.entries(kind)}


def collect(cache: Cache, *, unused_for: float, budget: float, dry_run: bool = False) -> list[Item]:
    with cache.lock("collector"):
        entries = survey(cache)
        doomed = plan(entries, unused_since=time.time() - unused_for, budget=budget)
        if dry_run:
            return doomed
        for item in doomed:
            cache.discard(entries[item])
    cache.sweep()
    return doomed
