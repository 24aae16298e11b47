"""A strict simulator of GitHub's runner scale sets, which can also drive the real Actions runner.

with served() as github:  # the target's URL is f"{github.url}/acme", and its token PAT
    job = github.queue("acme", "linux", "echo hello")
    wait_for(lambda: job.result, "the job")
"""

from lab.github.puppet import Puppet
from lab.github.rest import APP_CLIENT_ID, APP_ID, PAT, installation_id
from lab.github.simulator import API, POLL, RUNNER_TRAFFIC, SHORT_CALLS, GitHub, served
from lab.github.state import Job, Runner, ScaleSet
from lab.github.switches import Switches
from lab.github.tokens import APP_PEM

__all__ = [
    "API",
    "APP_CLIENT_ID",
    "APP_ID",
    "APP_PEM",
    "PAT",
    "POLL",
    "RUNNER_TRAFFIC",
    "SHORT_CALLS",
    "GitHub",
    "Job",
    "Puppet",
    "Runner",
    "ScaleSet",
    "Switches",
    "installation_id",
    "served",
]
