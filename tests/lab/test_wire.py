import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from lab.process import wait_for
from lab.wire import Faults, Router, reply, serve


@pytest.fixture
def notes():
    return []


@pytest.fixture
def faults(notes):
    def add(request, name):
        notes.append(name)
        return reply([request.json(), request.headers["x-case"], request.url.query["q"], len(notes)], 201)

    return Faults(Router({r"POST /notes/(\w+)": add}))


@pytest.fixture
def server(faults):
    with serve(faults) as server:
        yield server


@pytest.fixture
def post(server):
    with httpx.Client(base_url=server.url, trust_env=False, verify=False, timeout=30) as client:
        yield lambda path="/notes/a", **more: client.post(
            path, params={"q": "&"}, json=1, headers={"X-Case": "v"}, **more
        )


def test_a_server_comes_back_with_its_state(server, post):
    assert post().json() == [1, "v", "&", 1]
    assert post("/other").status_code == 404
    server.down()
    with pytest.raises(httpx.ConnectError):
        post()
    server.up()
    assert post().json()[-1] == 2
    assert server.call(threading.current_thread) is not threading.current_thread()
    assert server.call(asyncio.get_running_loop) is server.loop


def test_rules_match_run_out_and_are_cleared(faults, post):
    faults.add("GET", status=500)
    faults.add("POST", "/a$", status=429, headers={"retry-after": "3"}, body=b"wait", times=1)
    lasting = faults.add(path="/b$", status=502)
    limited = post()
    assert (limited.headers["Retry-After"], limited.text) == ("3", "wait")
    for path in "/notes/a", "/notes/b", "/notes/b":
        post(path)
    faults.clear(lasting)
    post("/notes/b")
    assert [call.status for call in faults.calls] == [429, 201, 502, 502, 201]


@pytest.mark.parametrize(("effect", "written"), [("reset", []), ("lose_reply", ["a"])])
def test_dropped_connections(faults, post, notes, effect, written):
    faults.add(**{effect: True})
    with pytest.raises(httpx.TransportError):
        post()
    assert notes == written


def test_a_hung_call_ends_when_the_client_hangs_up(faults, post, notes):
    faults.add(hang=True)
    with pytest.raises(httpx.ReadTimeout):
        post(timeout=httpx.Timeout(30, read=0.3))
    wait_for(lambda: faults.calls and faults.calls[0].ended, "the handler to be cancelled")
    assert notes == []


def test_going_down_cuts_open_calls(server, faults, post):
    faults.add(hang=True)
    with ThreadPoolExecutor() as pool:
        calls = [pool.submit(post) for _ in range(3)]
        wait_for(lambda: faults.peak() == 3, "three open calls")
        server.down()
    assert all(isinstance(call.exception(), httpx.TransportError) for call in calls)
