"""Baking: one boot of a stock cloud image, in which cloud-init runs the recipe."""

import base64
import json
import os
import re
from pathlib import Path
from typing import Any

from narc.errors import NarcError
from narc.guest.host import BAKED, SITE
from narc.node import download, machine, qemu
from narc.node.cache import DISK, Cache, Entry, report
from narc.node.spec import Spec

TIMEOUT = 3600
MEMORY = 2048
# An exported image ends with this mark and some JSON, where qcow2 does not look.
_MARK, _TRAILER_SIZE = b"narc image 1\n", 512


def make_image(cache: Cache, spec: Spec, work: Path) -> dict[str, Any]:
    """Put a runner image in `work`, and return the facts about it."""
    base = _fetch_base(cache, spec)
    source = {"source": download.public(spec.image_url).rpartition("/")[2]}
    exported = _exported_facts(base.disk)
    if exported and (spec.recipe.packages or spec.recipe.scripts):
        raise NarcError("the image is baked already; give the packages and scripts to `narc image build` instead")
    qemu.img("convert", "-O", "qcow2", base.disk, work / DISK)
    if exported:
        report("The image is baked already")
        return exported | source | {"prebaked": True}
    return _bake(spec, work) | source


def export(work: Path, facts: dict[str, Any], file: Path) -> None:
    """Write an image as one compressed file, which a node will not bake again."""
    report("Compressing")
    qemu.img("convert", "-c", "-O", "qcow2", "-o", "compression_type=zstd", work / DISK, file)
    with file.open("ab") as image:
        image.write((_MARK + json.dumps({"runner": facts["runner"]}).encode()).ljust(_TRAILER_SIZE))


def write_seed(folder: Path, files: dict[str, str], run: str) -> str:
    """A NoCloud seed that writes `files` to /opt/narc and runs a command there. Returns its part of QEMU's config."""
    user_data = {
        # Only these modules: no default user, no SSH keys, no call to the vendor.
        "cloud_init_modules": ["bootcmd", "write_files", "growpart", "resizefs", "set_hostname"],
        "cloud_config_modules": ["grub_dpkg", "apt_configure", "runcmd"],
        "cloud_final_modules": ["scripts_user"],
        # A getty would hang up the line that the recipe writes to.
        "bootcmd": ["systemctl --quiet --no-reload mask serial-getty@ttyS0", "systemctl stop serial-getty@ttyS0"],
        "write_files": [
            {"path": f"/opt/narc/{name}", "permissions": "0755", "encoding": "b64", "content": _base64(text)}
            for name, text in files.items()
        ],
        "runcmd": [f"cd /opt/narc && {run} >/dev/ttyS0 2>&1", "poweroff -f"],
    }
    # A fixed address, so that a clone has no lease to renew.
    nic = {
        "match": {"macaddress": machine.MAC},
        "addresses": [f"{machine.NETWORK}.15/24"],
        "routes": [{"to": "0.0.0.0/0", "via": f"{machine.NETWORK}.2"}],
        "link-local": [],
    }
    folder.mkdir()
    (folder / "user-data").write_text(f"#cloud-config\n{json.dumps(user_data)}")
    (folder / "meta-data").write_text(json.dumps({"instance-id": "narc", "local-hostname": "runner"}))
    (folder / "network-config").write_text(json.dumps({"version": 2, "ethernets": {"nic": nic}}))
    fat = {"if": "none", "driver": "vvfat", "dir": folder, "label": "cidata", "readonly": "on", "snapshot": "off"}
    return machine.section("drive", "seed", **fat) + machine.section("device", driver="virtio-blk-pci", drive="seed")


def _fetch_base(cache: Cache, spec: Spec) -> Entry:
    base = cache.entry("base", spec.recipe.image_sha256)
    if not cache.claim(base):
        with cache.workshop(f"base-{base.name[:16]}") as work:
            if not cache.claim(base):
                with download.through(spec.site):
                    download.download(spec.image_url, base.name, work / DISK)
                cache.publish(work, base, source=download.public(spec.image_url).rpartition("/")[2])
    return base


def _exported_facts(file: Path) -> dict[str, Any]:
    with file.open("rb") as image:
        image.seek(max(0, image.seek(0, os.SEEK_END) - _TRAILER_SIZE))
        trailer = image.read()
    return dict(json.loads(trailer.removeprefix(_MARK))) if trailer.startswith(_MARK) else {}


def _bake(spec: Spec, work: Path) -> dict[str, Any]:
    shape = spec.shape._replace(memory=min(spec.shape.memory, MEMORY))
    qemu.check_accelerator(shape)
    if qemu.virtual_size(work / DISK) > spec.recipe.image_disk:
        raise NarcError(f"the image is larger than {spec.recipe.image_disk} MB; raise image_disk, and disk with it")
    qemu.img("resize", work / DISK, f"{spec.recipe.image_disk}M")
    with qemu.scratch(work) as scratch:
        (scratch / DISK).symlink_to(work / DISK)
        seed = write_seed(scratch / "seed", spec.recipe.files(), "python3 -m narc.guest.bake")
        (scratch / machine.CONFIG).write_text(machine.devices(**{SITE: machine.write_site(spec.site, scratch)}) + seed)
        # Only a finished bake is kept, and that is synced as a whole.
        fast = ["-set", "drive.image0.cache=unsafe", "-set", "drive.image0.discard=unmap"]
        with qemu.running("Baking the image", machine.command(shape, scratch) + fast, scratch, TIMEOUT) as console:
            console.expect(BAKED)
            console.wait()
    versions = re.findall(r"installed the github runner (\S+)", "\n".join(console.said))
    return {"runner": versions[0] if versions else "none"}


def _base64(text: str) -> str:
    return base64.b64encode(text.encode()).decode()
