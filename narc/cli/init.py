from pathlib import Path

import click

from narc.cli.options import config_option


@click.command("init")
@click.argument("url")
@config_option
@click.option(
    "--forge",
    type=click.Choice(["github", "gitea"], case_sensitive=False),
    help="[default: github, or gitea if the URL has no path or its host says so]",
)
@click.option(
    "--runner",
    "kind",
    type=click.Choice(["qemu", "podman"], case_sensitive=False),
    default="qemu",
    show_default=True,
    help="A VM for each job, or a container for work that you trust.",
)
@click.option(
    "--image",
    help="A cloud image's URL, whose checksum is read from SHA256SUMS beside it, or a container image's name.  "
    "[default: Ubuntu 24.04]",
)
# Not NOMAD_NAMESPACE, which is likely to name a namespace that has other work in it.
@click.option("--namespace", default="narc", show_default=True, help="A Nomad namespace for narc alone.")
def command(url: str, config_file: Path, forge: str | None, kind: str, image: str | None, namespace: str) -> None:
    """Write a configuration and the deployment files to edit.

    URL is the organization, repository, enterprise or Gitea instance whose jobs narc should run, such as
    https://github.com/acme. The files go beside the configuration. A file that is there already is left as it is.
    """
    from narc.operator.init import init

    for line in init(config_file, url, forge, kind, image, namespace):
        click.echo(line)
