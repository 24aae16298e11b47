"""`narc image`: baking an image centrally, and looking into a node's cache."""

import json
import time
from pathlib import Path
from typing import Any, TextIO

import click

from narc.cli.node import cache_option, explained
from narc.cli.options import json_option
from narc.errors import NarcError

_TEXT_FILE = click.File(encoding="utf-8", errors="replace")


@click.group("image")
def command() -> None:
    """Build and list VM images."""


@command.command()
@click.argument("output", type=click.Path(dir_okay=False, path_type=Path))
@click.option("--image-url", required=True, metavar="URL|FILE", help="The stock cloud image.")
@click.option("--image-sha256", required=True, metavar="HEX", help="Its checksum.")
@click.option("--package", "packages", multiple=True, metavar="NAME", help="Install this too. Repeatable.")
@click.option("--script", "scripts", multiple=True, type=_TEXT_FILE, help="Run this as root, last. Repeatable.")
@click.option("--runner-version", metavar="VERSION", help="Of GitHub's runner, or none.  [default: latest]")
@click.option("--runner-mirror", metavar="URL", help="Where to get GitHub's runner instead.")
@click.option("--gitea-runner-version", metavar="VERSION", help="Of Gitea's runner, or none.")
@click.option("--gitea-runner-mirror", metavar="URL", help="Where to get Gitea's runner instead.")
@click.option("--image-disk", type=int, default=10240, show_default=True, help="The disk while baking, in MB.")
@click.option("--proxy", envvar=["https_proxy", "HTTPS_PROXY"], metavar="URL", help="[default: $https_proxy]")
@click.option("--no-proxy", envvar=["no_proxy", "NO_PROXY"], metavar="HOSTS", help="[default: $no_proxy]")
@click.option("--ca-file", type=_TEXT_FILE, help="More certificates to trust while baking.")
@click.option("--dns", metavar="ADDRESSES", help="Resolvers to use instead of this machine's.")
@click.option(
    "--accelerator", type=click.Choice(["kvm", "tcg"], case_sensitive=False), default="kvm", show_default=True
)
@click.option("--cpus", type=int, default=2, show_default=True)
def build(
    output: Path, packages: tuple[str, ...], scripts: tuple[TextIO, ...], ca_file: TextIO | None, **options: Any
) -> None:
    """Bake the image that a node would, write it to OUTPUT and print its SHA-256.

    Serve the file and give its URL and checksum to the runner job. Nodes then skip baking.
    """
    import hashlib
    import tempfile

    from narc.node import bake, spec
    from narc.node.cache import Cache

    given = {name: options.pop(name) for name in ("image_url", "image_sha256", "dns", "accelerator", "cpus")}
    if "://" not in given["image_url"]:
        given["image_url"] = Path(given["image_url"]).absolute().as_uri()
    recipe = options | {
        "packages": list(packages),
        "scripts": [script.read() for script in scripts],
        "ca_certificates": ca_file and ca_file.read(),
    }
    wanted = spec.parse(given | {"recipe": recipe, "disk": recipe["image_disk"]})
    if not output.parent.is_dir():
        raise NarcError(f"cannot write {output}: there is no folder {output.parent}")
    with explained(), tempfile.TemporaryDirectory(dir=output.parent, prefix=".narc-") as folder:
        cache, draft = Cache(Path(folder)), Path(folder, "draft").absolute()
        cache.create()
        with cache.workshop("image") as work:
            bake.export(work, bake.make_image(cache, wanted, work), draft)
        with draft.replace(output).open("rb") as image:
            click.echo(f"{hashlib.file_digest(image, 'sha256').hexdigest()}  {output}")


@command.command("list")
@cache_option
@json_option
def list_(cache: Path, as_json: bool) -> None:
    """Show what is in this node's cache."""
    from rich.console import Console
    from rich.table import Table

    from narc.node.cache import Cache
    from narc.node.collect import survey

    with explained():
        store = Cache(cache)
        if store.root.exists():
            # Listing passes over a folder that it may not read; opening it says so.
            list(store.root.iterdir())
        rows = [entry.info() | item._asdict() for item, entry in survey(store).items()]
    if as_json or not rows:
        click.echo(json.dumps(rows, indent=2) if as_json else f"Nothing in {cache}")
        return
    table = Table("KIND", "ID", "CONTENTS", "JOB", "SIZE", "AGE", "USED", box=None, pad_edge=False)
    for row in rows:
        kind, name = row["id"].split("/")
        used = row["held"] or f"{_ago(row['last_used'])} ago"
        size = f"{row['size'] / 2**30:.1f} GB"
        table.add_row(kind, name[:8], _contents(kind, row), row.get("job", ""), size, _ago(row["created"]), used)
    Console(markup=False, emoji=False, highlight=False, width=200).print(table)


def _contents(kind: str, row: dict[str, Any]) -> str:
    if kind == "template":
        return f"{row['cpus']} CPUs, {row['memory']} MB, {row['accelerator']}{'' if row['resume'] else ', plain boot'}"
    return f"{row['source']}, runner {row['runner']}" if kind == "image" else str(row["source"])


def _ago(moment: float) -> str:
    minutes = int(time.time() - moment) // 60
    return f"{minutes} min" if minutes < 120 else f"{minutes // 60} h" if minutes < 2880 else f"{minutes // 1440} days"
