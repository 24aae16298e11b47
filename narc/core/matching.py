"""Which scale sets a Gitea job counts towards."""

from collections.abc import Collection, Mapping


def matches(job: Collection[str], runner: Collection[str]) -> bool:
    """Gitea's own rule: the runner has every label of the job, letter for letter."""
    return all(label in runner for label in job)


def takers(job: Collection[str], scale_sets: Mapping[str, Collection[str]], stuck: Collection[str] = ()) -> list[str]:
    """The matching scale set with the fewest extra labels, then the first by name; and behind a stuck one, the next.

    A stuck set keeps the job too. Without it the set would retire its waiting runners, and so seem well again.
    """
    fitting = sorted((len(set(labels)), name) for name, labels in scale_sets.items() if matches(job, labels))
    ranked = [name for _, name in fitting]
    return next((ranked[: place + 1] for place, name in enumerate(ranked) if name not in stuck), ranked)
