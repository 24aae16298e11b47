"""Cron expressions as spans of time."""

import functools
from datetime import datetime, timedelta
from zoneinfo import ZoneInfo

from cronsim import CronSim


def covers(cron: str, timezone: str, now: float) -> bool:
    """Whether `cron` matches the minute that a wall clock in `timezone` shows at `now`."""
    return _covers(cron, timezone, int(now // 60))


@functools.lru_cache(maxsize=1024)
def _covers(cron: str, timezone: str, minute: int) -> bool:
    # Matching the bare clock face makes a repeated hour count twice and a skipped one never.
    face = datetime.fromtimestamp(minute * 60, ZoneInfo(timezone)).replace(tzinfo=None, fold=0)
    return next(CronSim(cron, face - timedelta(minutes=1)), None) == face
