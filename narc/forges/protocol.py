"""What the service asks of a forge."""

from collections.abc import Callable, Sequence
from typing import NoReturn, Protocol

from narc.config import ScaleSet, Target
from narc.core.model import ForgeView


class Notes(Protocol):
    """A few facts about a scale set that outlive the process. Never a secret."""

    def get(self, name: str) -> str: ...

    async def save(self, **changes: str) -> None:
        """Call it, if only with no changes, before making anything at the forge. That puts the scale set on record."""


class Queue(Protocol):
    """One scale set at its forge. Failures are NarcErrors."""

    @property
    def trouble(self) -> str | None:
        """Why it is out of touch with the forge, if it is."""

    @property
    def notice(self) -> str | None:
        """What the operator should know, though runners still start."""

    def configure(self, settings: ScaleSet, capacity: int, *, leaving: bool, stuck: bool = False) -> None:
        """Called on every pass. One that is `leaving` the configuration draws no jobs; one `stuck` starts no runner."""

    async def watch(self) -> NoReturn:
        """Keep `view` current, waking the scale set's loop when it changes."""

    def view(self) -> ForgeView: ...

    def hurry(self) -> None:
        """A runner is booting, so look soon for it to come online."""

    async def mint(self, runner: str) -> str:
        """Register a runner, and return its single-use credential."""

    async def retire(self, runner: str) -> bool:
        """Deregister a runner that may be alive. False, with no harm done, if it has or may be taking a job."""

    async def remove(self, runner: str) -> bool:
        """Deregister a runner whose machine is gone. Returns whether the forge still counted on it."""

    async def dissolve(self) -> None:
        """Delete what narc made for the scale set."""


class Forge(Protocol):
    """One target."""

    @property
    def unmatched(self) -> Sequence[Sequence[str]]:
        """The labels of waiting jobs that no scale set takes, where the forge shows them."""

    def configure(self, target: Target) -> None: ...

    def queue(self, settings: ScaleSet, notes: Notes, wake: Callable[[], None]) -> Queue: ...

    async def watch(self) -> NoReturn:
        """Do the polling that all the target's queues share."""

    async def check(self) -> float:
        """Prove the credentials and their permissions. Returns how far the forge's clock is ahead, in seconds."""
