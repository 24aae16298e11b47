"""Proves, from inside a runner's network namespace, that the node's firewall is in force.

nftables/narc.nft answers one UDP port of the gateway with "protocol unreachable". A node without those rules says
"port unreachable", and other firewalls say "prohibited" or nothing, so none of them can pass for narc's.
"""

import errno
import socket
import sys
from pathlib import Path

from narc.errors import NarcError

_PROOF_PORT = 1
_TRIES, _SECONDS_PER_TRY = 6, 0.5
# The kernel's routing table is per namespace, and /proc/net would be the main thread's.
_ROUTES = Path("/proc/thread-self/net/route")


def prove() -> None:
    """Raise NarcError unless narc's rules stand between this namespace and the node. Needs no privilege."""
    gateway = _gateway()
    if gateway is None:
        raise NarcError('This task has no gateway. Give its group `network { mode = "cni/narc" }`.')
    answer = _knock(gateway)
    if answer != errno.ENOPROTOOPT:
        heard = "gave no answer" if answer is None else f"answered {errno.errorcode.get(answer, 'the probe')}"
        raise NarcError(
            f"narc's firewall is not in force on this node (the gateway {gateway} {heard}), so no runner may start. "
            "On the node, run `systemctl restart narc-firewall`, or `narc node install` if it has never been set up. "
            'The job\'s group must have `network { mode = "cni/narc" }`.'
        )


def _gateway() -> str | None:
    for route in _ROUTES.read_text().splitlines()[1:]:
        _, destination, gateway, *_ = route.split()
        if not int(destination, 16) and int(gateway, 16):
            return socket.inet_ntoa(int(gateway, 16).to_bytes(4, sys.byteorder))
    return None


def _knock(gateway: str) -> int | None:
    """The error number that the gateway answers with: 0 for a datagram, None for silence."""
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.settimeout(_SECONDS_PER_TRY)
        # The kernel limits the rate of ICMP errors, so a burst of runners can lose some.
        for _ in range(_TRIES):
            try:
                probe.connect((gateway, _PROOF_PORT))
                probe.send(b"narc")
                probe.recv(1)
            except TimeoutError:
                continue
            except OSError as error:
                return error.errno
            return 0
    return None
