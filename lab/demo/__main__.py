import contextlib
import signal
import socket
import sys
from collections.abc import Iterator
from pathlib import Path

import click

from lab import gitea, github, namespace, plain, vm
from lab.demo import outside
from lab.demo.show import follow, heading, output, status, timelines
from lab.nomad import Nomad, cluster
from lab.process import wait_for
from lab.programs import IS_ROOT
from lab.service import leftovers, running, scale_set, target

SCRIPT = 'echo "Hello from $(hostname), as $(whoami)"'
IN_A_VM = "; sudo id; docker run --rm busybox busybox echo 'and from a container'"
WORKFLOW = f"""
on: push
jobs:
  build:
    runs-on: nomad-linux
    steps:
      - run: '{SCRIPT}'
  ship:
    needs: build
    runs-on: nomad-linux
    steps:
      - run: echo Shipped
"""


@click.command()
@click.option("--stay", is_flag=True, help="Stay up afterwards, so that you can push to the Gitea and watch.")
@click.option("--url", help="Serve your own organization or repository instead. Needs root: its jobs run only in VMs.")
@click.option("--forge", type=click.Choice(["github", "gitea"]), default="github", help="What --url is.")
@click.option("--token-file", type=click.Path(exists=True, dir_okay=False, resolve_path=True, path_type=Path))
@click.option("--lab-image", is_flag=True, help="With --url: emulate the lab's image, not Ubuntu's under KVM.")
def main(stay: bool, url: str | None, forge: str, token_file: Path | None, lab_image: bool) -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    if bool(url) != bool(token_file):
        raise click.UsageError("--url and --token-file go together")
    if url and not IS_ROOT:
        raise click.UsageError("--url needs root, because real jobs must run in VMs")
    with contextlib.suppress(KeyboardInterrupt):
        if url and token_file:
            outside.serve(url, forge, token_file, lab_image=lab_image)
        else:
            _show_both_forges(socket.create_server(("127.0.0.1", 0)) if stay else None)


@contextlib.contextmanager
def _runner_job(nomad: Nomad) -> Iterator[str]:
    if IS_ROOT:
        heading("Each job gets a fresh VM, behind the firewall. The VMs are emulated, so they are slow.")
        with vm.vm_node(nomad):
            vm.run_upkeep(nomad)
            yield vm.register_vm_job(nomad)
    else:
        heading("Not root: each job gets a plain process instead of a VM.")
        nomad.add_client()
        yield plain.register_real(nomad)


def _show_both_forges(door: socket.socket | None) -> None:
    namespace.isolate()
    with cluster() as nomad, github.served() as hub, gitea.served() as tea, _runner_job(nomad) as job:
        repo, linux = tea.add_repo("acme/app"), scale_set("nomad-linux", job, max=1)
        with running(nomad, target(hub, "acme", linux), target(tea, "acme", linux)) as narc:
            heading("Queueing two jobs at a simulated GitHub, and pushing a workflow of two to a real Gitea.")
            script = SCRIPT + IN_A_VM * IS_ROOT
            hub_jobs = [hub.queue("acme", "nomad-linux", script, name) for name in ("test", "lint")]
            tea.push(repo, "ci.yml", WORKFLOW)
            wait_for(lambda: narc.runners("busy"), "a job to start", 600)
            status(narc)

            def finished() -> bool:
                return all(each.result for each in hub_jobs) and len(tea.jobs(repo, "completed")) == 2

            wait_for(finished, "the jobs", 900, every=0.5)
            wait_for(lambda: not (leftovers(nomad, job) or narc.runners() or hub.runners() or tea.runners()), "tidying")
            results = [(each.runner, each.result, each.log) for each in hub_jobs]
            results += [(each["runner_name"], each["conclusion"], tea.log(each)) for each in tea.jobs(repo)]
            for runner, result, log in results:
                heading(f"{runner}: {result}")
                timelines(narc.log(runner=runner))
                output(log)
            if {result for _, result, _ in results} - {"succeeded", "success"}:
                raise click.ClickException("a job failed")
            heading("Every job passed. No VM, credential, registration or child job is left.")
            if door:
                address = outside.let_in(door, (namespace.ADDRESS, tea.port))
                click.echo(f"git clone http://{gitea.ADMIN}:{gitea.PASSWORD}@{address}/{repo}.git")
                click.echo(f"Push to it, and watch here or at http://{address}/{repo}/actions. Ctrl-C ends the demo.")
                follow(narc)


main(prog_name="make demo ARGS=")
