import base64
import hashlib
import json
import signal

import pytest

from narc.errors import NarcError
from narc.exits import Exit
from narc.guest import install, runner, site

JIT = base64.b64encode(b'{".runner": "e30="}').decode()


@pytest.mark.parametrize("text", [f"github\n{JIT}", f"github\r\n{JIT}\r\n", f"github\n{JIT}".ljust(65536) + "\0\0"])
def test_a_credential_is_found_whatever_pads_it(text):
    assert runner.parse_credential(text) == ("github", JIT)


@pytest.mark.parametrize(
    ("forge", "credential"),
    [("", ""), ("github", ""), ("github", JIT[:-9]), ("github", "NQ=="), ("gitea", JIT), ("gitea", "1"), ("x", JIT)],
)
def test_an_unusable_credential_starts_nothing_and_is_not_shown(forge, credential, capsys):
    assert runner.run(forge, credential, {}) == Exit.BAD_CREDENTIAL
    assert JIT[:8] not in capsys.readouterr().out


def test_an_image_without_the_forges_runner_says_so(tmp_path, capsys):
    assert runner.run("gitea", '{"token": "secret"}', {}, root=tmp_path) == Exit.GUEST_FAILED
    assert "cannot start the gitea runner" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("forge", "status", "out_of_memory", "code"),
    [
        ("github", 0, True, 0),
        ("github", 1, False, Exit.RUNNER_FAILED),
        ("github", 7, False, Exit.RUNNER_TOO_OLD),
        ("gitea", 7, False, Exit.RUNNER_FAILED),
        ("github", -signal.SIGKILL, False, Exit.RUNNER_FAILED),
        ("gitea", -signal.SIGKILL, True, Exit.GUEST_OUT_OF_MEMORY),
    ],
)
def test_outcome(forge, status, out_of_memory, code):
    assert runner.outcome(forge, status, out_of_memory=out_of_memory) == code


def test_the_latest_release_comes_with_this_systems_checksum(tmp_path):
    systems = {"osx-x64": "a", "linux-x64": "b", "linux-arm64": "b", "linux-arm": "c"}
    notes = "\r\n".join(
        f"<!-- BEGIN SHA {name} -->{digit * 64}<!-- END SHA {name} -->" for name, digit in systems.items()
    )
    (tmp_path / "latest").write_text(json.dumps({"tag_name": "v2.9.1", "body": notes}))
    release = install.github_release(mirror=f"{tmp_path.as_uri()}/")
    assert (release.version, release.sha256) == ("2.9.1", "b" * 64)
    assert release.url.startswith(f"{tmp_path.as_uri()}/download/v2.9.1/actions-runner-linux-")


@pytest.mark.parametrize("document", ["<html>", "[]", '{"tag_name": "v1", "body": "no checksum"}'])
def test_a_release_without_a_checksum_is_refused(tmp_path, document):
    (tmp_path / "latest").write_text(document)
    with pytest.raises(NarcError, match="does not describe a runner release"):
        install.github_release(mirror=tmp_path.as_uri())


def test_a_runner_is_installed_only_if_its_checksum_matches(tmp_path):
    (source := tmp_path / "source").write_bytes(b"program")
    with pytest.raises(NarcError, match="has the SHA-256"):
        install.install_gitea(install.Release("1", source.as_uri(), "0" * 64), tmp_path)
    assert not (tmp_path / "gitea-runner").exists()
    install.install_gitea(install.Release("1", source.as_uri(), hashlib.sha256(b"program").hexdigest()), tmp_path)
    assert (tmp_path / "gitea-runner").read_bytes() == b"program"


def test_a_jobs_own_services_bypass_the_proxy_and_the_operators_env_wins():
    settings = {"proxy": "http://p", "no_proxy": "git", "ca_certificates": "", "env": {"http_proxy": "other"}}
    env = site.job_env(settings)
    assert (env["NO_PROXY"], env["https_proxy"], env["http_proxy"]) == ("localhost,127.0.0.1,git", "http://p", "other")
