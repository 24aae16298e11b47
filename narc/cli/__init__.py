"""The `narc` command.

Each subcommand is the `command` of the module that has its name. Those modules import what is slow to load inside
their functions, so that `--help` and `narc node prepare` stay quick.
"""

import importlib
from typing import Any

import click

from narc import __version__
from narc.errors import NarcError
from narc.operator.text import printable

COMMANDS = ["init", "validate", "deploy", "doctor", "run", "status", "logs", "image", "node"]


class Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return COMMANDS

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return importlib.import_module(f"narc.cli.{cmd_name}").command if cmd_name in COMMANDS else None

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except NarcError as error:
            raise click.ClickException(printable(error, keep="\n")) from None


@click.group(cls=Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="narc", message="%(prog)s %(version)s")
def main() -> None:
    """Give every GitHub Actions or Gitea Actions job a fresh machine on a Nomad cluster."""
