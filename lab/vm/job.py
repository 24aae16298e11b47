"""A node and a runner job that start real VMs, from an image that is baked once for all labs."""

import contextlib
import functools
import os
import shutil
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil

from lab.namespace import ADDRESS
from lab.node import add_runner_node, runner_user
from lab.nomad import Nomad
from lab.process import wait_for
from lab.programs import REPO, cached, installed_narc
from lab.vm.image import MIRROR, cloud_image
from lab.vm.mirror import RECIPE, Mirror, mirror, sha256
from narc.node import spec

# One CPU: on a busy host, two emulated ones spend most of their time spinning while they wait for each other.
SHAPE = {"cpus": 1, "memory": 1024, "disk": 6144, "accelerator": "tcg"}
# The lab's addition to the recipe. No registry is in reach, so this is the image that jobs run.
SCRIPT = f"curl -fsS {MIRROR}/busybox.tar | docker import - busybox"


@functools.cache
def baked_image() -> Path:
    """The cloud image after `narc image build`. The first call, which `make lab` makes, takes minutes."""

    def bake(folder: Path) -> None:
        options = {"image_url": cloud_image(), "image_sha256": sha256(cloud_image()), "image_disk": 4096, **RECIPE}
        (script := folder / "script.sh").write_text(SCRIPT)
        options |= {"package": "hello", "script": script}
        arguments = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
        command = [str(installed_narc()), "image", "build", f"{folder}/baked.qcow2", "--accelerator=tcg", "--cpus=1"]
        printed = subprocess.check_output(
            [*command, f"--dns={ADDRESS}", *arguments], env={"PATH": os.environ["PATH"]}, text=True
        )
        (folder / "sha256").write_text(printed.split()[0])

    recipe = spec.parse({"image_url": MIRROR, "image_sha256": sha256(cloud_image()), "recipe": RECIPE}).recipe
    key = spec.digest(recipe.key(), SCRIPT, sha256(REPO / "lab/gitea_runner.py"))
    return cached(f"baked-{key}", bake) / "baked.qcow2"


def variables(**changes: Any) -> dict[str, Any]:
    """For the runner job and the upkeep job."""
    checksum = baked_image().with_name("sha256").read_text()
    return {"image_url": f"{MIRROR}/baked.qcow2", "image_sha256": checksum, **SHAPE, **changes}


def shared_cache() -> Path:
    """An image cache that outlives the lab, so that each template is built once."""
    user = runner_user()
    return cached(f"node-{baked_image().parent.name}", lambda folder: shutil.chown(folder, user.pw_uid, user.pw_gid))


@contextlib.contextmanager
def vm_node(nomad: Nomad, name: str = "node1", **options: Any) -> Iterator[Mirror]:
    """A runner node with the shared cache, and the mirror. `options` are those of lab.node.add_runner_node."""
    with mirror() as files:
        files.add("baked.qcow2", baked_image())
        add_runner_node(nomad, name, **{"cache": shared_cache(), **options})
        yield files


def register_vm_job(nomad: Nomad, **changes: Any) -> str:
    """The shipped runner job, for both forges. Its tasks are "prepare" and "vm", whose stdout is the console."""
    return nomad.register((REPO / "jobs/narc-runner-qemu.nomad.hcl").read_text(), variables(**changes))


def register_upkeep(nomad: Nomad, **changes: Any) -> str:
    return nomad.register((REPO / "jobs/narc-upkeep.nomad.hcl").read_text(), variables(**changes))


def run_upkeep(nomad: Nomad, **changes: Any) -> dict[str, Any]:
    """Have the node prepared now. Returns the upkeep job's allocation, once it has ended."""
    job = register_upkeep(nomad, **changes)
    evaluation = nomad.call("POST", f"/job/{job}/periodic/force")["EvalID"]
    nomad.call("DELETE", f"/job/{job}")  # or it would run again at the next quarter hour, in the middle of a test
    return ended(nomad, nomad.call("GET", f"/evaluation/{evaluation}")["JobID"], timeout=1200)


def ended(nomad: Nomad, job: str, timeout: float = 300) -> dict[str, Any]:
    """A job's allocation, once it has ended."""

    def terminal() -> dict[str, Any] | None:
        return next((one for one in nomad.allocations(job) if one["ClientStatus"] in ("complete", "failed")), None)

    return wait_for(terminal, f"{job} to end", timeout, every=0.2)


def exit_codes(allocation: dict[str, Any]) -> dict[str, int]:
    events = {task: state["Events"] for task, state in allocation["TaskStates"].items()}
    return {task: event["ExitCode"] for task in events for event in events[task] if event["Type"] == "Terminated"}


def qemu_processes(nomad: Nomad) -> list[psutil.Process]:
    """The runner VMs of this lab."""
    running = psutil.process_iter(["name", "cmdline"])
    vms = [process for process in running if process.info["name"].startswith("qemu-system")]
    return [vm for vm in vms if any(f"file={nomad.folder}/" in part for part in vm.info["cmdline"] or [])]
