import signal
from pathlib import Path

import click

from narc.cli.options import config_option


@click.command("run")
@config_option
def command(config_file: Path) -> None:
    """Run the service.

    Nomad's address and credentials come from the NOMAD_* variables. SIGHUP reloads the configuration. SIGTERM stops
    the service and leaves its runners running.
    """
    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # a reload that comes before the first load must not end the process

    import asyncio

    from narc.service.main import serve

    asyncio.run(serve(config_file))
