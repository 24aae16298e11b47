"""`narc node`: what runs on a runner node."""

import contextlib
from collections.abc import Iterator

import click

from narc.errors import NarcError
from narc.exits import Exit


@click.group("node")
def command() -> None:
    """Set up a runner node and look after its images."""


@command.command()
def prepare() -> None:
    """Prove that the firewall is in force."""
    from narc.node import firewall

    with _exiting(Exit.NO_FIREWALL):
        firewall.prove()


@contextlib.contextmanager
def _exiting(code: Exit) -> Iterator[None]:
    try:
        yield
    except NarcError as error:
        failure = click.ClickException(str(error))
        failure.exit_code = code
        raise failure from None
