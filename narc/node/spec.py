"""What a runner job asks of a node: a recipe to bake, a shape to run it in, and the site's settings."""

import hashlib
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from narc.errors import NarcError
from narc.guest.site import Site
from narc.shipped import shipped

_PACKAGE = Path(__file__).parent.parent
_URL = r"https?://[^\s/]+\S*", "an http:// or https:// URL"
_VERSION = r"|none|v?\d+(\.\d+)+", "a version such as 2.330.0, or none"
_OPTIONAL_URL = f"|{_URL[0]}", _URL[1]
_KIND_NAMES: dict[type, str] = {dict: "map", list: "list", str: "string"}
RUNNER_OPTIONS = "runner_version", "runner_mirror", "gitea_runner_version", "gitea_runner_mirror"
RECIPE_KEYS = {
    *("packages", "scripts", "image_disk", "max_age_days", *RUNNER_OPTIONS),
    *("proxy", "no_proxy", "ca_certificates", "docker_mirror", "env"),
}


class Recipe(NamedTuple):
    """All that goes into a baked image."""

    image_sha256: str
    image_disk: int
    packages: list[str]
    scripts: list[str]
    runner_version: str
    runner_mirror: str
    gitea_runner_version: str
    gitea_runner_mirror: str

    def files(self) -> dict[str, str]:
        """What the bake finds in /opt/narc."""
        agent = [_PACKAGE / name for name in ("errors.py", "exits.py")] + sorted(_PACKAGE.glob("guest/*.py"))
        options = [f"--{name.replace('_', '-')}={getattr(self, name)}" for name in RUNNER_OPTIONS]
        return {
            **{f"narc/{file.relative_to(_PACKAGE)}": file.read_text() for file in agent},
            **{f"recipe/{file.name}": file.read_text() for file in sorted(shipped("images/vm").iterdir())},
            **{f"recipe/scripts/{number:03}": script for number, script in enumerate(self.scripts, 1)},
            "recipe/extra-packages.txt": "\n".join(self.packages),
            "recipe/runner-options.txt": "\n".join(options),
        }

    def key(self) -> str:
        return digest(self.image_sha256, self.image_disk, self.files())


class Shape(NamedTuple):
    cpus: int
    memory: int  # MB, like disk
    disk: int
    accelerator: str
    resume: bool


class Spec(NamedTuple):
    job: str
    image_url: str
    recipe: Recipe
    max_age: float
    shape: Shape
    site: Site


def digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:16]


def loads(text: str, dns: str) -> Spec:
    """From the JSON that the shipped jobs put in NARC_VM."""
    try:
        given = json.loads(text)
    except ValueError as error:
        raise NarcError(f"NARC_VM is not JSON: {error}") from None
    return parse(_typed({"NARC_VM": given}, "NARC_VM", dict) | {"dns": dns})


def parse(given: Mapping[str, Any]) -> Spec:
    extra = _typed(given, "recipe", dict)
    if unknown := sorted(extra.keys() - RECIPE_KEYS):
        raise NarcError(f"recipe has no setting {unknown[0]!r}; it has {', '.join(sorted(RECIPE_KEYS))}")
    shape = Shape(
        cpus=_number(given, "cpus", 2, least=1),
        memory=_number(given, "memory", 4096, least=512),
        disk=_number(given, "disk", 20480, least=4096),
        accelerator=_text(given, "accelerator", "(?i)|kvm|tcg", "kvm or tcg").lower() or "kvm",
        resume=bool(given.get("resume", True)),
    )
    recipe = _recipe(_text(given, "image_sha256", "[0-9a-fA-F]{64}", "64 hexadecimal digits").lower(), extra, shape)
    return Spec(
        job=_text(given, "job"),
        image_url=_text(given, "image_url", r"https?://[^\s/@]+(/\S*)?|file://.+", f"{_URL[1]} with no user name"),
        recipe=recipe,
        max_age=_number(extra, "max_age_days", 7, least=1) * 86400,
        shape=shape,
        site=_site(
            re.findall(r"[^\s,]+", _text(given, "dns", r"[0-9a-fA-F.:,\s]*", "IP addresses (a node's narc_dns)")), extra
        ),
    )


def _recipe(image_sha256: str, extra: Mapping[str, Any], shape: Shape) -> Recipe:
    scripts = _texts(extra, "scripts")
    version = _text(extra, "runner_version", f"latest|{_VERSION[0]}", f"latest, {_VERSION[1]}")
    recipe = Recipe(
        image_sha256=image_sha256,
        image_disk=_number(extra, "image_disk", min(shape.disk, 10240), least=4096),
        packages=sorted({name for names in _texts(extra, "packages") for name in names.split()}),
        scripts=[f"{script}\n" if script.startswith("#!") else f"#!/bin/bash -e\n{script}\n" for script in scripts],
        runner_version=version.removeprefix("v") or "latest",
        runner_mirror=_text(extra, "runner_mirror", *_OPTIONAL_URL).rstrip("/"),
        gitea_runner_version=_text(extra, "gitea_runner_version", *_VERSION).removeprefix("v"),
        gitea_runner_mirror=_text(extra, "gitea_runner_mirror", *_OPTIONAL_URL).rstrip("/"),
    )
    if recipe.image_disk > shape.disk:
        raise NarcError(f"image_disk ({recipe.image_disk} MB) must not be larger than disk ({shape.disk} MB)")
    return recipe


def _site(dns: list[str], extra: Mapping[str, Any]) -> Site:
    pem = "(?s)|.*-----BEGIN CERTIFICATE-----.*", "certificates in PEM form, not the name of a file"
    certificates = _text(extra, "ca_certificates", *pem)
    if "PRIVATE KEY-----" in certificates:
        raise NarcError("ca_certificates holds a private key, which every job could read; give only the certificates")
    env = _typed(extra, "env", dict)
    if bad := [name for name in env if not re.fullmatch(r"[A-Za-z_]\w*", name)]:
        raise NarcError(f"env: {bad[0]!r} is not the name of an environment variable")
    return Site(
        dns=dns,
        proxy=_text(extra, "proxy", *_OPTIONAL_URL).rstrip("/"),
        no_proxy=",".join(re.findall(r"[^\s,]+", _text(extra, "no_proxy"))),
        ca_certificates=certificates and f"{certificates}\n",
        docker_mirror=_text(extra, "docker_mirror", *_OPTIONAL_URL).rstrip("/"),
        env={name: value if isinstance(value, str) else json.dumps(value) for name, value in env.items()},
    )


def _typed(given: Mapping[str, Any], name: str, kind: type) -> Any:
    value = kind() if given.get(name) is None else given[name]
    if not isinstance(value, kind):
        raise NarcError(f"{name} must be a {_KIND_NAMES[kind]}")
    return value


def _text(given: Mapping[str, Any], name: str, pattern: str = "(?s).*", expected: str = "") -> str:
    text: str = _typed(given, name, str).removeprefix("\ufeff").replace("\r\n", "\n").strip()
    # The value stays out of the message: a URL may hold a password.
    if not re.fullmatch(pattern, text):
        raise NarcError(f"{name} must be {expected}")
    return text


def _texts(given: Mapping[str, Any], name: str) -> list[str]:
    return [_text({f"each of {name}": item}, f"each of {name}") for item in _typed(given, name, list)]


def _number(given: Mapping[str, Any], name: str, default: int, *, least: int) -> int:
    value = str(default if given.get(name) is None else given[name])
    if not value.isdecimal() or int(value) < least:
        raise NarcError(f"{name} must be a whole number, at least {least}; it is {value}")
    return int(value)
