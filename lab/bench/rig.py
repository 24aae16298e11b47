"""What the service's benchmarks share."""

import contextlib
import statistics
import time
from collections.abc import Iterator, Sequence
from typing import Any

import psutil

from lab import github
from lab.nomad import Nomad, cluster
from lab.process import wait_for
from lab.service import Narc

ROUND_TRIP = 0.1  # added to each of narc's calls to GitHub
# Nomad places it and renders its credential, but starts no process, which leaves the two cores to narc and Nomad.
MOCK_JOB = """
variable "name" {}
job "mock" {
  id   = var.name
  name = var.name
  type = "batch"
  parameterized { meta_required = ["runner_name", "narc_target", "narc_scaleset"] }
  group "runner" {
    restart {
      attempts = 0
      mode     = "fail"
    }
    reschedule {
      attempts  = 0
      unlimited = false
    }
    task "runner" {
      driver = "mock_driver"
      config { run_for = "1h" }
      logs { disabled = true }
      template {
        destination = "secrets/credential"
        data        = <<-EOT
          {{ with nomadVar (printf "nomad/jobs/${var.name}/%s" (env "NOMAD_META_runner_name")) }}
          {{ .jitconfig }}{{ end }}
        EOT
      }
      resources {
        cpu    = 10
        memory = 10
      }
    }
  }
}
"""


@contextlib.contextmanager
def distant_github(*, client: bool = True) -> Iterator[tuple[Nomad, github.GitHub]]:
    with cluster() as nomad, github.served() as hub:
        if client:
            nomad.add_client()
        hub.faults.add(path=github.API, latency=ROUND_TRIP)
        yield nomad, hub


def mock_job(nomad: Nomad, name: str = "mock") -> str:
    return nomad.register(MOCK_JOB, {"name": name})


def dispatch_times(nomad: Nomad, job: str, count: int) -> list[float]:
    """When Nomad took each of a job's children, once it has `count`."""

    def children() -> list[Any] | None:
        listed = nomad.call("GET", "/jobs", prefix=f"{job}/")
        return listed if len(listed) >= count else None

    # Asking seldom keeps the measurement from slowing what it measures.
    return sorted(child["SubmitTime"] / 1e9 for child in wait_for(children, f"{count} children", 300, every=0.5))


def percentile(values: Sequence[float], percent: int) -> float:
    return statistics.quantiles(values, n=100, method="inclusive")[percent - 1]


def memory_mb(narc: Narc) -> float:
    return psutil.Process(narc.daemon.process.pid).memory_info().rss / 2**20


def cpu_percent(pid: int, seconds: float) -> float:
    """Of one core."""
    process = psutil.Process(pid)
    process.cpu_percent()
    time.sleep(seconds)
    return process.cpu_percent()
