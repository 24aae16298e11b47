"""The pure parts of the operator's commands."""

import io
import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st
from rich.console import Console

from narc.config import load_checked
from narc.errors import NarcError
from narc.operator import secrets, verdicts
from narc.operator.overview import overview
from narc.operator.replicas import Status
from narc.operator.rights import Rights, policy_name
from narc.operator.text import age, printable

HOSTILE = "[bold]:smile:\x1b[2J\x1b]0;x\x07\r\x9b\u202e[/x]"
CONFIG = """
[[target]]
url = "https://github.com/acme"
auth.token_file = {}
scaleset = [{{ name = "linux", job = "runner", max = 1 }}]
"""


@given(st.text(st.sampled_from("\x1b[]0;2Jm\x07\r\n\t\x08\x7f\x9b\u202ea é")))
def test_no_control_character_reaches_a_terminal(text):
    assert printable(text).isprintable()


def test_ordinary_text_is_kept():
    assert printable("\x1b[32m√ naïve 日本\x1b[0m\tx\r\n", keep="\t\n") == "√ naïve 日本\tx\n"


def test_ages():
    assert [age(seconds) for seconds in (0.4, 59.9, 60, 3600, 90061)] == ["0s", "59s", "1m00s", "1h00m", "25h01m"]


@pytest.mark.parametrize("leaving", [False, True])
def test_all_that_status_shows_stays_text(leaving):
    texts = dict.fromkeys(["target", "name", "job", "trouble", "notice", "why"], HOSTILE)
    runner = {"name": HOSTILE, "state": "idle", "age": 1, "node": HOSTILE}
    scale_set = texts | {"max": 1, "warm": 0, "waiting": None, "running": 0, "waited": 61, "leaving": leaving}
    report = {"version": HOSTILE, "role": "leader", "config_error": HOSTILE, "troubles": {}}
    report |= {"unmatched": {HOSTILE: [[HOSTILE]]}, "scalesets": [scale_set | {"runners": [runner]}]}
    Console(file=(screen := io.StringIO()), width=300).print(overview(Status("url", report)))
    shown = screen.getvalue()
    assert shown.replace("\n", "").isprintable() and shown.count("[bold]:smile:[/x]") == 13
    assert "no scale set has these labels" in shown and "no job has started for 1m01s" in shown


@pytest.mark.parametrize(
    ("builds", "level"),
    [(["1.6.9"], "fail"), (["2.0.1", "1.9.7+ent"], "warn"), (["1.11.2"], "ok"), (["2.0.0-rc.1"], "ok")],
)
def test_the_oldest_server_decides(builds, level):
    assert verdicts.version(builds).level == level


def test_a_fault_on_only_some_nodes_is_a_warning():
    def node(name, healthy, modes):
        equipment = {"Drivers": {"qemu": {"Detected": True, "Healthy": healthy}}, "NodeResources": {"Networks": modes}}
        return {"Name": name, "Attributes": {"plugins.cni.version.bridge": "1.1.1"}, **equipment}

    job = {"TaskGroups": [{"Tasks": [{"Driver": "qemu"}], "Networks": (modes := [{"Mode": "cni/narc"}])}]}
    nodes = [node("good", True, modes), node("bad", False, None)]
    findings = [*verdicts.drivers(job, nodes), *verdicts.networks(job, nodes)]
    assert [(finding.level, finding.text.split()[-1]) for finding in findings] == [("warn", "bad")] * 2


def test_only_the_closest_rule_counts_and_deny_wins():
    def policy(namespace, path, *granted):
        variables = {"Paths": [{"PathSpec": path, "Capabilities": granted}]}
        return {"RulesJSON": {"Namespaces": [{"Name": namespace, "Capabilities": None, "Variables": variables}]}}

    policies = [policy("*", "*", "read"), policy("ci", "a/*", "list"), policy("ci", "a/*", "write")]
    rights = Rights.of([*policies, policy("ci", "a/b", "read"), policy("ci", "a/b", "deny")])
    assert [rights.on_variable("ci", path) for path in ("x", "a/x", "a/b")] == [{"read"}, {"list", "write"}, set()]


def test_every_job_gets_a_valid_policy_name_of_its_own():
    names = {policy_name(namespace, job) for namespace in ("ci", "n" * 128) for job in ("narc", "a-b", "a_b", "a~b")}
    assert len(names) == 8 and all(re.fullmatch("[A-Za-z0-9-]{1,128}", name) for name in names)


@pytest.mark.parametrize("spelled", ["token", " ./token", "../site/token", "{folder}/token"])
def test_the_service_reads_from_the_bundle_what_the_configuration_named(tmp_path, spelled):
    (site := tmp_path / "site").mkdir()
    (site / "token").write_bytes(b"\xef\xbb\xbfsecret\r\n")
    (file := site / "narc.toml").write_text(CONFIG.format(json.dumps(spelled.format(folder=site))))
    (tmp_path / "narc.json").write_text(json.dumps(secrets.local_items(file, load_checked(file))))
    token = load_checked(tmp_path / "narc.json").target[0].auth.token_file
    assert token.parent == tmp_path / "unpacked" and token.read_text() == "secret\n"


@pytest.mark.parametrize(
    ("text", "said"),
    [("", "JSON object"), ("[]", "JSON object"), ("{}", "as narc.toml"), ('{"format": "2"}', "a newer narc")],
)
def test_a_bad_bundle_is_named(tmp_path, text, said):
    (tmp_path / "narc.json").write_text(text)
    with pytest.raises(NarcError, match=said):
        load_checked(tmp_path / "narc.json")
