"""What cloud-init runs in a stock image to bake it: the recipe, behind the site's proxy and CA."""

import os
import subprocess
from pathlib import Path

from narc.errors import NarcError
from narc.guest import host, site
from narc.guest.runner import say

RECIPE = Path("/opt/narc/recipe")


def bake() -> int:
    settings = site.load()
    site.configure_network(settings)
    env = os.environ | site.job_env(settings) | {"HOME": "/root"}
    if status := subprocess.run(["bash", "bake.sh"], cwd=RECIPE, env=env, stdin=subprocess.DEVNULL).returncode:
        raise NarcError(f"the recipe ended with status {status}")
    os.sync()
    # Freezing empties the journal, so that the image is as clean as after a shutdown.
    subprocess.run(["fsfreeze", "--freeze", "/"], check=True)
    say(host.BAKED)
    return 0


if __name__ == "__main__":
    host.finish(bake)
