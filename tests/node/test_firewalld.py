"""Runners beside a real firewalld, with Docker's forwarding policy as well."""

import subprocess

import pytest

from lab.debian import firewalld
from lab.hosts import FORBIDDEN, INTERNET, NODE_ADDRESS, OTHER_NODE, Destination, Host, allocations, surroundings
from lab.node import add_runner_node, unload_firewall
from narc.errors import NarcError
from narc.node.firewall import prove
from narc.node.install.machine import Firewalld, firewalld_state
from narc.node.install.plan import open_firewalld

pytestmark = pytest.mark.root


def test_runners_get_out_and_firewalld_still_guards_the_node(nomad, monkeypatch):
    wanted = {"internet": INTERNET, "allowed on the node": Destination(NODE_ADDRESS, 3000)}
    with surroundings() as world, Host().listen(3000), firewalld() as env:
        for name, value in env.items():
            monkeypatch.setenv(name, value)
        subprocess.run(["iptables", "-P", "FORWARD", "DROP"], check=True)
        subprocess.run(["firewall-cmd", "--add-port=2222/tcp"], check=True)
        add_runner_node(nomad, allow=[f"{NODE_ADDRESS}:3000"], cluster=[OTHER_NODE])
        (runner,) = allocations(nomad, 1)
        assert runner.reaches(wanted, 0.3) == set()

        for step in open_firewalld(firewalld_state()):
            step.apply()
        assert firewalld_state() is Firewalld.DONE
        assert subprocess.run(["firewall-cmd", "--query-port=2222/tcp"]).returncode == 0, "a runtime rule was lost"
        assert runner.reaches(wanted, 20) == set(wanted)
        assert runner.reaches(FORBIDDEN, 0.3) == set()
        assert world.reaches({"node": wanted["allowed on the node"]}, 0.3) == set()

        # This also empties iptables, where the CNI plugin makes each runner's exception to Docker's policy.
        subprocess.run(["firewall-cmd", "--reload"], check=True)
        assert runner.reaches(FORBIDDEN, 0.3) == set()
        (runner,) = (each for each in allocations(nomad, 2) if each.address != runner.address)
        with runner.inside():
            prove()
        assert runner.reaches(wanted, 20) == set(wanted)

        unload_firewall()
        with runner.inside(), pytest.raises(NarcError, match="not in force"):
            prove()
