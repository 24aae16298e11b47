"""The Nomad client's settings: those that the node has, and the file that narc adds to them."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from narc.errors import NarcError
from narc.node.install.settings import Settings

# Nomad reads its folder in alphabetical order, and the last file to configure a plugin wins.
FILE_NAME = "zz-narc.hcl"
PODMAN_PLUGIN = "nomad-driver-podman"
# Nomad holds a range as a set of its members, so it cannot span all 32 bits. The next is nobody, the service's user.
_LAST_UID = 65533
_HEADER = """\
# Written by `narc node install`. Nomad does not merge the settings of a plugin, so those in your other files are
# repeated here: run the command again after you change them.
"""


@dataclass(frozen=True, slots=True, kw_only=True)
class Client:
    """What the operator's own files say, or else Nomad's defaults."""

    enabled: bool = False
    cni_path: str = "/opt/cni/bin"
    cni_config_dir: Path = Path("/opt/cni/config")
    plugin_dir: Path = Path("plugins")
    plugins: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    raw_exec: bool = False


def read_client(folder: Path) -> Client:
    import hcl

    if not folder.is_dir():
        raise NarcError(f"{folder} is not a folder. Install Nomad first, or name its folder with --nomad-config.")
    top: dict[str, Any] = {}
    client: dict[str, Any] = {}
    options: dict[str, Any] = {}
    plugins: dict[str, Mapping[str, Any]] = {}
    for file in sorted(folder.iterdir()):
        if file.suffix not in (".hcl", ".json") or file.name == FILE_NAME or not file.is_file():
            continue
        try:
            config = _block(hcl.loads(file.read_text(encoding="utf-8-sig", errors="replace")))
            top |= config
            client |= (block := _block(config.get("client")))
            options |= _block(block.get("options"))
            for name, plugin in _block(config.get("plugin")).items():
                plugins[name] = _block(_block(plugin).get("config")) or plugins.get(name, {})
        except (OSError, ValueError) as error:
            raise NarcError(f"Cannot read Nomad's settings in {file}: {error}") from None
    raw_exec = plugins.get("raw_exec", {}).get("enabled", options.get("driver.raw_exec.enable"))
    return Client(
        enabled=_is_true(client.get("enabled")),
        cni_path=client.get("cni_path") or Client().cni_path,
        cni_config_dir=Path(client.get("cni_config_dir") or Client().cni_config_dir),
        plugin_dir=Path(top.get("plugin_dir") or Path(top.get("data_dir", ""), "plugins")),
        plugins=plugins,
        raw_exec=_is_true(raw_exec),
    )


def client_config(settings: Settings, client: Client, *, narc: Path, uid: int, cni_plugins: Path | None) -> str:
    """HCL that adds what runners need to `client` and takes nothing away. `cni_plugins` joins Nomad's search path."""
    meta = {
        "narc_bin": str(narc),
        "narc_cache": str(settings.cache),
        "narc_dns": ",".join(map(str, settings.dns)),
        "narc_labels": ",".join(settings.labels),
    }
    search = {"cni_path": f"{client.cni_path}:{cni_plugins}"} if cni_plugins else {}
    blocks = {"client": search | {"meta": meta}}
    for name, config in _plugins(settings, client, uid):
        blocks[f'plugin "{name}"'] = {"config": {**client.plugins.get(name, {}), **config}}
    return _HEADER + "".join(_hcl(blocks))


def _plugins(settings: Settings, client: Client, uid: int) -> Iterator[tuple[str, dict[str, Any]]]:
    if not client.raw_exec:
        yield "raw_exec", {"enabled": True, "denied_host_uids": f"0-{uid - 1},{uid + 1}-{max(uid + 1, _LAST_UID)}"}
    if "qemu" in settings.drivers:
        paths = [*client.plugins.get("qemu", {}).get("image_paths", []), str(settings.cache)]
        yield "qemu", {"image_paths": list(dict.fromkeys(paths))}
    if "podman" in settings.drivers and PODMAN_PLUGIN not in client.plugins:
        # No job may mount the node's files. The label lets a container read its own folders under SELinux.
        yield PODMAN_PLUGIN, {"volumes": {"enabled": False, "selinuxlabel": "z"}}


def _hcl(block: Mapping[str, Any], indent: str = "") -> Iterator[str]:
    for name, value in block.items():
        if isinstance(value, Mapping):
            yield from [f"{indent}{name} {{\n", *_hcl(value, indent + "  "), f"{indent}}}\n"]
        else:
            yield f"{indent}{name} = {json.dumps(value, ensure_ascii=False)}\n"


def _block(value: object) -> dict[str, Any]:
    """A block is a mapping, or a list of them if it is repeated or written in JSON."""
    if isinstance(value, list):
        return {name: entry for part in value for name, entry in _block(part).items()}
    return value if isinstance(value, dict) else {}


def _is_true(value: object) -> bool:
    return str(value).lower() in ("1", "t", "true")
