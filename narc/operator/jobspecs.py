"""The jobs that a deployment's folder describes. Nomad parses them, just as it would for `nomad job run`.

narc.vars.hcl          variables of jobs/narc.nomad.hcl
runners/KIND/*.hcl     each holds the variables of one jobs/narc-runner-KIND.nomad.hcl; for qemu, of its upkeep too
jobs/                  where a jobspec is missing, the one that came with narc is used
"""

import difflib
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from narc.config.loading import read_text
from narc.errors import NarcError
from narc.http import ApiError
from narc.nomad.runner_job import read_runner_job
from narc.operator.session import SERVICE, Session
from narc.shipped import shipped

_REFUSAL = "Failed to parse job:"


@dataclass(frozen=True, slots=True, kw_only=True)
class Jobs:
    runners: list[Any]
    upkeep: list[Any]
    service: Any  # None if it is not wanted


async def read_jobs(session: Session, folder: Path, *, service: bool) -> Jobs:
    runners, upkeep, sources = [], [], {SERVICE: "the service"}
    for file in _shape_files(folder):
        kind = file.parent.name
        runners.append(job := await _parse(session, _jobspec(folder, f"narc-runner-{kind}", file), file))
        if problem := read_runner_job(job["ID"], job | {"SubmitTime": 0}).problem:
            raise NarcError(f"{file}: {problem}")
        made = [job]
        if kind == "qemu":
            upkeep.append(await _parse(session, _jobspec(folder, "narc-upkeep", file), file))
            made.append(upkeep[-1])
        for name in (each["ID"] for each in made):
            if name in sources:
                raise NarcError(f"{file} makes the job {name}, and so does {sources[name]}. Give it another `name`.")
            sources[name] = str(file)
    file = folder / "narc.vars.hcl"
    job = await _parse(session, _jobspec(folder, SERVICE, file), file) if service else None
    return Jobs(runners=runners, upkeep=upkeep, service=job)


def _shape_files(folder: Path) -> list[Path]:
    if astray := next((folder / "runners").glob("*.hcl"), None):
        raise NarcError(f"{astray} belongs in runners/qemu/ or runners/podman/, whichever kind of runner it is for.")
    return sorted(file for file in (folder / "runners").glob("*/*.hcl") if not file.name.startswith("."))


def _jobspec(folder: Path, name: str, variables: Path) -> Path:
    path = f"jobs/{name}.nomad.hcl"
    if found := next((file for file in (folder / path, shipped(path)) if file.exists()), None):
        return found
    raise NarcError(f"{variables} is for {folder / path}, which does not exist. Move it to runners/qemu or /podman.")


async def _parse(session: Session, jobspec: Path, file: Path) -> Any:
    namespace, source = session.nomad.namespace, read_text(jobspec)
    variables = read_text(file) if file.exists() else f'namespace = "{namespace}"'

    async def parse(hcl: str) -> tuple[Any, str]:
        """The job, or else what Nomad has against it."""
        try:
            body = {"JobHCL": hcl, "Variables": f"{variables}\n", "Canonicalize": True}
            return await session.nomad.call("parse a job", "POST", "jobs/parse", body), ""
        except ApiError as error:
            if error.status != 400 or not error.body.startswith(_REFUSAL):
                raise
            return None, " ".join(error.body.removeprefix(_REFUSAL).split()).replace("input.hcl", str(jobspec))

    # Unlike the command, the API ignores a mistyped variable, and mentions it only beside an error. So give it one.
    _, complaints = await parse(f'{source}\nvariable "narc_check" {{ type = no_such_type }}\n')
    if unknown := re.search(r'A "([^"]+)" variable was set but', complaints):
        declared = re.findall(r'^variable "([\w-]+)"', source, re.M)
        close = difflib.get_close_matches(unknown[1].lower(), declared, n=1)
        hint = f"Did you mean {close[0]}?" if close else f"It has {', '.join(declared)}."
        raise NarcError(f"{file}: {jobspec.name} has no variable {unknown[1]}. {hint}")
    job, complaints = await parse(source)
    if not job:
        raise NarcError(f"{file}: {complaints}")
    if job["Namespace"] != namespace:
        raise NarcError(f'{file} puts its job in the namespace {job["Namespace"]}. Give it namespace = "{namespace}".')
    # Parsing fills in the region "global", which would override NOMAD_REGION and the agent's own.
    return job | {"Region": None} if job["Region"] == "global" else job
