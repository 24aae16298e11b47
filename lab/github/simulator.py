"""The simulator as tests see it."""

import contextlib
import functools
import json
import math
import time
from collections.abc import Callable, Iterator, Sequence
from email.utils import formatdate
from ssl import SSLContext
from typing import Any, Concatenate, ParamSpec, TypeVar

from lab.github import broker
from lab.github.puppet import Puppet
from lab.github.rest import Limit, Rest, rate_limited
from lab.github.service import Service
from lab.github.state import Job, Runner, ScaleSet, World
from lab.github.switches import Switches
from lab.github.tokens import Kind, Tokens
from lab.namespace import ADDRESS
from lab.wire import Faults, Request, Response, Server, serve

P = ParamSpec("P")
T = TypeVar("T")

# Paths, for `faults`.
POLL = "^/_queue/messages$"
RUNNER_TRAFFIC = "^/_runner/"
API = "^/(?!_runner/)"  # all that an autoscaler calls
SHORT_CALLS = "^/(?!_runner/|_queue/messages$)"  # the same without the long poll


def _on_loop(method: Callable[Concatenate["GitHub", P], T]) -> Callable[Concatenate["GitHub", P], T]:
    @functools.wraps(method)
    def hop(self: "GitHub", /, *args: P.args, **kwargs: P.kwargs) -> T:
        return self.call(method, self, *args, **kwargs)

    return hop


class GitHub:
    """A handler for every host of one GitHub. `url` decides where REST is: on an `api.` host, or under /api/v3.

    A scope is the path of a target's URL: "acme", "acme/app" or "enterprises/big". A job goes only to scale sets of its
    own scope. Under `served()` any thread may call these methods; otherwise call them inside a running loop. The jobs,
    runners and scale sets they return are live.
    """

    server: Server  # only under served()

    def __init__(self, url: str = "https://github.com", **switches: Any) -> None:
        self.switches = Switches(**switches)
        self.faults = Faults(self._route)
        self.world, self.tokens = World(url, self.switches), Tokens(self.switches)
        self.impatient_calls = 0  # made during a rate limit, after being told of it
        self._rest, self._broker = Rest(self.world, self.tokens), broker.Broker(self.world)
        self._service = Service(self.world, self.tokens, self._rest.tenants)
        self._limit: tuple[Limit, float, bool] = "429", 0, False
        self._told_at = math.inf

    async def __call__(self, request: Request) -> Response:
        return await self.faults(request)

    async def _route(self, request: Request) -> Response:
        if request.url.path.startswith("/_runner/"):
            return await self._broker.router(request)
        is_service = request.url.path.startswith(("/_service/", "/_queue/"))
        form, until, rest_only = self._limit
        if time.time() < until and not (is_service and rest_only):
            # Calls already on their way could not have known.
            self.impatient_calls += time.time() > self._told_at + 0.5
            self._told_at = min(self._told_at, time.time())
            response = rate_limited(form, until)
        else:
            response = await (self._service.router if is_service else self._rest)(request)
        trace = {"activityid" if is_service else "x-github-request-id": f"lab-{len(self.faults.calls)}"}
        date = {} if is_service else {"date": formatdate(self.tokens.now(), usegmt=True)}
        return Response(response.status, {**response.headers, **trace, **date}, response.body)

    def call(self, function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Run a function on the simulator's loop, with nothing else in between."""
        return self.server.call(function, *args, **kwargs) if hasattr(self, "server") else function(*args, **kwargs)

    @property
    def url(self) -> str:
        return self.world.url

    @property
    def jobs(self) -> list[Job]:
        return list(self.world.jobs.values())

    @property
    def rest_calls(self) -> int:
        """The calls that spent REST quota."""
        return self._rest.calls

    @property
    def minted(self) -> int:
        """The registrations ever made."""
        return len(self.world.credentials)

    @property
    def peak_calls(self) -> int:
        """The most calls open at once, long polls aside. They overlap only with `faults.add(latency=...)`."""
        return self.faults.peak(path=SHORT_CALLS)

    @property
    def reused(self) -> list[str]:
        """The runners whose JIT config a second process tried to use."""
        return self.world.reused

    @_on_loop
    def queue(self, scope: str, labels: str | Sequence[str], script: str = "true", name: str = "test") -> Job:
        home = self.world.scope(scope)
        owner, _, repository = home.name.removeprefix("enterprises/").partition("/")
        wanted = [labels] if isinstance(labels, str) else list(labels)
        job = Job(home.name, wanted, script, name, f"{owner}/{repository or 'app'}", 2**32 + len(self.world.jobs))
        self.world.jobs[job.id] = job
        home.queue(job)
        return job

    @_on_loop
    def cancel(self, job: Job) -> None:
        self.world.scope(job.scope).cancel(job)

    @_on_loop
    def runners(self, scope: str | None = None) -> list[Runner]:
        """The registrations of one scope, or of all."""
        scopes = [self.world.scope(scope)] if scope else self.world.scopes.values()
        return [runner for home in scopes for runner in home.runners.values()]

    @_on_loop
    def scale_sets(self, scope: str | None = None) -> list[ScaleSet]:
        scopes = [self.world.scope(scope)] if scope else self.world.scopes.values()
        return [scale_set for home in scopes for scale_set in home.sets.values()]

    def scale_set(self, scope: str, name: str) -> ScaleSet | None:
        return next((scale_set for scale_set in self.scale_sets(scope) if scale_set.name == name), None)

    def _existing(self, scope: str, name: str) -> ScaleSet:
        if scale_set := self.scale_set(scope, name):
            return scale_set
        raise LookupError(f"{scope} has no scale set {name}")

    def _registered(self, name: str) -> Runner:
        for scope in self.world.scopes.values():
            if runner := scope.named.get(name.lower()):
                return runner
        raise LookupError(f"no runner is registered as {name}")

    @_on_loop
    def add_group(self, scope: str, name: str) -> int:
        groups = self.world.scope(scope).groups
        groups[number := len(groups) + 1] = name
        return number

    @_on_loop
    def add_scale_set(self, scope: str, name: str, labels: Sequence[str] = (), group: int = 1) -> ScaleSet:
        """A scale set that someone else made."""
        return self.world.scope(scope).create(name, list(labels or [name]), group)

    @_on_loop
    def mint(self, scope: str, scale_set: str, runner: str) -> str:
        """A JIT config, with no autoscaler. The set is made if need be, and gets jobs without being polled."""
        home = self.scale_set(scope, scale_set) or self.add_scale_set(scope, scale_set)
        if home.capacity is None:
            home.set_capacity(math.inf)
        return broker.mint(self.world, home, runner)[1]

    @_on_loop
    def connect(self, config_or_name: str, *, takes: bool = True, finishes: bool = True) -> Puppet:
        """Start an in-process runner from a JIT config, or as a registered name."""
        is_name = len(config_or_name) <= 64
        runner = (
            self._registered(config_or_name) if is_name else self.world.credentials[broker.client_id(config_or_name)]
        )
        return Puppet(self.world, runner, self.call, takes, finishes)

    @_on_loop
    def remove_runner(self, name: str, *, unnoticed: bool = False) -> None:
        """Make a registration vanish, and lose its job if it has one. Its process exits, unless `unnoticed`."""
        runner = self._registered(name)
        runner.unaware = unnoticed
        runner.scale_set.scope.remove(runner)

    @_on_loop
    def delete_scale_set(self, scope: str, name: str) -> None:
        self.world.scope(scope).delete(self._existing(scope, name))

    @_on_loop
    def evict_session(self, scope: str, name: str) -> None:
        self._existing(scope, name).end_session("evicted")

    @_on_loop
    def hold_session(self, scope: str, name: str, owner: str = "another") -> None:
        """Give the set's session to a process that dies at once. It lapses after `switches.session_lapse`."""
        self.evict_session(scope, name)
        self._service.open_session(self._existing(scope, name), owner)

    @_on_loop
    def expire_tokens(self, *kinds: Kind) -> None:
        """Expire these kinds of token, or all, before their time."""
        self.tokens.expire(*kinds)

    @_on_loop
    def send(self, scope: str, name: str, body: object = None, kind: str = "RunnerScaleSetJobMessages") -> None:
        """Queue a message of your own. Its body is a list of events, any text, or absent."""
        self._existing(scope, name).post(body if body is None or isinstance(body, str) else json.dumps(body), kind)

    @_on_loop
    def rate_limit(self, seconds: float, form: Limit = "429", *, rest_only: bool = False) -> None:
        self._limit, self._told_at = (form, time.time() + seconds, rest_only), math.inf


@contextlib.contextmanager
def served(host: str = ADDRESS, ssl: SSLContext | None = None, **switches: Any) -> Iterator[GitHub]:
    """A simulator on a socket. To have it known by a name, as behind a proxy, set `world.url`."""
    github = GitHub(**switches)
    with serve(github, host, ssl) as github.server:
        github.world.url = github.server.url
        yield github
