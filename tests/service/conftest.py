import itertools

import pytest

from lab import gitea as real_gitea
from lab import github as simulator
from lab import plain

_numbers = itertools.count(1)


@pytest.fixture(scope="module")
def nomad(nomad):
    nomad.add_client()
    return nomad


@pytest.fixture
def name():
    """For a test's runner job, org and scale set, which keeps tests on one cluster apart."""
    return f"set{next(_numbers)}"


@pytest.fixture
def job(nomad, name):
    return plain.register_light(nomad, name)


@pytest.fixture
def github():
    with simulator.served() as github:
        yield github


@pytest.fixture(scope="module")
def gitea(isolated):
    with real_gitea.served(sub_path="git/hub") as gitea:
        yield gitea


@pytest.fixture
def repo(gitea, name):
    return gitea.add_repo(f"{name}/app")
