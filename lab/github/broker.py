"""What the real Actions runner talks to: its JIT config, the broker, the run service and the log store."""

import base64
import json
from dataclasses import dataclass, field
from urllib.parse import parse_qs

import jwt

from lab.github.shapes import Json
from lab.github.state import Bell, Job, Runner, ScaleSet, Timer, World
from lab.github.tokens import RUNNER_KEY, new_id, opaque_jwt, presented
from lab.wire import Refusal, Request, Response, Router, reply


def _pack(data: object) -> str:
    return base64.b64encode(json.dumps(data).encode()).decode()


def _number(value: int, width: int) -> str:
    return base64.b64encode(value.to_bytes(width)).decode()


_KEY_FILE = _pack(
    {
        "modulus": _number(RUNNER_KEY.public_numbers.n, 256),
        "exponent": _number(RUNNER_KEY.public_numbers.e, 3),
        "d": _number(RUNNER_KEY.d, 256),
        "p": _number(RUNNER_KEY.p, 128),
        "q": _number(RUNNER_KEY.q, 128),
        "dp": _number(RUNNER_KEY.dmp1, 128),
        "dq": _number(RUNNER_KEY.dmq1, 128),
        "inverseQ": _number(RUNNER_KEY.iqmp, 128),
    }
)


def mint(world: World, scale_set: ScaleSet, name: str) -> tuple[Runner, str]:
    """Register a runner, and give its encoded JIT config."""
    runner = scale_set.scope.register(scale_set, name)
    world.credentials[runner.client_id] = runner
    settings = {
        "agentId": runner.id,
        "agentName": name,
        "ephemeral": True,
        "disableUpdate": scale_set.disable_update,
        "workFolder": "_work",
        "useV2Flow": True,
        "serverUrlV2": f"{world.url}/_runner/broker/",
        "padding": "." * 400,  # real configs often exceed 4,096 bytes, a limit of many channels
    }
    login = {
        "scheme": "OAuth",
        "data": {"clientId": runner.client_id, "authorizationUrl": f"{world.url}/_runner/token"},
    }
    return runner, _pack(
        {".runner": _pack(settings), ".credentials": _pack(login), ".credentials_rsaparams": _KEY_FILE}
    )


def client_id(config: str) -> str:
    return str(json.loads(base64.b64decode(json.loads(base64.b64decode(config))[".credentials"]))["data"]["clientId"])


def _taken(status: int) -> Refusal:
    return Refusal(
        reply({"source": "actions-run-service", "statusCode": status, "errorMessage": "job is over"}, status)
    )


@dataclass
class Link:
    """A runner's process, as the broker knows it."""

    runner: Runner
    bell: Bell = field(default_factory=Bell)
    silence: Timer = field(default_factory=Timer)
    polls: int = 0
    acquired: bool = False
    told_to_cancel: bool = False
    reported: bool = False

    @property
    def gone(self) -> bool:
        # After its job a runner is removed too, but to hear that would make it exit with an error.
        return self.runner.removed and not (self.reported or self.runner.unaware)

    def has_news(self) -> bool:
        job = self.runner.job
        return self.gone or bool(
            job and self.runner.busy and (not self.acquired or job.canceling > self.told_to_cancel)
        )


class Broker:
    def __init__(self, world: World) -> None:
        self.world, self.switches = world, world.switches
        self._links: dict[str, Link] = {}  # by client id
        self._tokens: dict[str, Link] = {}
        self.router = Router(
            {
                "POST /_runner/token": self._token,
                "POST /_runner/broker/session": self._open,
                "DELETE /_runner/broker/session": self._close,
                "GET /_runner/broker/message": self._poll,
                "POST /_runner/run/acquirejob": self._acquire,
                "POST /_runner/run/renewjob": self._renew,
                "POST /_runner/run/completejob": self._complete,
                "POST /_runner/results/twirp/.*/Get(Step|Job)LogsSignedBlobURL": self._log_url,
                "POST /_runner/results/twirp/.*": lambda request: reply({"ok": True}),
                "PUT /_runner/logs/([^/]+)/(Step|Job)": self._store_log,
            }
        )

    def _link(self, request: Request) -> Link:
        if link := self._tokens.get(presented(request)):
            return link
        raise Refusal(Response(401))

    def _issue(self, link: Link) -> str:
        self._tokens[token := opaque_jwt(sub=link.runner.name)] = link
        return token

    def _token(self, request: Request) -> Response:
        # All runners share one key, so the signature would prove nothing; the client id is the secret.
        assertion = parse_qs(request.body.decode())["client_assertion"][0]
        runner = self.world.credentials.get(jwt.decode(assertion, options={"verify_signature": False})["sub"])
        if runner and runner.removed and runner.disconnected:
            self.world.reused.append(runner.name)
        if not runner or (runner.removed and (runner.disconnected or runner.connected_at is None)):
            return reply({"error": "invalid_client"}, 400)
        link = self._links.setdefault(runner.client_id, Link(runner))
        return reply({"access_token": self._issue(link), "token_type": "JWT", "expires_in": 3000})

    def _open(self, request: Request) -> Response:
        link = self._link(request)
        runner = link.runner
        if not self.world.connect(runner):
            return Response(403 if runner.removed else 409)

        def notify() -> None:
            if runner.job and runner.busy and not link.acquired:
                runner.scale_set.expect_renewal(runner.job)
            link.bell.ring()

        runner.notify = notify
        self._expect_poll(link)
        return reply({"sessionId": new_id()})

    def _close(self, request: Request) -> Response:
        runner = self._link(request).runner
        runner.disconnected = True
        runner.scale_set.set_online(runner, False)
        # Canceled before its worker is up, the runner signs off without reporting a result.
        if runner.job and runner.job.canceling:
            runner.scale_set.scope.complete(runner.job, "canceled")
        return Response()

    def _expect_poll(self, link: Link) -> None:
        link.silence.start(self.switches.offline_after, lambda: link.runner.scale_set.set_online(link.runner, False))

    async def _poll(self, request: Request) -> Response:
        link = self._link(request)
        runner = link.runner
        if self.switches.runners_too_old:
            return reply({"source": "actions-broker-listener", "errorKind": "RunnerVersionTooOld"}, 403)
        link.silence.cancel()
        link.polls += 1
        try:
            runner.scale_set.set_online(runner, not runner.disconnected, listening=True)
            await link.bell.wait(link.has_news, self.switches.poll_seconds)
        finally:
            link.polls -= 1
            if not link.polls:
                runner.scale_set.set_online(runner, runner.online)
                self._expect_poll(link)
        if link.gone:
            gone = {"source": "actions-broker-listener", "errorKind": "RunnerNotFound", "statusCode": 404}
            return reply(gone | {"errorMessage": "The runner was not found."}, 404)
        if not (runner.job and link.has_news()):
            return Response(202)
        if link.acquired:
            link.told_to_cancel = True
            number, kind, body = 2, "JobCancellation", {"jobId": runner.job.id, "timeout": "00:05:00"}
        else:
            offer = {"runner_request_id": runner.job.id, "run_service_url": f"{self.world.url}/_runner/run/"}
            number, kind, body = 1, "RunnerJobRequest", offer
        return reply({"messageId": number, "messageType": kind, "body": json.dumps(body)})

    def _job(self, request: Request, key: str, status: int) -> tuple[Link, Job]:
        link = self._link(request)
        if not (job := link.runner.job) or not link.runner.busy or request.json().get(key) != job.id:
            raise _taken(status)
        return link, job

    def _acquire(self, request: Request) -> Response:
        link, job = self._job(request, "jobMessageId", 409)
        link.acquired = True
        return reply(self._instructions(job, self._issue(link)))

    def _instructions(self, job: Job, token: str) -> Json:
        base = f"{self.world.url}/_runner"
        login = {"scheme": "OAuth", "parameters": {"AccessToken": token}}
        step = {"type": "action", "id": new_id(), "condition": "success()", "reference": {"type": "script"}}
        return {
            "messageType": "RunnerJobRequest",
            "jobId": job.id,
            "jobDisplayName": job.name,
            "plan": {"planId": new_id()},
            "timeline": {"id": new_id()},
            "resources": {
                "endpoints": [{"name": "SystemVssConnection", "url": f"{base}/run/", "authorization": login}]
            },
            "variables": {"system.github.results_endpoint": {"value": f"{base}/results/"}},
            "contextData": {"github": {"t": 2, "d": [{"k": "repository", "v": job.repository}]}},
            "steps": [step | {"inputs": {"type": 2, "map": [{"key": "script", "value": job.script}]}}],
        }

    def _renew(self, request: Request) -> Response:
        link, job = self._job(request, "jobId", 404)
        link.runner.scale_set.expect_renewal(job)
        return reply({"lockedUntil": "2099-01-01T00:00:00Z"})

    def _complete(self, request: Request) -> Response:
        link, job = self._job(request, "jobId", 404)
        link.reported = True
        link.runner.scale_set.scope.complete(job, request.json()["conclusion"].lower())
        return Response(204)

    def _log_url(self, request: Request, part: str) -> Response:
        self._link(request)
        return reply(
            {"logs_url": f"{self.world.url}/_runner/logs/{request.json()['workflow_job_run_backend_id']}/{part}"}
        )

    def _store_log(self, request: Request, job_id: str, part: str) -> Response:
        job, text = self.world.jobs[job_id], request.body.decode("utf-8-sig", "replace")
        job.log = text if part == "Job" else job.log + text
        return Response(201)
