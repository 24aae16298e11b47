"""Runner jobs that need no root, VM or firewall. Each serves both forges, and has one task: "runner"."""

import sys

from lab.nomad import Nomad
from lab.programs import REPO, TOOLS, conda

LAB = REPO / "lab"


def register_real(nomad: Nomad, name: str = "plain", *, cpu: int = 100, memory: int = 512) -> str:
    """A job that runs the real Actions runner, or the stand-in for Gitea's. Scripts really run, unconfined."""
    env = {
        "ACTIONS_RUNNER": str(conda("actions-runner") / "lib/actions-runner"),
        "GITEA_RUNNER": str(LAB / "gitea_runner.py"),
        "PYTHON": sys.executable,
        "PATH": f"/usr/local/bin:/usr/bin:/bin:{TOOLS}",
    }
    return _register(nomad, name, command=[str(LAB / "plain_runner.sh")], env=env, cpu=cpu, memory=memory)


def register_light(
    nomad: Nomad,
    name: str = "light",
    *,
    never_online: bool = False,
    exit_code: int | None = None,
    logs: bool = True,
    cpu: int = 10,
    memory: int = 64,
) -> str:
    """A job whose runners only act out the `sleep N` and `exit N` of a script, or else hang or exit at once.

    Register it again under the same name to break or mend it. Without `logs`, Nomad starts one process fewer for each.
    """
    start = f"import sys; sys.path.append({str(REPO)!r}); from lab.light_runner import main; main()"
    command = [sys.executable, "-IS", "-c", start]
    if never_online:
        command = ["/bin/sleep", "infinity"]
    elif exit_code is not None:
        command = ["/bin/sh", "-c", f"exit {exit_code}"]
    return _register(nomad, name, command=command, env={}, logs=logs, cpu=cpu, memory=memory)


def _register(nomad: Nomad, name: str, **variables: object) -> str:
    return nomad.register((LAB / "plain.nomad.hcl").read_text().replace("NAME", name), variables)
