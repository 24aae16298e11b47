"""A runner job that installs everything at each boot, as the Go narc's does. It exists only for comparison.

cloud-init updates the package lists and installs the recipe's packages in its usual way. Then the runner is downloaded,
and its own script installs its dependencies.
"""

import json
import shutil
import subprocess
from pathlib import Path
from typing import Any

from lab.namespace import ADDRESS
from lab.node import runner_user
from lab.nomad import Nomad
from lab.programs import REPO
from lab.vm import cloud_image, variables
from lab.vm.image import recipe_packages
from lab.vm.job import shared_cache
from lab.vm.mirror import RECIPE, sha256
from narc.node import bake, machine, qemu, spec
from narc.node.builder import Builder
from narc.node.cache import DISK, Cache, Entry
from narc.node.supply import Supply

BOOT = f"""(
    useradd --create-home --groups docker runner &&
    python3 -m narc.guest.install --owner runner --gitea-runner-version none \
        --runner-mirror {RECIPE["runner_mirror"]} &&
    /opt/runner/github/bin/installdependencies.sh &&
    python3 -m narc.guest.agent
)"""


class _NoBake(Builder):
    """Passes the stock image off as a baked one."""

    def image(self, cache: Cache, wanted: spec.Spec, work: Path) -> dict[str, Any]:
        shutil.copy(cloud_image(), work / DISK)
        return {"runner": "none", "source": "stock", "prebaked": True}

    def template(self, image: Entry, wanted: spec.Spec, work: Path) -> None:
        qemu.img("create", "-f", "qcow2", "-F", "qcow2", "-b", image.disk, work / DISK, f"{wanted.shape.disk}M")
        machine.write_site(wanted.site, work)


def register(nomad: Nomad, folder: Path, **shape: int) -> str:
    """The shipped job, on the stock image and with a seed."""
    settings = variables(name="stock", resume=False, image_sha256=sha256(cloud_image()), **shape)
    wanted = spec.parse(settings | {"job": "narc/stock", "dns": ADDRESS, "recipe": RECIPE})
    cache = Cache(shared_cache())
    Supply(cache, wanted, _NoBake()).for_runner()
    subprocess.run(["chown", "-R", f"{runner_user().pw_name}:", cache.root], check=True)

    (folder / "seed.cfg").write_text(bake.write_seed(folder / "seed", wanted.recipe.files(), BOOT))
    _add_packages(folder / "seed/user-data")
    hcl = (REPO / "jobs/narc-runner-qemu.nomad.hcl").read_text()
    seeded = hcl.replace('"-snapshot",', f'"-snapshot", "-readconfig", "{folder}/seed.cfg",')
    return nomad.register(seeded, settings | RECIPE)


def _add_packages(user_data: Path) -> None:
    header, _, body = user_data.read_text().partition("\n")
    modules = ["package_update_upgrade_install", "scripts_user"]
    more = {"cloud_final_modules": modules, "package_update": True, "packages": recipe_packages()}
    user_data.write_text(f"{header}\n{json.dumps(json.loads(body) | more)}")
