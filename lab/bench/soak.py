"""2,000 jobs over both forges, while Nomad, the forges and narc are killed at random

narc itself is spared for the first half, so that one process's memory can be followed.
"""

import contextlib
import random
import signal
import time
from collections import Counter
from datetime import datetime

from lab import gitea, github, plain
from lab.bench.rig import memory_mb
from lab.nomad import Nomad, cluster
from lab.process import Daemon, wait_for
from lab.service import Narc, leftovers, running, scale_set, target

JOBS, BATCH, SCRIPT = 2000, 50, "sleep 0.5"
DEADLINE = 2400
FLAT = 1.1  # the most that memory may be of its first sample


def run() -> dict[str, float]:
    random.seed(1)
    with (
        cluster() as nomad,
        github.served(lost_job_after=30) as hub,
        gitea.served(config="ZOMBIE_TASK_TIMEOUT = 60s") as forge,
    ):
        nomad.add_client()
        job = plain.register_light(nomad, logs=False)
        linux = scale_set("linux", job, max=12, idle_timeout="5s", start_timeout="1m")
        forge.add_repo("acme/app")
        with running(nomad, target(hub, "acme", linux), target(forge, "acme", linux)) as narc:
            memory, kills = _storm(nomad, hub, forge, narc)
            with contextlib.suppress(TimeoutError):
                wait_for(lambda: not (leftovers(nomad, job) or hub.runners() or forge.runners()), "tidying", 120, 1)
            left = leftovers(nomad, job)
            ends = [(each.runner, each.result == "succeeded", each.ended_at) for each in hub.jobs]
            for each in forge.jobs():
                ended = datetime.fromisoformat(each["completed_at"]).timestamp()
                ends.append((each.get("runner_name"), each.get("conclusion") == "success", ended))
            failed = {runner: ended for runner, succeeded, ended in ends if runner and not succeeded}
            for runner in failed:
                story = (f"{entry['event']} {entry.get('reason', '')}".strip() for entry in narc.log(runner=runner))
                print(f"The job on {runner} failed:", ", ".join(story))
            return {
                "soak.jobs": len(ends),
                "soak.succeeded": sum(succeeded for _, succeeded, _ in ends),
                "soak.faults.killed_by_narc": _killed(narc, failed),
                "soak.faults.never_run": sum(not runner for runner, _, _ in ends),
                "soak.faults.leaked_variables": sum(each.startswith("nomad/") for each in left),
                "soak.faults.leaked_children": sum(not each.startswith("nomad/") for each in left),
                "soak.faults.leaked_registrations": len(hub.runners()) + len(forge.runners()),
                "soak.faults.memory_grew": int(max(memory.values()) > FLAT * memory[min(memory)]),
                **{f"soak.kills.{victim}": count for victim, count in sorted(kills.items())},
                **{f"soak.memory_mb.after_{count}_jobs": megabytes for count, megabytes in memory.items()},
            }


def _storm(nomad: Nomad, hub: github.GitHub, forge: gitea.Gitea, narc: Narc) -> tuple[dict[int, float], Counter[str]]:
    def count(status: str) -> int:
        return int(forge.call("GET", "/admin/actions/jobs", status=status, page=1, limit=1)["total_count"])

    def bounce(daemon: Daemon) -> None:
        daemon.stop(signal.SIGKILL)
        time.sleep(random.uniform(0, 3))
        daemon.start()

    memory, kills, queued = dict[int, float](), Counter[str](), 0
    deadline, next_kill = time.time() + DEADLINE, time.time() + 10
    while (done := sum(bool(job.result) for job in hub.jobs) + count("completed")) < JOBS and time.time() < deadline:
        if queued < JOBS and queued - done < 2 * BATCH:
            forge.queue("acme/app", "linux", SCRIPT, BATCH)
            hub.call(lambda: [hub.queue("acme", "linux", SCRIPT) for _ in range(BATCH)])
            queued += 2 * BATCH
        if 200 <= done < JOBS / 2 + 100 and not kills["narc"]:
            memory.setdefault(done // 200 * 200, memory_mb(narc))
        if time.time() > next_kill and queued < JOBS:
            victims = ["nomad_server", "nomad_client", "github", "gitea"] + ["narc"] * 2 * (JOBS // 2 in memory)
            kills[victim := random.choice(victims)] += 1
            if victim == "github":
                hub.server.down()
                time.sleep(random.uniform(1, 5))
                hub.server.up()
            else:
                daemons = {"nomad_server": nomad.server, "nomad_client": nomad.clients["node1"], "gitea": forge.daemon}
                bounce(daemons.get(victim, narc.daemon))
            nomad.wait_ready()
            forge.wait_ready()
            next_kill = time.time() + random.uniform(5, 15) + 21 * (victim == "narc")
        forge.call("POST", "/admin/cron/stop_zombie_tasks")
        time.sleep(1)
    return memory, kills


def _killed(narc: Narc, failed: dict[str, float | None]) -> int:
    """The failed jobs whose runner narc deregistered or stopped before the forge had ended them."""
    acts = [entry for entry in narc.log() if entry["event"] in ("runner deregistered", "runner stopped")]
    early = (a for a in acts if datetime.fromisoformat(a["timestamp"]).timestamp() < (failed.get(a["runner"], 0) or 0))
    return len({act["runner"] for act in early if act["reason"] != "evicted"})
