from pathlib import Path

import click

from narc.cli.options import config_option, json_option

_COLOURS = {"ok": "green", "warn": "yellow", "fail": "red"}


@click.command("doctor")
@config_option
@click.option("--probe", is_flag=True, help="Also launch a real runner for each scale set, and see it come online.")
@click.option(
    "--timeout",
    type=click.FloatRange(min=1),
    default=1800,
    show_default=True,
    metavar="SECONDS",
    help="The most that a probe waits at any step, such as the building of an image.",
)
@json_option
def command(config_file: Path, probe: bool, timeout: float, as_json: bool) -> None:
    """Check the whole path from forge to node, with a remedy for each fault.

    It exits with 1 if a check fails, and with 0 if there are only warnings. Give it a management token in NOMAD_TOKEN;
    any other token is judged as the service's own. A probe takes no job, and is cleared away afterwards.
    """
    import asyncio
    import dataclasses
    import json
    import signal

    from narc.config import load_checked
    from narc.operator.doctor import Doctor, Result
    from narc.operator.session import connect
    from narc.operator.text import printable

    results: list[Result] = []

    def show(result: Result) -> None:
        level = click.style(f"{result.level:4}", fg=_COLOURS[result.level])
        click.echo(f"{level}  {result.check:9}  {printable(': '.join(filter(None, [result.subject, result.text])))}")
        if result.remedy:
            click.echo(f"{'':17}{printable(result.remedy)}")

    async def run() -> None:
        config, task = load_checked(config_file), asyncio.current_task()
        assert task
        for each in signal.SIGINT, signal.SIGTERM, signal.SIGHUP:
            asyncio.get_running_loop().add_signal_handler(each, task.cancel)
        async with connect(config.nomad.namespace) as session:
            async for result in Doctor(session, config_file, config).examine(timeout if probe else None):
                results.append(result)
                if not as_json:
                    show(result)

    try:
        asyncio.run(run())
    except asyncio.CancelledError:
        raise click.Abort from None
    failures, warnings = (sum(result.level == level for result in results) for level in ("fail", "warn"))
    if as_json:
        click.echo(json.dumps({"ok": not failures, "checks": list(map(dataclasses.asdict, results))}, indent=2))
    else:
        click.echo(f"\n{failures} failure(s), {warnings} warning(s).")
    if failures:
        raise SystemExit(1)
