"""The commands, from start to exit"""

import statistics
import subprocess
import time

from lab.bench.rig import distant_github, mock_job
from lab.process import wait_for
from lab.programs import installed_narc
from lab.service import running, scale_set, target

RUNNERS = 200


def run() -> dict[str, float]:
    with distant_github(client=False) as (nomad, hub):
        linux = scale_set("linux", mock_job(nomad), warm=RUNNERS, max=RUNNERS)
        with running(nomad, target(hub, "acme", linux)) as narc:
            wait_for(lambda: len(narc.log("runner launched")) == RUNNERS, "the runners")
            env = nomad.env() | {"NARC_CONFIG": str(narc.config)}

            def seconds(command: str) -> float:
                began = time.perf_counter()
                subprocess.run([installed_narc(), command], env=env, check=True, capture_output=True)
                return time.perf_counter() - began

            commands = "--help", "validate", "status"
            return {f"commands.{each.strip('-')}_s": statistics.median(map(seconds, [each] * 9)) for each in commands}
