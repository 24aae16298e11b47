from pathlib import Path

import click

from narc.cli.options import config_option
from narc.cli.status import given


@click.command("logs")
@click.argument("runner")
@config_option
@click.option("-f", "--follow", is_flag=True, help="Keep reading until the runner ends.")
def command(runner: str, config_file: Path, follow: bool) -> None:
    """Show a runner's console, also after it has ended.

    RUNNER is its name in `narc status` or at the forge, or any part of it that fits only one. The output of the steps
    before the runner comes first, such as the building of its image.
    """
    import asyncio

    from narc.operator.logs import Reader, find_child
    from narc.operator.session import connect, whereabouts
    from narc.operator.text import printable

    def tell(remark: str) -> None:
        click.secho(printable(remark), dim=True, err=True)

    async def read() -> None:
        async with connect(whereabouts(given(config_file))[0]) as session:
            child = await find_child(session, runner)
            await Reader(session, child["ID"], follow, click.echo, tell).read()

    asyncio.run(read())
