"""The scale set service: sets, runners, sessions and the message queue."""

import re
import time
from typing import Any

from lab.github import shapes
from lab.github.broker import mint
from lab.github.rest import rate_limited
from lab.github.shapes import Json, answer, error, listing
from lab.github.state import Runner, ScaleSet, Scope, Session, World
from lab.github.tokens import Tokens, presented
from lab.wire import Refusal, Request, Response, Router

VERSION = "6.0-preview"
SETS = "/_service/([^/]+)/_apis/runtime/runnerscalesets"
SET = rf"{SETS}/(\d+)"
AGENTS = "/_service/([^/]+)/_apis/distributedtask/pools/0/agents"


def _body(request: Request) -> Any:
    if not request.headers.get("content-type", "").startswith("application/json"):
        raise error(415, "VssRequestContentTypeNotSupportedException", "The request must be application/json.")
    body = request.json()
    return {key.lower(): value for key, value in body.items()} if isinstance(body, dict) else body


def _check_version(request: Request) -> None:
    if request.url.query.get("api-version") != VERSION:
        raise error(400, "VssVersionNotSpecifiedException", f"The api-version must be {VERSION}.")


def _unauthorized() -> Refusal:
    return error(401, "UnauthorizedRequestException", "The token is not valid, or has expired.")


def _set_gone() -> Refusal:
    return error(404, "RunnerScaleSetNotFoundException", "No runner scale set found with this identifier.")


def _refuse_if_busy(*runners: Runner) -> None:
    for runner in runners:
        if runner.busy:
            raise error(400, "TaskAgentJobStillRunningException", f"Runner {runner.name} is still running a job.")


class Service:
    def __init__(self, world: World, tokens: Tokens, tenants: dict[str, Scope]) -> None:
        self.world, self.switches, self.tokens, self.tenants = world, world.switches, tokens, tenants
        self.sessions: dict[str, Session] = {}
        self.router = Router(
            {
                "GET /_queue/messages": self._poll,
                r"DELETE /_queue/messages/(\d+)": self._acknowledge,
                "GET /_service/([^/]+)/_apis/runtime/runnergroups/?": self._groups,
                f"GET {SETS}": self._list_sets,
                f"POST {SETS}": self._create_set,
                f"GET {SET}": self._get_set,
                f"PATCH {SET}": self._update_set,
                f"DELETE {SET}": self._delete_set,
                f"POST {SET}/generatejitconfig": self._mint,
                f"GET {AGENTS}": self._list_runners,
                rf"GET {AGENTS}/(\d+)": self._get_runner,
                rf"DELETE {AGENTS}/(\d+)": self._delete_runner,
                f"POST {SET}/sessions": self._request_session,
                f"PATCH {SET}/sessions/([^/]+)": self._refresh_session,
                f"DELETE {SET}/sessions/([^/]+)": self._close_session,
                f"GET {SET}/acquirablejobs": self._acquirable,
                f"POST {SET}/acquirejobs": self._acquire,
            }
        )

    def _scope(self, request: Request, tenant: str) -> Scope:
        if self.tokens.subject(presented(request), "admin") != tenant:
            raise _unauthorized()
        _check_version(request)
        return self.tenants[tenant]

    def _set(self, request: Request, tenant: str, number: str) -> ScaleSet:
        if scale_set := self._scope(request, tenant).sets.get(int(number)):
            return scale_set
        raise _set_gone()

    def _groups(self, request: Request, tenant: str) -> Response:
        groups, wanted = self._scope(request, tenant).groups, request.url.query.get("groupName")
        rows = [
            {"id": number, "name": name, "size": 0, "isDefaultGroup": number == 1}
            for number, name in groups.items()
            if wanted is None or wanted.lower() == name.lower()
        ]
        return listing(rows, self.switches)

    def _list_sets(self, request: Request, tenant: str) -> Response:
        query = request.url.query
        rows = [
            shapes.scale_set(scale_set)
            for scale_set in self._scope(request, tenant).sets.values()
            if query.get("name", scale_set.name).lower() == scale_set.name.lower()
            and query.get("runnerGroupId", str(scale_set.group)) == str(scale_set.group)
        ]
        return listing(rows, self.switches)

    def _labels(self, body: Json) -> list[str]:
        labels = body.get("labels") or []
        if not labels or not all(isinstance(label, dict) and label.get("name") for label in labels):
            raise error(400, "ArgumentException", "A scale set needs labels, each with a name.")
        return [label["name"] for label in labels[: 1 if self.switches.single_label else None]]

    def _check_place(self, scope: Scope, name: str, group: int, own: ScaleSet | None = None) -> None:
        if not name:
            raise error(400, "ArgumentException", "A scale set needs a name.")
        if group not in scope.groups:
            raise error(404, "RunnerGroupNotFoundException", f"No runner group found with identifier {group}.")
        if any(
            other is not own and (other.name.lower(), other.group) == (name.lower(), group)
            for other in scope.sets.values()
        ):
            raise error(400, "RunnerScaleSetExistsException", f"The runner scale set {name} already exists.")

    def _create_set(self, request: Request, tenant: str) -> Response:
        scope, body = self._scope(request, tenant), _body(request)
        self._check_place(scope, body.get("name"), body.get("runnergroupid"))
        scale_set = scope.create(body["name"], self._labels(body), body["runnergroupid"])
        scale_set.disable_update = (body.get("runnersetting") or {}).get("disableUpdate", False)
        return answer(shapes.scale_set(scale_set), self.switches)

    def _get_set(self, request: Request, tenant: str, number: str) -> Response:
        return answer(shapes.scale_set(self._set(request, tenant, number)), self.switches)

    def _update_set(self, request: Request, tenant: str, number: str) -> Response:
        scale_set, body = self._set(request, tenant, number), _body(request)
        name, group = body.get("name") or scale_set.name, body.get("runnergroupid") or scale_set.group
        self._check_place(scale_set.scope, name, group, scale_set)
        scale_set.name, scale_set.group = name, group
        scale_set.disable_update = (body.get("runnersetting") or {}).get("disableUpdate", scale_set.disable_update)
        if self.switches.patch_labels and body.get("labels"):
            scale_set.labels = self._labels(body)
            scale_set.scope.match()
        return answer(shapes.scale_set(scale_set), self.switches)

    def _delete_set(self, request: Request, tenant: str, number: str) -> Response:
        scale_set = self._set(request, tenant, number)
        _refuse_if_busy(*scale_set.running.values())
        scale_set.scope.delete(scale_set)
        return Response(204)

    def _mint(self, request: Request, tenant: str, number: str) -> Response:
        scale_set, name = self._set(request, tenant, number), _body(request).get("name") or ""
        cap, times = self.switches.registration_cap, scale_set.scope.registered_at
        if not re.fullmatch(r"[A-Za-z0-9._-]{1,64}", name):
            raise error(400, "ArgumentException", f"{name!r} is not a valid runner name.")
        if name.lower() in scale_set.scope.named:
            raise error(409, "TaskAgentExistsException", f"A runner with the name {name} already exists.")
        if cap and len(times) >= cap and time.time() < times[-cap] + 300:
            return rate_limited("429", times[-cap] + 300)
        runner, config = mint(self.world, scale_set, name)
        return answer({"runner": shapes.runner(runner), "encodedJITConfig": config}, self.switches)

    def _list_runners(self, request: Request, tenant: str) -> Response:
        scope, name = self._scope(request, tenant), request.url.query.get("agentName")
        runners = scope.runners.values() if name is None else filter(None, [scope.named.get(name.lower())])
        return listing([] if self.switches.empty_runner_list else list(map(shapes.runner, runners)), self.switches)

    def _runner(self, scope: Scope, number: str) -> Runner:
        if runner := scope.runners.get(int(number)):
            return runner
        raise error(404, "TaskAgentNotFoundException", f"No runner found with identifier {number}.")

    def _get_runner(self, request: Request, tenant: str, number: str) -> Response:
        return answer(shapes.runner(self._runner(self._scope(request, tenant), number)), self.switches)

    def _delete_runner(self, request: Request, tenant: str, number: str) -> Response:
        scope = self._scope(request, tenant)
        if int(number) in scope.runners or self.switches.delete_missing_runner == 404:
            _refuse_if_busy(runner := self._runner(scope, number))
            scope.remove(runner)
        return Response(204)

    def _grant(self, session: Session) -> Response:
        queue = f"{self.world.url}/_queue/messages?sessionId={session.id}&api-version={VERSION}"
        granted = {
            "sessionId": session.id,
            "ownerName": session.owner,
            "runnerScaleSet": shapes.scale_set(session.scale_set),
            "messageQueueUrl": "" if self.switches.empty_queue_url else queue,
            "messageQueueAccessToken": self.tokens.issue("queue", session.id),
            "statistics": shapes.statistics(session.scale_set),
        }
        return answer(granted, self.switches)

    def _request_session(self, request: Request, tenant: str, number: str) -> Response:
        scale_set, owner = self._set(request, tenant, number), _body(request).get("ownername")
        if not owner:
            raise error(400, "ArgumentException", "A session needs an ownerName.")
        if held := scale_set.session:
            if time.time() < held.polled_at + self.switches.session_lapse and not self.switches.session_takeover:
                message = f"The runner scale set {scale_set.name} already has an active session for owner {held.owner}."
                raise error(409, "RunnerScaleSetSessionConflictException", message)
            scale_set.end_session("lapsed")
        return self._grant(self.open_session(scale_set, owner))

    def open_session(self, scale_set: ScaleSet, owner: str) -> Session:
        session = scale_set.session = Session(owner, scale_set)
        self.sessions[session.id] = session
        return session

    def _held(self, request: Request, tenant: str, number: str, session_id: str) -> Session:
        scale_set, session = self._set(request, tenant, number), self.sessions.get(session_id)
        if session and session.state == "evicted":
            raise error(404, "RunnerAdminException", "The session was not found.")
        if not session or session is not scale_set.session:
            raise error(400, "RunnerScaleSetSessionExpiredException", "The session has expired.")
        return session

    def _refresh_session(self, request: Request, *path: str) -> Response:
        return self._grant(self._held(request, *path))

    def _close_session(self, request: Request, *path: str) -> Response:
        self._held(request, *path).scale_set.end_session("closed")
        return Response(204)

    def _served(self, session: Session) -> bool:
        served = session.state == "open" or (session.state == "lapsed" and self.switches.serve_lapsed)
        return served and not session.scale_set.deleted

    def _check_served(self, session: Session) -> None:
        if not self._served(session):
            raise _set_gone() if session.scale_set.deleted else _unauthorized()

    def _listener(self, request: Request) -> Session:
        session = self.sessions.get(self.tokens.subject(presented(request), "queue") or "")
        if not session or (
            request.url.path.startswith("/_queue/") and request.url.query.get("sessionId") != session.id
        ):
            raise _unauthorized()
        _check_version(request)
        self._check_served(session)
        return session

    async def _poll(self, request: Request) -> Response:
        session = self._listener(request)
        scale_set, session.polled_at = session.scale_set, time.time()
        if f"api-version={VERSION}" not in request.headers.get("accept", ""):
            raise error(400, "VssVersionNotSpecifiedException", "The Accept header must name the api-version.")
        if not (capacity := request.headers.get("x-scalesetmaxcapacity", "")).isdigit():
            raise error(400, "ArgumentException", "X-ScaleSetMaxCapacity must be a number.")
        scale_set.set_capacity(int(capacity))
        last = int(request.url.query.get("lastMessageId", 0)) if self.switches.filter_by_last_message else 0
        while scale_set.messages and scale_set.messages[0]["messageId"] <= last:
            scale_set.messages.popleft()
        await scale_set.bell.wait(
            lambda: not self._served(session) or scale_set.next_message(), self.switches.poll_seconds
        )
        self._check_served(session)
        if not (message := scale_set.next_message()):
            return Response(202)
        fresh = {} if self.switches.frozen_redelivery else {"statistics": shapes.statistics(scale_set)}
        return answer(message | fresh, self.switches)

    def _acknowledge(self, request: Request, number: str) -> Response:
        messages = self._listener(request).scale_set.messages
        if messages and messages[0]["messageId"] == int(number):
            messages.popleft()
        elif self.switches.refuse_repeated_ack:
            raise error(404, "MessageNotFoundException", f"No message found with identifier {number}.")
        return Response(204)

    def _acquirable(self, request: Request, tenant: str, number: str) -> Response:
        jobs = self._set(request, tenant, number).available.values()
        offers = [shapes.event("JobAvailable", job, self.switches) for job in jobs]
        return listing(offers, self.switches) if offers else Response(204)

    def _acquire(self, request: Request, tenant: str, number: str) -> Response:
        scale_set, wanted = self._listener(request).scale_set, _body(request)
        if (self.tenants.get(tenant), int(number)) != (scale_set.scope, scale_set.id):
            raise _unauthorized()
        if not isinstance(wanted, list):
            raise error(400, "ArgumentException", "The body must be a list of request ids.")
        return listing([request_id for request_id in wanted if scale_set.acquire(request_id)], self.switches)
