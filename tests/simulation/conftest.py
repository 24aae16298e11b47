import functools
import inspect

import pytest

from lab.memory.world import simulate


@pytest.fixture
def world():
    """Stands for the World that `pytest_pyfunc_call` makes on the virtual clock."""


@pytest.fixture(params=["github", "gitea"])
def forge(request):
    return request.param


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    scenario = inspect.unwrap(pyfuncitem.obj)
    names = list(inspect.signature(scenario).parameters)
    if names[:1] == ["world"]:
        simulate(functools.partial(scenario, **{name: pyfuncitem.funcargs[name] for name in names[1:]}))
        return True
    return None
