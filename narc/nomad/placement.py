"""Words Nomad's reasons for not placing a runner."""

from collections.abc import Mapping, Sequence
from typing import Any


def why_unplaced(evaluations: Sequence[Mapping[str, Any]] | None) -> str:
    """What the newest failed placement says, or nothing if there is none."""
    failed = [evaluation for evaluation in evaluations or [] if evaluation.get("FailedTGAllocs")]
    if not failed:
        return ""
    newest = max(failed, key=lambda evaluation: evaluation["ModifyIndex"])
    return "; ".join(describe(metrics) for metrics in newest["FailedTGAllocs"].values())


def describe(metrics: Mapping[str, Any]) -> str:
    """One group's entry in FailedTGAllocs, from an evaluation or a plan."""
    short_of = metrics.get("DimensionExhausted") or {}
    filtered = metrics.get("ConstraintFiltered") or {}
    reasons = [f"no node has the {' or the '.join(short_of)} free"] if short_of else []
    reasons += [f"{count} node(s) ruled out by {constraint}" for constraint, count in filtered.items()]
    reasons += [f"the quota is used up: {quota}" for quota in metrics.get("QuotaExhausted") or []]
    return ", ".join(reasons) or "no node is ready and eligible in the job's node pool and datacenters"
