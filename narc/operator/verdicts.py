"""The doctor's judgement of what Nomad and the forges report. No I/O."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from narc.nomad.placement import describe
from narc.nomad.runner_job import read_runner_job
from narc.operator.findings import Finding, fail, ok, warn

OLDEST_NOMAD, SOUND_NOMAD = (1, 8, 0), (1, 11, 2)
_NOTICEABLE_SKEW, _FATAL_SKEW = 30, 300
_INSTALL = "Run `narc node install --restart-nomad` there"


def clock(skew: float, other: str) -> Finding:
    if abs(skew) < _NOTICEABLE_SKEW:
        return ok(f"agrees with {other}")
    text = f"this machine is {abs(skew):.0f} s {'behind' if skew > 0 else 'ahead of'} {other}"
    remedy = "Keep time with NTP on both, and on the nodes. Runners and Apps cannot sign in with a wrong clock."
    return fail(text, remedy) if abs(skew) >= _FATAL_SKEW else warn(text, remedy)


def version(builds: Sequence[str]) -> Finding:
    """Judge the oldest server."""
    number, build = min((tuple(map(int, re.findall(r"\d+", build)[:3])), build) for build in builds)
    if number < OLDEST_NOMAD:
        return fail(f"Nomad {build} is too old for narc's jobs", "Upgrade to Nomad 1.11.2 or later.")
    if number < SOUND_NOMAD:
        return warn(f"Nomad {build} may run a repeated dispatch twice", "Upgrade to Nomad 1.11.2 or later.")
    return ok(f"Nomad {build}")


def scheduler(settings: Mapping[str, Any], runner_nodes: int) -> Iterator[Finding]:
    algorithm, preemption = settings["SchedulerAlgorithm"] or "binpack", settings["PreemptionConfig"]
    if algorithm != "spread" and runner_nodes > 1:
        yield warn(
            f"{algorithm} fills one node with runners before it uses the next",
            "To spread them, and all other jobs: `nomad operator scheduler set-config -scheduler-algorithm=spread`.",
        )
    else:
        yield ok(f"{algorithm}, with {runner_nodes} runner node(s)")
    if kinds := [kind.lower() for kind in ("Service", "Batch") if preemption.get(f"{kind}SchedulerEnabled")]:
        yield warn(
            f"{' and '.join(kinds)} jobs of higher priority may preempt a runner, which fails its CI job",
            "If that is not what you want, raise the runner job's `priority`, or turn preemption off.",
        )


def runner_job(name: str, job: Mapping[str, Any] | None) -> Iterator[Finding]:
    problem = read_runner_job(name, job).problem
    yield fail(problem) if problem else ok("meets the contract")
    for group in job["TaskGroups"] if job else []:
        yield from _group(group)


def _group(group: Mapping[str, Any]) -> Iterator[Finding]:
    tasks = group["Tasks"]
    if group["Count"] != 1:
        yield warn(f"its group {group['Name']} has count = {group['Count']}", "Set 1: a credential serves one runner.")
    if "cni/narc" not in _modes(group):
        yield warn("its runners are outside narc's firewall", 'Give its group `network { mode = "cni/narc" }`.')
    elif not any(map(_proves_firewall, tasks)):
        yield warn("its runners start even where the firewall is down", "Run `narc node prepare` as a prestart task.")
    templates = [template for task in tasks for template in task.get("Templates") or []]
    readers = [each for each in templates if "nomadVar" in each["EmbeddedTmpl"] or each["SourcePath"]]
    if not readers:
        yield warn("no template reads its credential", "Render item jitconfig of nomad/jobs/<job>/<runner_name>.")
    for task in tasks:
        identity = task.get("Identity") or {}
        if identity.get("Env") or identity.get("File"):
            text = f"its task {task['Name']} holds a Nomad token that can read other runners' credentials"
            yield warn(text, "Remove `env` and `file` from the task's identity block.")
        if task["Driver"] in ("raw_exec", "qemu") and task.get("User") in (None, "", "root"):
            yield warn(f"its task {task['Name']} runs as the Nomad agent's user", 'Give the task `user = "narc"`.')


def _proves_firewall(task: Mapping[str, Any]) -> bool:
    return (task.get("Lifecycle") or {}).get("Hook") == "prestart" and "prepare" in str(task["Config"])


def _modes(group: Mapping[str, Any]) -> list[str]:
    return [network["Mode"] for network in group.get("Networks") or []]


def candidates(job: Mapping[str, Any], nodes: Sequence[Any]) -> list[Any]:
    """The nodes that are meant for a job, whether or not they are equipped for it."""
    pooled = [node for node in nodes if job["NodePool"] in ("all", node["NodePool"])]
    labels = [each["RTarget"] for each in job.get("Constraints") or [] if each["LTarget"] == "${meta.narc_labels}"]
    return [node for node in pooled if all(_listed(_labels(node)) & _listed(label) for label in labels)]


def _labels(node: Mapping[str, Any]) -> str:
    return str((node.get("Meta") or {}).get("narc_labels", ""))


def _listed(text: str) -> set[str]:
    return {word.strip() for word in text.split(",")} - {""}


def drivers(job: Mapping[str, Any], nodes: Sequence[Any]) -> Iterator[Finding]:
    for driver in sorted({task["Driver"] for group in job["TaskGroups"] for task in group["Tasks"]}):
        lacking = [node for node in nodes if not (node["Drivers"] or {}).get(driver, {}).get("Healthy")]
        option = f" with `--driver {driver}`" if driver in ("qemu", "podman") else ""
        remedy = f"{_INSTALL}{option}." if option or driver == "raw_exec" else "Install and enable it there."
        # A cluster may well keep some nodes for VMs and others for containers.
        if len(lacking) == len(nodes):
            yield fail(f"the {driver} driver is missing or unhealthy on {_names(lacking)}", remedy)
        elif sick := [node for node in lacking if (node["Drivers"] or {}).get(driver, {}).get("Detected")]:
            yield warn(f"the {driver} driver is unhealthy on {_names(sick)}", "See `nomad node status -verbose`.")
        else:
            yield ok(f"{driver} on {len(nodes) - len(lacking)} of {len(nodes)} node(s)")


def networks(job: Mapping[str, Any], nodes: Sequence[Any]) -> Iterator[Finding]:
    for mode in sorted({mode for group in job["TaskGroups"] for mode in _modes(group) if mode.startswith("cni/")}):
        lacking = [node for node in nodes if mode not in _modes(node["NodeResources"])]
        plugless = [node for node in nodes if "plugins.cni.version.bridge" not in node["Attributes"]]
        for these, what in (lacking, f"the network {mode} is"), (plugless, "the CNI plugins are"):
            if these:
                yield (fail if len(these) == len(nodes) else warn)(f"{what} missing on {_names(these)}", f"{_INSTALL}.")
        if not lacking and not plugless:
            yield ok(f"{mode} on {len(nodes)} node(s)")


def placement(failures: Mapping[str, Any] | None, *, has_runners: bool) -> Finding:
    """`failures` are those of a plan for one more runner."""
    if not failures:
        return ok("a node has room for a runner")
    text = "; ".join(map(describe, failures.values()))
    if any(each.get("DimensionExhausted") for each in failures.values()):
        remedy = "Add a node, free some room, or make the runner smaller."
        return warn(f"no room for one more runner now: {text}", remedy) if has_runners else fail(text, remedy)
    if "narc_labels" in text:
        return fail(text, "Run `narc node install --restart-nomad` on a node, with --labels that cover the job's.")
    return fail(text, "Set up a node with `narc node install`, or change the job's node pool and constraints.")


def _names(nodes: Sequence[Any]) -> str:
    names = sorted(node["Name"] for node in nodes)
    return ", ".join(names[:5]) + (f" and {len(names) - 5} more" if len(names) > 5 else "")
