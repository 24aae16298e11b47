"""Give GitHub's runner one made-up job on loopback, so that .NET records which methods a job needs.

Most of the runner's start is .NET compiling those. With the record, a second core compiles them ahead of need. VM and
container recipes both run this, after narc.guest.install:

python3 -m narc.guest.rehearsal
"""

import base64
import json
import os
import shutil
import signal
import subprocess
import tempfile
import threading
import time
import uuid
from collections.abc import Iterable
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

from narc.guest.runner import JIT_PROFILE, ROOT, say, start_github

TIMEOUT = 300
_RECORD = {
    "DOTNET_MultiCoreJitProfile": str(JIT_PROFILE),
    "DOTNET_MultiCoreJitMinNumCpus": "1",  # the machine that bakes may have only one
}


def _pack(data: object) -> str:
    return base64.b64encode(json.dumps(data).encode()).decode()


_TOKEN = ".".join(_pack(part).rstrip("=") for part in [{"typ": "JWT", "alg": "HS256"}, {"sub": "none"}, "unsigned"])


def rehearse(folder: Path, timeout: float = TIMEOUT) -> bool:
    """Leaves nothing in the runner's folder but the records, and those only if the job was run to its end."""
    before = set(folder.iterdir())
    records = [cwd / JIT_PROFILE.parent for cwd in (folder, folder / "bin")]  # the listener's and the worker's
    for record in records:
        record.mkdir(exist_ok=True)
    worked = _perform(folder, timeout) and all(any(record.iterdir()) for record in records)
    traces = set(folder.iterdir()) - before
    _remove(traces.difference(records) if worked else traces.union(records))
    return worked


def _perform(folder: Path, timeout: float) -> bool:
    with _Forge() as forge, tempfile.TemporaryDirectory() as home:
        threading.Thread(target=forge.serve_forever, daemon=True).start()
        env = {"PATH": os.defpath, "HOME": home, "TMPDIR": home} | _RECORD
        with start_github(
            _credential(forge.url), env, folder, stdout=subprocess.DEVNULL, start_new_session=True
        ) as runner:
            watchdog = threading.Timer(timeout, os.killpg, [runner.pid, signal.SIGKILL])
            watchdog.start()
        watchdog.cancel()
        forge.shutdown()
        return runner.returncode == 0 and Path(home, "done").exists()


def _remove(paths: Iterable[Path]) -> None:
    for path in paths:
        shutil.rmtree(path) if path.is_dir() else path.unlink()


def _credential(url: str) -> str:
    settings = {"agentId": 1, "agentName": "rehearsal", "ephemeral": True, "disableUpdate": True, "workFolder": "_work"}
    login = {"scheme": "OAuthAccessToken", "data": {"token": _TOKEN}}
    return _pack({".runner": _pack(settings | {"useV2Flow": True, "serverUrlV2": url}), ".credentials": _pack(login)})


def _replies(url: str) -> dict[str, object]:
    """By the last part of a request's path."""
    offer = {"runner_request_id": "1", "run_service_url": url}
    login = {"scheme": "OAuth", "parameters": {"AccessToken": _TOKEN}}
    script = {"type": 2, "map": [{"key": "script", "value": 'echo rehearsed | tee "$HOME/done"'}]}
    step = {"type": "action", "id": _id(), "condition": "success()", "reference": {"type": "script"}, "inputs": script}
    return {
        "session": {"sessionId": _id()},
        "message": {"messageId": 1, "messageType": "RunnerJobRequest", "body": json.dumps(offer)},
        "acquirejob": {
            "messageType": "RunnerJobRequest",
            "jobId": _id(),
            "jobDisplayName": "rehearsal",
            "plan": {"planId": _id()},
            "timeline": {"id": _id()},
            "resources": {"endpoints": [{"name": "SystemVssConnection", "url": url, "authorization": login}]},
            "variables": {"system.github.results_endpoint": {"value": url}},
            "contextData": {"github": {"t": 2, "d": [{"k": "repository", "v": "narc/rehearsal"}]}},
            "steps": [step],
        },
        "renewjob": {"lockedUntil": "2999-01-01T00:00:00Z"},
    }


def _id() -> str:
    return str(uuid.uuid4())


class _Forge(ThreadingHTTPServer):
    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/"
        self.replies = _replies(self.url)

    def reply(self, call: str) -> object:
        if call != "message":
            return self.replies.get(call, {"ok": True, "logs_url": f"{self.url}logs/rehearsal"})
        if call not in self.replies:
            time.sleep(1)  # the runner polls on while it works
        return self.replies.pop(call, None)

    def handle_error(self, *_: Any) -> None:
        """The runner hangs up on its polls."""


class _Handler(BaseHTTPRequestHandler):
    server: _Forge

    def do_GET(self) -> None:
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        body = json.dumps(self.server.reply(self.path.partition("?")[0].rpartition("/")[2])).encode()
        self.send_response(201 if self.command == "PUT" else 200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    do_POST = do_PUT = do_DELETE = do_GET

    def log_message(self, *_: Any) -> None:
        pass


if __name__ == "__main__":
    # A later runner may want more of a forge than this one gives. It then only starts more slowly.
    if (ROOT / "github").exists():
        say("rehearsed a job" if rehearse(ROOT / "github") else "the runner did not finish its rehearsal")
