"""The rules, as root in real allocations on cni/narc meets them. All that they block is shown to work without them."""

import contextlib
import select
import socket
import struct
import subprocess
import threading
from dataclasses import replace

import pytest

from lab.hosts import (
    ALLOWED,
    FORBIDDEN,
    INTERNET,
    NODE_ADDRESS,
    OTHER_NODE,
    Destination,
    Host,
    allocations,
    surroundings,
)
from lab.node import add_runner_node, load_firewall, nft, unload_firewall
from narc.errors import NarcError
from narc.node.firewall import prove
from narc.node.install.settings import Settings, parse_allow, parse_cluster, parse_dns
from narc.shipped import shipped

pytestmark = pytest.mark.root

SETTINGS = Settings(
    allow=parse_allow([f"{ALLOWED.address}:{ALLOWED.port}"]),
    cluster=parse_cluster([OTHER_NODE]),
    dns=parse_dns(["192.168.9.5"]),
)
GATEWAY = "10.231.64.1"
PATIENT, BRIEF = 20, 0.3  # seconds to wait for what should arrive, and for what should not


@pytest.fixture(scope="module")
def world(isolated):
    with surroundings() as world:
        yield world


@pytest.fixture(scope="module")
def node(isolated):
    return Host()


@pytest.fixture(scope="module")
def runners(nomad, world):
    add_runner_node(nomad)
    return allocations(nomad, 2)


@pytest.fixture
def runner(runners):
    return runners[0]


@pytest.fixture(autouse=True)
def wall(runners):
    """Each test starts with the rules off. Call this to put them up, as a node and `narc node prepare` do."""

    def put_up(settings=SETTINGS):
        load_firewall(settings)
        for runner in runners:
            with runner.inside():
                prove()

    Host().sysctl("net.ipv4.icmp_ratemask", 0)  # these two runners are refused far more often than real ones
    load_firewall(SETTINGS)
    unload_firewall()
    return put_up


@contextlib.contextmanager
def changed(host, command, undo):
    host.ip(command)
    try:
        yield
    finally:
        host.ip(undo)


def arrives(sender, destination, receiver, timeout, source=""):
    """Whether a datagram gets through, which needs no way back."""
    with sender.inside(), socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as client:
        client.setsockopt(socket.SOL_SOCKET, socket.SO_BROADCAST, 1)
        client.setsockopt(socket.SOL_IP, socket.IP_TRANSPARENT, 1)
        client.bind((source, 0))
        client.sendto(b"x", destination)
    return bool(select.select([receiver], [], [], timeout)[0] and receiver.recv(1))


def assert_closed_by(wall, host, destinations):
    assert host.reaches(destinations, PATIENT) == set(destinations)
    wall()
    assert host.reaches(destinations, BRIEF) == set()


@pytest.mark.parametrize("bridge_nf", [0, 1])
def test_a_runner_reaches_the_internet_and_what_is_allowed_and_nothing_else(node, runner, wall, bridge_nf):
    node.sysctl("net.bridge.bridge-nf-call-iptables", bridge_nf)
    assert_closed_by(wall, runner, FORBIDDEN)
    assert runner.reaches({"internet": INTERNET, "allowed": ALLOWED}, PATIENT) == {"internet", "allowed"}


def test_the_internet_sees_the_nodes_address(runner, world, wall):
    wall()
    with world.listen(8100) as server:
        assert runner.reaches({"internet": Destination(INTERNET.address, 8100)}, PATIENT)
        connection, (address, *_) = server.accept()
        connection.close()
    assert address == f"::ffff:{NODE_ADDRESS}"


def test_ports_of_the_node_can_be_allowed_also_when_published(runner, wall):
    wall(replace(SETTINGS, allow=parse_allow([f"{NODE_ADDRESS}:8000", f"{NODE_ADDRESS}:8070-8081"])))
    opened = {"the node's public address", "a port published to a container"}
    assert runner.reaches({name: FORBIDDEN[name] for name in opened}, PATIENT) == opened
    assert runner.reaches(FORBIDDEN, BRIEF) == opened


def test_a_private_dns_server_is_open_on_port_53_alone(runner, world, wall):
    with world.listen(53, socket.SOCK_DGRAM) as dns, world.listen(54, socket.SOCK_DGRAM) as other:
        assert arrives(runner, ("192.168.9.5", 54), other, PATIENT)
        wall()
        assert arrives(runner, ("192.168.9.5", 53), dns, PATIENT)
        assert not arrives(runner, ("192.168.9.5", 54), other, BRIEF)


@pytest.mark.parametrize("address", ["239.9.9.9", "255.255.255.255", "10.231.79.255"])
@pytest.mark.parametrize("listener", ["node", "runner"])
def test_multicast_and_broadcast_reach_no_one(node, runners, wall, address, listener):
    host, own = (node, GATEWAY) if listener == "node" else (runners[1], runners[1].address)
    with host.inside():
        server = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
    with server:
        server.bind(("", 8101))
        server.setsockopt(
            socket.SOL_IP, socket.IP_ADD_MEMBERSHIP, socket.inet_aton("239.9.9.9") + socket.inet_aton(own)
        )
        assert arrives(runners[0], (address, 8101), server, PATIENT)
        wall()
        assert not arrives(runners[0], (address, 8101), server, BRIEF)


def test_the_nodes_loopback_is_closed_even_with_route_localnet(node, runner, wall):
    node.sysctl("net.ipv4.conf.narc0.route_localnet", 1)
    runner.sysctl("net.ipv4.conf.eth0.route_localnet", 1)
    with changed(runner, f"route add 127.0.0.9 via {GATEWAY} table local", "route del 127.0.0.9 table local"):
        assert_closed_by(wall, runner, {"loopback": Destination("127.0.0.9")})


def test_ipv6_is_closed(node, world, runners, wall):
    node.sysctl("net.ipv6.conf.all.forwarding", 1)
    node.ip(*(f"address add {each} nodad" for each in ["2001:db8:1::1/64 dev uplink", "fd00:1::1/64 dev narc0"]))
    node.ip("address add fe80::1/64 dev narc0 nodad", "route add default via 2001:db8:1::2")
    world.ip(*(f"address add {each}/64 dev eth0 nodad" for each in ["2001:db8:1::2", "fd00:9::5"]))
    world.ip("route add default via 2001:db8:1::1")
    runners[0].ip("address add fd00:1::2/64 dev eth0 nodad", "route add default via fd00:1::1")
    runners[1].ip("address add fe80::3/64 dev eth0 nodad")
    addresses = ["fe80::1%eth0", "fd00:1::1", "2001:db8:1::1", "2001:db8:1::2", "fd00:9::5", "fe80::3%eth0"]
    inbound = {"runner": Destination("fd00:1::2")}
    with runners[0].listen(8000), runners[1].listen(8000):
        assert world.reaches(inbound, PATIENT)
        assert_closed_by(wall, runners[0], {address: Destination(address) for address in addresses})
        assert not world.reaches(inbound, BRIEF)


@pytest.mark.parametrize("bridge_nf", [0, 1])
@pytest.mark.parametrize("via", ["dev eth0", f"via {GATEWAY}"])
def test_runners_cannot_reach_each_other_whatever_is_allowed(node, runners, wall, bridge_nf, via):
    node.sysctl("net.bridge.bridge-nf-call-iptables", bridge_nf)
    first, second = runners
    with changed(first, f"route add {second.address} {via}", f"route del {second.address}"), second.listen(8000):
        everything = replace(SETTINGS, allow=parse_allow(["10.0.0.0/8"]))
        assert_closed_by(lambda: wall(everything), first, {"neighbour": Destination(second.address)})


@pytest.mark.parametrize("caller", ["node", "world"])
def test_nothing_can_connect_to_a_runner(request, runner, wall, caller):
    with runner.listen(8000):
        assert_closed_by(wall, request.getfixturevalue(caller), {"runner": Destination(runner.address)})


@pytest.mark.parametrize("source", ["203.0.113.99", "10.231.64.99", "neighbour"])
def test_a_runner_cannot_forge_its_address(node, world, runners, wall, source):
    source = runners[1].address if source == "neighbour" else source
    for host, device in (node, "narc0"), (node, "all"), (world, "eth0"), (world, "all"):
        host.sysctl(f"net.ipv4.conf.{device}.rp_filter", 0)
    with world.listen(8102, socket.SOCK_DGRAM) as server:
        assert arrives(runners[0], (INTERNET.address, 8102), server, PATIENT, source)
        wall()
        assert not arrives(runners[0], (INTERNET.address, 8102), server, BRIEF, source)
        assert arrives(runners[0], (INTERNET.address, 8102), server, PATIENT)


@pytest.mark.parametrize("forged", ["address", "frame's MAC", "ARP's MAC"])
def test_a_runner_cannot_claim_other_addresses_by_arp(node, runners, wall, forged):
    with runners[0].inside():
        sender = socket.socket(socket.AF_PACKET, socket.SOCK_RAW)
    with sender, socket.socket(socket.AF_PACKET, socket.SOCK_RAW) as heard:
        sender.bind(("eth0", 0))
        heard.bind(("narc0", 0x806))
        mac, other_mac = sender.getsockname()[4], bytes.fromhex("020000000099")
        frame = struct.pack(
            "!6s6sHHHBBH6s4s6s4s",
            *(b"\xff" * 6, other_mac if forged == "frame's MAC" else mac, 0x806),
            *(1, 0x800, 6, 4, 1, other_mac if forged == "ARP's MAC" else mac),
            socket.inet_aton("10.231.64.99" if forged == "address" else runners[0].address),
            *(bytes(6), socket.inet_aton("10.231.64.98")),
        )

        def gets_through(timeout):
            sender.send(frame)
            while select.select([heard], [], [], timeout)[0]:
                if heard.recv(100) == frame:
                    return True
            return False

        assert gets_through(PATIENT)
        node.ip("neighbour flush dev narc0")  # the node believed it
        wall()
        assert not gets_through(BRIEF)


def test_reloading_leaves_no_open_moment_and_keeps_connections(runner, world, wall):
    wall()
    stop, sent = threading.Event(), []

    def knock():
        with runner.inside(), socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as client:
            while not stop.wait(0.0001):
                sent.extend(client.sendto(b"x", (address, 8103)) for address in (OTHER_NODE, "172.16.9.5"))

    with world.listen(8103, socket.SOCK_DGRAM) as forbidden, world.listen(8104) as server:
        with runner.inside():
            download = socket.create_connection((INTERNET.address, 8104), PATIENT)
        knocker = threading.Thread(target=knock)
        knocker.start()
        try:
            for _ in range(15):
                load_firewall(SETTINGS)
                nft(shipped("nftables/narc.nft").read_text())
            assert sent
            assert not select.select([forbidden], [], [], 0)[0]
            unload_firewall()
            assert select.select([forbidden], [], [], PATIENT)[0]
            load_firewall(SETTINGS)
        finally:
            stop.set()
            knocker.join()
        with download, server.accept()[0] as connection:
            connection.send(b"x")
            assert download.recv(1) == b"x"


def test_the_shipped_file_loads_as_it_is_any_number_of_times(runner):
    listings = set()
    for _ in range(3):
        subprocess.run(["nft", "-f", shipped("nftables/narc.nft")], check=True)
        listings.add(subprocess.check_output(["nft", "--stateless", "--terse", "list", "ruleset"]))
    assert len(listings) == 1
    with runner.inside():
        prove()
    assert runner.reaches({"internet": INTERNET}, PATIENT)
    assert runner.reaches(FORBIDDEN, BRIEF) <= {"another node's public address"}


def test_the_internet_is_open_beside_dockers_forward_policy(runner, wall):
    subprocess.run(["iptables", "-P", "FORWARD", "DROP"], check=True)
    try:
        wall()
        assert runner.reaches({"internet": INTERNET}, PATIENT)
        assert runner.reaches(FORBIDDEN, BRIEF) == set()
        assert "-P FORWARD DROP" in subprocess.check_output(["iptables", "-S"], text=True)
    finally:
        subprocess.run(["iptables", "-P", "FORWARD", "ACCEPT"], check=True)


def test_a_node_that_was_no_router_does_not_become_one_and_its_other_bridges_work(node, wall):
    hosts = {}
    for number, name in enumerate(["lan", "container"]):
        node.ip(f"netns add {name}", f"link add {name} up type veth peer name eth0 netns {name}")
        hosts[name] = Host(name)
        hosts[name].ip("link set eth0 up", f"address add 10.8.{number}.2/24 dev eth0")
        hosts[name].ip(f"route add default via 10.8.{number}.1")
    node.ip("link add docker0 up type bridge", "link set container master docker0")
    node.ip("address add 10.8.0.1/24 dev lan", "address add 10.8.1.1/24 dev docker0")
    private = {"private": Destination("172.16.9.5")}
    assert_closed_by(wall, hosts["lan"], private)
    assert hosts["container"].reaches(private, PATIENT)
    wall(replace(SETTINGS, router=True))
    assert hosts["lan"].reaches(private, PATIENT)


OTHER_FIREWALL = "table inet other {{\n chain input {{\n type filter hook input priority 10;\n iifname narc0 {}\n}}\n}}"


@pytest.mark.parametrize(
    "damage",
    [
        "delete table inet narc",
        "delete table bridge narc",
        "flush table inet narc",
        "delete table inet narc\n" + OTHER_FIREWALL.format("reject with icmpx admin-prohibited"),
        "delete table inet narc\n" + OTHER_FIREWALL.format("drop"),
    ],
    ids=["no inet table", "no bridge table", "flushed", "only firewalld's refusal", "only silence"],
)
def test_the_proof_fails_without_all_of_narcs_rules(runner, wall, damage):
    wall()
    nft(damage)
    try:
        with runner.inside(), pytest.raises(NarcError, match="systemctl restart narc-firewall"):
            prove()
    finally:
        nft("table inet other\ndelete table inet other")


def test_the_proof_fails_on_the_nodes_own_network(wall):
    wall()
    with pytest.raises(NarcError, match='mode = "cni/narc"'):
        prove()
