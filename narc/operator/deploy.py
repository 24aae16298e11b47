"""`narc deploy`: compares the folder with the cluster, and changes only what differs."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from narc.config import Config, bundle
from narc.errors import NarcError
from narc.nomad.client import escape
from narc.nomad.runner_job import read_runner_job
from narc.operator import rights, secrets
from narc.operator.jobspecs import read_jobs
from narc.operator.session import BUNDLE, SERVICE, Session
from narc.policies import runner_policy, service_policy


@dataclass(frozen=True, slots=True, kw_only=True)
class Step:
    action: Literal["create", "update", "keep"]
    kind: str
    name: str
    details: list[str] = field(default_factory=list)  # never a secret
    writes: list[tuple[str, object]] = field(default_factory=list, repr=False)  # the path and body of each


@dataclass(frozen=True, slots=True)
class Plan:
    steps: list[Step]  # in order: each finds what it needs in place
    problems: list[str]  # which these steps will not mend


async def plan(session: Session, config_file: Path, config: Config, *, service: bool) -> Plan:
    namespace = config.nomad.namespace
    used = sorted({scale_set.job for target in config.target for scale_set in target.scaleset})
    if SERVICE in used:
        raise NarcError(f"{config_file}: {SERVICE} is the service's own job. Give the runner job another name.")
    jobs = await read_jobs(session, config_file.parent, service=service)
    shapes = [job["ID"] for job in jobs.runners]

    exists = await session.read(f"namespace/{namespace}")
    creation = f"namespace/{namespace}", {"Name": namespace, "Description": "narc's CI runners"}
    steps = [_step("namespace", namespace, exists, not exists, [creation])]
    if await rights.list_policies(session) is not None:
        steps += [await _policy(session, job, runner_policy(namespace, job)) for job in sorted({*used, *shapes})]
        served = sorted({*used, *await _still_served(session)})
        steps.append(await _policy(session, SERVICE, service_policy(namespace, served, config.nomad.state_variable)))
    steps += [await _job(session, job) for job in [*jobs.runners, *jobs.upkeep]]
    if jobs.service:
        steps += [await _variable(session, config_file, config), await _job(session, jobs.service)]

    own = {name: await session.job(name) for name in used if name not in shapes}
    problems = [
        read_runner_job(name, job).problem
        if job
        else f"the runner job {name} does not exist, and no file under runners/ has that name; add one, or register "
        f"a job of your own in the namespace {namespace}"
        for name, job in own.items()
    ]
    return Plan(steps, list(filter(None, problems)))


async def apply(session: Session, step: Step) -> None:
    for path, body in step.writes:
        await session.nomad.call(f"{step.action} {step.kind} {step.name}", "PUT", path, body)


def _step(
    kind: str, name: str, exists: object, differs: object, writes: list[Any], details: Iterable[str] = ()
) -> Step:
    if not differs:
        return Step(action="keep", kind=kind, name=name)
    return Step(action="update" if exists else "create", kind=kind, name=name, details=list(details), writes=writes)


async def _still_served(session: Session) -> list[str]:
    """The runner jobs that the service has rights to and that are not gone. A scale set may be winding down on one."""
    namespace = session.nomad.namespace
    policy = await rights.read_policy(session, rights.policy_name(namespace, SERVICE))
    return [
        job
        for job in rights.Rights.of([policy] if policy else []).runner_jobs(namespace)
        if await session.job(job) or await session.read("vars", prefix=f"nomad/jobs/{job}/")
    ]


async def _policy(session: Session, job: str, rules: str) -> Step:
    namespace = session.nomad.namespace
    name, home = rights.policy_name(namespace, job), {"Namespace": namespace, "JobID": job, "Group": "", "Task": ""}
    found = await rights.read_policy(session, name)
    if found and found["JobACL"] != home:
        raise NarcError(f"The ACL policy {name} exists, but not for the job {job} in {namespace}. Rename or delete it.")
    body = {"Name": name, "Description": f"For the job {job}; written by narc deploy", "Rules": rules, "JobACL": home}
    return _step("policy", name, found, not found or found["Rules"] != rules, [(f"acl/policy/{name}", body)])


async def _variable(session: Session, config_file: Path, config: Config) -> Step:
    items, found = secrets.local_items(config_file, config), await session.read(f"var/{BUNDLE}")
    stored = found["Items"] if found else {}
    if stored and bundle.CONFIG not in stored:
        purge = f"nomad var purge -namespace {session.nomad.namespace} {BUNDLE}"
        raise NarcError(f"The variable {BUNDLE} holds something else. Save what you need of it, and run `{purge}`.")
    if changed := secrets.differing(items, stored):
        for name, urls in (await secrets.users(session, config, stored)).items():
            if items.setdefault(name, stored[name]) != stored[name]:
                secrets.refuse_takeover(config, name, urls)
    return _step("variable", BUNDLE, found, changed, [(f"var/{BUNDLE}", {"Items": items})], changed)


async def _job(session: Session, job: Mapping[str, Any]) -> Step:
    path, found, details = f"job/{escape(job['ID'])}", await session.job(job["ID"]), []
    if differs := not found:
        body = {"Job": job, "EnforceIndex": True, "JobModifyIndex": 0}
    else:
        planned = await session.nomad.call(f"plan job {job['ID']}", "PUT", f"{path}/plan", {"Job": job, "Diff": True})
        differs, details = planned["Diff"]["Type"] != "None", list(dict.fromkeys(differences(planned["Diff"])))
        body = {"Job": job, "EnforceIndex": True, "JobModifyIndex": planned["JobModifyIndex"]}
        details += ["its idle runners are replaced"] if job["ParameterizedJob"] else []
    # Upkeep runs at once, so that nodes need not wait for its next turn to build the image.
    launch = [(f"{path}/periodic/force", None)] if job["Periodic"] else []
    return _step("job", job["ID"], found, differs, [(path, body), *launch], details)


def differences(diff: Mapping[str, Any], within: str = "") -> Iterator[str]:
    """The changed fields of a job's diff. Variables of the environment may be secrets, so they are only named."""
    for each in diff.get("Fields") or []:
        if each["Type"] != "None":
            old, new = (each[side] or "none" for side in ("Old", "New"))
            brief = len(old + new) <= 120 and not each["Name"].startswith("Env[")
            yield f"{within}{each['Name']}: {old} -> {new}" if brief else f"{within}{each['Name']}"
    for part in (part for kind in ("Objects", "TaskGroups", "Tasks") for part in diff.get(kind) or []):
        if part["Type"] == "Edited":
            yield from differences(part, f"{within}{part['Name']}.")
        elif part["Type"] != "None":
            yield f"{within}{part['Name']}: {part['Type'].lower()}"
