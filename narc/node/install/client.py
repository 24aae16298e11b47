"""The Nomad client's settings for a runner node."""

import json
from pathlib import Path

from narc.node.install.settings import Settings

_LAST_UID = 65535  # Nomad holds a range as a set of its members, so it cannot be all 32 bits.


def client_config(settings: Settings, *, narc: Path, uid: int, cni_path: str, cni_config_dir: Path) -> str:
    meta = {
        "narc_bin": str(narc),
        "narc_cache": str(settings.cache),
        "narc_dns": ",".join(map(str, settings.dns)),
        "narc_labels": ",".join(settings.labels),
    }
    entries = "".join(f"    {name} = {json.dumps(value)}\n" for name, value in meta.items())
    return f"""client {{
  cni_path = {json.dumps(cni_path)}
  cni_config_dir = {json.dumps(str(cni_config_dir))}
  meta {{
{entries}  }}
}}
plugin "qemu" {{
  config {{
    image_paths = [{json.dumps(str(settings.cache))}]
  }}
}}
plugin "raw_exec" {{
  config {{
    enabled = true
    denied_host_uids = "0-{uid - 1},{uid + 1}-{_LAST_UID}"
  }}
}}
"""
