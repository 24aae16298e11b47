"""The shipped ACL policies, filled in for a namespace and its runner jobs."""

import re
from collections.abc import Iterable

from narc.shipped import shipped

_EXAMPLE_JOB = "narc-runner-qemu"
_CREDENTIAL_BLOCK = re.compile(rf' *path "nomad/jobs/{_EXAMPLE_JOB}/\*" {{.*?}}\n', re.DOTALL)


def service_policy(namespace: str, jobs: Iterable[str], state_variable: str = "narc/state") -> str:
    policy = _read("service", namespace)
    if not state_variable.startswith("narc/"):
        policy = policy.replace('"narc/*"', f'"{state_variable}*"')
    return _CREDENTIAL_BLOCK.sub(lambda block: "".join(block[0].replace(_EXAMPLE_JOB, job) for job in jobs), policy)


def runner_policy(namespace: str, job: str) -> str:
    return _read("runner", namespace).replace(_EXAMPLE_JOB, job)


def _read(name: str, namespace: str) -> str:
    return shipped(f"acl/{name}.hcl").read_text().replace('namespace "narc"', f'namespace "{namespace}"')
