import json
from datetime import datetime

import pytest
from click.testing import CliRunner

from narc.cli import main
from narc.config import load

FULL = """
listen = ":9090"

[nomad]
namespace = "ci"
state_variable = "narc/state"

[[target]]
url = "https://github.com/acme"
forge = "github"
[target.auth]
token_file = "secrets/token"

[[target.scaleset]]
name = "nomad-linux"
job = "narc-runner-qemu"
max = 20
warm = 1
labels = ["nomad-linux"]
runner_group = "default"
max_duration = "6h15m"
idle_timeout = "5m"
start_timeout = "4m"
scale_up_delay = "0s"

[[target.scaleset.schedule]]
cron = "* 8-18 * * MON-FRI"
timezone = "Europe/Berlin"
warm = 4
"""


@pytest.fixture
def file(tmp_path):
    (tmp_path / "secrets").mkdir()
    (tmp_path / "secrets/token").write_text("a-token\n")
    return tmp_path / "narc.toml"


def loaded(file, text):
    file.write_text(text)
    return load(file)


def validate(file, text, *options):
    file.write_bytes(text.encode() if isinstance(text, str) else text)
    return CliRunner().invoke(main, ["validate", "--config", file, *options], catch_exceptions=False)


def test_the_defaults_are_those_documented(file):
    full = loaded(file, FULL.split("[[target.scaleset.schedule]]")[0].replace("warm = 1", "warm = 0"))
    lines = [line for line in FULL.splitlines() if line.startswith(("[[target]]", "url", "[target", "token_file"))]
    least = "\n".join(lines) + '\n[[target.scaleset]]\nname = "nomad-linux"\njob = "narc-runner-qemu"\nmax = 20'
    assert loaded(file, least).target == full.target
    assert full.target[0].auth.token_file == file.parent / "secrets/token"
    assert full.target[0].scaleset[0].max_duration == 22500


@pytest.mark.parametrize(
    ("clean", "typed"),
    [
        ("\nlisten", "\ufefflisten"),
        ("\n", "\r\n"),
        ("https://github.com/acme", " HTTPS://www.GitHub.com:443//acme/ "),
        ('"github"', '"GitHub"'),
        ("Europe/Berlin", "europe/berlin"),
        ("6h15m", "6H 15M"),
        ("6h15m", "6.25h"),
        ('"0s"', '"0"'),
        ("narc/state", "/narc/state/"),
        ('"narc-runner-qemu"', '"narc-runner-qemu\\n"'),
    ],
)
def test_a_file_as_people_type_it_means_the_same(file, clean, typed):
    assert loaded(file, FULL.replace(clean, typed)) == loaded(file, FULL)


@pytest.mark.parametrize(
    ("good", "bad", "message"),
    [
        ("warm = 1", "wram = 1", "target[1].scaleset[1].wram: unknown key; did you mean warm?"),
        ("listen =", "Listen =", "Listen: unknown key; did you mean listen?"),
        ("listen =", "_env_file =", "_env_file: unknown key"),
        ('forge = "github"', "max = 3", "target[1].max: this key belongs in another table"),
        ("max = 20", "", "target[1].scaleset[1].max: this key is required"),
        ("max = 20", "max = -1", "max: expected greater than or equal to 0, not -1"),
        ("max = 20", "max = true", "max: expected a valid integer, not True"),
        ("max = 20", "max = 20000", "max: expected less than or equal to 10000"),
        ("max = 20", "max = = 20", "is not valid TOML: Invalid value (at line 17, column 7)"),
        ('"5m"', "300", 'idle_timeout: expected a duration with units, such as "90s"'),
        ('"4m"', '"0s"', "start_timeout: expected greater than 0"),
        ('["nomad-linux"]', '"linux"', "labels: expected a list"),
        ("[[target]]", "[target]", "target: expected at least one [[target]] table, with double brackets"),
        ("https://github.com/acme", "github.com/acme", "url: expected a URL such as"),
        ("github.com/acme", "github.com", 'for Gitea, set forge = "gitea"'),
        ("github.com/acme", "me:hunter2@github.com/acme", "url: the URL must hold no user name or password"),
        ('token_file = "secrets/token"', 'token = "hunter2"', "auth.token: unknown key; did you mean token_file?"),
        ('token_file = "secrets/token"', 'token_file = ["hunter2"]', "token_file: expected a valid path"),
        ('token_file = "secrets/token"', "app_client_id = 5", "give token_file, or app_client_id with"),
        ('token_file = "', 'app_client_id = 5\nprivate_key_file = "', "is not an RSA private key"),
        ("secrets/token", "secrets/absent", "secrets/absent: No such file or directory"),
        ("narc-runner-qemu", "runner.v2", "job: expected a job name of at most 64 letters"),
        ('"github"', '"gitlab"', "forge: expected 'github' or 'gitea', not 'gitlab'"),
        ('":9090"', '"9090"', 'listen: expected an address such as ":9090"'),
        ("8-18", "8-28", "cron: expected five cron fields"),
        ("Europe/Berlin", "Berlin", "timezone: expected a time zone such as"),
        ("warm = 4", "", "a schedule needs warm, max or both"),
        ("warm = 4", 'warm = 4\n[[target.scaleset]]\nname = "Nomad-Linux"\njob = "j"\nmax = 1', "appears 2 times"),
        ("warm = 4", "#" * (1 << 20), "larger than the limit of 1 MiB"),
    ],
    ids=lambda text: text[:30],
)
def test_a_mistake_names_the_file_the_place_and_what_was_expected(file, good, bad, message):
    result = validate(file, FULL.replace(good, bad))
    assert result.exit_code == 1
    assert message in result.output
    assert str(file) in result.output
    assert "hunter2" not in result.output


def test_utf_16_is_refused_by_name(file):
    assert "save it as UTF-8" in validate(file, FULL.encode("utf-16")).output


def test_the_environment_overrides_the_file(file, monkeypatch):
    monkeypatch.setenv("NARC_LISTEN", "[::1]:80")
    monkeypatch.setenv("NARC_NOMAD_STATE_VARIABLE", "narc/other")
    monkeypatch.setenv("NARC_CONFIG", "not a setting")
    monkeypatch.setenv("NOMAD_NAMESPACE", "fallback")
    config = loaded(file, FULL)
    assert (config.address, config.nomad.namespace, config.nomad.state_variable) == (("::1", 80), "ci", "narc/other")
    assert loaded(file, FULL.replace('namespace = "ci"', "")).nomad.namespace == "fallback"
    monkeypatch.setenv("NARC_LISTEN", "everywhere")
    assert "listen (from NARC_LISTEN): expected an address" in validate(file, FULL).output


def test_validate_prints_every_setting_as_json(file):
    result = validate(file, FULL, "--json")
    assert json.loads(result.output)["target"][0]["scaleset"][0]["stall_timeout"] == "60s"


@pytest.mark.parametrize(
    ("cron", "moment", "warm"),
    [
        ("* 8-18 * * MON-FRI", "2027-03-26T06:59:59Z", 1),  # winter time
        ("* 8-18 * * MON-FRI", "2027-03-26T07:00:00Z", 4),
        ("* 8-18 * * MON-FRI", "2027-03-27T12:00:00Z", 1),  # Saturday
        ("* 8-18 * * mon-fri", "2027-03-29T06:00:00Z", 4),  # summer time
        ("* 8-18 * * MON-FRI", "2027-03-29T16:59:59Z", 4),
        ("* 8-18 * * MON-FRI", "2027-03-29T17:00:00Z", 1),
        ("* 2 * * *", "2027-03-28T00:59:00Z", 1),  # the hour that is skipped
        ("* 2 * * *", "2027-03-28T01:00:00Z", 1),
        ("* 2 * * *", "2027-10-31T00:30:00Z", 4),  # the hour that comes twice
        ("* 2 * * *", "2027-10-31T01:30:00Z", 4),
        ("* 2 * * *", "2027-10-31T02:00:00Z", 1),
    ],
)
def test_schedules_follow_the_wall_clock(file, cron, moment, warm):
    (scale_set,) = loaded(file, FULL.replace("* 8-18 * * MON-FRI", cron)).target[0].scaleset
    policy = scale_set.policy(datetime.fromisoformat(moment).timestamp(), None)
    assert (policy.warm, policy.max) == (warm, 20)
