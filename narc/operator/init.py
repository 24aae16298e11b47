"""`narc init`."""

import contextlib
import os
import re
import urllib.request
from collections.abc import Iterator, Mapping
from dataclasses import replace
from http.client import HTTPException
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from pydantic import TypeAdapter, ValidationError

from narc.config import Target, values
from narc.errors import NarcError
from narc.forges.github.auth import scope
from narc.operator import starter
from narc.operator.starter import Choices

IMAGES = {
    "qemu": "https://cloud-images.ubuntu.com/releases/noble/release/ubuntu-24.04-server-cloudimg-amd64.img",
    "podman": "localhost/narc-runner-ubuntu",
}


def init(config_file: Path, url: str, forge: str | None, kind: str, image: str | None, namespace: str) -> Iterator[str]:
    """Write whichever files are missing. Yields what to tell the operator."""
    target = read_target(url, forge)
    choices = Choices(
        url=target.url,
        forge=target.forge,
        namespace=_valid(values.Namespace, namespace, "--namespace"),
        kind=kind,
        image=(image or IMAGES[kind]).strip(),
    )
    folder, steps = config_file.parent, []
    if kind == "qemu" and not os.path.lexists(folder / choices.shape_file):
        try:
            pinned, checksum = pin(choices.image)
            choices = replace(choices, image=pinned, checksum=checksum)
        except NarcError as error:
            steps.append(f"Put the image's SHA-256 in {folder / choices.shape_file}. {error}")

    files = {folder / name: text for name, text in starter.deployment_files(choices).items()}
    yield from _write({config_file: starter.configuration(choices), **files}, folder / "secrets")

    if not (token := folder / starter.TOKEN_FILE).exists():
        needs = scope(target)[1] if target.forge == "github" else "the owner's write access; see docs/gitea.md"
        steps.append(f"Put a token for {target.forge} in {token}. It needs {needs}.")
    if target.forge == "gitea":
        steps.append("If Gitea has a private address, open it to runners: `narc node install --allow ADDRESS:PORT`.")
    steps.append("With NOMAD_ADDR and NOMAD_TOKEN set, run `narc deploy` and then `narc doctor`.")
    steps.append(f"Give a workflow `runs-on: {starter.SCALE_SET}`.")
    yield "\nNext:"
    yield from (f"  {number}. {step}" for number, step in enumerate(steps, 1))


def read_target(url: str, forge: str | None) -> Target:
    url = _valid(values.Url, url if "://" in url else f"https://{url.strip()}", "URL")
    parts = urlsplit(url)
    host = parts.hostname or ""
    is_gitea = host != "github.com" and not host.endswith(".ghe.com") and (not parts.path or "gitea" in host)
    table = {
        "url": url,
        "forge": forge or ("gitea" if is_gitea else "github"),
        "auth": {"token_file": starter.TOKEN_FILE},
        "scaleset": [{"name": starter.SCALE_SET, "job": "any", "max": 1}],
    }
    try:
        return Target.model_validate(table)
    except ValidationError:
        raise NarcError(
            "A GitHub URL ends in ORG, ORG/REPO or enterprises/NAME. For Gitea, add --forge gitea."
        ) from None


def pin(image: str) -> tuple[str, str]:
    """The image's lasting URL, and the checksum that its publisher lists beside it."""
    folder, _, name = image.rpartition("/")
    # Ubuntu puts each new build in release/, where a node that fetches it later would find another checksum.
    if folder.endswith("/release"):
        with contextlib.suppress(NarcError):
            if serial := re.search(r"^serial=([\d.]+)\s*$", _fetch(f"{folder}/unpacked/build-info.txt"), re.M):
                folder = f"{folder}-{serial[1]}"
    listed = re.search(rf"^([0-9a-fA-F]{{64}}) [ *]{re.escape(name)}\s*$", _fetch(f"{folder}/SHA256SUMS"), re.M)
    if not listed:
        raise NarcError(f"{folder}/SHA256SUMS does not list it.")
    return f"{folder}/{name}", listed[1].lower()


def _fetch(url: str) -> str:
    try:
        with urllib.request.urlopen(url, timeout=5) as reply:
            return str(reply.read(1 << 20).decode("utf-8-sig", "replace"))
    except (OSError, ValueError, HTTPException) as error:
        raise NarcError(f"It could not be looked up at {url}: {getattr(error, 'reason', error)}.") from None


def _write(files: Mapping[Path, str], secrets: Path) -> Iterator[str]:
    try:
        secrets.mkdir(mode=0o700, parents=True, exist_ok=True)
        for path, text in files.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            try:
                with path.open("x", encoding="utf-8") as file:
                    file.write(text)
                yield f"wrote {path}"
            except FileExistsError:
                yield f"kept  {path}, which was there already"
    except OSError as error:
        raise NarcError(f"cannot write {error.filename}: {error.strerror}") from None


def _valid(kind: Any, text: str, what: str) -> str:
    try:
        return str(TypeAdapter(kind).validate_python(text))
    except ValidationError as error:
        raise NarcError(f"{what}: {error.errors()[0]['msg'].removeprefix('Value error, ')}") from None
