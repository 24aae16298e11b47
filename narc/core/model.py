"""What Nomad and the forge say about a scale set at one moment."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum, auto


class State(StrEnum):
    PENDING = auto()  # dispatched, not yet placed
    STARTING = auto()  # allocation running, runner not yet online
    IDLE = auto()  # online, waiting for a job
    BUSY = auto()  # has a job
    ENDING = auto()  # job over or being stopped, allocation not yet terminal


class Reason(StrEnum):
    """Why a runner ends."""

    # What narc decides.
    SURPLUS = auto()
    IDLE_TIMEOUT = auto()
    START_TIMEOUT = auto()
    MAX_DURATION = auto()
    STALLED = auto()
    OUTDATED = auto()
    MISLABELLED = auto()
    DEREGISTERED = auto()
    LINGERED = auto()
    # What happens to it.
    COMPLETED = auto()
    DIED = auto()
    FAILED_TO_START = auto()
    OOM_KILLED = auto()
    EVICTED = auto()
    NODE_LOST = auto()


class Phase(StrEnum):
    """How far a child job has come in Nomad."""

    UNPLACED = auto()
    PREPARING = auto()  # placed; prestart tasks run
    RUNNING = auto()
    EVICTED = auto()  # its allocation was stopped or lost, and Nomad would place another on the spent credential
    STOPPING = auto()
    OVER = auto()


@dataclass(frozen=True, slots=True, kw_only=True)
class Outcome:
    """How an allocation ended."""

    code: int | None = None
    failed: bool = False
    oom: bool = False
    killed: bool = False  # by a SIGKILL that Nomad did not send
    lost: bool = False
    stopped: bool = False
    detail: str = ""


@dataclass(frozen=True, slots=True, kw_only=True)
class Child:
    """A dispatched runner job."""

    id: str
    job: str
    runner: str
    dispatched: float
    phase: Phase
    allocation: str = ""
    node: str = ""
    disconnected: bool = False  # its node is silent, but not yet given up on
    outcome: Outcome = Outcome()


@dataclass(frozen=True, slots=True, kw_only=True)
class Registration:
    """A runner as the forge lists it."""

    id: int
    online: bool = False
    busy: bool = False
    scale_set: int = 0  # GitHub's id for it
    labels: frozenset[str] | None = None  # None where a runner's labels are its scale set's


@dataclass(frozen=True, slots=True, kw_only=True)
class Job:
    """A CI job that a runner has taken."""

    id: str = ""
    name: str = ""
    queued: float | None = None
    started: float = 0  # when narc first saw it, by its own clock
    over: bool = False


@dataclass(frozen=True, slots=True, kw_only=True)
class ForgeView:
    waiting: int | None = None  # None while the forge is out of touch
    counted: float = math.inf  # when `waiting` was read, if it is polled for
    running: int = 0
    seniority: int | None = None  # orders the waiting work of a target's scale sets: lower is older
    registrations: Mapping[str, Registration] = field(default_factory=dict)  # the whole target's, by runner name
    jobs: Mapping[str, Job] = field(default_factory=dict)  # by runner name
    complete: bool = False  # whether what those two lack does not exist


@dataclass(frozen=True, slots=True, kw_only=True)
class Snapshot:
    forge: ForgeView
    children: Mapping[str, Child]  # by runner name
    launching: frozenset[str] = frozenset()
    retiring: frozenset[str] = frozenset()  # the forge has yet to answer
    verdicts: Mapping[str, Reason] = field(default_factory=dict)  # those that narc may stop


@dataclass(frozen=True, slots=True, kw_only=True)
class Policy:
    """A scale set's settings, as they stand at this hour."""

    job: str
    labels: frozenset[str]
    max: int
    warm: int
    max_duration: float
    idle_timeout: float
    prepare_timeout: float
    start_timeout: float
    stall_timeout: float
    end_timeout: float
    scale_up_delay: float
    job_changed: float | None  # when the runner job was last registered; None if it cannot be dispatched
