"""What the service job's variable holds: the configuration, and the files that it names."""

import json
import tomllib
from collections.abc import Mapping
from pathlib import Path
from urllib.parse import urlsplit

from narc.config import Config, bundle
from narc.config.loading import read_text
from narc.errors import NarcError
from narc.operator.session import Session

_LARGEST_VARIABLE = 64 << 10


def local_items(config_file: Path, config: Config) -> dict[str, str]:
    text = read_text(config_file)
    files: dict[str, str] = {}
    # The tables have the names as they are spelled, and the settings have the paths that those lead to.
    for table, target in zip(tomllib.loads(text).get("target", []), config.target, strict=False):
        for spelled, settings in (table, target), (table["auth"], target.auth):
            files |= {name: read_text(getattr(settings, key)) for key, name in spelled.items() if key.endswith("_file")}
    own = {bundle.CONFIG: text, "format": bundle.FORMAT}
    if clash := next(iter(own.keys() & files.keys()), None):
        raise NarcError(f"{config_file}: a secret's file cannot be named {clash}. Rename it.")
    items = files | own
    if sum(len(name.encode()) + len(value.encode()) for name, value in items.items()) > _LARGEST_VARIABLE:
        largest = max(items, key=lambda name: len(items[name]))
        raise NarcError(
            f"A Nomad Variable holds 64 KiB, too little for the configuration and its files. Trim {largest}."
        )
    return items


def differing(items: Mapping[str, str], stored: Mapping[str, str]) -> list[str]:
    return [name for name in items if name != "format" and stored.get(name) != items[name]]


async def users(session: Session, config: Config, stored: Mapping[str, str]) -> dict[str, set[str]]:
    """The stored files that scale sets on record need, if only to wind down, with the URLs of their targets."""
    paths = [each["Path"] for each in await session.read("vars", prefix=f"{config.nomad.state_variable}/sets/") or []]
    records = [await session.read(f"var/{path}") for path in paths]
    settings = [text for record in records if record and (text := record["Items"].get("settings"))]
    return {
        name: urls
        for name in stored
        if (urls := {json.loads(text)["url"].lower() for text in settings if f'/{bundle.file_name(name)}"' in text})
    }


def refuse_takeover(config: Config, name: str, urls: set[str]) -> None:
    """A removed target must not lose its file to another's secret, which would then be sent to its server."""
    staying = {urlsplit(target.url.lower()).netloc for target in config.target if target.url.lower() in urls}
    if removed := sorted(url for url in urls if urlsplit(url).netloc not in staying):
        raise NarcError(
            f"{name} has changed, but the removed target {removed[0]} needs the old one to wind down. "
            "Give the new file another name, also in the configuration."
        )
