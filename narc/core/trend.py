"""What the planner needs to know of the recent past. A restart forgets it, which costs only time."""

from dataclasses import dataclass, replace
from typing import Self

_MOST_DOUBLINGS = 4


@dataclass(frozen=True, slots=True, kw_only=True)
class Backoff:
    """A pause in launches that doubles with each failure in a row."""

    longest: float
    failures: int = 0
    failed: float = 0
    until: float = 0
    cause: str = ""

    def after_failure(self, cause: str, *, launched: float, now: float, at_least: float = 0) -> Self:
        # Runners launched before the last failure belong to the same wave, which counts once.
        failures = self.failures + (launched >= self.failed or not self.failures)
        pause = max(at_least, min(self.longest, 2 ** min(failures, 16) / 2))
        return replace(self, failures=failures, failed=now, until=max(self.until, now + pause), cause=cause)

    def after_success(self) -> Self:
        return replace(self, failures=0, until=0, cause="") if self.failures else self


@dataclass(frozen=True, slots=True, kw_only=True)
class Trend:
    waits: tuple[float, ...] = ()  # item n: since when more than n jobs have been waiting
    vanished: frozenset[tuple[str, float]] = frozenset()  # runners that may have run a job since it was counted
    surplus_since: float | None = None
    stalls: int = 0  # how often idle runners were replaced during the present wait
    stalled: float = 0
    last_start: float = 0  # of a job
    calls: Backoff = Backoff(longest=10)  # the forge or Nomad refused a launch
    boots: Backoff = Backoff(longest=60)  # a runner ended before it took a job

    def after_seeing(self, waiting: int, *, surplus: bool, now: float) -> Self:
        return replace(
            self,
            waits=self.waits[:waiting] + (now,) * (waiting - len(self.waits)),
            surplus_since=(self.surplus_since or now) if surplus else None,
            stalls=self.stalls if waiting else 0,
        )

    def after_stall(self, now: float) -> Self:
        return replace(self, stalls=self.stalls + (now > self.stalled), stalled=now)

    @property
    def is_eventful(self) -> bool:
        return bool(self.waits or self.calls.failures or self.boots.failures)

    def waited(self, now: float) -> float:
        """For how long jobs have waited with none starting."""
        return now - max(self.waits[0], self.last_start) if self.waits else 0

    def lasting(self, delay: float, now: float) -> int:
        """How many jobs have been waiting throughout the last `delay` seconds."""
        return sum(since <= now - delay for since in self.waits)

    def patience(self, stall_timeout: float) -> float:
        """How long a runner may idle beside a waiting job. It grows, since the forge may never hand that job out."""
        return float(stall_timeout * 2 ** min(self.stalls, _MOST_DOUBLINGS))

    def pause(self, now: float) -> Backoff | None:
        return next((backoff for backoff in (self.calls, self.boots) if backoff.until > now), None)
