from pathlib import Path

import click
from click.core import ParameterSource

from narc.cli.options import config_option, json_option


@click.command("status")
@config_option
@click.option("--url", metavar="URL", help="Ask this replica, instead of finding the leader.")
@click.option("-w", "--watch", is_flag=True, help="Keep it up to date until interrupted.")
@json_option
def command(config_file: Path, url: str | None, watch: bool, as_json: bool) -> None:
    """List scale sets and runners, and say why jobs wait.

    It finds the leader through Nomad's service discovery, or else at the configuration's `listen`. It exits with 1
    unless a leader answers whose scale sets can all launch runners.
    """
    import asyncio

    from narc.operator.status import show

    if not asyncio.run(show(given(config_file), url, watch=watch, as_json=as_json)):
        raise SystemExit(1)


def given(config_file: Path) -> Path | None:
    """None if no file was named and the default is not there. Looking at a deployment needs no configuration."""
    by_default = click.get_current_context().get_parameter_source("config_file") is ParameterSource.DEFAULT
    return None if by_default and not config_file.exists() else config_file
