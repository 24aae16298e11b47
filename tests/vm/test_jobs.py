"""Jobs in resumed VMs, through narc, Nomad and the real runner."""

import re
import subprocess
from pathlib import Path

import pytest

from lab import gitea, github, service
from lab.process import wait_for
from lab.vm import MIRROR, ended, exit_codes, qemu_processes, register_vm_job, variables, vm_node
from narc.exits import Exit

pytestmark = pytest.mark.root

IDENTITY = "; ".join(
    [
        'echo "=random $(head -c16 /dev/urandom | base64)"',
        'echo "=hostname $HOSTNAME"',
        'echo "=machine $(cat /etc/machine-id)"',
    ]
)
FACTS = f"""
{IDENTITY}
echo "=time $(date +%s)"
echo "=user $(id -un) $(sudo id -un)"
echo "=traces [$(cat /etc/trace ~/trace 2>/dev/null; docker ps -aq)]"
echo "=container $(docker run busybox busybox sh -c 'busybox hostname; busybox wget -qO- {MIRROR}/greeting' | xargs)"
echo "=baked $(hello) $(command -v gcc)"
echo "=rehearsed $(cd /opt/runner/github && cat {{.,bin}}/.narc-jit/* | wc -c)"
echo "=disk $(df -m --output=size / | tail -1 | xargs)"
echo "=journal $(sudo journalctl -qu narc-agent -o cat | head -1)"
echo first | sudo tee /etc/trace >~/trace
"""
WORKFLOW = f"""
on: push
jobs:
  build:
    runs-on: vm
    steps:
      - run: echo "=ran build $(sudo id -un)"; {IDENTITY}
  test:
    runs-on: vm
    needs: build
    strategy: {{matrix: {{n: [1, 2]}}}}
    steps:
      - run: echo "=ran ${{{{ matrix.n }}}} $(sudo id -un)"; {IDENTITY}
"""


@pytest.fixture(scope="module")
def mirror(nomad):
    with vm_node(nomad) as mirror:
        mirror.add("greeting", "reached")
        yield mirror


@pytest.fixture(scope="module")
def job(nomad, mirror):
    return register_vm_job(nomad)


@pytest.fixture
def hub():
    with github.served() as hub:
        yield hub


def facts(log):
    return dict(re.findall(r"(?m)^\S+Z =(\w+) (.*?)\r?$", log))


def finished(work):
    wait_for(lambda: work.result, "the job", timeout=400)
    assert work.result == "succeeded", work.log
    return facts(work.log)


def test_each_job_gets_a_fresh_vm_with_sudo_and_docker_and_clones_are_strangers(nomad, job, hub):
    with service.running(nomad, service.target(hub, "acme", service.scale_set("vm", job))) as narc:
        jobs = []
        for _ in range(2):
            jobs.append(work := hub.queue("acme", "vm", FACTS))
            found = finished(work)
            assert work.started_at - 2 < int(found["time"]) < work.ended_at + 1
            assert found["hostname"] == work.runner.lower()
            assert found["user"] == "runner root"
            assert found["traces"] == "[]"
            assert found["container"].endswith(" reached")
            assert found["baked"] == "Hello, world! /usr/bin/gcc"
            assert int(found["rehearsed"]) > 100_000
            assert int(found["disk"]) > variables()["disk"] * 0.9
            assert "narc guest agent" in found["journal"]
        first, second = (facts(work.log) for work in jobs)
        assert all(first[name] != second[name] for name in ("random", "hostname", "machine", "container"))
        wait_for(lambda: not service.leftovers(nomad, job) and not narc.runners(), "nothing to be left")
    assert not hub.runners()
    assert not qemu_processes(nomad)
    assert {allocation["ClientStatus"] for allocation in nomad.call("GET", "/allocations")} == {"complete"}


def test_a_gitea_workflow_with_needs_and_a_matrix_goes_green(nomad, job):
    with gitea.served() as forge:
        repo = forge.add_repo("acme/app")
        with service.running(nomad, service.target(forge, "acme", service.scale_set("vm", job))):
            forge.push(repo, "ci.yml", WORKFLOW)
            wait_for(lambda: len(forge.jobs(repo, "completed")) == 3, "three jobs", timeout=500, every=0.5)
            logs = [forge.log(each) for each in forge.jobs(repo)]
            assert [each["conclusion"] for each in forge.jobs(repo)] == ["success"] * 3, logs
            assert sorted(facts(log)["ran"] for log in logs) == ["1 root", "2 root", "build root"]
            for name in "random", "hostname", "machine":
                assert len({facts(log)[name] for log in logs}) == 3
            wait_for(lambda: not service.leftovers(nomad, job), "nothing to be left")
        assert not forge.runners()


def test_a_guest_that_fills_its_memory_and_disk_stays_in_bounds_and_an_oom_kill_frees_the_disk(nomad, job, hub, mirror):
    script = f"""
        dd if=/dev/zero of=big bs=1M count=200 conv=fsync
        dd if=/dev/zero of=/dev/null bs=$(($(sed -n 's/MemTotal: *//p' /proc/meminfo | tr -d ' kB') - 99))K count=1 ||
            curl {MIRROR}/survived-$?
        sleep 600
    """
    hub.queue("acme", "vm", script)
    with service.running(nomad, service.target(hub, "acme", service.scale_set("vm", job))) as narc:
        wait_for(lambda: "/survived-137" in mirror.requests, "the guest's own OOM killer", timeout=400)
        (vm,) = qemu_processes(nomad)
        assert vm.username() == "narc"
        memory = vm.memory_info()
        assert memory.rss - memory.shared > 0.7 * variables()["memory"] * 2**20

        find = ["find", f"/proc/{vm.pid}/fd", "-ignore_readdir_race", "-lname", "*/vl.*deleted*"]
        (overlay,) = map(Path, subprocess.run(find, capture_output=True, text=True).stdout.split())
        assert overlay.stat().st_blocks * 512 > 200 * 2**20
        assert overlay.stat().st_nlink == 0

        starve(vm.pid)
        (ending,) = wait_for(lambda: narc.log("runner ended"), "the VM to be reaped")
    assert (ending["reason"], ending["exit_code"], ending["job"]) == ("oom_killed", 137, "acme/app: test")
    folder = nomad.folder / "node1/alloc" / ending["allocation"]
    assert sum(file.lstat().st_blocks * 512 for file in folder.rglob("*")) < 2**20


def starve(pid):
    """Have the kernel's OOM killer end a task, by taking its memory limit below what it uses."""
    groups = dict(line.split(":", 2)[1:] for line in Path(f"/proc/{pid}/cgroup").read_text().splitlines())
    if "memory" not in groups:
        Path(f"/sys/fs/cgroup{groups['']}/memory.swap.max").write_text("0")
        Path(f"/sys/fs/cgroup{groups['']}/memory.max").write_text("1")
        return
    # Version 1 refuses such a limit, so another process in the group takes the room.
    group = Path(f"/sys/fs/cgroup/memory{groups['memory']}")
    hog = (
        f"echo $$ >{group}/cgroup.procs; exec dd if=/dev/zero of=/dev/null count=1 bs=$(<{group}/memory.limit_in_bytes)"
    )
    Path(f"/proc/{pid}/oom_score_adj").write_text("1000")
    subprocess.run(["bash", "-c", hog], cwd=group, check=False, capture_output=True)


@pytest.mark.parametrize(
    ("resume", "credential", "code"),
    [(False, "junk", Exit.BAD_CREDENTIAL), (True, "eyIucnVubmVyIjogImp1bmsifQ==", Exit.RUNNER_FAILED)],
    ids=["plain boot", "resumed"],
)
def test_how_the_runner_ended_is_the_tasks_exit_code(nomad, mirror, resume, credential, code):
    job = register_vm_job(nomad, name=f"ending-{code}", resume=resume)
    allocation = ended(nomad, nomad.dispatch(job, "runner", credential), timeout=600)
    assert exit_codes(allocation) == {"prepare": 0, "vm": code}
    console = nomad.logs(allocation["ID"], "vm")
    assert ("SeaBIOS" in console) != resume
    assert credential not in console
