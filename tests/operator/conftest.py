import contextlib
import json
import os

import pytest
from click.testing import CliRunner

from narc.cli import main


class Operator:
    """Runs narc's commands in a folder. In this process, which spares each its start-up."""

    def __init__(self, folder, env):
        self.folder = folder
        self.env = {name: None for name in os.environ if name.startswith(("NOMAD_", "NARC_"))} | env

    def __call__(self, *arguments, code=0, **env):
        with contextlib.chdir(self.folder):
            result = CliRunner().invoke(main, arguments, env=self.env | env, catch_exceptions=False)
        assert code is None or result.exit_code == code, result.output
        return result

    def json(self, *arguments, **options):
        return json.loads(self(*arguments, "--json", **options).stdout)

    def write(self, name, text):
        (path := self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)

    def edit(self, name, old, new):
        text = (self.folder / name).read_text()
        assert old in text
        self.write(name, text.replace(old, new, 1))


@pytest.fixture
def narc(nomad, tmp_path):
    return Operator(tmp_path, nomad.env())
