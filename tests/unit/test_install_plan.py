"""What an install decides to do on machines of various kinds."""

import os
from dataclasses import replace
from ipaddress import IPv4Address, IPv4Network
from pathlib import Path

import hcl
import pytest

from narc.errors import NarcError
from narc.node.install.client import FILE_NAME, PODMAN_PLUGIN, Client, read_client
from narc.node.install.machine import DEBIAN, FEDORA, Firewalld, Machine, distribution_of
from narc.node.install.plan import plan, settle, warnings
from narc.node.install.settings import parse
from narc.node.install.steps import MakeCache, Run, Write, apply

NEW = Machine(
    distribution=DEBIAN,
    narc=Path("/opt/narc/bin/narc"),
    nomad_config=Path("/etc/nomad.d"),
    client=Client(enabled=True),
    programs=frozenset(),
    nomad_finds_cni=False,
    has_cni_package=False,
    has_podman_plugin=False,
    has_kvm=True,
    uid=998,
    groups=None,
    enabled_units=frozenset(),
    firewalld=Firewalld.ABSENT,
    forwards=False,
    addresses=(IPv4Address("10.0.0.2"),),
    networks=(IPv4Network("10.0.0.0/24"),),
)


def commands(machine, **options):
    return [" ".join(step.command) for step in plan(options, machine) if isinstance(step, Run)]


def nomad_settings(machine, **options):
    *_, last = plan(options, machine)
    assert last.path == Path("/etc/nomad.d", FILE_NAME)
    return hcl.loads(last.text)


@pytest.mark.parametrize(
    ("release", "expected"),
    [({"ID": "debian"}, DEBIAN), ({"ID": "pop", "ID_LIKE": "ubuntu debian"}, DEBIAN), ({"ID": "fedora"}, FEDORA)],
)
def test_distributions(release, expected):
    assert distribution_of(release) is expected


def test_another_distribution_is_told_what_to_do():
    with pytest.raises(NarcError, match=r"nixosModules\.node"):
        distribution_of({"ID": "nixos"})


def test_fedora_gets_its_own_packages_and_plugin_folder():
    fedora = replace(NEW, distribution=FEDORA, programs=frozenset(["nft"]))
    assert "dnf install --assumeyes iptables-nft qemu-system-x86-core qemu-img containernetworking-plugins" in commands(
        fedora
    )
    assert nomad_settings(fedora)["client"]["cni_path"] == "/opt/cni/bin:/usr/libexec/cni"


def test_a_node_with_cni_plugins_keeps_them():
    machine = replace(NEW, nomad_finds_cni=True)
    assert "containernetworking" not in str(commands(machine))
    assert "cni_path" not in nomad_settings(machine)["client"]


def test_a_podman_node_gets_no_qemu_and_no_host_volumes():
    planned = commands(NEW, drivers=["podman"])
    assert "systemctl enable --now podman.socket" in planned
    assert "qemu" not in str(planned)
    assert nomad_settings(NEW, drivers=["podman"])["plugin"][PODMAN_PLUGIN]["config"]["volumes"]["enabled"] is False
    assert any(PODMAN_PLUGIN in warning for warning in warnings({"drivers": ["podman"]}, NEW))


@pytest.mark.parametrize("firewalld", Firewalld)
def test_neither_nomad_nor_firewalld_is_restarted(firewalld):
    planned = commands(replace(NEW, firewalld=firewalld), drivers=["qemu,podman"])
    assert not [command for command in planned if "nomad" in command or "--reload" in command]
    assert any("narc0" in command for command in planned) == (firewalld in (Firewalld.RUNNING, Firewalld.STOPPED))


def test_raw_exec_is_enabled_for_the_runners_user_alone():
    assert nomad_settings(NEW)["plugin"]["raw_exec"]["config"] == {
        "enabled": True,
        "denied_host_uids": "0-997,999-65533",
    }


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.hcl", 'plugin "raw_exec" {\n config {\n enabled = true\n }\n}'),
        ("a.hcl", '\ufeffclient {\r\n options {\r\n "driver.raw_exec.enable" = "1"\r\n }\r\n}\r\n'),
        ("a.json", '{"plugin": [{"raw_exec": [{"config": [{"enabled": true}]}]}]}'),
    ],
)
def test_raw_exec_that_is_in_use_is_left_alone(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    assert "raw_exec" not in nomad_settings(replace(NEW, client=read_client(tmp_path)))["plugin"]


def test_the_operators_plugin_settings_survive_and_the_last_file_wins(tmp_path):
    (tmp_path / "a.hcl").write_text('client { cni_path = "/old" }\nplugin "qemu" { config { image_paths = ["/old"] } }')
    (tmp_path / "b.hcl").write_text(f"""
        client {{ cni_path = "/own" }}
        plugin "qemu" {{ config {{ image_paths = ["/srv/é \\"x\\""], args_allowlist = ["-m"] }} }}
        plugin "raw_exec" {{ config {{ denied_envvars = ["TOKEN"] }} }}
        plugin "{PODMAN_PLUGIN}" {{}}
    """)
    (tmp_path / "c.hcl.bak").write_text("not HCL {")
    (tmp_path / FILE_NAME).write_text('plugin "raw_exec" { config { enabled = true } }')
    machine = replace(NEW, client=read_client(tmp_path))
    settings = nomad_settings(machine, drivers=["qemu,podman"])
    assert settings["client"]["cni_path"] == "/own:/usr/lib/cni"
    assert {name: plugin["config"] for name, plugin in settings["plugin"].items()} == {
        "qemu": {"image_paths": ['/srv/é "x"', "/var/lib/narc/images"], "args_allowlist": ["-m"]},
        "raw_exec": {"denied_envvars": ["TOKEN"], "enabled": True, "denied_host_uids": "0-997,999-65533"},
    }
    assert any("args_allowlist" in warning for warning in warnings({}, machine))


@pytest.mark.parametrize("text", ["client {", '{"client": ', "\0\1"])
def test_nomad_settings_that_cannot_be_read_stop_the_install(tmp_path, text):
    (tmp_path / "a.hcl").write_text(text)
    with pytest.raises(NarcError, match=r"a\.hcl"):
        read_client(tmp_path)


def test_a_missing_nomad_is_explained(tmp_path):
    with pytest.raises(NarcError, match="--nomad-config"):
        read_client(tmp_path / "none")


def test_options_left_out_keep_their_values_and_a_node_does_not_become_a_router():
    first = settle({}, {"allow": ["10.0.0.5"], "labels": ["a"]}, NEW)
    second = parse(settle(first, {"labels": ["b"]}, replace(NEW, forwards=True)))
    assert (second.allow, second.labels, second.router) == (parse(first).allow, ("b",), False)
    assert parse(settle({}, {}, replace(NEW, forwards=True))).router


def test_a_node_with_a_public_address_must_be_told_of_the_others():
    public = replace(NEW, addresses=(IPv4Address("11.0.0.1"),))
    with pytest.raises(NarcError, match="--cluster"):
        settle({}, {}, public)
    assert parse(settle({}, {"cluster": [""]}, public)).cluster == ()


def test_a_subnet_that_the_node_uses_is_refused():
    with pytest.raises(NarcError, match=r"overlaps this node's network 10\.0\.0\.0/24"):
        settle({}, {"subnet": ["10.0.0.0/16"]}, NEW)


def test_a_folder_with_someone_elses_files_does_not_become_the_cache(tmp_path):
    assert MakeCache(tmp_path, os.getuid() + 1).is_needed()
    (tmp_path / "data").touch()
    assert not MakeCache(tmp_path, os.getuid()).is_needed()
    with pytest.raises(NarcError, match="someone else's files"):
        MakeCache(tmp_path, os.getuid() + 1).is_needed()


def test_a_step_that_fails_says_which(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(NarcError, match=r"Could not write .*file/below"):
        apply(Write(tmp_path / "file/below", "text"))


def test_a_nomad_that_would_not_take_the_settings_is_refused():
    assert settle({}, {}, replace(NEW, nomad_version=(1, 11, 2)))
    with pytest.raises(NarcError, match=r"has Nomad 1\.9\.1"):
        settle({}, {}, replace(NEW, nomad_version=(1, 9, 1)))
