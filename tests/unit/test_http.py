import contextlib
import json

import pytest
from yarl import URL

from lab.wire import Response, serve
from narc.errors import NarcError
from narc.http import Api, ApiError, network
from narc.nomad.client import Nomad


@contextlib.asynccontextmanager
async def answering(response):
    async def handle(request):
        return response

    with serve(handle, "127.0.0.1") as server:
        async with contextlib.aclosing(network.Network()) as transport:
            yield server.url, transport


async def call(response):
    async with answering(response) as (url, transport):
        return await Api("forge", transport, at_once=1).call("ask", "GET", URL(f"{url}/?token=hunter2"), {})


@pytest.mark.parametrize(
    ("response", "message"),
    [
        (Response(302, {"location": "http://127.0.0.1:1/"}), "HTTP 302: the server redirects"),
        (Response(500, {"activityid": "7"}, b'\xef\xbb\xbf{"message": "a\\nb"}'), "HTTP 500: a b (request 7)"),
        (Response(200, {}, b"<html>"), "the reply is not JSON"),
        (Response(200, {}, b" " * (network.LARGEST_REPLY + 1)), "larger than the limit of 64 MiB"),
    ],
    ids=["redirect", "refusal", "html", "huge"],
)
async def test_errors_name_the_call_and_not_its_url(response, message):
    with pytest.raises(ApiError) as caught:
        await call(response)
    assert str(caught.value).startswith("forge: ask: ")
    assert message in str(caught.value)
    assert "hunter2" not in str(caught.value)


@contextlib.asynccontextmanager
async def events(body):
    async with answering(Response(200, {}, body)) as (url, transport):
        yield Nomad({"NOMAD_ADDR": url}, "narc", transport).events()


async def test_a_huge_batch_of_events_is_never_held_whole():
    batch = {"Events": [{"Index": index, "Payload": "é" * 1000} for index in range(4000)]}
    seen, held = [], []
    async with events(b"{}\n" + json.dumps(batch).encode() + b'\n{"Events": [{"Index": 4000}]}\n') as stream:
        with pytest.raises(ApiError, match="the server closed the stream"):
            async for arrived in stream:
                seen += [event["Index"] for event in arrived]
                held.append(len(arrived))
    assert seen == list(range(4001))
    assert max(held) < 400


async def test_a_broken_stream_is_not_quoted():
    async with events(b'{"Events": [{"Token": "hunter2" oops') as stream:
        with pytest.raises(ApiError, match=r"^nomad: follow events: the stream broke off, or is not JSON$"):
            await anext(stream)


@pytest.mark.parametrize(
    ("no_proxy", "host", "proxied"),
    [
        ("", "nomad.example", True),
        ("other, .example", "nomad.example", False),
        ("nomad.example:4646", "nomad.example", False),
        ("192.0.2.0/24", "192.0.2.7", False),
        ("192.0.2.0/24", "198.51.100.7", True),
        ("*", "nomad.example", False),
    ],
)
def test_no_proxy_is_obeyed(monkeypatch, no_proxy, host, proxied):
    monkeypatch.setenv("http_proxy", "proxy.example:3128")
    monkeypatch.setenv("no_proxy", no_proxy)
    assert network.proxy_for.__wrapped__("http", host, 4646) == ("http://proxy.example:3128" if proxied else None)


@pytest.mark.parametrize("address", ["127.0.0.1:4646", "tcp://nomad", "http://", "http://[", "http://a:b@nomad"])
def test_a_bad_nomad_address_is_named(address):
    with pytest.raises(NarcError, match="NOMAD_ADDR must be a URL"):
        Nomad({"NOMAD_ADDR": address}, "narc", None)
