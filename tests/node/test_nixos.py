"""The NixOS module and the flake, evaluated by Nix. nixpkgs.nix stands in for what they use of nixpkgs."""

import json
import os
import subprocess
import tomllib
from pathlib import Path

import pytest

from lab.node import nft
from lab.process import wait_for
from lab.programs import REPO, TOOLS, program
from narc import __version__
from narc.node.install import network
from narc.node.install.settings import Settings, parse

# Only root's set-up installs Nix.
pytestmark = pytest.mark.root

SITE = {
    "allow": ["10.0.0.5:3000", "10.1.0.0/24"],
    "cluster": ["203.0.113.0/28", "2001:db8::1"],
    "dns": ["10.0.0.53"],
    "labels": ["cuda", "it's large"],
    "subnet": "172.29.0.0/22",
    "cache": "/srv/narc",
    "drivers": ["qemu", "podman"],
    "router": True,
}


def evaluate(attribute, node=None, system=None):
    config = {"services": {"narc": {"node": {"enable": True, "cluster": []} | (node or {})}}}
    command = ["nix-instantiate", "--store", "dummy://", "--eval", "--strict", "--json", "--attr", attribute]
    command += ["--argstr", "settings", json.dumps([config, system or {}]), Path(__file__).with_name("nixpkgs.nix")]
    return json.loads(subprocess.check_output(command))


def build(config, folder):
    """Run the module's derivation, whose script the stand-in gives as its path."""
    script = config["systemd"]["services"]["narc-firewall"]["serviceConfig"]["ExecStart"].split("«")[1].split("»")[0]
    subprocess.run(
        ["bash", "-ec", script.replace("/nix/narc/bin", str(TOOLS))], env=os.environ | {"out": folder}, check=True
    )
    return (folder / "narc.nft").read_text(), (folder / "narc.conflist").read_text()


def test_by_default_it_makes_the_same_files_as_the_install_command(tmp_path):
    assert build(evaluate("config"), tmp_path) == (network.rules(Settings()), network.conflist(Settings()))


def test_every_setting_reaches_the_files(tmp_path):
    settings = parse({name: value if isinstance(value, list) else [str(value)] for name, value in SITE.items()})
    rules, conflist = build(evaluate("config", SITE), tmp_path)
    assert (rules, conflist) == (network.rules(settings), network.conflist(settings))
    nft(rules)


def test_a_real_nomad_takes_its_settings(nomad, tmp_path):
    (file := tmp_path / "nomad.json").write_text(json.dumps(evaluate("config", SITE)["services"]["nomad"]["settings"]))
    subprocess.run([program("nomad"), "config", "validate", nomad.folder / "server/etc", file], check=True)
    agent = nomad.add_client()
    agent.stop()
    agent.command = [*agent.command, "-config", file]
    agent.start()
    path = f"/node/{nomad.node('node1')['ID']}"
    wait_for(lambda: "narc_bin" in nomad.call("GET", path)["Meta"], "the node's meta")
    node = nomad.call("GET", path)
    assert {name: value for name, value in node["Meta"].items() if name.startswith("narc_")} == {
        "narc_bin": "/run/current-system/sw/bin/narc",
        "narc_cache": "/srv/narc",
        "narc_dns": "10.0.0.53",
        "narc_labels": "cuda,it's large",
    }
    own = nomad.http.get(f"http://{node['HTTPAddr']}/v1/agent/self").json()["config"]["Plugins"]
    plugins = {plugin["Name"]: plugin["Config"] for plugin in own}
    assert plugins["nomad-driver-podman"] == {"volumes": [{"enabled": False}]}
    assert plugins["qemu"] == {"image_paths": ["/srv/narc"]}
    assert plugins["raw_exec"] == {"enabled": True, "denied_host_uids": "0-399,1000-65533"}


@pytest.mark.parametrize("nftables", [False, True])
def test_the_rules_load_before_nomad_under_either_firewall(nftables):
    config = evaluate("config", system={"networking": {"nftables": {"enable": nftables}}})
    unit = config["systemd"]["services"]["narc-firewall"]
    assert "nomad.service" in unit["before"]
    assert "nomad.service" in unit["wantedBy"]
    assert config["networking"]["firewall"].get("extraForwardRules") == ('iifname "narc0" accept' if nftables else None)


def test_it_follows_the_systems_own_settings(tmp_path):
    system = {
        "boot": {"kernel": {"sysctl": {"net.ipv4.ip_forward": 1}}},
        "users": {"users": {"narc": {"uid": 900}}},
        "services": {"nomad": {"settings": {"client": {"cni_config_dir": "/etc/cni/net.d"}}}},
    }
    config = evaluate("config", system=system)
    assert build(config, tmp_path)[0] == network.rules(Settings(router=True))
    assert config["systemd"]["tmpfiles"]["rules"][0].startswith("L+ /etc/cni/net.d/narc.conflist ")
    assert (
        config["services"]["nomad"]["settings"]["plugin"]["raw_exec"]["config"]["denied_host_uids"] == "0-899,901-65533"
    )


def refusals(node=None, system=None):
    return "".join(each["message"] for each in evaluate("config.assertions", node, system) if not each["assertion"])


def test_nomad_must_run_as_root_and_the_cluster_be_named():
    assert not refusals()
    assert "dropPrivileges = false" in refusals(system={"services": {"nomad": {"dropPrivileges": True}}})
    assert "Set services.narc.node.cluster" in refusals({"cluster": None})


def test_disabled_it_sets_nothing():
    assert evaluate("config", {"enable": False}) == {}


def test_the_flakes_package_follows_pyproject():
    package = evaluate("package")
    assert (package["pname"], package["version"]) == ("narc", __version__)
    wanted = tomllib.loads((REPO / "pyproject.toml").read_text())["project"]["dependencies"]
    assert len(package["dependencies"]) == len(wanted) + sum("[" in requirement for requirement in wanted)
    assert {"qemu-qmp", "pyjwt", "cryptography"} <= set(package["dependencies"])
