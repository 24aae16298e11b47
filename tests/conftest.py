import os

import pytest
from hypothesis import settings

from lab import namespace
from lab.nomad import cluster

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="module", autouse=True)
def isolated():
    """Each test file gets a network of its own, with no way out."""
    namespace.isolate()


@pytest.fixture(scope="module")
def nomad(isolated):
    """A Nomad server with no client yet."""
    with cluster() as nomad:
        yield nomad


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.skipped and os.environ.get("CI"):
        report.outcome, report.longrepr = "failed", f"skipped in CI: {report.longrepr}"
    return report
