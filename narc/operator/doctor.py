"""`narc doctor`: follows the path of a job, from the forge to a node, and changes nothing."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from yarl import URL

from narc import __version__
from narc.config import Config, Target
from narc.errors import NarcError
from narc.forges import open_forge
from narc.http import Api, ApiError, Route
from narc.nomad.client import escape
from narc.operator import replicas, rights, secrets, verdicts
from narc.operator.findings import Finding, Level, fail, ok, warn
from narc.operator.probe import leftovers, probe
from narc.operator.rights import Rights
from narc.operator.rollout import service_trouble
from narc.operator.session import BUNDLE, SERVICE, Session, nomad_remedy

Findings = AsyncIterator[Finding]


@dataclass(frozen=True, slots=True, kw_only=True)
class Result:
    check: str
    subject: str
    level: Level
    text: str
    remedy: str


class Doctor:
    def __init__(self, session: Session, config_file: Path, config: Config) -> None:
        self._session, self._config_file, self._config = session, config_file, config
        self._namespace = config.nomad.namespace
        self._jobs: dict[str, Any] = {each.job: None for target in config.target for each in target.scaleset}
        self._nodes: list[Any] | None = None
        self._failed: set[str] = set()  # subjects

    async def examine(self, probe_timeout: float | None = None) -> AsyncIterator[Result]:
        """With a `probe_timeout`, also launch a runner for each scale set that has passed the other checks."""
        async for check, subject, findings in self._checks(probe_timeout):
            async for finding in _guarded(findings):
                if finding.level is Level.FAIL:
                    self._failed.add(subject)
                yield Result(
                    check=check, subject=subject, level=finding.level, text=finding.text, remedy=finding.remedy
                )

    async def _checks(self, probe_timeout: float | None) -> AsyncIterator[tuple[str, str, Findings]]:
        for target in self._config.target:
            yield "forge", target.url, self._forge(target)
            yield "clock", target.url, self._forge_clock(target)
        namespace = f"namespace {self._namespace}"
        yield "nomad", namespace, self._nomad()
        if namespace in self._failed:
            return
        yield "version", "", self._version()
        yield "clock", "", self._nomad_clock()
        yield "rights", "service", self._service_rights()
        yield "scheduler", "", self._scheduler()
        for name, job in self._jobs.items():
            yield "job", name, _each(*verdicts.runner_job(name, job))
            if job:
                yield "rights", name, self._runner_rights(name)
                yield "drivers", name, self._equipment(job, verdicts.drivers)
                yield "network", name, self._equipment(job, verdicts.networks)
                yield "placement", name, self._placement(job)
        yield "service", "", self._service()
        for target in self._config.target:
            for each in target.scaleset:
                subject = f"{target.url} {each.name}"
                if probe_timeout is None:
                    yield "probe", subject, self._probe_leftovers(target, each.name, each.job)
                elif self._failed & {target.url, each.job}:
                    yield "probe", subject, _each(warn("not tried", "Mend the failures above first."))
                else:
                    yield "probe", subject, probe(self._session, target, each, probe_timeout)

    async def _forge(self, target: Target) -> Findings:
        try:
            await open_forge(target, self._session.transport).check()
        except NarcError as error:
            unreached = isinstance(error, ApiError) and error.status == 0
            remedy = "Check url, forge and ca_file in the configuration, and any proxy variables."
            yield fail(str(error), remedy if unreached or ";" not in str(error) else "")
        else:
            yield ok("the credentials may manage runners")

    async def _forge_clock(self, target: Target) -> Findings:
        """Asked without credentials, since a wrong clock is one reason for those to be refused."""
        api = Api(target.forge, self._session.transport, at_once=1)
        api.route = Route(ca_file=target.ca_file)
        with contextlib.suppress(ApiError):  # the check before has said so
            yield verdicts.clock(await api.skew(URL(target.url).origin()), "the forge")

    async def _nomad(self) -> Findings:
        try:
            found = await self._session.read(f"namespace/{self._namespace}")
            jobs = await self._session.read("jobs", filter='ParentID == "" and Status != "dead"')
            self._jobs = {name: await self._session.job(name) for name in self._jobs}
        except ApiError as error:
            yield fail(str(error), nomad_remedy(error))
            return
        if not isinstance(jobs, list):
            yield fail("what answers at NOMAD_ADDR is not Nomad's API", "Give its scheme, host and port, and no path.")
            return
        yield ok("Nomad answers") if found else fail("it does not exist", "Run `narc deploy`.")
        others = [job["ID"] for job in jobs if not (job["ID"] == SERVICE or job["ParameterizedJob"] or _is_upkeep(job))]
        if others:
            yield warn(f"narc could stop {', '.join(others[:5])}", "Give narc a namespace of its own.")

    async def _version(self) -> Findings:
        members = (await self._session.read("agent/members"))["Members"]
        yield verdicts.version([member["Tags"]["build"] for member in members if member["Status"] != "left"])

    async def _nomad_clock(self) -> Findings:
        nomad = self._session.nomad
        yield verdicts.clock(await nomad.api.skew(nomad.url("status/leader", {})), "Nomad")

    async def _service_rights(self) -> Findings:
        policies, state = await rights.list_policies(self._session), self._config.nomad.state_variable
        if policies is None:
            yield warn("Nomad has no ACLs, so whoever reaches it can read every credential", "Enable Nomad's ACLs.")
            return
        if await self._is_manager():
            whose, names = (
                f"the job {SERVICE}",
                rights.attached(policies, self._namespace, SERVICE, await self._session.job(SERVICE)),
            )
        else:
            whose, names = "this token", [policy["Name"] for policy in policies]
        granted = await self._sum(names)
        lacking = list(rights.service_lacks(granted, self._namespace, self._jobs, state))
        excess = list(rights.service_excess(granted, self._namespace, state))
        if lacking:
            yield fail(f"{whose} lacks {'; '.join(lacking)}", "Run `narc deploy`, or apply acl/service.hcl.")
        if excess:
            yield warn(f"{whose} needs none of {'; '.join(excess)}", f"Remove that from {', '.join(names)}.")
        if not lacking and not excess:
            yield ok(f"{whose} has the rights that the service needs, and no more")
        anonymous = await self._sum(["anonymous"])
        paths = [BUNDLE, *(f"nomad/jobs/{job}/*" for job in self._jobs)]
        if exposed := [path for path in paths if anonymous.on_variable(self._namespace, path) - {"list"}]:
            yield warn(f"{exposed[0]} is open to requests with no token", "Take that out of the policy anonymous.")
        if powers := ", ".join(sorted(anonymous.on_jobs(self._namespace) & rights.TAKEOVER_RIGHTS)):
            yield warn(f"requests with no token have {powers}", "Take that out of the policy anonymous.")

    async def _runner_rights(self, job: str) -> Findings:
        if (policies := await rights.list_policies(self._session)) is None:
            return
        if not await self._is_manager():
            yield warn("not checked", "Only a management token can read a job's policies.")
            return
        names = rights.attached(policies, self._namespace, job, self._jobs[job])
        granted = await self._sum(names)
        if "read" in granted.on_variable(self._namespace, f"nomad/jobs/{job}/*"):
            yield ok("it can read its credentials")
        else:
            yield fail("it cannot read its credentials", "Run `narc deploy`, or attach acl/runner.hcl to the job.")
        if excess := list(rights.runner_excess(granted, self._namespace, job)):
            yield warn(f"it needs none of {'; '.join(excess)}", f"Remove that from {', '.join(names)}.")

    async def _is_manager(self) -> bool:
        return bool((await self._session.read("acl/token/self") or {}).get("Type") == "management")

    async def _sum(self, names: list[str]) -> Rights:
        return Rights.of(filter(None, [await rights.read_policy(self._session, name) for name in names]))

    async def _ready_nodes(self) -> list[Any]:
        if self._nodes is None:
            listed = await self._session.read(
                "nodes", filter='Status == "ready" and SchedulingEligibility == "eligible"'
            )
            reads = (self._session.read(f"node/{node['ID']}") for node in listed)
            self._nodes = list(filter(None, await asyncio.gather(*reads)))
        return self._nodes

    async def _scheduler(self) -> Findings:
        settings = (await self._session.read("operator/scheduler/configuration"))["SchedulerConfig"]
        nodes = await self._ready_nodes()
        used = {node["ID"] for job in self._jobs.values() if job for node in verdicts.candidates(job, nodes)}
        for finding in verdicts.scheduler(settings, len(used)):
            yield finding

    async def _equipment(self, job: Any, judge: Any) -> Findings:
        # With no node at all, the placement check says why.
        if nodes := verdicts.candidates(job, await self._ready_nodes()):
            for finding in judge(job, nodes):
                yield finding

    async def _placement(self, job: Any) -> Findings:
        """Ask the scheduler itself, about a job like the one that a dispatch would make."""
        child = job | {"ID": f"{job['ID']}-doctor", "ParameterizedJob": None, "Stop": False}
        planned = await self._session.nomad.call("plan", "PUT", f"job/{escape(child['ID'])}/plan", {"Job": child})
        running = await self._session.read("jobs", filter='ParentID != "" and Status == "running"')
        has_runners = any(each["ParentID"] in (job["ID"], f"{job['ID']}-upkeep") for each in running)
        yield verdicts.placement(planned["FailedTGAllocs"], has_runners=has_runners)

    async def _service(self) -> Findings:
        on_nomad = await self._session.job(SERVICE)
        said = await service_trouble(self._session) if on_nomad else None
        if on_nomad:
            yield fail(said, "Mend that, and run `narc deploy`.") if said else ok("Nomad runs its replicas")
            async for finding in _guarded(self._deployed_files()):
                yield finding
        try:
            status = await replicas.find(self._session, self._config.address)
        except NarcError as error:
            where = "; ".join(line.strip() for line in str(error).splitlines() if line.startswith(" "))
            if on_nomad:
                yield warn(f"no replica answers this machine: {where}", "Run `narc status` nearer to the nodes.")
            else:
                yield warn("it runs neither on Nomad nor here", "Run `narc deploy`, or `narc run`.")
            return
        report = status.report
        if not status.leads:
            yield fail("no replica that answers is the leader", "If it lasts over 30 s, read the replicas' logs.")
        for name, trouble in status.faults.items():
            yield fail(f"{name}: {trouble}", "This is the service's own view, with its own files, rights and network.")
        if report["config_error"] and report["config_error"] not in (said or ""):
            yield fail(f"it refused its last reload: {report['config_error']}")
        if report["version"] != __version__:
            remedy = f"Upgrade both, and run `nomad job restart -namespace {self._namespace} {SERVICE}`."
            yield warn(f"it is narc {report['version']}, and this is {__version__}", remedy)
        if status.healthy:
            yield ok(f"the leader at {status.url} serves {len(report['scalesets'])} scale set(s)")

    async def _deployed_files(self) -> Findings:
        stored = (await self._session.read(f"var/{BUNDLE}") or {}).get("Items", {})
        if changed := secrets.differing(secrets.local_items(self._config_file, self._config), stored):
            yield warn(f"what is deployed differs in {', '.join(changed)}", "Run `narc deploy`.")

    async def _probe_leftovers(self, target: Target, scale_set: str, job: str) -> Findings:
        if names := await leftovers(self._session, target, scale_set, job):
            yield warn(f"a probe is running or was cut off: {', '.join(names)}", "`narc doctor --probe` clears it.")


async def _each(*findings: Finding) -> Findings:
    for finding in findings:
        yield finding


async def _guarded(findings: Findings) -> Findings:
    """A check that cannot be made must neither pass nor end the others."""
    try:
        async for finding in findings:
            yield finding
    except ApiError as error:
        finding = warn(f"not checked: {error}", nomad_remedy(error))
        yield finding if error.status == 403 else replace(finding, level=Level.FAIL)
    except NarcError as error:
        yield fail(str(error))


def _is_upkeep(job: Any) -> bool:
    return bool(job["Periodic"] and job["ID"].endswith("-upkeep"))
