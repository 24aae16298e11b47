"""A runner for either forge that only acts out its job. Thousands are started, so it imports as little as it can.

For GitHub it speaks plain HTTP only, with no proxy.
"""

import binascii
import json
import os
import re
import socket
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def act_out(script: str) -> tuple[float, bool]:
    """How long a script takes, by its `sleep N`, and whether it succeeds, by its `exit N`."""
    return sum(map(float, re.findall(r"\bsleep (\d*\.?\d+)", script))), not re.search(r"\bexit [1-9]", script)


def _request(method: str, url: str, body: str, token: str, timeout: float) -> "tuple[int, Any]":
    authority, _, path = url.removeprefix("http://").partition("/")
    host, _, port = authority.partition(":")
    head = f"{method} /{path} HTTP/1.0\r\nHost: {authority}\r\nAuthorization: Bearer {token}\r\n"
    with socket.socket() as connection:
        connection.settimeout(timeout)
        connection.connect((host.encode(), int(port)))  # as bytes, which spares loading the IDNA codec
        connection.sendall(f"{head}Content-Length: {len(body)}\r\n\r\n{body}".encode())
        headers, _, content = connection.makefile("rb").read().partition(b"\r\n\r\n")
    if not headers or (status := int(headers.split()[1])) >= 500:
        raise ConnectionError(url)
    return status, json.loads(content) if content.startswith(b"{") else None


def _call(method: str, url: str, body: str = "", token: str = "", patience: float | None = None) -> "Any":
    """The reply's JSON. Like the real runner it outlasts an outage, and exits on a refusal."""
    deadline = time.monotonic() + (patience or float("inf"))
    while (left := deadline - time.monotonic()) > 0:
        try:
            status, content = _request(method, url, body, token, min(left, 100))
        except OSError:
            time.sleep(max(0, min(0.5, deadline - time.monotonic())))
            continue
        if status >= 400:
            print(f"{method} {url}: {status}")
            raise SystemExit(0 if status == 404 else 1)
        return content
    return None


def github(config: str) -> None:
    files = {
        name: json.loads(binascii.a2b_base64(text)) for name, text in json.loads(binascii.a2b_base64(config)).items()
    }
    broker, login = files[".runner"]["serverUrlV2"], files[".credentials"]["data"]
    parts = {"alg": "none"}, {"sub": login["clientId"]}
    assertion = "".join(binascii.b2a_base64(json.dumps(part).encode()).decode().rstrip("=\n") + "." for part in parts)
    token = _call("POST", login["authorizationUrl"], f"client_assertion={assertion}")["access_token"]
    _call("POST", f"{broker}session", "{}", token)
    print("Listening for Jobs", flush=True)
    try:
        while not (message := _call("GET", f"{broker}message", "", token)):
            pass
        offer = json.loads(message["body"])
        service, job = offer["run_service_url"], {"jobId": offer["runner_request_id"]}
        steps = _call("POST", f"{service}acquirejob", json.dumps({"jobMessageId": job["jobId"]}), token)["steps"]
        seconds, succeeds = act_out(steps[0]["inputs"]["map"][0]["value"])
        end, result = time.monotonic() + seconds, "succeeded" if succeeds else "failed"
        while (left := end - time.monotonic()) > 0:
            _call("POST", f"{service}renewjob", json.dumps(job), token)
            if _call("GET", f"{broker}message", "", token, patience=min(left, 60)):
                end, result = 0, "canceled"
        _call("POST", f"{service}completejob", json.dumps(job | {"conclusion": result}), token)
        print("Job completed with result:", result)
    finally:
        _call("DELETE", f"{broker}session", "", token, patience=1)


def gitea(config: str) -> None:
    from lab import gitea_runner

    def pretend(task: gitea_runner.Task) -> bool:
        seconds, succeeds = act_out(task.workflow)
        return not task.stopped.wait(seconds) and succeeds

    gitea_runner.daemon(json.loads(config), {"fetch_interval": "200ms"}, pretend)


def main() -> None:
    with open(f"{os.environ['NOMAD_SECRETS_DIR']}/credential") as file:  # noqa: PTH123 (pathlib is slow to import)
        forge, config = file.read().split("\n", 1)
    {"github": github, "gitea": gitea}[forge](config)
