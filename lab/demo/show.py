"""What the demo prints."""

import re
import subprocess
import time
from collections.abc import Sequence
from datetime import datetime
from typing import NoReturn

import click

from lab.programs import installed_narc
from lab.service import Narc, Table


def heading(text: str) -> None:
    click.secho(f"\n{text}", bold=True)


def status(narc: Narc) -> None:
    heading("$ narc status")
    subprocess.run([installed_narc(), "status", "--url", f"http://{narc.listen}"], check=False)


def timelines(entries: Sequence[Table]) -> None:
    moments = [datetime.fromisoformat(entry["timestamp"]) for entry in entries]
    for moment, entry in zip(moments, entries, strict=True):
        click.echo(f"  {(moment - moments[0]).total_seconds():6.2f} s  {_words(entry)}")


def output(log: str) -> None:
    """A job's log without its timestamps and the runner's own chatter."""
    steps = re.split(r"##\[endgroup\]\n|⭐ Run Main .*\n", log, maxsplit=1)[-1]
    for line in re.split(r".*(?:Cleaning up orphan|✅|❌)", steps, maxsplit=1)[0].splitlines():
        if "not located inside a git repository" not in line:  # act's complaint about a job with no checkout
            click.echo(f"          | {line.partition(' ')[2]}")


def follow(narc: Narc) -> NoReturn:
    shown = len(narc.log())
    while True:
        time.sleep(0.3)
        for entry in narc.log()[shown:]:
            click.echo(f"{entry['timestamp'][11:19]}  {entry.get('runner', '')}  {_words(entry)}")
            shown += 1


def _words(entry: Table) -> str:
    details = [ascii(entry[key])[1:-1] for key in ("job", "reason", "detail", "error") if entry.get(key)]
    return f"{entry['event']}" + (f" ({', '.join(details)})" if details else "")
