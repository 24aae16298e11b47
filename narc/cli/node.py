"""`narc node`: what runs on a runner node."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import click

from narc.cli import install
from narc.errors import NarcError
from narc.exits import Exit

if TYPE_CHECKING:
    from narc.node.cache import Cache
    from narc.node.supply import Supply

UNUSED_DAYS, MAX_GB = 7.0, 50.0

cache_option = click.option(
    "--cache",
    type=click.Path(file_okay=False, path_type=Path),
    default="/var/lib/narc/images",
    show_default=True,
    help="The node's image cache.",
)
vm_option = click.option("--vm", envvar="NARC_VM", show_envvar=True, metavar="JSON", help="The runner job's settings.")
dns_option = click.option("--dns", default="", metavar="ADDRESSES", help="The resolvers that runners may reach.")
unused_option = click.option(
    "--unused-days",
    type=click.FloatRange(min=0),
    default=UNUSED_DAYS,
    show_default=True,
    help="Remove what has not been used for this long.",
)
budget_option = click.option(
    "--max-gb",
    type=click.FloatRange(min=0, max=1e6),
    default=MAX_GB,
    show_default=True,
    help="Remove the least recently used until the cache is this small.",
)


@click.group("node")
def command() -> None:
    """Set up a runner node and look after its images."""


command.add_command(install.command)


@command.command()
@cache_option
@vm_option
@dns_option
@click.option("--into", type=click.Path(path_type=Path), default=".", help="The folder for QEMU's files.")
@click.option("--credential", type=click.Path(path_type=Path), default="credential", help="Where QEMU will find it.")
@click.option("--hostname", default="runner", help="The guest's name.")
def prepare(cache: Path, vm: str | None, dns: str, into: Path, credential: Path, hostname: str) -> None:
    """Prove that the firewall is in force and, given --vm, lay out one runner's VM.

    A runner job runs this before its runner. If the node lacks the image or the template, they are built first.
    """
    _prove_firewall()
    if vm is None:
        return
    from narc.node.machine import lay_out

    with explained(Exit.NO_IMAGE):
        supply = _supply(cache, vm, dns)
        template = supply.for_runner()
        if supply.built:
            _collect(supply.cache, UNUSED_DAYS, float("inf"))
        lay_out(
            template.folder, supply.spec.shape, into.absolute(), Path(os.path.normpath(credential.absolute())), hostname
        )
    click.echo(f"Using {template.id}")


@command.command()
@cache_option
@vm_option
@dns_option
@unused_option
@budget_option
def upkeep(cache: Path, vm: str | None, dns: str, unused_days: float, max_gb: float) -> None:
    """Build a runner job's image and template ahead of demand, rebake when due, and collect what is unused."""
    if vm is None:
        raise click.UsageError("--vm is missing. jobs/narc-upkeep.nomad.hcl runs this command and sets it.")
    _prove_firewall()
    with explained(Exit.NO_IMAGE):
        supply = _supply(cache, vm, dns)
        try:
            supply.keep_up()
        finally:
            _collect(supply.cache, unused_days, max_gb)
    click.echo("Up to date")


@command.command()
@cache_option
@unused_option
@budget_option
@click.option("--dry-run", is_flag=True, help="Only say what would go.")
def gc(cache: Path, unused_days: float, max_gb: float, dry_run: bool) -> None:
    """Remove unused images and templates. What a VM has open, or the upkeep job maintains, stays."""
    from narc.node import collect  # noqa: F401  (loaded while root can still read it)
    from narc.node.cache import Cache

    with explained():
        store = Cache(cache)
        if store.root.exists():
            _become_owner(store.root)
        if not store.root.exists() or not _collect(store, unused_days, max_gb, dry_run=dry_run):
            click.echo(f"Nothing to remove from {cache}")


@contextlib.contextmanager
def explained(code: int = 1) -> Iterator[None]:
    """End with a message and this exit code on any error that is not narc's own fault, such as a full disk."""
    try:
        yield
    except (NarcError, OSError) as error:
        click.ClickException(str(error)).show()
        raise SystemExit(code) from None


def _prove_firewall() -> None:
    from narc.node import firewall

    with explained(Exit.NO_FIREWALL):
        firewall.prove()


def _supply(folder: Path, vm: str, dns: str) -> "Supply":
    from narc.node.builder import Builder
    from narc.node.cache import Cache
    from narc.node.spec import loads
    from narc.node.supply import Supply

    spec, cache = loads(vm, dns), Cache(folder)
    cache.create()
    return Supply(cache, spec, Builder())


def _collect(cache: "Cache", days: float, gigabytes: float, *, dry_run: bool = False) -> int:
    from narc.node.collect import collect

    removed = collect(cache, unused_for=days * 86400, budget=gigabytes * 2**30, dry_run=dry_run)
    for item in removed:
        click.echo(f"{'Would remove' if dry_run else 'Removed'} {item.id} ({item.size >> 20} MB)")
    return len(removed)


def _become_owner(folder: Path) -> None:
    """Root must neither leave files of its own in the cache nor follow links that the cache's owner made."""
    if os.geteuid() == 0:
        owner = folder.lstat()
        os.setgroups([])
        os.setgid(owner.st_gid)
        os.setuid(owner.st_uid)
