#!/usr/bin/env python3
"""A stand-in for Gitea's runner, with its command line: `daemon [--once] [--config FILE]` and `--version`.

It is copied alone into VMs and containers. There it needs Python 3.11 with its standard library, bash, and nektos/act
as `act` on PATH or beside this file. Only `run:` steps work, and always on the host.

As with the real one, a job stops only when a reply says that it has ended. An error never stops it, so the job of a
deleted runner runs on. An idle runner exits on a 401, which Gitea 1.25 does not send for a deleted one.
"""

import argparse
import base64
import contextlib
import functools
import http.client
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
import urllib.request
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

VERSION = "v0.0.0-stand-in"
Json = dict[str, Any]


class RunnerError(Exception):
    def __init__(self, message: str, status: int = 0) -> None:
        super().__init__(message)
        self.status = status


def _now() -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())


def _say(level: str, message: str) -> None:
    print(f'time="{_now()}" level={level} msg={json.dumps(message)}', file=sys.stderr, flush=True)


class Client:
    """Gitea's runner protocol, spoken as the runner that a `.runner` file describes."""

    def __init__(self, registration: Mapping[str, Any], *, proxies: dict[str, str] | None = None) -> None:
        self.registration = registration
        self.labels = [label.partition(":")[0] for label in registration.get("labels", [])]
        self.tasks_version = 0
        self._sent: dict[str, int] = {}
        # A bare opener, which hands back error replies like any other.
        self._opener = urllib.request.OpenerDirector()
        secure = registration["address"].startswith("https:")
        self._opener.add_handler(urllib.request.HTTPSHandler() if secure else urllib.request.HTTPHandler())
        self._opener.add_handler(urllib.request.ProxyHandler(proxies))

    def call(self, method: str, **body: object) -> Json:
        url = f"{self.registration['address'].rstrip('/')}/api/actions/runner.v1.RunnerService/{method}"
        login = {f"x-runner-{key}": self.registration[key] for key in ("uuid", "token") if key in self.registration}
        request = urllib.request.Request(url, json.dumps(body).encode(), {"content-type": "application/json"} | login)
        try:
            with self._opener.open(request, timeout=30) as reply:
                status, content = reply.status, reply.read()
        except (OSError, http.client.HTTPException) as error:
            raise RunnerError(f"{method}: {error}") from error
        if status != 200:
            raise RunnerError(f"{method}: {status} {content.decode(errors='replace')}", status)
        return dict(json.loads(content))

    def declare(self, labels: Sequence[str] | None = None) -> None:
        self.call("Declare", version=VERSION, labels=self.labels if labels is None else list(labels))

    def fetch(self) -> Json | None:
        """A task, if there is one. Gitea looks only if its version has moved since the last call."""
        reply = self.call("FetchTask", tasksVersion=str(self.tasks_version))
        self.tasks_version = 0 if "task" in reply else max(self.tasks_version, int(reply.get("tasksVersion", 0)))
        return reply.get("task")

    def log(self, task: Json, lines: Sequence[str], *, last: bool = False) -> int:
        """Append to the task's log. Returns how many of the lines were taken."""
        rows, index = [{"time": _now(), "content": line} for line in lines], self._sent.get(task["id"], 0)
        reply = self.call("UpdateLog", taskId=task["id"], index=str(index), rows=rows, noMore=last)
        self._sent[task["id"]] = int(reply.get("ackIndex", 0))
        return self._sent[task["id"]] - index

    def update(self, task: Json, result: str | None = None) -> str | None:
        """Report progress, or the result: success, failure or cancelled. Returns the result that Gitea holds."""
        ending = {"result": f"RESULT_{result.upper()}", "stoppedAt": _now()} if result else {}
        held: str = self.call("UpdateTask", state={"id": task["id"]} | ending)["state"].get("result", "")
        return held.removeprefix("RESULT_").lower() or None


class Task:
    """A job in this runner's hands."""

    def __init__(self, message: Json, labels: Sequence[str]) -> None:
        self.message, self.labels = message, labels
        self.workflow = base64.b64decode(message["workflowPayload"]).decode()
        self.lines: list[str] = []  # not yet sent
        self.stopped = threading.Event()


def run_with_act(task: Task) -> bool:
    context = task.message["context"]
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        Path(folder, "workflow.yml").write_text(task.workflow)
        inputs = {
            "event.json": context.get("event"),
            "secrets.yml": task.message.get("secrets"),
            "vars.yml": task.message.get("vars"),
        }
        for name, content in inputs.items():
            Path(folder, name).write_text(json.dumps(content or {}))
        command = [
            shutil.which("act") or str(Path(__file__).with_name("act")),
            context["event_name"],
            *("-W", "workflow.yml", "-e", "event.json", "--secret-file", "secrets.yml", "--var-file", "vars.yml"),
            *("--action-offline-mode", "--no-cache-server", "--container-daemon-socket", "-", "--json"),
            *("--action-cache-path", f"{folder}/.cache", "--env", f"GITHUB_REPOSITORY={context['repository']}"),
            *(f"--platform={label}=-self-hosted" for label in task.labels),
        ]
        env = {"HOME": folder, **os.environ, "ACT_DISABLE_VERSION_CHECK": "1"}
        pipes: Json = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        with subprocess.Popen(command, cwd=folder, env=env, text=True, errors="replace", **pipes) as act:

            def interrupt() -> None:
                task.stopped.wait()
                act.terminate()

            threading.Thread(target=interrupt, daemon=True).start()
            for line in act.stdout or []:
                entry = json.loads(line) if line.startswith("{") else {"msg": line}
                # The rest is about the Docker daemon and git checkout that act finds missing.
                if entry.get("raw_output") or entry.get("level") not in ("info", "warning"):
                    task.lines += entry["msg"].splitlines()
        return act.returncode == 0


def _seconds(duration: str) -> float:
    units = {"ms": 0.001, "s": 1, "m": 60, "h": 3600}
    return sum(float(number) * units[unit] for number, unit in re.findall(r"([\d.]+)(ms|s|m|h)", str(duration)))


def _work(client: Client, task: Task, execute: Callable[[Task], bool], overdue: Callable[[], bool]) -> None:
    result = "failure"

    def run() -> None:
        nonlocal result
        try:
            result = "success" if execute(task) else "failure"
        except OSError as error:
            task.lines.append(str(error))

    worker = threading.Thread(target=run)
    worker.start()
    while worker.is_alive():
        with contextlib.suppress(RunnerError):
            if lines := task.lines[:]:
                del task.lines[: client.log(task.message, lines)]
            if client.update(task.message):
                task.stopped.set()
        if overdue():
            task.stopped.set()
        worker.join(1)
    for attempt in range(10):
        try:
            # The log goes first, because the result deletes an ephemeral runner.
            del task.lines[: client.log(task.message, task.lines or [f"Job ended: {result}"], last=True)]
            client.update(task.message, result)
            return
        except RunnerError as error:
            _say("warning", str(error))
            if overdue():
                return
            time.sleep(0.1 * 2**attempt)


def daemon(registration: Json, config: Json, execute: Callable[[Task], bool], *, once: bool = False) -> None:
    """Take jobs until told to stop. `config` is the `runner` section of the configuration."""
    client = Client(registration | {"labels": config.get("labels") or registration.get("labels", [])})
    told_to_stop: list[float] = []
    for number in signal.SIGINT, signal.SIGTERM:
        signal.signal(number, lambda *_: told_to_stop.append(time.monotonic()))

    def overdue(started: float) -> bool:
        deadlines = [moment + _seconds(config.get("shutdown_timeout", "0s")) for moment in told_to_stop]
        return time.monotonic() >= min([started + (_seconds(config.get("timeout", "")) or 3 * 3600), *deadlines])

    _say("info", "Starting runner daemon")
    client.declare()
    labels = " ".join(client.labels)
    _say(
        "info",
        f"runner: {registration['name']}, with version: {VERSION}, with labels: [{labels}], declare successfully",
    )
    while not told_to_stop:
        try:
            message = client.fetch()
        except RunnerError as error:
            if error.status == 401:
                raise
            _say("error", f"failed to fetch task: {error}")
            message = None
        if message:
            _say("info", f"task {message['id']} repo is {message['context']['repository']}")
            _work(client, Task(message, client.labels), execute, functools.partial(overdue, time.monotonic()))
            if once or registration.get("ephemeral"):
                return
        next_fetch = time.monotonic() + (_seconds(config.get("fetch_interval", "")) or 2)
        while not told_to_stop and time.monotonic() < next_fetch:
            time.sleep(0.1)


def read_config(text: str) -> Json:
    """The `runner` section, from JSON or from YAML of plain `key: value` lines and block or JSON lists."""
    if text.lstrip().startswith("{"):
        return dict(json.loads(text).get("runner", {}))
    section = re.search(r"^runner:.*\n((?:[ #].*\n|\n)*)", text + "\n", re.MULTILINE)
    config: Json = {}
    key = ""
    for line in (re.sub(r"(^|\s)#.*", "", line).strip() for line in (section[1] if section else "").splitlines()):
        if line.startswith("- "):
            config[key] = [*(config[key] or []), line[2:].strip("\"' ")]
        elif line:
            key, _, value = (part.strip() for part in line.partition(":"))
            config[key] = json.loads(value) if value.startswith("[") else value.strip("\"'")
    return config


def main() -> None:
    parser = argparse.ArgumentParser(prog="gitea-runner")
    parser.add_argument("command", choices=["daemon"])
    parser.add_argument("-c", "--config", type=Path)
    parser.add_argument("--once", action="store_true")
    parser.add_argument("-v", "--version", action="version", version=f"gitea-runner version {VERSION}")
    arguments = parser.parse_args()
    try:
        config = read_config(arguments.config.read_text()) if arguments.config else {}
        registration = json.loads(Path(config.get("file") or ".runner").read_text())
        if not isinstance(registration.get("id"), int):
            raise ValueError("failed to load registration file: id must be a number")
        daemon(registration, config, run_with_act, once=arguments.once)
    except (OSError, ValueError, RunnerError) as error:
        sys.exit(f"Error: {error}")


if __name__ == "__main__":
    main()
