from pathlib import Path

import click

from narc.cli.options import config_option, json_option


@click.command("validate")
@config_option
@json_option
def command(config_file: Path, as_json: bool) -> None:
    """Check the configuration and the files that it names.

    It calls neither Nomad nor a forge; `narc doctor` does. With --json it prints every setting, defaults included.
    """
    from narc.config import load_checked

    config = load_checked(config_file)
    if as_json:
        click.echo(config.model_dump_json(indent=2))
        return
    click.echo(f"{config_file} is valid.")
    for target in config.target:
        for each in target.scaleset:
            click.echo(f"  {target.url}  {each.name}: job {each.job}, warm {each.warm}, max {each.max}")
