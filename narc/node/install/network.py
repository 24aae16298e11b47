"""The shipped network and rule files, filled in for one node."""

import json

from narc.node.install.settings import DEFAULT_SUBNET, Allowed, Settings
from narc.shipped import shipped


def conflist(settings: Settings) -> str:
    network = json.loads(_read("cni/narc.conflist", settings))
    network["plugins"][0]["dns"]["nameservers"] = [str(server) for server in settings.dns]
    return json.dumps(network, indent=2) + "\n"


def rules(settings: Settings) -> str:
    """nftables/narc.nft and the operator's chains, as one transaction."""
    chains = {
        "allowed": [_accept(allowed) for allowed in settings.reachable],
        "cluster": [f"ip daddr {network} goto refuse" for network in settings.cluster],
        # The runners' bridge turns on IP forwarding for the whole node. That must not make a router of a node that was
        # none, nor get in the way of Docker's, Podman's and Nomad's own bridges.
        "transit": [] if settings.router else [*_BRIDGES_ONLY],
    }
    lines = ["", "# This node's settings."]
    for chain, entries in chains.items():
        lines += [f"flush chain inet narc {chain}", *(f"add rule inet narc {chain} {entry}" for entry in entries)]
    return _read("nftables/narc.nft", settings) + "\n".join(lines) + "\n"


_BRIDGES_ONLY = ('meta iifkind "bridge" accept', 'meta oifkind "bridge" accept', "meta nfproto ipv4 counter drop")


def _accept(allowed: Allowed) -> str:
    # The address that the runner asked for, so that a port which Docker or Nomad publishes can be allowed by that name.
    address = f"ct original ip daddr {allowed.network}"
    if not allowed.ports:
        return f"{address} accept"
    return f"meta l4proto {allowed.protocol} {address} ct original proto-dst {allowed.ports} accept"


def _read(name: str, settings: Settings) -> str:
    return shipped(name).read_text().replace(str(DEFAULT_SUBNET), str(settings.subnet))
