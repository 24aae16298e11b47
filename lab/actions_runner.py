"""The real Actions runner under narc's guest code, on this machine and with no Nomad."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from lab.programs import conda

_AGENT = """
import os, pathlib, sys
from narc.guest import runner
runner.run("github", sys.argv[1], os.environ, root=pathlib.Path.cwd())
"""


def install(root: Path) -> Path:
    """Returns the runner's folder. This copy needs no ICU, which the machine may lack."""
    folder = root / "github"
    shutil.copytree(conda("actions-runner") / "lib/actions-runner", folder, symlinks=True)
    for file in folder.glob("bin/Runner.*.runtimeconfig.json"):
        config = json.loads(file.read_text())
        config["runtimeOptions"]["configProperties"]["System.Globalization.Invariant"] = True
        file.write_text(json.dumps(config))
    return folder


@contextlib.contextmanager
def started(root: Path, credential: str, **env: str) -> Iterator[subprocess.Popen[bytes]]:
    """Yields as soon as the runner's process exists."""
    command, env = [sys.executable, "-c", _AGENT, credential], {"PATH": os.defpath, "HOME": str(root)} | env
    with subprocess.Popen(command, cwd=root, env=env, stdout=subprocess.PIPE) as agent:
        try:
            assert agent.stdout
            assert (said := agent.stdout.readline()) == b"narc: runner started\n", said
            yield agent
        finally:
            agent.terminate()
            agent.communicate()
