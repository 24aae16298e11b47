"""Two real processes and Nomad's lock."""

import signal

from lab.process import wait_for
from lab.service import leftovers, running, scale_set, target


def test_one_replica_acts_through_a_stop_a_freeze_and_a_restart_of_nomad(nomad, github, job):
    acme = target(github, "acme", scale_set("linux", job))
    with running(nomad, acme) as first, running(nomad, acme, state=first.state, wait=False) as second:
        long = github.queue("acme", "linux", "sleep 600")
        wait_for(lambda: first.runners("busy") and second.status() and not second.status()["troubles"], "both")
        assert second.http.get("/healthz").json() == {"healthy": True, "role": "standby", "troubles": {}}

        first.daemon.stop()
        wait_for(lambda: second.leads() and second.runners("busy"), "the standby to take over and save its session")
        first.daemon.start()

        # Frozen, it can neither release the lock nor end its session, just as if it had crashed.
        second.daemon.process.send_signal(signal.SIGSTOP)
        ci = github.queue("acme", "linux")
        assert wait_for(lambda: ci.result, "the other replica to run a job") == "succeeded"
        second.daemon.process.send_signal(signal.SIGCONT)
        wait_for(lambda: second.status()["role"] == "standby", "the thawed replica to stand down")
        assert (first.metric("narc_leader"), second.log("runner launched")) == (1, [])

        nomad.server.stop(signal.SIGKILL)
        wait_for(lambda: first.http.get("/healthz").status_code == 503, "narc to miss Nomad")
        late = github.queue("acme", "linux")
        nomad.server.start()
        assert wait_for(lambda: late.result, "a job queued in the outage", 120) == "succeeded"

        assert (long.state, github.minted, github.reused) == ("running", 3, [])
        github.cancel(long)
        wait_for(lambda: not leftovers(nomad, job) and not github.runners(), "everything to be cleared away")
