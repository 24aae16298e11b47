"""Exit codes by which a runner job's tasks tell the service, which may not read logs, why they ended.

All are odd: a guest chooses QEMU's exit code through isa-debug-exit, which turns the value n into 2n + 1.
"""

from enum import IntEnum


class Exit(IntEnum):
    NO_FIREWALL = 65
    NO_IMAGE = 67
    BAD_CREDENTIAL = 69
    RUNNER_FAILED = 71
    RUNNER_TOO_OLD = 73
    GUEST_FAILED = 75
    GUEST_OUT_OF_MEMORY = 77


MEANING: dict[int, str] = {
    Exit.NO_FIREWALL: "the node's firewall is not in force; run `narc node install` on it",
    Exit.NO_IMAGE: "the node could not prepare the image",
    Exit.BAD_CREDENTIAL: "the guest got no usable credential",
    Exit.RUNNER_FAILED: "the runner program failed",
    Exit.RUNNER_TOO_OLD: "the forge refuses this version of the runner; rebuild the image",
    Exit.GUEST_FAILED: "the guest could not start the runner",
    Exit.GUEST_OUT_OF_MEMORY: "the guest ran out of memory and killed the runner",
}
