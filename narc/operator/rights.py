"""Reads ACL policies as Nomad does, and compares them with what a job needs."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from narc.http import ApiError
from narc.nomad.client import escape
from narc.operator.session import SERVICE, Session

SERVICE_RIGHTS = frozenset({"list-jobs", "read-job", "dispatch-job", "scale-job"})
CREDENTIAL_RIGHTS = frozenset({"write", "list", "destroy"})
# With any of these, one can get at a secret, or start and stop runners.
TAKEOVER_RIGHTS = frozenset({"submit-job", "dispatch-job", "scale-job", "alloc-exec", "alloc-lifecycle"})
_STATE_RIGHTS = CREDENTIAL_RIGHTS | {"read"}
_CREDENTIALS = re.compile(r"nomad/jobs/([^/*]+)/\*")
_OUTSIDE = "NodePools", "HostVolumes", "Agent", "Node", "Operator", "Sentinel", "Quota", "Plugin"


def policy_name(namespace: str, job: str) -> str:
    name = f"{namespace}-service" if job == SERVICE else f"{namespace}-job-{job}"
    # A policy's name takes fewer characters than a job's.
    safe = re.sub("[^A-Za-z0-9-]", "-", name)[:119]
    return name if safe == name else f"{safe}-{hashlib.sha256(name.encode()).hexdigest()[:8]}"


async def list_policies(session: Session) -> list[Any] | None:
    """Those that the token may see. None if the cluster has no ACLs."""
    try:
        return list(await session.read("acl/policies") or [])
    except ApiError as error:
        if "ACL support disabled" in error.body:
            return None
        raise


async def read_policy(session: Session, name: str) -> Any:
    return await session.read(f"acl/policy/{escape(name)}")


def attached(policies: Iterable[Any], namespace: str, name: str, job: Any) -> list[str]:
    """The names of the policies that reach any task of a job, which may be absent: its own, and its namespace's."""
    groups = job["TaskGroups"] if job else []
    parts = {("", ""), *((each["Name"], task["Name"]) for each in groups for task in [{"Name": ""}, *each["Tasks"]])}

    def reaches(home: Mapping[str, str]) -> bool:
        part = home.get("Group", ""), home.get("Task", "")
        return home.get("Namespace") == namespace and home.get("JobID") in ("", name) and part in parts

    return [policy["Name"] for policy in policies if reaches(policy.get("JobACL") or {})]


@dataclass(frozen=True, slots=True)
class Rights:
    """The sum of some policies. Namespaces and paths may hold wildcards."""

    jobs: Mapping[str, set[str]]  # by namespace
    variables: Mapping[tuple[str, str], set[str]]  # by namespace and path
    outside: Collection[str]  # kinds of rule that belong to no namespace

    @classmethod
    def of(cls, policies: Iterable[Any]) -> "Rights":
        jobs, variables, outside = defaultdict[str, set[str]](set), defaultdict[tuple[str, str], set[str]](set), set()
        for rules in (policy["RulesJSON"] for policy in policies):
            outside |= {kind for kind in _OUTSIDE if _grants(rules.get(kind))}
            for rule in rules.get("Namespaces") or []:
                jobs[rule["Name"]].update(rule["Capabilities"] or [])
                for path in (rule.get("Variables") or {}).get("Paths") or []:
                    variables[rule["Name"], path["PathSpec"]].update(path["Capabilities"] or [])
        return cls(jobs, variables, outside)

    def on_jobs(self, namespace: str) -> set[str]:
        return _closest(self.jobs, namespace)

    def on_variable(self, namespace: str, path: str) -> set[str]:
        return _closest({"\0".join(key): rights for key, rights in self.variables.items()}, f"{namespace}\0{path}")

    def runner_jobs(self, namespace: str) -> set[str]:
        """The jobs whose credentials have a rule of their own."""
        paths = (_CREDENTIALS.fullmatch(path) for home, path in self.variables if home == namespace)
        return {path[1] for path in paths if path} - {SERVICE}


def service_lacks(rights: Rights, namespace: str, jobs: Iterable[str], state_variable: str) -> Iterator[str]:
    yield from sorted(SERVICE_RIGHTS - rights.on_jobs(namespace))
    paths = dict.fromkeys((f"nomad/jobs/{job}/*" for job in jobs), CREDENTIAL_RIGHTS)
    for path, needed in (paths | dict.fromkeys([state_variable, f"{state_variable}/*"], _STATE_RIGHTS)).items():
        if lacking := needed - rights.on_variable(namespace, path):
            yield _on(lacking, path)


def service_excess(rights: Rights, namespace: str, state_variable: str) -> Iterator[str]:
    paths = {f"nomad/jobs/{job}/*": CREDENTIAL_RIGHTS for job in rights.runner_jobs(namespace)}
    state = [path for _, path in rights.variables if path.startswith(("narc/", state_variable))]
    return _excess(rights, namespace, SERVICE_RIGHTS, paths | dict.fromkeys(state, _STATE_RIGHTS))


def runner_excess(rights: Rights, namespace: str, job: str) -> Iterator[str]:
    return _excess(rights, namespace, set(), {f"nomad/jobs/{job}/*": {"read", "list"}})


def _excess(
    rights: Rights, namespace: str, on_jobs: Collection[str], on_paths: Mapping[str, Collection[str]]
) -> Iterator[str]:
    for home, granted in rights.jobs.items():
        if extra := _effective(granted).difference(on_jobs if home == namespace else ()):
            yield f"{', '.join(sorted(extra))} in the namespace {home}"
    for (home, path), granted in rights.variables.items():
        if extra := _effective(granted).difference(on_paths.get(path, ()) if home == namespace else ()):
            yield _on(extra, path if home == namespace else f"{path} in the namespace {home}")
    yield from (f"a rule for {kind}" for kind in sorted(rights.outside))


def _on(rights: Iterable[str], path: str) -> str:
    return f"{', '.join(sorted(rights))} on {path}"


def _grants(rule: Any) -> bool:
    rules: Sequence[Any] = rule if isinstance(rule, list) else [rule] if rule else []
    return any(each.get("Policy") != "deny" for each in rules)


def _effective(granted: set[str]) -> set[str]:
    return set() if "deny" in granted else granted


def _closest(rules: Mapping[str, set[str]], name: str) -> set[str]:
    """Only one rule counts: the exact one, or else the wildcard that spells out the most."""
    fitting = [pattern for pattern in rules if re.fullmatch(re.escape(pattern).replace(r"\*", ".*"), name)]
    best = max(fitting, key=lambda pattern: (pattern == name, len(pattern.replace("*", ""))), default=None)
    return set() if best is None else _effective(rules[best])
