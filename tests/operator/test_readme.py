"""The README's commands on a bare Nomad, from the installed wheel, and then life with the deployment that they make.

The tests share that deployment, and run in this order.
"""

import json
import os
import re
import signal
import subprocess
from dataclasses import dataclass
from pathlib import Path

import psutil
import pytest

from lab import github as github_lab
from lab.node import runner_user
from lab.nomad import Nomad
from lab.process import wait_for
from lab.programs import REPO, installed_narc
from lab.service import leftovers
from lab.vm import job as vm

pytestmark = pytest.mark.root

README_URL = "https://github.com/acme"
SHAPE = "runners/qemu/narc-runner-qemu.vars.hcl"


@dataclass
class Site:
    nomad: Nomad
    github: github_lab.GitHub
    folder: Path
    image: str

    def shell(self, command, code=0):
        env = self.nomad.env() | {"PATH": f"{installed_narc().parent}:{os.defpath}", "FORGE_TOKEN": github_lab.PAT}
        done = subprocess.run(command, shell=True, cwd=self.folder, env=env, capture_output=True, text=True)
        print(f"$ {command}\n{done.stdout}{done.stderr}")
        assert code is None or done.returncode == code
        return done.stdout + done.stderr

    def append(self, name, text):
        with (self.folder / name).open("a") as file:
            file.write(text)

    def status(self):
        said = self.shell("narc status --json", code=None)
        return json.loads(said) if said.startswith("{") else {}

    def serves(self, *names):
        status = self.status()
        return [each["name"] for each in status.get("scalesets", [])] == list(names) and not status["troubles"]

    def replicas(self):
        """By the process of each, its task's folder."""
        folders = {}
        for process in psutil.Process(self.nomad.clients["node1"].process.pid).children(recursive=True):
            if process.is_running() and process.username() == "nobody":
                folders[process] = Path(process.cwd())
        return folders


@pytest.fixture(scope="module")
def site(nomad, tmp_path_factory):
    """What the README's first commands leave: a wheel installed, and a node set up. It has no namespace or policy."""
    with vm.vm_node(nomad) as mirror, github_lab.served() as github:
        image = vm.variables()
        mirror.add("SHA256SUMS", f"{image['image_sha256']} *{Path(image['image_url']).name}\n")
        yield Site(nomad, github, tmp_path_factory.mktemp("site"), image["image_url"])


def test_the_readmes_commands_lead_to_a_green_job(site):
    readme = (REPO / "README.md").read_text()
    (commands,) = (block for block in re.findall(r"```sh\n(.*?)```", readme, re.S) if README_URL in block)
    said = ""
    for command in commands.splitlines():
        said += site.shell(command.replace(README_URL, f"{site.github.url}/acme --image {site.image}"))
        if README_URL in command:
            # The lab's VMs are small, and emulated.
            shape = re.sub(r"(?m)^(cpus|memory) .*", "", (site.folder / SHAPE).read_text())
            lines = (f"{name} = {json.dumps(value)}\n" for name, value in vm.SHAPE.items())
            (site.folder / SHAPE).write_text(shape + "".join(lines))
    assert "came online on node1" in said and "0 failure(s), 0 warning(s)." in said

    job = site.github.queue("acme", re.search(r"`runs-on: (\S+)`", readme)[1], "echo hello from $(hostname)")
    (runner,) = wait_for(lambda: site.status()["scalesets"][0]["runners"], "a runner")
    console = site.shell(f"narc logs --follow {runner['name']}")
    assert job.result == "succeeded"
    assert "Listening for Jobs" in console and console == site.shell(f"narc logs {runner['name']}")
    wait_for(lambda: not leftovers(site.nomad, "narc-runner-qemu"), "the runner to be reaped")


def test_two_replicas_run_with_no_token_but_their_identity(site):
    assert len(site.replicas()) == 2
    assert [token["Name"] for token in site.nomad.call("GET", "/acl/tokens")] == ["Bootstrap Token"]
    assert [each["Namespace"] for each in site.nomad.call("GET", "/service/narc")] == ["narc", "narc"]


def test_the_runners_user_cannot_reach_the_services_secrets(site):
    def as_runner(*command):
        return subprocess.run(command, user="narc", group="narc", extra_groups=[], capture_output=True, text=True)

    for process, folder in site.replicas().items():
        token = folder / "secrets/unpacked/secrets%2Ftoken"
        assert token.read_text().strip() == github_lab.PAT
        assert as_runner("ls", folder.parent).returncode == 0
        for path in token, folder / "secrets/narc.json", f"/proc/{process.pid}/environ":
            assert "Permission denied" in as_runner("cat", path).stderr
        assert "Permission denied" in as_runner("touch", folder / "secrets/planted").stderr


def test_deploying_again_changes_nothing(site):
    assert set(re.findall(r"(?m)^\w+", site.shell("narc deploy --wait=0"))) == {"keep"}


def test_a_new_secret_or_target_is_a_reload(site):
    replicas, first = site.replicas(), (site.folder / "narc.toml").read_text()
    (site.folder / "secrets/other token").write_text("wrong")
    site.append(
        "narc.toml",
        f"""
        [[target]]
        url = "{site.github.url}/other"
        auth.token_file = "{site.folder}/secrets/other token"
        scaleset = [{{ name = "second", job = "narc-runner-qemu", max = 1 }}]
        """,
    )
    assert "what is deployed differs in" in site.shell("narc doctor", code=1)
    assert "HTTP 401" in site.shell("narc deploy --wait=10", code=1)
    (site.folder / "secrets/other token").write_text(github_lab.PAT)
    site.shell("narc deploy --wait=0")
    wait_for(lambda: site.serves("nomad-linux", "second"), "the new target to be served")

    # The target's token must outlast the target, or its scale set could not be deleted.
    (site.folder / "narc.toml").write_text(first)
    site.shell("narc deploy --wait=0")
    assert any(name.endswith("other token") for name in site.nomad.call("GET", "/var/nomad/jobs/narc")["Items"])
    wait_for(lambda: not site.github.scale_sets("other"), "the scale set to be deleted")
    assert site.replicas() == replicas


def test_deploy_fails_if_the_service_refuses_the_reload(site):
    first = (site.folder / "narc.toml").read_text()
    (site.folder / "narc.toml").write_text(first.replace("[nomad]", '[nomad]\nstate_variable = "narc/other"'))
    assert "cannot change on a reload; restart narc" in site.shell("narc deploy --wait=10", code=1)
    (site.folder / "narc.toml").write_text(first)
    assert "narc is up." in site.shell("narc deploy")


def test_status_follows_a_change_of_leader(site):
    url = site.status()["url"]
    leader = next(each for each in site.replicas() if url.endswith(each.environ()["NARC_LISTEN"]))
    leader.send_signal(signal.SIGTERM)
    wait_for(lambda: not leader.is_running() and site.serves("nomad-linux"), "a replica to take over")


def test_a_replica_does_not_start_beside_another_users_file(site):
    process, folder = next(iter(site.replicas().items()))
    (planted := folder / "secrets/planted").touch()
    os.chown(planted, runner_user().pw_uid, -1)
    process.terminate()
    log = folder.parent / "alloc/logs/narc.stderr.0"
    wait_for(lambda: "Another user put files here: secrets/planted" in log.read_text(), "the replica to refuse")
