"""Fetch and build all that the lab needs. Everything after this runs without a network."""

import subprocess
import sys

from lab import debian, podman, programs
from lab.vm.image import BUILD_TOOLS

DEBIAN = [
    "containernetworking-plugins",
    "iproute2",
    "iptables",
    "mmdebstrap",
    "nftables",
    "nix-bin",
    "podman",
    "prometheus",
    "python3",
    "qemu-system-x86",
    "qemu-utils",
    "runc",
    "slirp4netns",
]


def main() -> None:
    for package in programs.CONDA:
        programs.conda(package)
    if programs.IS_ROOT:
        programs.debian(*DEBIAN, *BUILD_TOOLS)
    programs.installed_narc(offline=False)
    if programs.IS_ROOT:
        # In a process of its own, because it leaves the network. The bake keeps only one core busy.
        with subprocess.Popen([sys.executable, "-m", "lab.vm"]) as baking:
            podman.images()
            debian.qemu_packages()
            debian.firewalld_files()
        if baking.returncode:
            raise SystemExit("The lab's VM image could not be built.")


if __name__ == "__main__":
    main()
