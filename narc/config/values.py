"""The kinds of value that settings take."""

import os
import re
import zoneinfo
from collections.abc import Mapping
from contextvars import ContextVar
from datetime import datetime
from pathlib import Path
from typing import Annotated
from urllib.parse import urlsplit

from cronsim import CronSim, CronSimError
from pydantic import AfterValidator, BeforeValidator, Field, PlainSerializer, StringConstraints

FOLDER = ContextVar("FOLDER", default=Path())
STAND_INS: ContextVar[Mapping[str, Path]] = ContextVar("STAND_INS")
MOST_RUNNERS = 10_000  # GitHub's own limit for a runner group
_SECONDS = {"h": 3600, "m": 60, "s": 1, "ms": 1e-3, "us": 1e-6, "µs": 1e-6, "ns": 1e-9}
_SPAN = re.compile(r"(\d+(?:\.\d*)?|\.\d+) *(ms|us|µs|ns|h|m|s) *")


def _duration(value: object) -> float:
    text = str(value).strip().lower()
    if text != "0" and (not text or len(text) > 40 or _SPAN.sub("", text)):
        raise ValueError(f'expected a duration with units, such as "90s" or "6h15m", not {value!r}')
    return sum(float(number) * _SECONDS[unit] for number, unit in _SPAN.findall(text))


def _file(path: Path) -> Path:
    for name, stand_in in STAND_INS.get({}).items():
        if Path(name.strip()) == Path(str(path).strip()):
            return stand_in
    return FOLDER.get() / os.path.expanduser(str(path).strip())  # noqa: PTH111 - Path's raises on an unknown user


def _url(text: str) -> str:
    url = urlsplit(text.strip())
    if url.username or url.password:
        raise ValueError("the URL must hold no user name or password; name a token_file under [target.auth]")
    if url.scheme not in ("http", "https") or not url.hostname or url.query or url.fragment or url.port == 0:
        raise ValueError(f'expected a URL such as "https://github.com/acme", not {text!r}')
    host = url.netloc.lower().removesuffix({"http": ":80", "https": ":443"}[url.scheme])
    host = "github.com" if host == "www.github.com" else host
    return "/".join([f"{url.scheme}://{host}", *filter(None, url.path.split("/"))]).removesuffix(".git")


def _listen(text: str) -> str:
    port = re.fullmatch(r"(?:[^:/\s]*|\[[^]]+\]):(\d+)", text := text.strip())
    if not port or int(port[1]) > 65535:
        raise ValueError(f'expected an address such as ":9090" or "127.0.0.1:9090", not {text!r}')
    return text


def _cron(text: str) -> str:
    expected = f'expected five cron fields, such as "* 8-18 * * MON-FRI", not {text!r}'
    if len(text.split()) != 5:
        raise ValueError(expected)
    try:
        CronSim(text, datetime.min)
    except CronSimError as error:
        raise ValueError(f"{expected}: {str(error).lower()}") from None
    return text


def _timezone(text: str) -> str:
    for name in zoneinfo.available_timezones():
        if name.lower() == text.strip().lower():
            return name
    raise ValueError(f'expected a time zone such as "Europe/Berlin", not {text!r}')


def _matching(pattern: str, expected: str) -> AfterValidator:
    def check(text: str) -> str:
        if not re.fullmatch(pattern, text):
            raise ValueError(f"expected {expected}, not {text[:140]!r}")
        return text

    return AfterValidator(check)


Lower = BeforeValidator(lambda value: value.strip().lower() if isinstance(value, str) else value)
Text = Annotated[str, StringConstraints(strip_whitespace=True)]
Duration = Annotated[
    float, BeforeValidator(_duration), PlainSerializer(lambda seconds: f"{seconds:f}".rstrip("0").rstrip(".") + "s")
]
Timeout = Annotated[Duration, Field(gt=0)]
Count = Annotated[int, Field(strict=True, ge=0, le=MOST_RUNNERS)]
File = Annotated[Path, AfterValidator(_file)]
Url = Annotated[str, AfterValidator(_url)]
Listen = Annotated[str, AfterValidator(_listen)]
Cron = Annotated[str, AfterValidator(_cron)]
Timezone = Annotated[str, AfterValidator(_timezone)]
Label = Annotated[Text, _matching(r"[^\x00-\x1f\x7f]{1,128}", "1 to 128 printable characters")]
Namespace = Annotated[Text, _matching(r"[A-Za-z0-9-]{1,128}", "a Nomad namespace: letters, digits and -")]
# Both become part of a Nomad Variable's path, which takes no dots and at most 128 characters.
JobName = Annotated[Text, _matching(r"[A-Za-z0-9_~-]{1,64}", "a job name of at most 64 letters, digits, - and _")]
VariablePath = Annotated[
    Text,
    AfterValidator(lambda path: path.strip("/")),
    _matching(r"(?!nomad/)[A-Za-z0-9_~/-]{1,100}", "a path of at most 100 letters, digits, /, - and _, outside nomad/"),
]
