"""The Actions service's calls for one target."""

import math
import time
from collections import deque
from collections.abc import Container
from typing import Any

from narc.config import Target
from narc.core.model import Registration
from narc.forges.github.auth import Authenticator, rest_base
from narc.forges.github.replies import Agent, Listing, Minted
from narc.http import Api, ApiError, Observer, Route, Transport

SETS = "_apis/runtime/runnerscalesets"
_AGENTS = "_apis/distributedtask/pools/0/agents"
CALLS_AT_ONCE = 48  # GitHub allows 100, and each scale set also holds a poll
REGISTRATIONS, REGISTRATION_WINDOW = 1500, 300  # GitHub's limit for a target


class Client:
    def __init__(self, target: Target, transport: Transport, observe: Observer | None) -> None:
        self.polls = Api("github", transport, at_once=1000, observe=observe)
        self._service = Api("github", transport, at_once=CALLS_AT_ONCE, observe=observe)
        self._rest = Api("github-rest", transport, at_once=1, observe=observe)
        self._auth = Authenticator(target, self._rest)
        self._minted: deque[float] = deque(maxlen=REGISTRATIONS)
        self.configure(target)

    def configure(self, target: Target) -> None:
        self._auth.target = target
        self.polls.route = self._service.route = self._rest.route = Route(ca_file=target.ca_file)

    async def call(
        self,
        operation: str,
        method: str,
        path: str,
        body: object = None,
        *,
        token: str | None = None,
        absent: Container[int] = (),
        **query: str | int,
    ) -> Any:
        """Call the service with the admin token, unless another `token` is given."""
        access = None
        while True:
            rejected, access = access, await self._auth.access(rejected=access)
            url = (
                (access.url / path).extend_query(access.url.query).extend_query({**query, "api-version": "6.0-preview"})
            )
            headers = {"Authorization": f"Bearer {token or access.token}"}
            try:
                reply = await self._service.call(operation, method, url, headers, body, absent=absent)
            except ApiError as error:
                if error.status != 401 or token or rejected:
                    raise
            else:
                self._auth.accepted()
                return reply

    async def items(self, operation: str, path: str, **query: str | int) -> list[Any]:
        reply = await self.call(operation, "GET", path, None, token=None, absent=(), **query)
        if reply is None:
            raise ApiError(f"github: {operation}: the reply is empty")
        return Listing.model_validate(reply).value

    async def skew(self) -> float:
        return await self._rest.skew(rest_base(self._auth.target.url) / "rate_limit")

    async def runners(self) -> tuple[dict[str, Registration], bool]:
        agents = map(Agent.model_validate, await self.items("list runners", _AGENTS))
        # The listing has been seen to come back empty by mistake.
        return {agent.name: agent.registration for agent in agents}, False

    async def runner(self, id: int) -> Registration | None:
        reply = await self.call("read runner", "GET", f"{_AGENTS}/{id}", absent=[404])
        return Agent.model_validate(reply).registration if reply else None

    async def mint(self, scale_set: int, name: str) -> Minted:
        now = time.time()
        # A few seconds more, for the time that earlier calls spent on their way.
        if len(self._minted) == REGISTRATIONS and (pause := self._minted[0] + REGISTRATION_WINDOW + 5 - now) > 0:
            limit = f"GitHub allows {REGISTRATIONS} new runners in 5 minutes; the next is due in {math.ceil(pause)} s"
            raise ApiError(limit, status=429, retry_after=pause)
        self._minted.append(now)
        body = {"name": name, "workFolder": "_work"}
        return Minted.model_validate(await self.call("mint", "POST", f"{SETS}/{scale_set}/generatejitconfig", body))

    async def delete_runner(self, id: int) -> bool:
        return await self._delete("delete runner", f"{_AGENTS}/{id}")

    async def delete_scale_set(self, id: int) -> bool:
        return await self._delete("delete scale set", f"{SETS}/{id}")

    async def _delete(self, operation: str, path: str) -> bool:
        """False if GitHub refuses because a job is running there."""
        try:
            await self.call(operation, "DELETE", path, absent=[404])
        except ApiError as error:
            if "JobStillRunningException" in error.body:
                return False
            raise
        return True
