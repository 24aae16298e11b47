"""A configuration and the files that it names, in one JSON object: the items of the service job's Nomad Variable.

narc.toml   the configuration
format      optional
any other   a file, under the name that the configuration gives it
"""

import json
from pathlib import Path
from urllib.parse import quote

from narc.config.loading import load, read_text
from narc.config.settings import Config
from narc.errors import NarcError

CONFIG, FORMAT = "narc.toml", "1"


def file_name(item: str) -> str:
    return quote(item, safe="")


def unpack(bundle: Path) -> Config:
    """Write the files to a folder beside the bundle, and load the configuration with them in the originals' place."""
    folder = bundle.absolute().parent / "unpacked"
    try:
        items = json.loads(read_text(bundle))
        if items.pop("format", FORMAT) != FORMAT:
            raise NarcError(f"{bundle} is from a newer narc; upgrade this one")
        folder.mkdir(mode=0o700, exist_ok=True)
        files = {name: folder / file_name(name) for name in items}
        config = files[CONFIG]
        for name, file in files.items():
            file.write_text(items[name], encoding="utf-8")
    except (ValueError, TypeError, AttributeError, KeyError):
        raise NarcError(f"{bundle} must be a JSON object of texts, with the configuration as {CONFIG}") from None
    except OSError as error:
        raise NarcError(f"cannot unpack {bundle}: {error.strerror}") from None
    return load(config, stand_ins=files)
