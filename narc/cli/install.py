"""`narc node install`."""

import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from narc.errors import NarcError

if TYPE_CHECKING:
    from narc.node.install.settings import Options
    from narc.node.install.steps import Step


def _setting(flag: str, name: str, metavar: str, text: str) -> Callable[[Any], Any]:
    return click.option(flag, name, multiple=True, metavar=metavar, help=text)


@click.command("install")
@_setting("--allow", "allow", "ADDRESS[:PORTS]", "Let runners reach this, such as 10.0.0.5:3000 or 10.1.0.0/24.")
@_setting("--cluster", "cluster", "ADDRESS", "Public addresses and ranges of your nodes, to close to runners.")
@_setting("--dns", "dns", "ADDRESS", "The runners' DNS servers.  [default: 1.1.1.1,8.8.8.8]")
@_setting("--labels", "labels", "LABEL", "Take only runners whose labels are all among these.  [default: *]")
@_setting("--driver", "drivers", "qemu|podman", "The kinds of runner to set up for.  [default: qemu]")
@_setting("--subnet", "subnet", "RANGE", "The runners' addresses.  [default: 10.231.64.0/20]")
@_setting("--cache", "cache", "DIR", "The VM image cache.  [default: /var/lib/narc/images]")
@click.option(
    "--router/--no-router",
    default=None,
    help="Whether the node forwards between other networks than its bridges.  [default: as at the first install]",
)
@click.option(
    "--nomad-config",
    type=click.Path(path_type=Path),
    default="/etc/nomad.d",
    show_default=True,
    metavar="DIR",
    help="The Nomad agent's configuration folder.",
)
@click.option("--restart-nomad", is_flag=True, help="Restart Nomad afterwards, so that it reads its new settings.")
@click.option("--dry-run", is_flag=True, help="Show what would change, and change nothing.")
@click.option(
    "--render",
    type=click.Path(path_type=Path),
    metavar="DIR",
    help="Only write narc.nft and narc.conflist to DIR, from the options given.",
)
def command(
    router: bool | None,
    nomad_config: Path,
    restart_nomad: bool,
    dry_run: bool,
    render: Path | None,
    **lists: tuple[str, ...],
) -> None:
    """Make this Nomad client a runner node: network, firewall, user, packages and Nomad's settings.

    Lists take commas or a repeated option. A setting that you leave out keeps its value from the last install, one
    that you give replaces it, and '' empties it.
    """
    from narc.node.install import network, settings, steps

    given = {name: list(values) for name, values in lists.items() if values}
    given |= {} if router is None else {"router": [str(router)]}
    parsed = settings.parse(given)
    todo: list[Step]
    if render:
        todo = [
            steps.Write(render / "narc.nft", network.rules(parsed)),
            steps.Write(render / "narc.conflist", network.conflist(parsed)),
        ]
        notes: list[str] = []
    else:
        todo, notes = _plan(given, nomad_config.absolute(), restart_nomad)
    for step in todo:
        click.echo(f"would {step}" if dry_run else step)
        if not dry_run:
            steps.apply(step)
        elif isinstance(step, steps.Write):
            click.echo("".join(f"    {line}\n" for line in step.diff()), nl=False)
    for note in notes:
        click.echo(note)


def _plan(given: "Options", nomad_config: Path, restart_nomad: bool) -> tuple[list["Step"], list[str]]:
    from narc.node.install import client, machine, plan, settings, steps

    if os.geteuid() != 0:
        raise NarcError("This reads and changes the node's own settings. Run it as root, also with --dry-run.")
    os.umask(0o022)  # the runners' user must get through the folders above its cache
    os.environ["PATH"] = f"{os.environ.get('PATH', os.defpath)}:/usr/sbin:/sbin"  # which a plain `su` leaves out
    seen = machine.observe(Path(sys.argv[0]).absolute(), nomad_config, [plan.FIREWALL_UNIT, plan.PODMAN_UNIT])
    file = settings.SETTINGS_FILE
    saved = settings.loads(file.read_text(encoding="utf-8-sig", errors="replace")) if file.exists() else {}
    options = plan.settle(saved, given, seen)
    todo = [step for step in plan.plan(options, seen) if step.is_needed()]
    notes = [f"Warning: {warning}" for warning in plan.warnings(options, seen)]
    if any(isinstance(step, steps.Write) and step.path.name == client.FILE_NAME for step in todo):
        notes.append(
            "All who may submit jobs to this node can use the drivers that runners need. To deny them, see "
            "docs/security.md."
        )
        if not restart_nomad:
            notes.append("Nomad reads its new settings when you run `systemctl restart nomad`. Its tasks keep running.")
    if restart_nomad:
        todo.append(steps.Run(("systemctl", "restart", "nomad")))
    return todo, notes
