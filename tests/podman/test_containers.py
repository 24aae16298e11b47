"""The shipped Podman job and recipes, under the real driver."""

import pytest

from lab import gitea as lab_gitea
from lab import github as lab_github
from lab import podman as lab_podman
from lab import service
from lab.hosts import FORBIDDEN, INTERNET, OTHER_NODE, surroundings
from lab.namespace import ADDRESS
from lab.node import load_firewall, unload_firewall
from lab.process import wait_for
from lab.vm.mirror import mirror
from lab.vm.proxy import SERVER_NAME, proxied_site
from narc.exits import Exit
from narc.node.install.settings import parse
from narc.shipped import shipped

pytestmark = pytest.mark.root

WORKFLOW = """
on: push
jobs:
  build:
    runs-on: ubuntu
    strategy:
      matrix:
        part: [left, right]
    steps:
      - run: test ! -e ~/used && touch ~/used && echo "built ${{ matrix.part }} as $(whoami)"
  package:
    needs: build
    runs-on: deb
    steps:
      - run: |
          mkdir -p hello/DEBIAN
          printf '%s: %s\\n' Package hello Version 1 Architecture all Maintainer m Description d >hello/DEBIAN/control
          dpkg-deb --build hello && sudo dpkg -i hello.deb && command -v dh debuild reprepro gcc
"""


@pytest.fixture(scope="module", autouse=True)
def podman(nomad):
    with surroundings(), lab_podman.service() as podman:
        podman.add_node(nomad, cluster=[OTHER_NODE])
        yield podman


@pytest.fixture(scope="module")
def github(isolated):
    with lab_github.served() as github:
        yield github


@pytest.fixture
def run(nomad, github, request):
    """Run a script as a GitHub job in a container, and return what it printed."""
    name = request.node.name[5:45].replace("_", "-").strip("-")

    def run(script, meanwhile=lambda: None, forge=github, **variables):
        child = nomad.dispatch(lab_podman.register(nomad, name, **variables), name, forge.mint("acme", name, name))
        wait_for(lambda: task(nomad, child).get("StartedAt") or ended(nomad, child), "the container")
        meanwhile()
        job = forge.queue("acme", name, f"echo begin; {script}")
        allocation = wait_for(lambda: ended(nomad, child), "the container to end", timeout=120)
        assert job.result == "succeeded", job.log
        assert allocation["ClientStatus"] == "complete"
        lines = [line.partition(" ")[2] for line in job.log.splitlines()]
        return [line for line in lines[lines.index("begin") + 1 :] if not line.startswith("Cleaning up")]

    return run


def task(nomad, child, name="container"):
    return next(((each["TaskStates"] or {}).get(name, {}) for each in nomad.allocations(child)), {})


def ended(nomad, child):
    return next((each for each in nomad.allocations(child) if each["ClientStatus"] in ("complete", "failed")), None)


def exit_code(nomad, child, name):
    wait_for(lambda: ended(nomad, child), "the allocation to end")
    return next(event["ExitCode"] for event in task(nomad, child, name)["Events"] if event["Type"] == "Terminated")


def test_a_gitea_workflow_and_a_github_job_go_green_and_leave_nothing(nomad, podman, github):
    jobs = {kind: lab_podman.register(nomad, kind, image=f"localhost/narc-runner-{kind}") for kind in lab_podman.KINDS}
    with lab_gitea.served() as gitea:
        repo = gitea.add_repo("acme/app")
        targets = [
            service.target(gitea, "acme", *(service.scale_set(kind, job) for kind, job in jobs.items())),
            service.target(github, "other", service.scale_set("ubuntu", jobs["ubuntu"])),
        ]
        with service.running(nomad, *targets):
            gitea.push(repo, "ci.yml", WORKFLOW)
            job = github.queue("other", "ubuntu", 'echo "hello from $(whoami)"')
            wait_for(lambda: len(gitea.jobs(repo, "completed")) == 3 and job.result, "the jobs", timeout=180, every=0.5)
            logs = "".join(map(gitea.log, gitea.jobs(repo)))
            assert [each["conclusion"] for each in gitea.jobs(repo)] == ["success"] * 3, logs
            for line in "built left as runner", "built right as runner", "Setting up hello (1)", "/usr/bin/reprepro":
                assert line in logs
            assert len({each["runner_name"] for each in gitea.jobs(repo)}) == 3
            assert job.result == "succeeded"
            assert "hello from runner" in job.log
            wait_for(lambda: not any(service.leftovers(nomad, job) for job in jobs.values()), "the runners to go")
            assert gitea.runners() == github.runners("other") == []
    wait_for(lambda: not podman.run("ps", "--all", "--quiet"), "the containers to be removed")


def test_a_job_has_no_way_to_nomad_or_podman_even_after_the_agent_restarts(nomad, run):
    def restart():
        nomad.clients["node1"].stop()
        nomad.clients["node1"].start()
        wait_for(lambda: any(nomad.folder.glob("node1/alloc/*/container/secrets/api.sock")), "Nomad's API socket")
        wait_for(lambda: nomad.clients["node1"].log.read_text().count("node registration complete") > 1, "the agent")

    script = """
        sudo find / -path /proc -prune -o -path /sys -prune -o -path /tmp -prune -o -type s -print
        sudo find /alloc /local /secrets -mindepth 1
        env | grep -E '^(NOMAD|NARC)' || true
        cat /secrets/credential 2>/dev/null || echo unreadable
        sudo mount -t tmpfs none /mnt 2>/dev/null || echo cannot mount
        sudo python3 -c 'import socket; socket.socket(socket.AF_PACKET, socket.SOCK_RAW)' 2>/dev/null || echo no raw
    """
    assert run(script, restart) == ["/secrets/credential", "unreadable", "cannot mount", "no raw"]


def test_the_runner_was_rehearsed(run):
    assert run("ls /opt/runner/github/{.,bin}/.narc-jit/* | wc -l") == ["2"]


def test_a_job_is_behind_the_firewall_and_gets_the_devices_it_is_given(run):
    probes = "".join(
        f"if timeout 5 bash -c ': </dev/tcp/{address}/{port}' 2>/dev/null; then echo {address}; fi &\n"
        for address, port in [INTERNET, *FORBIDDEN.values()]
    )
    printed = run(f"{probes}wait; stat -c %F /dev/lent", devices=["/dev/zero:/dev/lent"])
    assert printed == [INTERNET.address, "character special file"]


def test_a_job_has_the_sites_dns_proxy_certificate_and_variables(run):
    with mirror() as files, proxied_site(files) as site, lab_github.served(ssl=site.tls) as hidden:
        hidden.world.url = hidden.url.replace(ADDRESS, SERVER_NAME)
        files.add("greeting", "hello\n")
        script = f'curl -fsS {site.mirror}/greeting; echo "$ODD $NUMBER"'
        env = {"ODD": "{{ a }} $HOME 'b'", "NUMBER": 3}
        printed = run(script, forge=hidden, proxy=site.proxy, ca_certificates=site.ca.replace("\n", "\r\n"), env=env)
    assert printed == ["hello", "{{ a }} $HOME 'b' 3"]


def test_a_privileged_job_can_run_containers(run):
    script = """
        mkdir root && cp --parents -L /usr/bin/echo $(ldd /usr/bin/echo | grep -o '/lib[^ ]*') root
        sudo podman --storage-driver vfs --cgroup-manager cgroupfs run --rm --network host --ulimit host \
            --rootfs "$PWD/root" /usr/bin/echo nested
    """
    assert run(script, image="localhost/narc-runner-deb", privileged=True)[-1] == "nested"


def test_without_the_firewall_no_container_starts(nomad):
    unload_firewall()
    try:
        child = nomad.dispatch(lab_podman.register(nomad), "unwalled", "unused")
        assert exit_code(nomad, child, "prepare") == Exit.NO_FIREWALL
    finally:
        load_firewall(parse({"allow": [ADDRESS], "cluster": [OTHER_NODE]}))
    assert not task(nomad, child)["StartedAt"]
    assert "narc node install" in nomad.logs(ended(nomad, child)["ID"], "prepare", "stderr")


def test_a_bad_credential_is_told_by_the_exit_code(nomad):
    child = nomad.dispatch(lab_podman.register(nomad), "damaged", "not a credential")
    assert exit_code(nomad, child, "container") == Exit.BAD_CREDENTIAL


def test_a_stopped_runner_ends_cleanly(nomad, github):
    child = nomad.dispatch(lab_podman.register(nomad), "idle", github.mint("acme", "idle", "idle"))
    allocation = wait_for(lambda: nomad.allocations(child), "an allocation")[0]["ID"]
    wait_for(lambda: "Listening for Jobs" in nomad.logs(allocation, "container"), "the runner")
    nomad.call("POST", f"/job/{child.replace('/', '%2F')}/scale", {"Count": 0, "Target": {"Group": "runner"}})
    assert exit_code(nomad, child, "container") == 0


def test_a_job_that_leaves_nomads_socket_in_reach_starts_no_runner(nomad):
    hcl = shipped("jobs/narc-runner-podman.nomad.hcl").read_text().replace("cover/secrets", "elsewhere")
    child = nomad.dispatch(nomad.register(hcl, {"name": "uncovered"}), "uncovered", "unused")
    assert exit_code(nomad, child, "container") == Exit.GUEST_FAILED


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("/etc/ca.pem", "not the name of a file"),
        ("-----BEGIN CERTIFICATE-----\n-----BEGIN PRIVATE KEY-----", "private key"),
    ],
)
def test_what_is_no_certificate_is_refused(nomad, text, complaint):
    with pytest.raises(RuntimeError, match=complaint):
        lab_podman.register(nomad, ca_certificates=text)
