"""The operator's connection to Nomad and the forges."""

import contextlib
import logging
import os
from collections.abc import AsyncIterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import structlog

from narc.config import load, load_basics
from narc.errors import NarcError
from narc.http import ApiError, Transport
from narc.http.network import Network
from narc.nomad.client import Nomad, escape

SERVICE = "narc"  # the service's job, and its name in Nomad's service discovery
BUNDLE = f"nomad/jobs/{SERVICE}"


@dataclass(frozen=True, slots=True)
class Session:
    nomad: Nomad
    transport: Transport

    async def read(self, path: str, **query: str) -> Any:
        """None if Nomad has no such thing."""
        return await self.nomad.call(f"read {path}", "GET", path, None, absent=[404], timeout=15, **query)

    async def job(self, id: str) -> Any:
        return await self.read(f"job/{escape(id)}")


@contextlib.asynccontextmanager
async def connect(namespace: str) -> AsyncIterator[Session]:
    # The service's own modules log what these commands report in their own way.
    structlog.configure(wrapper_class=structlog.make_filtering_bound_logger(logging.CRITICAL))
    async with contextlib.aclosing(Network()) as network:
        try:
            yield Session(Nomad(os.environ, namespace, network), network)
        except ApiError as error:
            raise NarcError(f"{error}. {nomad_remedy(error)}".strip()) from None


def nomad_remedy(error: ApiError) -> str:
    if error.status in (401, 403):
        return "Set NOMAD_TOKEN to a token with that right, such as a management token."
    if error.status == 0 or "HTTPS server" in error.body:
        return "Check NOMAD_ADDR and, for TLS, NOMAD_CACERT, NOMAD_CLIENT_CERT and NOMAD_CLIENT_KEY."
    return ""


def whereabouts(config_file: Path | None) -> tuple[str, tuple[str, int]]:
    """The namespace and the address that the service listens on: as configured, or else by the environment."""
    config = load(config_file) if config_file else load_basics()
    return config.nomad.namespace, config.address
