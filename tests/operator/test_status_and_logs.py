import json
import os
import pty
import re
import signal
import subprocess

import pytest

from lab import github as github_lab
from lab import service, wire
from lab.plain import register_light
from lab.process import wait_for
from lab.programs import installed_narc
from lab.service import scale_set, target

CONSOLE = r"""
printf 'first \033[2J\033]0;title\007[bold]line\r\n'
echo complaint >&2
until [ -e "$0" ]; do sleep 0.05; done
printf 'second line\nno end'
exit 71
"""


@pytest.fixture(scope="module")
def running(nomad):
    nomad.add_client(memory=2000)
    sets = (
        scale_set("[red]linux", register_light(nomad), warm=1),
        scale_set("huge", register_light(nomad, "huge", memory=4000)),
    )
    with github_lab.served() as github, service.running(nomad, target(github, "acme", *sets)) as running:
        github.queue("acme", "huge")
        wait_for(lambda: running.runners("idle") and running.scale_set("huge")["cause"] == "no_node", "a reason")
        yield running


def test_status_lists_runners_and_says_why_a_job_waits(narc, running):
    shown, (idle,) = narc("status", "--config", str(running.config)).output, running.runners("idle")
    assert re.search(rf"{idle['name']} +\[red\]linux +idle +node1 +\d+s\n", shown)
    assert re.search(r"huge +huge +1 +0 +1 +0 +10\n", shown)
    assert "huge: Nomad cannot place a runner: no node has the memory free" in shown


def test_status_takes_an_address_as_it_is_typed_and_needs_no_nomad(narc, running):
    for url in running.listen, f"http://{running.listen}/status/":
        assert narc.json("status", "--url", url)["url"] == f"http://{running.listen}"
    assert narc.json("status", NARC_LISTEN=running.listen, NOMAD_ADDR="http://127.0.0.1:1")["role"] == "leader"


def test_status_says_when_no_replica_leads_or_answers(narc, nomad, running):
    with service.running(nomad, *running.targets, state=running.state, wait=False) as standby:
        wait_for(standby.status, "the standby")
        assert "No replica that answers is the leader" in narc("status", "--url", standby.listen, code=1).output
    said = narc("status", code=1, NARC_LISTEN=standby.listen).output
    assert "No replica of narc answers" in said and "`narc deploy` starts it" in said and standby.listen in said
    assert "cannot read absent.toml" in narc("status", "--config", "absent.toml", code=1).output

    async def other(_):
        return wire.reply(["something else"])

    with wire.serve(other) as server:
        assert "what answers there is not narc" in narc("status", "--url", server.url, code=1).output


def test_without_a_configuration_the_environment_is_read_as_the_service_reads_it(narc, running):
    assert "The namespace ci has no runner" in narc("logs", "any", code=1, NARC_NOMAD_NAMESPACE="ci").output
    assert "NOMAD_NAMESPACE" in narc("logs", "any", code=1, NOMAD_NAMESPACE="*").output
    assert "listen (from NARC_LISTEN)" in narc("status", code=1, NARC_LISTEN="localhost").output
    assert narc.json("status", "--url", running.listen, NOMAD_NAMESPACE="*")["role"] == "leader"


def test_a_servers_error_cannot_control_the_terminal(narc):
    async def hostile(_):
        return wire.Response(502, {}, b"bad \x1b]0;title\x07gateway")

    with wire.serve(hostile) as server:
        assert "bad gateway" in narc("status", "--url", server.url, code=1).output


def test_watch_goes_on_through_an_outage(running):
    async def relay(_):
        return wire.reply(running.status())

    with wire.serve(relay) as server:
        command = [installed_narc(), "status", "--watch", "--json", "--url", server.url]
        with subprocess.Popen(command, stdout=subprocess.PIPE, env={}) as watch:
            try:
                frames = map(json.loads, watch.stdout)
                assert next(frames)["role"] == "leader"
                server.down()
                assert "No replica" in next(frame for frame in frames if "error" in frame)["error"]
                server.up()
                assert next(frame for frame in frames if "error" not in frame)["role"] == "leader"
            finally:
                watch.terminate()


def test_watch_redraws_a_terminal_and_gives_it_back(running):
    screen, terminal = pty.openpty()
    command = [installed_narc(), "status", "--watch", "--url", running.listen]
    with subprocess.Popen(command, stdout=terminal, stderr=terminal, env={"TERM": "xterm"}) as watch:
        drawn = b""
        while drawn.count(b"WAITING") < 2:
            drawn += os.read(screen, 1 << 16)
        watch.send_signal(signal.SIGINT)
        while b"Aborted" not in drawn:
            drawn += os.read(screen, 1 << 16)
    os.close(screen), os.close(terminal)
    assert b"\x1b[2K" in drawn and b"\x1b[?25h" in drawn and b"Traceback" not in drawn


def test_logs_follow_a_runner_to_its_end_and_show_it_afterwards(narc, nomad, running, tmp_path):
    job = nomad.call("GET", f"/job/{register_light(nomad, 'chatty')}")
    job["TaskGroups"][0]["Tasks"][0]["Config"] = {"command": "/bin/sh", "args": ["-c", CONSOLE, str(tmp_path / "go")]}
    nomad.call("POST", "/jobs", {"Job": job})
    child = nomad.dispatch("chatty", "chatty-one", "unused")

    command = [installed_narc(), "logs", "-f", "chatty-one"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=nomad.env(), cwd=tmp_path) as logs:
        try:
            assert {logs.stdout.readline(), logs.stdout.readline()} == {b"first [bold]line\n", b"complaint\n"}
        finally:
            (tmp_path / "go").touch()
        assert logs.stdout.read() == b"second line\nno end\n"
    assert logs.returncode == 0

    afterwards = narc("logs", " Chatty-O")
    assert afterwards.stdout == "first [bold]line\nsecond line\nno end\ncomplaint\n"
    assert "on node1 ended with exit code 71: the runner program failed" in afterwards.stderr

    nomad.call("GET", f"/client/allocation/{nomad.allocations(child)[0]['ID']}/gc")
    assert "Nomad no longer has the logs" in narc("logs", "chatty-one", code=1).output


def test_logs_of_a_runner_that_is_unplaced_unknown_or_one_of_several(narc, running):
    (pending,) = running.runners("pending")
    assert "Not placed yet: no node has the memory free" in narc("logs", pending["name"]).output
    assert "has no runner 'absent\"'" in narc("logs", 'absent"', code=1).output
    assert "runners fit" in narc("logs", "-", code=1).output
