"""`narc node install` on a Debian VM that already runs Nomad and has a firewall of its own. The tests are one story."""

import json

import pytest

from lab.debian import debian_vm
from lab.namespace import ADDRESS
from lab.nomad import QUIET
from lab.process import wait_for
from lab.vm.image import MIRROR

pytestmark = pytest.mark.root

NOMAD = """
data_dir  = "/var/lib/nomad"
bind_addr = "127.0.0.1"
advertise = { http = "127.0.0.1", rpc = "127.0.0.1", serf = "127.0.0.1" }
server {
  enabled          = true
  bootstrap_expect = 1
}
client {
  enabled           = true
  cpu_total_compute = 4000
  cni_config_dir    = "/etc/cni/own"
  meta { rack = "r1" }
}
plugin "qemu" {
  config { image_paths = ["/srv/own-images"] }
}
"""
OWN_FIREWALL = (
    "flush ruleset\ntable inet own {\n chain input {\n type filter hook input priority 0;\n tcp dport 23 drop\n }\n}\n"
)
CHECK = f"""
    id
    "$1" node prepare && echo proved
    touch "$2/written" && echo cache is writable
    curl -fsS -m 20 -o /dev/null {MIRROR}/debian/Packages && echo allowed is open
    curl -fsS -m 20 -o /dev/null http://10.231.64.1:7000 2>&1
"""
API = "curl -fsS http://127.0.0.1:4646/v1"
STATE = "find /etc /var/lib/narc -type f -printf '%p %T@\\n' 2>&1 | sort | md5sum; systemctl show -P MainPID nomad"


@pytest.fixture(scope="module")
def vm(isolated):
    with debian_vm() as vm:
        vm.write("/etc/nomad.d/nomad.hcl", QUIET + NOMAD)
        # A stand-in process, to show that nothing restarts it. The real agent would only slow the emulated install.
        vm.write("/run/systemd/system/nomad.service.d/idle.conf", "[Service]\nExecStart=\nExecStart=/bin/sleep 1d\n")
        vm.run("systemctl enable --now nomad")
        yield vm


@pytest.fixture(scope="module")
def install(vm):
    return f"umask 077; {vm.narc} node install"


def test_a_dry_run_shows_the_changes_and_makes_none(vm, install):
    before = vm.run(STATE)
    shown = vm.run(f"{install} --dry-run --labels cuda")
    for expected in "would run useradd", "nftables qemu-system-x86", "would write /etc/narc/narc.nft", '"cuda"':
        assert expected in shown
    assert vm.run(STATE) == before


def test_it_installs_and_leaves_nomad_running(vm, install):
    pid = vm.run("systemctl show -P MainPID nomad")
    assert "systemctl restart nomad" in vm.run(f"{install} --allow {ADDRESS} --cluster 198.51.100.0/28 --labels cuda")
    assert vm.run("systemctl show -P MainPID nomad") == pid != "0"
    assert "198.51.100.0/28" in vm.run("nft list chain inet narc cluster")


def test_a_second_run_keeps_the_settings_and_only_loads_the_rules_again(vm, install):
    before = vm.run(STATE)
    done = [line for line in vm.run(f"nft flush ruleset; {install}").splitlines() if not line.startswith("Warning")]
    assert done == ["run systemctl daemon-reload", "run systemctl reload-or-restart narc-firewall.service"]
    assert vm.run(STATE) == before
    assert "198.51.100.0/28" in vm.run("nft list chain inet narc cluster")


@pytest.mark.parametrize("action", ["enable --now", "reload", "stop"])
def test_the_rules_outlast_a_firewall_that_flushes_everything(vm, action):
    vm.write("/etc/nftables.conf", OWN_FIREWALL)
    assert "table inet narc" in vm.run(f"systemctl {action} nftables; nft list tables")


def test_after_a_reboot_nomad_has_both_its_own_settings_and_narcs(vm):
    vm.reboot()
    ready = f"{API}/nodes 2>/dev/null | jq -r '.[] | select(.Status == \"ready\") | .ID' || true"
    number = wait_for(lambda: vm.run(ready), "Nomad", timeout=600, every=2)
    node = json.loads(vm.run(f"{API}/node/{number}"))
    assert (node["Meta"]["rack"], node["Meta"]["narc_labels"]) == ("r1", "cuda")
    assert node["Drivers"]["qemu"]["Healthy"]
    plugins = {each["Name"]: each["Config"] for each in json.loads(vm.run(f"{API}/agent/self"))["config"]["Plugins"]}
    assert plugins["qemu"]["image_paths"] == ["/srv/own-images", "/var/lib/narc/images"]
    assert set(vm.run("nft list tables").splitlines()) >= {"table inet own", "table inet narc", "table bridge narc"}
    loaded, started = (
        int(vm.run(f"systemctl show -P ActiveEnterTimestampMonotonic {unit}")) for unit in ["narc-firewall", "nomad"]
    )
    assert 0 < loaded <= started


def test_an_unprivileged_task_on_the_network_proves_the_firewall_and_root_is_refused(vm):
    def group(user):
        config = {"command": "/bin/sh", "args": ["-c", CHECK, "-", "${meta.narc_bin}", "${meta.narc_cache}"]}
        task = {"Name": "check", "Driver": "raw_exec", "User": user, "Config": config}
        once = {"RestartPolicy": {"Attempts": 0}, "ReschedulePolicy": {"Attempts": 0}}
        return {"Name": user, "Networks": [{"Mode": "cni/narc"}], "Tasks": [task], **once}

    def ended():
        allocations = json.loads(vm.run(f"{API}/job/check/allocations"))
        done = {each["TaskGroup"]: each for each in allocations if each["ClientStatus"] in ("complete", "failed")}
        return len(done) == 2 and done

    vm.write(
        "/tmp/job", json.dumps({"Job": {"ID": "check", "Type": "batch", "TaskGroups": [*map(group, ["narc", "root"])]}})
    )
    vm.run(f"{API}/jobs -d @/tmp/job")
    allocations = wait_for(ended, "the tasks", timeout=600, every=2)
    assert "uid 0 is disallowed" in str(allocations["root"]["TaskStates"])
    printed = vm.run(f"cat /var/lib/nomad/alloc/{allocations['narc']['ID']}/alloc/logs/check.std*.0")
    for expected in "(narc)", "(kvm)", "proved", "cache is writable", "allowed is open", "Failed to connect":
        assert expected in printed
