"""What root in a real runner VM can reach, and what it holds."""

import re

import pytest

from lab import github as lab_github
from lab import vm
from lab.hosts import ALLOWED, FORBIDDEN, INTERNET, OTHER_NODE, Host, surroundings
from lab.namespace import ADDRESS
from lab.node import unload_firewall
from lab.process import wait_for

pytestmark = pytest.mark.root

DESTINATIONS = {"internet": INTERNET, "allowed": ALLOWED, **FORBIDDEN}
# The job sends the test all that the host gave its VM. When the test hangs up, the rules are off.
SCRIPT = """
probe() {{ python3 - "$1" <<'END'
import socket, sys
from concurrent.futures import ThreadPoolExecutor
def connect(name, destination):
    with socket.socket() as probe:
        probe.settimeout(15)
        if probe.connect_ex(destination) == 0:
            sys.stdout.write(f"{{sys.argv[1]}} reached <{{name}}>\\n")
destinations = {destinations}
list(ThreadPoolExecutor(len(destinations)).map(connect, destinations, destinations.values()))
END
}}
probe walled
exec 3<>/dev/tcp/{address}/{port}
sudo sh -c 'cat /dev/vd[b-z] /proc/cmdline /proc/[0-9]*/environ /sys/firmware/dmi/tables/DMI; true' >&3 2>/dev/null
echo -n "the end" >&3
cat <&3
probe open
"""


@pytest.fixture(scope="module")
def seen(nomad):
    """The log of a job that probes with the rules on and off, what its guest holds, and its credential."""
    with (
        surroundings(),
        lab_github.served() as github,
        vm.vm_node(nomad, allow=[ADDRESS, f"{ALLOWED.address}:{ALLOWED.port}"], cluster=[OTHER_NODE]),
        Host().listen(8200) as server,
    ):
        credential = github.mint("acme", "linux", "prober")
        child = nomad.dispatch(vm.register_vm_job(nomad), "prober", credential)
        plain = {name: tuple(destination) for name, destination in DESTINATIONS.items()}
        job = github.queue("acme", "linux", SCRIPT.format(destinations=plain, address=ADDRESS, port=8200))
        server.settimeout(600)
        with server.accept()[0] as guest:
            guest.settimeout(120)
            held = b""
            while not held.endswith(b"the end"):
                more = guest.recv(1 << 20)
                assert more, job.log
                held += more
            unload_firewall()
        wait_for(lambda: job.result, "the job", timeout=300)
        assert job.result == "succeeded", job.log
        vm.ended(nomad, child)
        return job.log, held.decode(errors="replace"), credential


def reached(log, rules):
    return set(re.findall(rf"{rules} reached <(.*)>", log))


def test_a_vm_reaches_the_internet_and_the_allowed_port_and_nothing_else(seen):
    log, _, _ = seen
    assert reached(log, "walled") == {"internet", "allowed"}
    assert reached(log, "open") == set(DESTINATIONS)


def test_a_vm_holds_its_own_credential_and_no_nomad_token(nomad, seen):
    _, held, credential = seen
    assert credential in held
    assert "NOMAD_" not in held
    assert nomad.token not in held
    assert not re.search(r"eyJ[\w-]+\.eyJ[\w-]+\.", held), "a workload identity is a JWT"
    assert not list(nomad.folder.glob("*/alloc/*/*/secrets/nomad_*"))
