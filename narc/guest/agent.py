"""The VM's agent: get the machine ready, wait to be given a runner, run it and power off.

A template is this program, saved while it waits.
"""

import json
import os
import pwd
import signal
import subprocess
import time
from pathlib import Path

from narc.errors import NarcError
from narc.guest import clone, host, runner, site

USER = "runner"


def serve() -> int:
    settings, home = site.load(), Path(pwd.getpwnam(USER).pw_dir)
    clone_disk, credential_disk = host.find_disk(host.CLONE), host.find_disk(host.CREDENTIAL)
    env = _login_env(home) | site.job_env(settings)
    site.configure_network(settings)
    site.configure_docker(settings, home)
    _grow_root()
    subprocess.run(["systemctl", "start", "docker"], check=True)
    if not host.read_disk(clone_disk):
        _settle()
        runner.say(host.READY)
    while not (text := host.read_disk(clone_disk)):
        time.sleep(0.01)
    identity: clone.Clone = json.loads(text)
    clone.become(identity)
    if identity["trial"]:
        programs = [*runner.ROOT.glob("github/bin/Runner.Listener"), *runner.ROOT.glob("gitea/gitea-runner")]
        for command in ["docker", "version"], *([str(program), "--version"] for program in programs):
            subprocess.run(command, check=True, stdout=subprocess.DEVNULL, env=env, **runner.as_user(USER))
        runner.say(host.PASSED)
        return 0
    return runner.run(*runner.parse_credential(host.read_disk(credential_disk)), env, user=USER)


def _login_env(home: Path) -> dict[str, str]:
    """systemd has read /etc/environment, where a recipe's scripts may have put more."""
    agents_own = "SYSTEMD_EXEC_PID", "INVOCATION_ID", "TERM"
    inherited = {name: value for name, value in os.environ.items() if name not in agents_own}
    return inherited | {"HOME": str(home), "USER": USER, "LOGNAME": USER, "SHELL": "/bin/bash"}


def _grow_root() -> None:
    """An image has no size of its own: the runner job chooses the disk's."""
    device = os.stat("/").st_dev  # noqa: PTH116
    partition = Path(f"/sys/dev/block/{os.major(device)}:{os.minor(device)}").resolve()
    number = (partition / "partition").read_text().strip()
    grown = subprocess.run(["growpart", f"/dev/{partition.parent.name}", number], capture_output=True, text=True)
    if grown.returncode > 1:  # 1 means that there is no room to grow into.
        raise NarcError(f"cannot grow the root partition: {grown.stdout} {grown.stderr}")
    # Else every clone would spend its first minutes zeroing the new inode tables.
    subprocess.run(["mount", "-o", "remount,noinit_itable", "/"], check=True)
    subprocess.run(["resize2fs", f"/dev/{partition.name}"], check=True, capture_output=True)


def _settle() -> None:
    """Do once, in the template, what every clone would otherwise do."""
    subprocess.run(["systemctl", "is-system-running", "--wait"], check=False, stdout=subprocess.DEVNULL)
    programs = [*runner.ROOT.glob("github/bin/*"), *runner.ROOT.glob("gitea/*"), *Path("/usr/lib").glob("*/libicu*")]
    for file in filter(Path.is_file, programs):
        file.read_bytes()
    os.sync()


def _stop(*_: object) -> None:
    raise NarcError("the machine is shutting down")


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, _stop)
    host.finish(serve)
