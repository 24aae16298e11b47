"""Run one runner, GitHub's or Gitea's, until it ends. This half of the agent serves VMs and containers alike.

In a container, as the user who owns the runner's folder:

    python3 -m narc.guest.runner /secrets/credential

The file holds the forge's name on its first line, and then the credential.
"""

import base64
import json
import os
import pwd
import signal
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from narc.exits import Exit

ROOT = Path("/opt/runner")
# What narc.guest.rehearsal recorded. Jobs inherit these variables; the path is relative and never written to, so that
# their own .NET programs find nothing there and leave nothing.
JIT_PROFILE = Path(".narc-jit/profile")
_REPLAY = {"DOTNET_MultiCoreJitProfile": str(JIT_PROFILE), "DOTNET_MultiCoreJitNoProfileGather": "1"}
_GITHUB_TOO_OLD = 7
# JSON is YAML. narc enforces max_duration itself, and the runner's own limit would end a job after 3 hours.
_GITEA_CONFIG = {"runner": {"timeout": "720h", "fetch_interval": "1s", "fetch_interval_max": "2s"}}


def say(message: str) -> None:
    print(f"narc: {message}", flush=True)


def parse_credential(text: str) -> tuple[str, str]:
    """The forge and its credential, from the text that a runner job renders."""
    forge, _, credential = text.strip("\0 \r\n").partition("\n")
    return forge.strip(), credential.strip()


def run(forge: str, credential: str, env: Mapping[str, str], *, root: Path = ROOT, user: str | None = None) -> int:
    """Run the runner installed in `root`, as `user` if one is given. Returns 0 or an Exit."""
    if not is_usable(forge, credential):
        say("the credential is missing, damaged or for an unknown forge")
        return Exit.BAD_CREDENTIAL
    kills = _oom_kills()
    try:
        process = _start(forge, credential, dict(env), root, user)
    except OSError as error:
        say(f"cannot start the {forge} runner: {error}")
        return Exit.GUEST_FAILED
    say("runner started")
    # Both runners end cleanly on SIGINT. On SIGTERM, GitHub's exits with 143.
    for stop in signal.SIGINT, signal.SIGTERM:
        signal.signal(stop, lambda *_: process.send_signal(signal.SIGINT))
    status = process.wait()
    say(f"runner ended with status {status}")
    return outcome(forge, status, out_of_memory=_oom_kills() > kills)


def is_usable(forge: str, credential: str) -> bool:
    try:
        if forge == "github":
            return ".runner" in json.loads(base64.b64decode(credential, validate=True))
        return forge == "gitea" and "token" in json.loads(credential)
    except (ValueError, TypeError):
        return False


def outcome(forge: str, status: int, *, out_of_memory: bool) -> int:
    if status == 0:
        return 0
    if status == -signal.SIGKILL and out_of_memory:
        return Exit.GUEST_OUT_OF_MEMORY
    return Exit.RUNNER_TOO_OLD if (forge, status) == ("github", _GITHUB_TOO_OLD) else Exit.RUNNER_FAILED


def as_user(user: str | None) -> dict[str, Any]:
    """The arguments that make a subprocess run as `user`, with all that user's groups."""
    if user is None:
        return {}
    account = pwd.getpwnam(user)
    return {"user": account.pw_uid, "group": account.pw_gid, "extra_groups": os.getgrouplist(user, account.pw_gid)}


def start_github(credential: str, env: Mapping[str, str], folder: Path, **options: Any) -> subprocess.Popen[bytes]:
    inputs = {"ACTIONS_RUNNER_INPUT_JITCONFIG": credential, "ACTIONS_RUNNER_RETURN_VERSION_DEPRECATED_EXIT_CODE": "1"}
    # Not run.sh, which hides the exit status and restarts a failing runner for ever.
    command = [str(folder / "bin/Runner.Listener"), "run"]
    return subprocess.Popen(command, cwd=folder, env={**env, **inputs}, stdin=subprocess.DEVNULL, **options)


def _start(forge: str, credential: str, env: dict[str, str], root: Path, user: str | None) -> subprocess.Popen[bytes]:
    folder = root / forge
    if forge == "github":
        return start_github(credential, _REPLAY | env, folder, **as_user(user))
    _write_private(folder / ".runner", credential, user)
    _write_private(folder / "config.yaml", json.dumps(_GITEA_CONFIG), user)
    # Gitea's runner takes Node, which actions/checkout needs, from PATH. GitHub's brings several; lend the newest.
    nodes = sorted(root.glob("github/externals/node[0-9][0-9]/bin"))
    env["PATH"] = os.pathsep.join([env.get("PATH", os.defpath), *map(str, nodes[-1:])])
    command = [str(folder / "gitea-runner"), "daemon", "--config", "config.yaml"]
    return subprocess.Popen(command, cwd=folder, env=env, stdin=subprocess.DEVNULL, **as_user(user))


def _write_private(file: Path, text: str, user: str | None) -> None:
    file.touch(0o600)
    file.write_text(text)
    if user:
        os.chown(file, pwd.getpwnam(user).pw_uid, -1)


def _oom_kills() -> int:
    return int(dict(line.split() for line in Path("/proc/vmstat").read_text().splitlines()).get("oom_kill", 0))


def main(file: Path) -> int:
    text = file.read_text(errors="replace") if os.access(file, os.R_OK) else ""
    return run(*parse_credential(text), os.environ)


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
