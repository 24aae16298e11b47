"""GitHub's REST API, as far as it leads to the scale set service."""

import math
import time
import zlib
from typing import Literal

from yarl import URL

from lab.github.shapes import stamp
from lab.github.state import Scope, World
from lab.github.tokens import Tokens, app_claims, presented
from lab.wire import Refusal, Request, Response, Router, reply

PAT = "ghp_lab_personal_access_token"
APP_ID, APP_CLIENT_ID = 1234, "Iv1.lab"
SCOPE = "(orgs/[^/]+|repos/[^/]+/[^/]+|enterprises/[^/]+)"

Limit = Literal["429", "retry-after", "exhausted", "secondary"]


def installation_id(scope: str) -> int:
    """The App has one installation for each account."""
    return zlib.crc32(_account(scope).encode())


def _account(scope: str) -> str:
    return scope.lower().partition("/")[0]


def _refuse(status: int, message: str) -> Refusal:
    return Refusal(reply({"message": message, "status": str(status)}, status))


def rate_limited(form: Limit, until: float) -> Response:
    wait = {"retry-after": str(math.ceil(until - time.time()))}
    spent = {"x-ratelimit-remaining": "0", "x-ratelimit-reset": str(math.ceil(until))}
    message = "You have exceeded a secondary rate limit." if form == "secondary" else "API rate limit exceeded."
    headers = {"429": wait, "retry-after": wait, "exhausted": spent, "secondary": {}}[form]
    return reply({"message": message}, 429 if form == "429" else 403, headers)


class Rest:
    def __init__(self, world: World, tokens: Tokens) -> None:
        self.world, self.switches, self.tokens = world, world.switches, tokens
        self.calls = 0
        self.tenants: dict[str, Scope] = {}
        self._router = Router(
            {
                "GET (?:/api/v3)?/rate_limit": lambda request: reply({"rate": {"limit": 5000, "used": self.calls}}),
                f"GET (?:/api/v3)?/{SCOPE}/installation": self._installation,
                r"POST (?:/api/v3)?/app/installations/(\d+)/access_tokens": self._access_token,
                f"POST (?:/api/v3)?/{SCOPE}/actions/runners/registration-token": self._registration_token,
                f"GET (?:/api/v3)?/{SCOPE}/actions/runners": self._runners,
                "POST (?:/api/v3)?/actions/runner-registration": self._admin_token,
            }
        )

    async def __call__(self, request: Request) -> Response:
        home, prefixed = URL(self.world.url).host or "", request.url.path.startswith("/api/v3/")
        hosted = home == "github.com" or home.endswith(".ghe.com")
        if (request.url.host, prefixed) != ((f"api.{home}", False) if hosted else (home, True)):
            return Response(404, {"content-type": "text/html"}, b"<!DOCTYPE html><title>Page not found</title>")
        if "user-agent" not in request.headers:
            return Response(403, body=b"Please make sure your request has a User-Agent header.")
        self.calls += not request.url.path.endswith("/rate_limit")
        return await self._router(request)

    def _scope(self, path: str) -> Scope:
        name = path.lower() if path.startswith("enterprises/") else path.lower().partition("/")[2]
        if name in self.switches.missing_scopes:
            raise _refuse(404, "Not Found")
        return self.world.scope(name)

    def _as_app(self, request: Request) -> None:
        claims, now = app_claims(presented(request)), self.tokens.now()
        if self.switches.revoked or str(claims.get("iss")) not in (APP_CLIENT_ID, str(APP_ID)):
            raise _refuse(401, "A JSON web token could not be decoded")
        if not isinstance(claims.get("iat"), int) or claims["iat"] > now:
            raise _refuse(401, "'Issued at' claim ('iat') must be an Integer representing a time in the past")
        if not isinstance(claims.get("exp"), int) or not now < claims["exp"] <= now + 600:
            raise _refuse(401, "'Expiration time' claim ('exp') must be a time within the next ten minutes")
        if not self.switches.app_installed:
            raise _refuse(404, "Not Found")

    def _as_manager(self, request: Request, path: str) -> Scope:
        token = presented(request) or presented(request, "token")
        installation = self.tokens.subject(token, "installation")
        if self.switches.revoked or not (token == PAT or installation):
            raise _refuse(401, "Bad credentials")
        scope = self._scope(path)
        foreign = installation and (path.startswith("enterprises/") or int(installation) != installation_id(scope.name))
        if foreign or self.switches.forbidden:
            raise _refuse(
                403, f"Resource not accessible by {'integration' if installation else 'personal access token'}"
            )
        return scope

    def _installation(self, request: Request, path: str) -> Response:
        self._as_app(request)
        if path.startswith("enterprises/"):
            raise _refuse(404, "Not Found")
        return reply({"id": installation_id(self._scope(path).name), "app_id": APP_ID})

    def _created(self, token: str) -> Response:
        return reply({"token": token, "expires_at": stamp(self.tokens.issued[token].expires, fraction="")}, 201)

    def _access_token(self, request: Request, installation: str) -> Response:
        self._as_app(request)
        return self._created(self.tokens.issue("installation", installation))

    def _registration_token(self, request: Request, path: str) -> Response:
        return self._created(self.tokens.issue("registration", self._as_manager(request, path).name))

    def _runners(self, request: Request, path: str) -> Response:
        runners, query = list(self._as_manager(request, path).runners.values()), request.url.query
        size, page = min(int(query.get("per_page", 30)), 100), int(query.get("page", 1))
        rows = [
            {"id": runner.id, "name": runner.name, "status": "online" if runner.online else "offline"}
            | {"busy": runner.busy and not self.switches.never_busy}
            for runner in runners[(page - 1) * size : page * size]
        ]
        return reply({"total_count": len(runners), "runners": rows})

    def _admin_token(self, request: Request) -> Response:
        name = self.tokens.subject(presented(request, "RemoteAuth"), "registration")
        if name is None:
            raise _refuse(401, "Bad credentials")
        body = request.json()
        if body.get("runner_event") != "register":
            raise _refuse(422, "Invalid request: runner_event")
        if URL(body.get("url", "")).path.strip("/").lower() != name:
            raise _refuse(404, "Not Found")
        version = len(self.tokens.issued) if self.switches.moving_service else 0
        tenant = f"{zlib.crc32(name.encode()):08x}v{version}"
        self.tenants[tenant] = self.world.scope(name)
        url = f"{self.world.url}/_service/{tenant}/"
        return reply({"url": url, "token": self.tokens.issue("admin", tenant), "token_schema": "OAuthAccessToken"})
