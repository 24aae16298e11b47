"""From a PAT or an App's key to the Actions service's URL and token."""

import asyncio
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import jwt
from yarl import URL

from narc.config import Target, read_private_key, read_secret
from narc.http import Api, ApiError

_RENEW_EARLY = 120
_AFTER_OUTAGE, _LONGEST_PAUSE = 3, 120


@dataclass(frozen=True, slots=True)
class Access:
    url: URL
    token: str = field(repr=False)
    renew_at: float


def rest_base(url: str) -> URL:
    origin = URL(url).origin()
    host = origin.host or ""
    return origin.with_host(f"api.{host}") if host == "github.com" or host.endswith(".ghe.com") else origin / "api/v3"


def scope(target: Target) -> tuple[str, str]:
    """The target's REST path, and what its credentials need."""
    if target.is_enterprise:
        return f"enterprises/{target.path[1]}", "a classic token with manage_runners:enterprise"
    if len(target.path) == 1:
        return f"orgs/{target.path[0]}", "admin:org, or write access to the organization's self-hosted runners"
    return f"repos/{'/'.join(target.path)}", "the repo scope, or write access to the repository's administration"


def app_token(client_id: str, key_file: Path) -> str:
    now = int(time.time())
    return jwt.encode({"iss": client_id, "iat": now - 60, "exp": now + 480}, read_private_key(key_file), "RS256")


class Authenticator:
    """Signing in spends REST quota, so it slows down for as long as GitHub refuses the outcome."""

    def __init__(self, target: Target, rest: Api) -> None:
        self.target = target
        self._rest = rest
        self._lock = asyncio.Lock()
        self._access: Access | None = None
        self._failure: ApiError | None = None
        self._tried: object = None
        self._attempts = 0  # since the service last accepted a token
        self._not_before = 0.0

    def accepted(self) -> None:
        self._attempts, self._not_before = 0, 0

    async def access(self, rejected: Access | None = None) -> Access:
        """Access that is good for a while. Pass the last one if the service has rejected it."""
        async with self._lock:
            if not self._access or self._access is rejected or time.time() >= self._access.renew_at:
                await self._sign_in_if_due()
            if self._failure:
                raise self._failure.with_traceback(None)
            assert self._access
            return self._access

    async def _sign_in_if_due(self) -> None:
        auth = self.target.auth
        secrets = auth, [read_secret(file, one_word=False) for file in (auth.token_file, auth.private_key_file) if file]
        if time.time() < self._not_before and secrets == self._tried:
            return
        try:
            self._access, self._failure = await self._sign_in(), None
        except ApiError as error:
            self._access, self._failure = None, error
        outage = self._failure is not None and self._failure.transient
        pause = _AFTER_OUTAGE if outage else min(_LONGEST_PAUSE, 2 ** min(self._attempts, 8) - 1)
        self._attempts, self._not_before, self._tried = self._attempts + (not outage), time.time() + pause, secrets

    async def _sign_in(self) -> Access:
        path, needs = scope(self.target)
        try:
            bearer = f"Bearer {await self._rest_token(path)}"
            ticket = await self._call("get registration token", f"{path}/actions/runners/registration-token", bearer)
        except ApiError as error:
            if error.transient:
                raise
            remedy = f"check the URL, and that the credentials are current and have {needs}"
            raise ApiError(f"{error}; {remedy}", status=error.status) from None
        body = {"url": self.target.url, "runner_event": "register"}
        reply = await self._call("sign in", "actions/runner-registration", f"RemoteAuth {ticket['token']}", body)
        claims = jwt.decode(reply["token"], options={"verify_signature": False})
        now = time.time()
        lifetime = claims["exp"] - now
        return Access(URL(reply["url"]), reply["token"], now + max(lifetime - _RENEW_EARLY, lifetime / 2, 10))

    async def _rest_token(self, path: str) -> str:
        auth = self.target.auth
        if auth.token_file:
            return read_secret(auth.token_file)
        assert auth.app_client_id and auth.private_key_file
        app = f"Bearer {app_token(auth.app_client_id, auth.private_key_file)}"
        id = (
            auth.installation_id
            or (await self._call("find installation", f"{path}/installation", app, method="GET"))["id"]
        )
        return str((await self._call("get App token", f"app/installations/{id}/access_tokens", app))["token"])

    async def _call(self, operation: str, path: str, auth: str, body: object = None, method: str = "POST") -> Any:
        return await self._rest.call(
            operation, method, rest_base(self.target.url) / path, {"Authorization": auth}, body
        )
