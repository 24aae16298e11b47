"""Fetch and build all that the lab needs. Everything after this runs without a network."""

import subprocess
import sys

from lab import debian, podman, programs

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
        programs.debian(*DEBIAN)
    programs.installed_narc(offline=False)
    if programs.IS_ROOT:
        # In a process of its own, because it leaves the network.
        subprocess.run([sys.executable, "-m", "lab.vm"], check=True)
        podman.images()
        debian.qemu_packages()
        debian.firewalld_files()


if __name__ == "__main__":
    main()
