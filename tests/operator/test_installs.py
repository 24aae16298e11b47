"""narc as users get it: from its wheel or a git URL, and run outside the checkout."""

import subprocess
import sys

import httpx
import pytest

from lab import github as github_lab
from lab.plain import register_light
from lab.process import Daemon, free_port, wait_for
from lab.programs import REPO, TOOLS, installed_narc


def from_git(folder):
    uv = [TOOLS / "uv", "-q", "--offline"]
    subprocess.run([*uv, "venv", "-p", sys.executable, folder], check=True)
    pins = "-c", REPO / "requirements-dev.txt"
    subprocess.run([*uv, "pip", "install", "-p", folder, *pins, f"git+{REPO.as_uri()}"], check=True)
    return folder / "bin/narc"


@pytest.mark.parametrize("install", [lambda _: installed_narc(), from_git], ids=["wheel", "git"])
def test_it_writes_its_files_and_runs_the_service(nomad, tmp_path, install):
    narc, listen = install(tmp_path / "venv"), f"127.0.0.1:{free_port()}"
    env = nomad.env(nomad.service_token(register_light(nomad, "narc-runner-podman")))
    with github_lab.served() as github:
        subprocess.run([narc, "init", f"{github.url}/acme", "--runner=podman"], cwd=tmp_path, env={}, check=True)
        assert (tmp_path / "jobs/narc.nomad.hcl").exists()
        (tmp_path / "secrets/token").write_text(github_lab.PAT)
        service = Daemon([narc, "run"], tmp_path / "log", env | {"NARC_LISTEN": listen})
        try:
            wait_for(lambda: github.scale_set("acme", "nomad-linux"), "the scale set")
            wait_for(lambda: httpx.get(f"http://{listen}/healthz", trust_env=False).is_success, "health")
        finally:
            assert service.stop() == 0, service.log.read_text()


@pytest.mark.parametrize(
    ("arguments", "spared"),
    [
        (["--help"], ["asyncio", "aiohttp", "pydantic", "rich"]),
        (["status", "--url=127.0.0.1:1"], ["narc.service", "narc.forges", "jwt", "prometheus_client"]),
    ],
)
def test_quick_commands_load_only_what_they_need(tmp_path, arguments, spared):
    env = {"PYTHONPROFILEIMPORTTIME": "1"}
    profile = subprocess.run([installed_narc(), *arguments], cwd=tmp_path, env=env, capture_output=True, text=True)
    loaded = {line.rpartition("|")[2].strip() for line in profile.stderr.splitlines()}
    assert "click" in loaded and not loaded & set(spared)
