from pathlib import Path

import click

from narc.cli.options import config_option, json_option
from narc.errors import NarcError


@click.command("deploy")
@config_option
@click.option("--dry-run", is_flag=True, help="Show the plan, and change nothing.")
@click.option(
    "--no-service", is_flag=True, help="Leave out the service's job and secrets, to use `narc run` elsewhere."
)
@click.option(
    "--wait",
    type=click.FloatRange(min=0),
    default=60,
    show_default=True,
    metavar="SECONDS",
    help="How long the service may take to become healthy. With 0, do not wait.",
)
@json_option
def command(config_file: Path, dry_run: bool, no_service: bool, wait: float, as_json: bool) -> None:
    """Put the namespace, policies, secrets and jobs on Nomad.

    It reads the files that `narc init` wrote beside the configuration, and changes only what differs. A changed
    configuration or secret reloads the service, and running jobs are never touched. It needs a management token in
    NOMAD_TOKEN.
    """
    import asyncio
    import json

    from narc.config import load_checked
    from narc.operator import deploy
    from narc.operator.rollout import wait_until_up
    from narc.operator.session import connect
    from narc.operator.text import printable

    def say(line: str) -> None:
        if not as_json:
            click.echo(printable(line))

    async def run() -> None:
        config = load_checked(config_file)
        async with connect(config.nomad.namespace) as session:
            plan = await deploy.plan(session, config_file, config, service=not no_service)
            for step in plan.steps:
                if not dry_run:
                    await deploy.apply(session, step)
                say(f"{'would ' * dry_run}{step.action:6} {step.kind} {step.name}")
                for detail in step.details:
                    say(f"    {detail}")
            if as_json:
                steps = [{key: getattr(s, key) for key in ("action", "kind", "name", "details")} for s in plan.steps]
                click.echo(json.dumps({"dry_run": dry_run, "steps": steps, "problems": plan.problems}, indent=2))
            if plan.problems:
                raise NarcError("\n".join(plan.problems))
            if wait and not dry_run and not no_service:
                say("Waiting for the service")
                await wait_until_up(session, wait)
                say("narc is up.")

    asyncio.run(run())
