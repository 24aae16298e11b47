"""GitHub's runner with no VM, from its start to a job's first step, before and after its rehearsal."""

import socket
import statistics
import time
from pathlib import Path

from lab import actions_runner, github
from lab.namespace import ADDRESS
from lab.process import scratch
from narc.guest.rehearsal import rehearse

SAMPLES = 15


def run() -> dict[str, float]:
    with scratch() as plain, scratch() as rehearsed, github.served() as hub:
        actions_runner.install(plain)
        assert rehearse(actions_runner.install(rehearsed))
        samples = [[_first_step(hub, root) for root in (plain, rehearsed)] for _ in range(SAMPLES)]
    before, after = map(statistics.median, zip(*samples, strict=True))
    return {"runner.plain_s": before, "runner.rehearsed_s": after}


def _first_step(hub: github.GitHub, root: Path) -> float:
    with socket.create_server((ADDRESS, 0)) as home:
        home.settimeout(60)
        credential = hub.mint("acme", "linux", f"runner-{hub.minted}")
        hub.queue("acme", "linux", f": >/dev/tcp/{ADDRESS}/{home.getsockname()[1]}")
        with actions_runner.started(root, credential) as agent:
            began = time.perf_counter()
            home.accept()[0].close()
            took = time.perf_counter() - began
            agent.wait()
    return took
