"""`make bench`: run the named benchmarks, or all, print their tables and write build/bench.json."""

import importlib
import json
from typing import Any

import click
from rich.console import Console
from rich.table import Table

from lab import namespace
from lab.bench import plot
from lab.programs import IS_ROOT, REPO

NEED_ROOT = ["vm", "bake"]
NAMES = ["burst", "github", "gitea", "refill", "isolation", "scale", "idle", "commands", "soak", "runner", *NEED_ROOT]
RESULTS = REPO / "build/bench.json"


@click.command()
@click.argument("names", nargs=-1, type=click.Choice(NAMES))
def main(names: tuple[str, ...]) -> None:
    results: dict[str, Any] = json.loads(RESULTS.read_text()) if names and RESULTS.exists() else {}
    RESULTS.parent.mkdir(exist_ok=True)
    for name in names or NAMES:
        if name in NEED_ROOT and not IS_ROOT:
            click.echo(f"Not root: leaving out the {name} benchmark.")
            continue
        namespace.isolate()
        module = importlib.import_module(f"lab.bench.{name}")
        table = Table("figure", "value", title=(module.__doc__ or name).splitlines()[0], min_width=72)
        results[name] = {}
        for key, value in module.run().items():
            *path, last = key.split(".")
            branch = results
            for part in path:
                branch = branch.setdefault(part, {})
            branch[last] = round(value, 4)
            table.add_row(key, f"{value:,.0f}" if value >= 100 else f"{value:.3g}")
        Console().print(table)
        RESULTS.write_text(json.dumps(results, indent=2) + "\n")
    if {"burst", "gitea", "vm"} <= results.keys():
        plot.draw(results, RESULTS.with_suffix(".svg"))
    if "soak" in (names or NAMES) and any(results["soak"]["faults"].values()):
        raise click.ClickException("the soak found faults")


main()
