import re
import stat

import pytest
from click.testing import CliRunner

from narc.cli import main
from narc.config import load
from narc.operator.init import pin

SUM = "ab" * 32


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


def init(*arguments, code=0):
    result = CliRunner().invoke(main, ["init", "--runner=podman", *arguments], catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result.output


@pytest.mark.parametrize(
    ("typed", "url", "forge"),
    [
        (["https://github.com/acme"], "https://github.com/acme", "github"),
        ([" GitHub.com/acme/app.git/"], "https://github.com/acme/app", "github"),
        (["https://ghes.example.org/acme"], "https://ghes.example.org/acme", "github"),
        (["https://gitea.example.org/acme"], "https://gitea.example.org/acme", "gitea"),
        (["http://git.example.org:3000/"], "http://git.example.org:3000", "gitea"),
        (['https://git.example.org/a"b', "--forge=Gitea"], 'https://git.example.org/a"b', "gitea"),
    ],
)
def test_the_configuration_loads(folder, typed, url, forge):
    init(*typed)
    (target,) = load(folder / "narc.toml").target
    assert (target.url, target.forge, target.scaleset[0].job) == (url, forge, "narc-runner-podman")
    assert stat.S_IMODE((folder / "secrets").stat().st_mode) == 0o700


def test_the_commented_settings_are_real_and_show_the_defaults(folder):
    init("https://gitea.example.org")
    before = load(file := folder / "narc.toml")
    file.write_text(re.sub(r"(?m)^# (\w+ = |\[\[)", r"\1", file.read_text()))
    after = load(file)
    assert after.listen == before.listen and after.target[0].ca_file and after.target[0].scaleset[0].schedule
    assert after.target[0].scaleset[0].model_copy(update={"schedule": ()}) == before.target[0].scaleset[0]


def test_nothing_is_overwritten_and_what_is_missing_is_added(folder):
    init("https://github.com/acme", "--config=site/ci.toml")
    files = [path for path in folder.rglob("*") if path.is_file()]
    for path in files:
        path.write_text("mine")
    (missing := folder / "site/jobs/narc.nomad.hcl").unlink()
    assert init("https://github.com/other", "--config=site/ci.toml").count("wrote") == 1
    assert [path for path in files if path.read_text() != "mine"] == [missing]


@pytest.mark.parametrize(
    ("typed", "said"),
    [
        (["https://github.com"], "ends in ORG"),
        (["ftp://example.org/acme"], "expected a URL"),
        (["https://me:secret@github.com/acme"], "no user name or password"),
        (["https://[github.com/acme"], "URL: "),
        (["https://github.com/acme", "--namespace=a b"], "--namespace: expected"),
    ],
)
def test_a_mistake_writes_nothing(folder, typed, said):
    assert said in (output := init(*typed, code=1)) and "secret" not in output
    assert not list(folder.iterdir())


def test_a_folder_that_cannot_be_made(folder):
    (folder / "jobs").touch()
    assert "cannot write jobs" in init("https://github.com/acme", code=1)


def test_ubuntus_moving_release_is_pinned_to_its_dated_folder(folder):
    (folder / "release/unpacked").mkdir(parents=True)
    (folder / "release/unpacked/build-info.txt").write_text("build_name=server\r\nserial=20260926.1\r\n")
    (folder / "release-20260926.1").mkdir()
    (folder / "release-20260926.1/SHA256SUMS").write_text(f"{'0' * 64} *a.img.xz\n{SUM.upper()} *a.img\r\n")
    assert pin(f"{folder.as_uri()}/release/a.img") == (f"{folder.as_uri()}/release-20260926.1/a.img", SUM)


def test_a_checksum_that_cannot_be_found_is_left_to_the_operator(folder):
    assert "Put the image's SHA-256 in" in init("github.com/acme", "--runner=qemu", f"--image={folder.as_uri()}/a.img")
    assert 'image_sha256 = ""' in (folder / "runners/qemu/narc-runner-qemu.vars.hcl").read_text()
