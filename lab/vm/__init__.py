"""Runner VMs in the lab: a cloud image, a mirror of what the bake installs, and the runner job.

with cluster() as nomad, vm_node(nomad):
    job = register_vm_job(nomad)
"""

from lab.vm.image import MIRROR, cloud_image
from lab.vm.job import ended, exit_codes, qemu_processes, register_vm_job, run_upkeep, variables, vm_node

__all__ = [
    "MIRROR",
    "cloud_image",
    "ended",
    "exit_codes",
    "qemu_processes",
    "register_vm_job",
    "run_upkeep",
    "variables",
    "vm_node",
]
