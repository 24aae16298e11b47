"""A node whose agent stays away until the servers miss it."""

import signal

from lab import plain
from lab.nomad import cluster
from lab.process import wait_for
from lab.service import leftovers, running, scale_set, target


def test_its_job_finishes_and_its_idle_runner_is_replaced(github):
    with cluster('server {\n heartbeat_grace = "3s"\n min_heartbeat_ttl = "2s"\n}') as nomad:
        agent, job = nomad.add_client(), plain.register_light(nomad)
        with running(nomad, target(github, "acme", scale_set("linux", job, warm=1, max=2))) as narc:
            ci = github.queue("acme", "linux", "sleep 600")
            wait_for(lambda: narc.runners("busy") and narc.runners("idle"), "the job and a warm runner")
            nomad.add_client("node2")
            agent.stop(signal.SIGKILL)
            wait_for(lambda: [each["node"] for each in narc.runners("idle")] == ["node2"], "a warm runner elsewhere")
            assert [entry["reason"] for entry in narc.log("runner ended")] == ["node_lost"]

            agent.start()
            (busy,) = narc.runners("busy")
            path = f"/allocation/{busy['allocation']}"
            wait_for(lambda: nomad.call("GET", path)["ClientStatus"] == "running", "the node to return")
            assert ci.state == "running"
            github.cancel(ci)
            wait_for(lambda: ci.runner not in " ".join(leftovers(nomad, job)), "the runner to be reaped")
            assert ci.result == "canceled"
