"""An empty node's first job and a rebake, from the stock image, behind a proxy and a private CA

All of it runs under software emulation.
"""

import os
import re
import time
from concurrent.futures import ThreadPoolExecutor

from lab import github
from lab.nomad import Nomad, cluster
from lab.vm import cloud_image, ended, exit_codes, register_vm_job, run_upkeep, vm_node
from lab.vm.mirror import RECIPE, sha256
from lab.vm.proxy import SERVER_NAME, proxied_site

# Each bake installs Docker anew, so this tells one image from another.
SCRIPT = 'docker version && echo "image $(stat -c %Z "$(command -v docker)")"'


def run() -> dict[str, float]:
    with (
        cluster() as nomad,
        vm_node(nomad, cache=(cache := nomad.folder / "cache")) as mirror,
        proxied_site(mirror) as site,
        github.served(ssl=site.tls) as hub,
        ThreadPoolExecutor() as background,
    ):
        hub.world.url = f"https://{SERVER_NAME}:{hub.server.port}"
        stock = {"image_url": f"{site.mirror}/cloud.qcow2", "image_sha256": sha256(cloud_image())}
        settings = stock | RECIPE | site.variables()
        job = register_vm_job(nomad, **settings)
        first_s, first_image = _time_job(nomad, hub, job, "first")

        mirror.release("2.999.0")
        for note in cache.glob("v1/note/latest-*"):
            os.utime(note, (0, 0))  # or the node would not ask again for hours
        began, upkeep = time.time(), background.submit(run_upkeep, nomad, **settings)
        during_s, image_during = _time_job(nomad, hub, job, "during")
        codes = exit_codes(upkeep.result())
        rebake_s = time.time() - began
        after_s, image_after = _time_job(nomad, hub, job, "after")
    if codes != {"upkeep": 0} or not first_image == image_during != image_after:
        raise RuntimeError(f"upkeep ended with {codes}; the jobs ran on {first_image, image_during, image_after}")
    return {
        "bake.rebake_s": rebake_s,
        "bake.job_started_s.on_an_empty_node": first_s,
        "bake.job_started_s.during_the_rebake": during_s,
        "bake.job_started_s.after_it": after_s,
    }


def _time_job(nomad: Nomad, hub: github.GitHub, job: str, runner: str) -> tuple[float, str]:
    """From dispatch until the runner takes its job, and the image that it ran on."""
    began, work = time.time(), hub.queue("acme", "vm", SCRIPT)
    ended(nomad, nomad.dispatch(job, runner, hub.mint("acme", "vm", runner)), timeout=1200)
    if not (work.started_at and (image := re.search(r"image (\d+)", work.log))):
        raise RuntimeError(f"the {runner} job failed:\n{work.log}")
    return work.started_at - began, image[1]
