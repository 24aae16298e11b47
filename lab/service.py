"""`narc run` from the installed wheel, with the shipped policy's rights and no more."""

import contextlib
import json
import signal
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import httpx
import tomli_w
from prometheus_client.parser import text_string_to_metric_families

from lab.gitea import Gitea
from lab.github import PAT, GitHub
from lab.nomad import Nomad
from lab.process import Daemon, free_port, scratch, wait_for
from lab.programs import installed_narc

Table = dict[str, Any]


def target(forge: GitHub | Gitea, scope: str, *scale_sets: Table, **more: Any) -> Table:
    """A [[target]] for one of the lab's forges. Its `token` goes into a file when the configuration is written."""
    kind, token = ("gitea", forge.token) if isinstance(forge, Gitea) else ("github", PAT)
    return {"url": f"{forge.url}/{scope}", "forge": kind, "token": token, "scaleset": list(scale_sets)} | more


def scale_set(name: str, job: str, **more: Any) -> Table:
    return {"name": name, "job": job, "max": 10} | more


def write_config(folder: Path, targets: Sequence[Table], **settings: Any) -> Path:
    tables = []
    for number, table in enumerate(map(dict, targets)):
        (folder / f"token-{number}").write_text(table.pop("token", ""))
        tables.append({"auth": {"token_file": f"token-{number}"}} | table)
    (folder / "narc.toml").write_text(tomli_w.dumps(settings | {"target": tables}))
    return folder / "narc.toml"


class Narc:
    def __init__(self, folder: Path, targets: Sequence[Table], env: Mapping[str, str], state: str) -> None:
        self.folder, self.state, self.targets = folder, state, targets
        self.listen = f"127.0.0.1:{free_port()}"
        self.http = httpx.Client(base_url=f"http://{self.listen}", trust_env=False, timeout=30)
        self.config = self._write()
        self.daemon = Daemon([installed_narc(), "run", "--config", self.config], folder / "narc.log", env)

    def _write(self) -> Path:
        return write_config(self.folder, self.targets, listen=self.listen, nomad={"state_variable": self.state})

    def reload(self, *targets: Table) -> None:
        self.targets = targets
        self._write()
        self.daemon.process.send_signal(signal.SIGHUP)

    def restart(self) -> None:
        self.daemon.stop()
        self.daemon.start()

    def status(self) -> Table:
        """Empty while the service does not answer."""
        with contextlib.suppress(httpx.TransportError):
            return dict(self.http.get("/status").json())
        return {}

    def leads(self) -> bool:
        """Whether it is the leader, and in touch with everything."""
        status = self.status()
        return bool(status.get("scalesets") and not status["troubles"])

    def wait_leading(self) -> None:
        wait_for(self.leads, "narc to lead and be healthy")

    def scale_set(self, name: str) -> Table:
        return next((each for each in self.status().get("scalesets", []) if each["name"] == name), {})

    def runners(self, *states: str) -> list[Table]:
        runners = [runner for each in self.status().get("scalesets", []) for runner in each["runners"]]
        return [runner for runner in runners if not states or runner["state"] in states]

    def metric(self, name: str, **labels: str) -> float:
        """The sum of the samples that have this name and these labels."""
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = (sample for family in families for sample in family.samples if sample.name == name)
        return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())

    def log(self, event: str | None = None, **fields: object) -> list[Table]:
        """The log's entries, or those of one event that have these fields."""
        wanted = fields | ({"event": event} if event else {})
        lines = self.daemon.log.read_text().splitlines(keepends=True)
        entries = [json.loads(line) for line in lines if line.startswith("{") and line.endswith("\n")]
        return [entry for entry in entries if wanted.items() <= entry.items()]


@contextlib.contextmanager
def running(
    nomad: Nomad, *targets: Table, state: str | None = None, env: Mapping[str, str] | None = None, wait: bool = True
) -> Iterator[Narc]:
    """A deployment of its own, unless it is given another's `state` to be its replica. A failure shows its log."""
    jobs = {each["job"] for table in targets for each in table["scaleset"]}
    with scratch() as folder:
        narc = Narc(
            folder, targets, {**nomad.env(nomad.service_token(*jobs)), **(env or {})}, state or f"narc/{folder.name}"
        )
        try:
            if wait:
                narc.wait_leading()
            yield narc
        except Exception:
            print(narc.daemon.log.read_text()[-20_000:], json.dumps(narc.status(), indent=1)[:5000], sep="\n")
            raise
        finally:
            narc.daemon.stop()


def leftovers(nomad: Nomad, job: str) -> list[str]:
    """The credentials, child jobs and allocations of a runner job that are not yet gone."""
    variables = [variable["Path"] for variable in nomad.call("GET", "/vars", prefix=f"nomad/jobs/{job}/") or []]
    children = [child["ID"] for child in nomad.call("GET", "/jobs", prefix=f"{job}/", filter='Status != "dead"')]
    live = nomad.call("GET", "/allocations", filter='ClientStatus == "running" or ClientStatus == "pending"')
    return variables + children + [each["JobID"] for each in live if each["JobID"].startswith(f"{job}/")]
