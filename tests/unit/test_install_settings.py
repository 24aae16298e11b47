"""A node's settings, from what the operator types to the files."""

import json

import pytest
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st

from narc.cli import main
from narc.errors import NarcError
from narc.node.install import network
from narc.node.install.settings import Settings, dumps, loads, parse
from narc.shipped import shipped


def render(folder, *arguments):
    return CliRunner().invoke(main, ["node", "install", "--render", str(folder), *arguments])


@pytest.mark.parametrize(
    ("typed", "rule"),
    [
        ("10.0.0.5", "ct original ip daddr 10.0.0.5/32 accept"),
        ("10.1.0.0/24", "ct original ip daddr 10.1.0.0/24 accept"),
        (" 10.0.0.5:3000\r\n", "meta l4proto tcp ct original ip daddr 10.0.0.5/32 ct original proto-dst 3000 accept"),
        ("10.0.0.5:0123/UDP", "meta l4proto udp ct original ip daddr 10.0.0.5/32 ct original proto-dst 123 accept"),
        ("10.1.0.0/24:80-90", "meta l4proto tcp ct original ip daddr 10.1.0.0/24 ct original proto-dst 80-90 accept"),
    ],
)
def test_an_allowed_destination_becomes_a_rule(typed, rule):
    assert f"add rule inet narc allowed {rule}\n" in network.rules(parse({"allow": [typed]}))


@pytest.mark.parametrize(
    ("option", "typed", "complaint"),
    [
        ("--allow", "gitea.internal:3000", "not a name or URL"),
        ("--allow", "http://10.0.0.5:3000/", "not a name or URL"),
        ("--allow", "fd00::5", "IPv4"),
        ("--allow", "10.0.0.5 accept; flush ruleset", "Cannot allow"),
        ("--allow", "10.0.0.5:", "Cannot allow"),
        ("--allow", "10.0.0.5:0", "1 to 65535"),
        ("--allow", "10.0.0.5:90-80", "starts with the lower"),
        ("--allow", "10.0.0.256", "not an IP address"),
        ("--allow", "10.0.0.5/8", "10.0.0.5 for the host or 10.0.0.0/8"),
        ("--allow", "127.0.0.1:3000", "loopback"),
        ("--cluster", "node2", "not an IP address"),
        ("--dns", "127.0.0.53", "loopback"),
        ("--dns", "dns.example", "not an IPv4 address"),
        ("--labels", "*,cuda", "one or the other"),
        ("--labels", "${meta.x}", "cannot match"),
        ("--subnet", "203.0.113.0/24", "private IPv4 range"),
        ("--subnet", "10.0.0.0/30", "/28 or more"),
        ("--cache", "images", "absolute path"),
        ("--cache", "/var", "folder of its own"),
        ("--cache", "/var/lib/../..", "folder of its own"),
        ("--driver", "docker", "qemu and podman"),
    ],
)
def test_a_mistake_is_explained_and_nothing_is_written(tmp_path, option, typed, complaint):
    result = render(tmp_path, option, typed)
    assert (result.exit_code, list(tmp_path.iterdir())) == (1, [])
    assert complaint in result.output


@given(
    st.sampled_from(["allow", "cluster", "dns", "labels", "subnet", "cache", "drivers"]),
    st.text("0129.:/-, *ud\n") | st.text(),
)
def test_any_text_is_either_a_setting_or_a_clear_error(name, typed):
    try:
        settings = parse({name: [typed]})
    except NarcError:
        return
    assert json.loads(network.conflist(settings))
    assert parse(loads(dumps({name: [typed]}))) == settings


def test_lists_take_commas_or_repeats_and_can_be_emptied():
    assert parse({"labels": ["a, b,", "a"], "cache": ["/srv/narc/"]}) == parse(
        {"labels": ["a", "b"], "cache": ["/srv/narc"]}
    )
    assert parse({"allow": [""], "cluster": [""], "dns": [""], "labels": [""]}) == Settings()


def test_the_defaults_are_those_of_the_shipped_files(tmp_path):
    assert render(tmp_path).exit_code == 0
    assert json.loads((tmp_path / "narc.conflist").read_text()) == json.loads(shipped("cni/narc.conflist").read_text())
    assert (tmp_path / "narc.nft").read_text().startswith(shipped("nftables/narc.nft").read_text())


def test_another_subnet_and_dns_server_reach_both_files(tmp_path):
    render(tmp_path, "--subnet", "172.29.0.0/22", "--dns", "10.0.0.53")
    for file in tmp_path.iterdir():
        assert "172.29.0.0/22" in file.read_text()
        assert "10.0.0.53" in file.read_text()
        assert "10.231." not in file.read_text()


def test_a_dry_run_writes_nothing(tmp_path):
    assert "+define narc_subnet" in render(tmp_path, "--dry-run").output
    assert not list(tmp_path.iterdir())


def test_settings_saved_by_the_first_release_still_load():
    saved = '{"format": 1, "options": {"cluster": ["203.0.113.7"], "router": ["True"], "later": ["x"]}}'
    assert parse(loads(saved)) == parse({"cluster": ["203.0.113.7"], "router": ["True"]})
    assert parse(loads(saved)).router


@pytest.mark.parametrize("text", ["", "[]", "{}", '{"format": 1, "options": {"dns": "1"}}', '{"format": 2}'])
def test_unusable_saved_settings_are_never_taken_for_none(text):
    with pytest.raises(NarcError, match=r"node\.json"):
        loads(text)
