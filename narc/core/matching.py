"""Which scale set a Gitea job counts towards."""

from collections.abc import Collection, Mapping


def matches(job: Collection[str], runner: Collection[str]) -> bool:
    """Gitea's own rule: the runner has every label of the job, letter for letter."""
    return all(label in runner for label in job)


def best_match(job: Collection[str], scale_sets: Mapping[str, Collection[str]]) -> str | None:
    """The matching scale set with the fewest extra labels, then the first by name."""
    fitting = [(len(set(labels)), name) for name, labels in scale_sets.items() if matches(job, labels)]
    return min(fitting)[1] if fitting else None
