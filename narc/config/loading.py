"""Reads the configuration and the secrets that it names, and words what is wrong with them."""

import contextlib
import difflib
import os
import re
import tomllib
from collections.abc import Iterator, Mapping
from pathlib import Path

from pydantic import ValidationError
from pydantic_core import ErrorDetails
from pydantic_settings import SettingsError

from narc.config.settings import Basics, Config, Table
from narc.config.values import FOLDER, STAND_INS
from narc.errors import NarcError

LARGEST_FILE = 1 << 20
_KEYS = sorted({*Config.model_fields, *(key for table in Table.__subclasses__() for key in table.model_fields)})
_TABLES = {"target", "scaleset", "schedule"}


def load(path: Path, stand_ins: Mapping[str, Path] | None = None) -> Config:
    """`stand_ins` are files to use in place of those that the configuration names."""
    try:
        tables = tomllib.loads(read_text(path))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise NarcError(f"{path} is not valid TOML: {error}") from None
    # BaseSettings would take these for its own arguments, and ignore the case of the others.
    if odd := next((key for key in tables if key not in Config.model_fields), None):
        raise NarcError(f"{path}: {odd}: {_unknown(odd)}")
    FOLDER.set(path.absolute().parent)
    STAND_INS.set(stand_ins or {})
    with _worded(path):
        return Config(**tables)


def load_basics() -> Basics:
    with _worded("the environment"):
        return Basics()


@contextlib.contextmanager
def _worded(source: object) -> Iterator[None]:
    try:
        yield
    except ValidationError as error:
        problems = [f"{source}: {_problem(each)}" for each in error.errors() if not _follows_from_another(each)]
        raise NarcError("\n".join(problems[:20])) from None
    except SettingsError as error:
        raise NarcError(f"a NARC_* variable cannot be used: {error}") from None


def read_secret(path: Path, *, one_word: bool = True) -> str:
    """A token or key. It is read at each use, so that a rotated one needs no restart."""
    secret = read_text(path).strip()
    if not secret:
        raise NarcError(f"{path} is empty; put the secret in it")
    if one_word and not re.fullmatch("[!-~]+", secret):
        raise NarcError(f"{path} must hold the token and nothing else")
    return secret


def read_text(path: Path) -> str:
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(LARGEST_FILE + 1)
    except OSError as error:
        raise NarcError(f"cannot read {path}: {error.strerror}") from None
    except ValueError:
        raise NarcError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    if len(text) > LARGEST_FILE:
        raise NarcError(f"{path} is larger than the limit of 1 MiB")
    return text


def _follows_from_another(error: ErrorDetails) -> bool:
    """Pydantic also calls a list too short when it has dropped the list's bad items."""
    return error["type"] == "too_short" and bool(error["input"])


def _problem(error: ErrorDetails) -> str:
    location = error["loc"]
    key = "".join(f"[{part + 1}]" if isinstance(part, int) else f".{part}" for part in location).lstrip(".")
    last = str(location[-1]) if location else ""
    header = ".".join(part for part in location if isinstance(part, str))
    if (variable := f"NARC_{key.replace('.', '_')}".upper()) in os.environ:
        key = f"{key} (from {variable})"
    elif last == "namespace" and error["input"] == os.environ.get("NOMAD_NAMESPACE"):
        key = "nomad.namespace (from NOMAD_NAMESPACE)"
    match error["type"]:
        case "extra_forbidden":
            message = _unknown(last)
        case "missing" | "too_short" | "tuple_type" if last in _TABLES:
            message = f"expected at least one [[{header}]] table, with double brackets"
        case "missing":
            message = "this key is required"
        case "model_type":
            message = f"expected a [{header}] table"
        case "tuple_type":
            message = 'expected a list, such as ["linux", "large"]'
        case "path_type":
            message = "expected a valid path"  # not quoted, as it may be the secret itself
        case "value_error":
            message = error["msg"].removeprefix("Value error, ")
        case "too_long":
            message = f"at most {error['ctx']['max_length']} are allowed"
        case _:
            message = f"{error['msg'].replace('Input should be', 'expected')}, not {error['input']!r:.80}"
    return f"{key}: {message}" if key else message


def _unknown(key: str) -> str:
    if key in _KEYS:
        return "this key belongs in another table"
    close = difflib.get_close_matches(key.lower(), _KEYS, n=1)
    return f"unknown key; did you mean {close[0]}?" if close else "unknown key; remove it"
