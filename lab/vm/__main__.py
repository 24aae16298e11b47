"""Build the cloud image, bake it and save its template, unless that has been done."""

import sys

from lab import namespace
from lab.nomad import cluster
from lab.vm import image, run_upkeep, vm_node


def main() -> None:
    image.cloud_image()
    namespace.isolate()
    with cluster() as nomad, vm_node(nomad):
        print("Preparing the VM template", flush=True)
        allocation = run_upkeep(nomad)
        if allocation["ClientStatus"] != "complete":
            sys.exit(nomad.logs(allocation["ID"], "upkeep", "stderr"))


if __name__ == "__main__":
    main()
