"""How soon a job starts in a VM, under software emulation, through narc, Nomad and the real runner.

stock    cloud-init installs everything at each boot. It exists only here, for comparison
baked    a plain boot of the baked image
resumed  a saved machine
"""

import shutil
import socket
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import Any
from urllib.parse import quote

from lab import github, service
from lab.namespace import ADDRESS
from lab.node import runner_user
from lab.nomad import Nomad, cluster
from lab.process import scratch, wait_for
from lab.programs import REPO
from lab.vm import cloud_image, qemu_processes, register_vm_job, run_upkeep, variables, vm_node
from lab.vm.job import shared_cache
from lab.vm.mirror import RECIPE, sha256
from narc.node import bake, machine, qemu, spec
from narc.node.builder import Builder
from narc.node.cache import DISK, Cache, Entry
from narc.node.supply import Supply

SAMPLES = {"stock": 1, "baked": 1, "resumed": 3}
TIMEOUT = 1200


def run(modes: tuple[str, ...] = tuple(SAMPLES)) -> dict[str, float]:
    results = {}
    with cluster() as nomad, vm_node(nomad), github.served() as hub, scratch() as folder:
        for mode in modes:
            print(f"Measuring {mode} VMs", file=sys.stderr, flush=True)
            job = _register_stock(nomad, folder) if mode == "stock" else _register_prepared(nomad, mode)
            scale_set = service.scale_set(job, job, start_timeout=f"{TIMEOUT}s")
            with service.running(nomad, service.target(hub, "acme", scale_set)):
                samples = [_time_job(nomad, hub, job) for _ in range(SAMPLES[mode])]
            print(*samples, sep="\n", file=sys.stderr, flush=True)
            for figure in samples[0]:
                results[f"vm.{mode}.{figure}"] = statistics.median(sample[figure] for sample in samples)
    if set(modes) == SAMPLES.keys():
        for figure, slower in ("runner_started", "baked"), ("first_step", "stock"):
            ratio = results[f"vm.{slower}.{figure}_s"] / results[f"vm.resumed.{figure}_s"]
            results[f"vm.speedup.{figure}_over_{slower}"] = ratio
    return results


def _time_job(nomad: Nomad, hub: github.GitHub, job: str) -> dict[str, float]:
    """From dispatch until the guest starts the runner, and from queueing until the first step calls home."""
    with socket.create_server((ADDRESS, 0)) as home:
        home.settimeout(TIMEOUT)
        work = hub.queue("acme", job, f": >/dev/tcp/{ADDRESS}/{home.getsockname()[1]}")
        allocation = _live_allocation(nomad, job)
        _await_console(nomad, allocation, "narc: runner started")
        started = time.time()
        _await_console(nomad, allocation, "Listening for Jobs")
        (memory,) = (vm.memory_info() for vm in qemu_processes(nomad))
        home.accept()[0].close()
        first_step = time.time()
    dispatched = nomad.call("GET", f"/job/{quote(allocation['JobID'], safe='')}")["SubmitTime"] / 1e9
    wait_for(lambda: work.result and not service.leftovers(nomad, job), "the job to end", TIMEOUT, every=0.2)
    events = nomad.call("GET", f"/allocation/{allocation['ID']}")["TaskStates"]["prepare"]["Events"]
    prepare = {event["Type"]: event["Time"] / 1e9 for event in events}
    return {
        "prepare_s": prepare["Terminated"] - prepare["Started"],
        "runner_started_s": started - dispatched,
        "first_step_s": first_step - work.queued_at,
        # As the runner comes online, before it has a job. File pages, which all VMs share, do not count.
        "idle_memory_mb": (memory.rss - memory.shared) / 2**20,
    }


def _live_allocation(nomad: Nomad, job: str) -> dict[str, Any]:
    live = f'JobID contains "{job}/" and (ClientStatus == "running" or ClientStatus == "pending")'
    return dict(wait_for(lambda: nomad.call("GET", "/allocations", filter=live), "an allocation")[0])


def _await_console(nomad: Nomad, allocation: dict[str, Any], text: str) -> None:
    console = nomad.folder / f"node1/alloc/{allocation['ID']}/alloc/logs/vm.stdout.0"
    wait_for(lambda: console.exists() and text.encode() in console.read_bytes(), repr(text), TIMEOUT, every=0.02)


def _register_prepared(nomad: Nomad, mode: str) -> str:
    run_upkeep(nomad, name=mode, resume=mode == "resumed")
    return register_vm_job(nomad, name=mode, resume=mode == "resumed")


class _NoBake(Builder):
    """Passes the stock image off as a baked one."""

    def image(self, cache: Cache, wanted: spec.Spec, work: Path) -> dict[str, Any]:
        shutil.copy(cloud_image(), work / DISK)
        return {"runner": "none", "source": "stock", "prebaked": True}

    def template(self, image: Entry, wanted: spec.Spec, work: Path) -> None:
        qemu.img("create", "-f", "qcow2", "-F", "qcow2", "-b", image.disk, work / DISK, f"{wanted.shape.disk}M")
        machine.write_site(wanted.site, work)


def _register_stock(nomad: Nomad, folder: Path) -> str:
    """The shipped job on the stock image, with a seed that runs the recipe and then the agent."""
    settings = variables(name="stock", resume=False, image_sha256=sha256(cloud_image()))
    wanted = spec.parse(settings | {"job": "narc/stock", "dns": ADDRESS, "recipe": RECIPE})
    cache = Cache(shared_cache())
    Supply(cache, wanted, _NoBake()).for_runner()
    subprocess.run(["chown", "-R", f"{runner_user().pw_name}:", cache.root], check=True)

    files = wanted.recipe.files()
    files["recipe/bake.sh"] = files["recipe/bake.sh"].partition('step "cleaning up"')[0]
    boot = "(cd recipe && bash bake.sh && systemctl daemon-reload && systemctl start narc-agent && sleep infinity)"
    (folder / "seed.cfg").write_text(bake.write_seed(folder / "seed", files, boot))
    hcl = (REPO / "jobs/narc-runner-qemu.nomad.hcl").read_text()
    seeded = hcl.replace('"-snapshot",', f'"-snapshot", "-readconfig", "{folder}/seed.cfg",')
    return nomad.register(seeded, settings | RECIPE)
