"""How soon a job starts in a VM, under software emulation, through narc, Nomad and the real runner.

stock    cloud-init installs everything at each boot
baked    a plain boot of the baked image
resumed  a saved machine
"""

import socket
import statistics
import sys
import time
from typing import Any
from urllib.parse import quote

from lab import github, service
from lab.bench import stock
from lab.namespace import ADDRESS
from lab.nomad import Nomad, cluster
from lab.process import scratch, wait_for
from lab.vm import qemu_processes, register_vm_job, run_upkeep, vm_node

SAMPLES = {"stock": 1, "baked": 3, "resumed": 5}
SHAPE: dict[str, Any] = {"cpus": 2, "memory": 4096}  # the runner job's defaults
TIMEOUT = 1200


def run() -> dict[str, float]:
    results = {}
    with cluster() as nomad, vm_node(nomad), github.served() as hub, scratch() as folder:
        for mode, count in SAMPLES.items():
            print(f"Measuring {mode} VMs", file=sys.stderr, flush=True)
            job = stock.register(nomad, folder, **SHAPE) if mode == "stock" else _register_prepared(nomad, mode)
            scale_set = service.scale_set(job, job, start_timeout=f"{TIMEOUT}s")
            with service.running(nomad, service.target(hub, "acme", scale_set)):
                samples = [_time_job(nomad, hub, job) for _ in range(count)]
            for figure in samples[0]:
                results[f"vm.{mode}.{figure}"] = statistics.median(sample[figure] for sample in samples)
            first_steps = [sample["first_step_s"] for sample in samples]
            results |= {f"vm.{mode}.first_step_{end.__name__}_s": end(first_steps) for end in (min, max)}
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
    run_upkeep(nomad, name=mode, resume=mode == "resumed", **SHAPE)
    return register_vm_job(nomad, name=mode, resume=mode == "resumed", **SHAPE)
