"""Checks each of narc's calls against the invariants, at the moment it lands."""

import json
import re
import time

from lab.github import PAT, GitHub
from lab.memory.clock import EPOCH
from lab.memory.gitea import MemoryGitea
from lab.memory.nomad import MemoryNomad
from lab.memory.scheduler import Json
from lab.wire import Request
from narc.config import Config

FOREIGN = "foreign"  # in the name of whatever narc did not create


class Referee:
    def __init__(self, nomad: MemoryNomad, github: GitHub, gitea: MemoryGitea) -> None:
        self.breaches: list[str] = []
        self._nomad, self._github, self._gitea = nomad, github, gitea
        self._max: dict[tuple[str, str], int] = {}
        self._max_duration = 0.0
        self._credentials: dict[str, str] = {}  # the runner that each was for

    def allow(self, config: Config) -> None:
        for target in config.target:
            for each in target.scaleset:
                maxes = each.max, self._max.get((target.url, each.name), 0), *(s.max or 0 for s in each.schedule)
                self._max[target.url, each.name], self._max_duration = max(maxes), each.max_duration

    def check(self, request: Request) -> None:
        if request.method == "GET":
            return
        call = f"{request.method} {request.url.path}"
        self._require(FOREIGN not in call, f"touched what is not narc's: {call}")
        if match := re.fullmatch("POST /v1/job/(.+)/scale", call):
            self._stop(self._nomad.jobs[match[1]])
        elif re.fullmatch("POST /v1/job/.+/dispatch", call):
            self._dispatch(request)
        elif match := re.fullmatch("PUT /v1/var/nomad/jobs/.+/(.+)", call):
            credential = request.json()["Items"]["jitconfig"]
            self._require(self._credentials.setdefault(credential, match[1]) == match[1], "reused a credential")
            self._require(PAT not in credential and "registration-secret" not in credential, "gave away a token")
        elif match := re.fullmatch("DELETE /v1/var/nomad/jobs/.+/(.+)", call):
            self._require(not self._running(match[1]), f"deleted the credential of {match[1]}, which is running")
        elif match := re.fullmatch(r"DELETE /api/v1/.*/runners/(\d+)", call):
            runner = self._gitea.registered.get(int(match[1]))
            self._require(not (runner and runner.job and self._running(runner.name)), f"stranded {runner}")

    def check_silence(self, output: str) -> None:
        secrets = [json.loads(each)["token"] if each[0] == "{" else each[-200:] for each in self._credentials]
        assert not any(secret in output for secret in [*secrets, PAT, "registration-secret"])

    def _stop(self, child: Json) -> None:
        name = child["Meta"]["runner_name"]
        started = [job.started_at or 0 for job in self._github.jobs if job.runner == name and not job.result]
        started += [job.started_at for job in self._gitea.jobs if job.runner == name and not job.result]
        in_time = any(time.time() - start < self._max_duration for start in started)
        self._require(not (in_time and self._running(name)), f"stopped {name}, which has a job")

    def _dispatch(self, request: Request) -> None:
        meta = request.json()["Meta"]
        self.check_silence(f"{request.url} {request.body.decode()}")
        owner = meta["narc_target"], meta["narc_scaleset"]
        metas = [child["Meta"] for child in self._nomad.children()]
        live = sum((each["narc_target"], each["narc_scaleset"]) == owner for each in metas)
        is_repeat = request.url.query.get("idempotency_token") in self._nomad.dispatched
        self._require(is_repeat or live < self._max[owner], f"went over max in {owner}")

    def _running(self, runner: str) -> bool:
        """Whether the runner's own allocation runs. A replacement holds a spent credential, and no job."""
        children = (child for child in self._nomad.children() if child["Meta"]["runner_name"] == runner)
        firsts = (first for child in children for first in self._nomad.allocations[child["ID"]][:1])
        return any(first["DesiredStatus"] == "run" and first["ClientStatus"] == "running" for first in firsts)

    def _require(self, holds: bool, breach: str) -> None:
        if not holds:
            self.breaches.append(f"at {time.time() - EPOCH:.3f}: {breach}")
