"""A bootable Debian cloud image, and the packages that its apt finds on the lab's mirror."""

import functools
import hashlib
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from lab.namespace import ADDRESS
from lab.programs import REPO, TOOLS, cached

MIRROR_PORT = 8780
MIRROR = f"http://{ADDRESS}:{MIRROR_PORT}"
BUILD_TOOLS = ["binutils", "dosfstools", "dpkg-dev", "e2fsprogs", "fdisk", "mtools", "syslinux", "xz-utils", "zstd"]

# Roughly what Ubuntu's cloud image has of the things that a runner needs.
INSTALLED = """
    linux-image-cloud-amd64 systemd-sysv udev dbus cloud-init cloud-guest-utils netplan.io e2fsprogs fdisk iproute2
    apparmor ca-certificates curl git iptables jq libicu72 procps sudo zstd
""".split()  # noqa: SIM905
# On the mirror besides the recipe's packages: for the tests that extend the recipe or set up a node in a VM, and for
# the runner's installdependencies.sh.
MIRRORED = ["busybox-static", "containernetworking-plugins", "hello", "liblttng-ust1", "nftables", "python3-venv"]
# The mirror has what all those recommend, except for these, which Ubuntu's image would not have to install.
NOT_MIRRORED = ["gnupg", "manpages", "needrestart"]

FILES = {
    "etc/fstab": "/dev/vda2 / ext4 defaults 0 0\n",
    "etc/hostname": "debian\n",
    "etc/hosts": "127.0.0.1 localhost\n",
    "etc/resolv.conf": "",
    "etc/machine-id": "",
    "etc/apt/sources.list": f"deb [trusted=yes] {MIRROR}/debian ./\n",
    "etc/cloud/cloud.cfg.d/90-lab.cfg": "datasource_list: [NoCloud]\napt: {preserve_sources_list: true}\n",
}
BOOT_MENU = """
default linux
label linux
  linux /vmlinuz
  initrd /initrd.img
  append root=/dev/vda2 rw console=ttyS0 quiet mitigations=off cryptomgr.notests no_timer_check tsc=reliable
"""
BOOT_MIB, ROOT_MIB = 63, 2048
run = functools.partial(subprocess.run, check=True, stdout=subprocess.DEVNULL)


def cloud_image() -> Path:
    """The image, in qcow2. It takes a NoCloud seed, and has `act` for the stand-in of Gitea's runner."""
    return _built() / "cloud.qcow2"


def packages() -> Path:
    """A flat apt repository."""
    return _built() / "debian"


def busybox() -> Path:
    """A root file system for `docker import`."""
    return _built() / "busybox.tar"


def _built() -> Path:
    inputs = Path(__file__).read_text() + " ".join(recipe_packages())
    return cached(f"cloud-{hashlib.sha256(inputs.encode()).hexdigest()[:12]}", _build)


def recipe_packages() -> list[str]:
    lines = (REPO / "images/vm/packages.txt").read_text().splitlines()
    return [line for line in lines if line and not line.startswith("#")]


def _build(folder: Path) -> None:
    print("Building a Debian cloud image", flush=True)
    root, debs = folder / "root", folder / "debian"
    _bootstrap(root, debs)
    for package in NOT_MIRRORED:
        next(debs.glob(f"{package}_*")).unlink()
    make_repository(debs)
    _pack_busybox(debs, folder / "busybox.tar")
    shutil.copy(TOOLS / "act", root / "usr/local/bin")
    for leftover in (root / "etc/apt/sources.list.d").iterdir():
        leftover.unlink()
    for name, text in FILES.items():
        (root / name).unlink(missing_ok=True)
        (root / name).write_text(text)
    _make_disk(root, folder / "cloud.qcow2")
    shutil.rmtree(root)


def _bootstrap(root: Path, debs: Path) -> None:
    wanted = " ".join(f"'{package}'" for package in [*recipe_packages(), *MIRRORED])
    small_initrd = "MODULES=list\\nCOMPRESS=zstd\\nCOMPRESSLEVEL=1\\n"
    options = [
        "--quiet",
        "--mode=root",
        "--variant=minbase",
        f"--include={','.join(INSTALLED)}",
        *(f"--dpkgopt=path-exclude=/usr/share/{folder}/*" for folder in ["doc", "info", "locale", "man"]),
        '--essential-hook=mkdir -p "$1/etc/initramfs-tools/conf.d"',
        f'--essential-hook=printf "{small_initrd}" >"$1/etc/initramfs-tools/conf.d/lab"',
        '--essential-hook=printf "virtio_pci\\nvirtio_blk\\next4\\n" >"$1/etc/initramfs-tools/modules"',
        '--customize-hook=rm -f "$1"/var/cache/apt/archives/*.deb',
        f'--customize-hook=chroot "$1" apt-get install -qq --download-only --install-recommends {wanted}',
        f'--customize-hook=mkdir "{debs}" && mv "$1"/var/cache/apt/archives/*.deb "{debs}"',
    ]
    run(["mmdebstrap", *options, "bookworm", root])


def make_repository(debs: Path) -> None:
    def recompress(deb: Path) -> None:
        """Undoing xz is most of an emulated bake. Ubuntu's packages are in zstd too."""
        data = (
            'ar p "$1" data.tar.xz | xz -d | zstd -q >data.tar.zst && ar d "$1" data.tar.xz && ar q "$1" data.tar.zst'
        )
        (work := deb.with_suffix(".tmp")).mkdir()
        run(["bash", "-o", "pipefail", "-c", data, "-", deb], cwd=work)
        shutil.rmtree(work)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(recompress, [deb for deb in debs.iterdir() if deb.stat().st_size > 500_000]))
    with (debs / "Packages").open("w") as index:
        run(["dpkg-scanpackages", "--hash", "sha256", "."], cwd=debs, stdout=index, stderr=subprocess.DEVNULL)


def _pack_busybox(debs: Path, archive: Path) -> None:
    with archive.open("w") as tar:
        run(["dpkg-deb", "--fsys-tarfile", next(debs.glob("busybox-static_*"))], stdout=tar)


def _make_disk(root: Path, image: Path) -> None:
    """A FAT partition that SYSLINUX boots, then the root. None of these tools needs to mount anything."""
    raw, fat, mib = image.with_suffix(".raw"), image.with_suffix(".fat"), 2**20
    (menu := image.with_name("syslinux.cfg")).write_text(BOOT_MENU)
    run(["mkfs.vfat", "-C", "-h", "2048", fat, str(BOOT_MIB * 1024)])
    run(["syslinux", "--install", fat])
    for file in menu, root / "vmlinuz", root / "initrd.img":
        run(["mcopy", "-i", fat, file.resolve(), f"::{file.name}"])
    with raw.open("wb") as disk:
        disk.write(Path("/usr/lib/SYSLINUX/mbr.bin").read_bytes().ljust(mib, b"\0") + fat.read_bytes())
        disk.truncate((1 + BOOT_MIB + ROOT_MIB) * mib)
    run(["sfdisk", "-q", raw], input=f"1M,{BOOT_MIB}M,e,*\n{1 + BOOT_MIB}M,,L\n", text=True)
    run(["mkfs.ext4", "-qF", "-d", root, "-E", f"offset={(1 + BOOT_MIB) * mib}", raw, f"{ROOT_MIB}M"])
    run(["qemu-img", "convert", "-f", "raw", "-O", "qcow2", raw, image])
    for file in raw, fat, menu:
        file.unlink()
