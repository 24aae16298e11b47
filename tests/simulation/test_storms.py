"""Seeded storms. To replay one: pytest 'tests/simulation/test_storms.py::test_storm[SEED]'."""

import os

import pytest

from lab.memory.storm import Storm
from lab.memory.world import simulate


def storm(seed):
    return simulate(lambda world: Storm(world).play(), seed)


@pytest.mark.parametrize("seed", range(int(os.environ.get("STORMS", "500"))))
def test_storm(seed):
    assert not storm(seed).referee.breaches


def test_a_seed_replays_exactly():
    first, second = (storm(7).log("runner ended") for _ in range(2))
    assert first
    assert first == second
