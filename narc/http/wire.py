"""A call, its reply, and the transport between them, which tests can swap."""

from collections.abc import AsyncGenerator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from yarl import URL

from narc.errors import NarcError


class ApiError(NarcError):
    """A call failed. With `status` 0 there was no usable reply, so the call may still have taken effect."""

    def __init__(self, message: str, *, status: int = 0, body: str = "", retry_after: float = 0) -> None:
        super().__init__(message)
        self.status, self.body, self.retry_after = status, body, retry_after

    @property
    def transient(self) -> bool:
        return self.status in (0, 429) or self.status >= 500 or self.retry_after > 0


@dataclass(frozen=True, slots=True, kw_only=True)
class Route:
    """How to reach a server and whom to trust."""

    socket: str | None = None
    use_proxy: bool = True
    system_trust: bool = True
    ca_file: Path | None = None
    ca_folder: Path | None = None
    certificate: Path | None = None
    key: Path | None = None
    server_name: str | None = None
    verify: bool = True


@dataclass(frozen=True, slots=True, repr=False)
class Call:
    method: str
    url: URL
    headers: Mapping[str, str]
    body: bytes | None = None
    route: Route = Route()


@dataclass(frozen=True, slots=True)
class Reply:
    status: int
    headers: Mapping[str, str]  # with lower-case names
    body: bytes = field(repr=False)


class Transport(Protocol):
    """Both methods raise ConnectionError, with a message that is safe to show."""

    async def send(self, call: Call) -> Reply: ...

    def chunks(self, call: Call) -> AsyncGenerator[bytes, None]:
        """An endless reply, as it arrives."""
