"""An empty node behind a proxy and a private CA: building, crashing, failing and collecting."""

import json
import os
import subprocess

import psutil
import pytest

from lab import github
from lab.process import wait_for
from lab.programs import installed_narc
from lab.vm import cloud_image, ended, exit_codes, register_vm_job, run_upkeep, vm_node
from lab.vm.mirror import sha256
from lab.vm.proxy import SERVER_NAME, proxied_site
from narc.exits import Exit
from narc.node.cache import KINDS, Cache

pytestmark = pytest.mark.root


@pytest.fixture(scope="module")
def cache(nomad):
    return nomad.folder / "cache"


@pytest.fixture(scope="module")
def mirror(nomad, cache):
    with vm_node(nomad, cache=cache) as mirror:
        yield mirror


@pytest.fixture(scope="module")
def site(mirror):
    with proxied_site(mirror) as site:
        yield site


def narc(*arguments):
    return subprocess.check_output([installed_narc(), *arguments], text=True)


def builder(nomad):
    """The QEMU that is building a template."""
    running = psutil.process_iter(["cmdline"])
    return next(
        (qemu for qemu in running if f"file={nomad.folder}/cache" in " ".join(qemu.info["cmdline"] or [])), None
    )


def test_after_a_crash_twenty_runners_build_once_and_run_behind_the_proxy(nomad, cache, mirror, site):
    settings = site.variables() | {
        "image_url": f"{site.mirror}/baked.qcow2",
        "docker_mirror": "https://registry.test",
        "env": {"GREETING": 'a "quoted" $${HOME} {{ word }}'},
    }
    job = register_vm_job(nomad, **settings)

    doomed = nomad.dispatch(job, "doomed", "junk")
    qemu = wait_for(lambda: builder(nomad), "the template's boot", timeout=300, every=0.2)
    qemu.parent().kill()
    assert ended(nomad, doomed)["ClientStatus"] == "failed"
    wait_for(lambda: not builder(nomad), "QEMU to die with its parent")
    assert not Cache(cache).entries("template")

    with github.served(ssl=site.tls) as hub:
        hub.world.url = f"https://{SERVER_NAME}:{hub.server.port}"
        script = f"""
            echo "=$GREETING="
            sudo curl -fsS {site.mirror}/github/latest
            cat /etc/docker/daemon.json ~/.docker/config.json
            sudo grep -z https_proxy /proc/$(pidof dockerd)/environ
        """
        work = hub.queue("acme", "vm", script)
        children = [nomad.dispatch(job, f"burst-{number}", "junk") for number in range(19)]
        children.append(nomad.dispatch(job, "real", hub.mint("acme", "vm", "real")))
        allocations = [ended(nomad, child, timeout=800) for child in children]

    assert [exit_codes(each) for each in allocations] == [
        {"prepare": 0, "vm": code} for code in [Exit.BAD_CREDENTIAL] * 19 + [0]
    ]
    progress = "".join(nomad.logs(each["ID"], "prepare", "stderr") for each in allocations)
    assert progress.count("Booting the template") == 1
    assert "Making an image" not in progress
    assert mirror.requests.count("/baked.qcow2") == 1
    assert work.result == "succeeded", work.log
    for expected in '=a "quoted" ${HOME} {{ word }}=', "tag_name", "registry.test", f"https_proxy={site.proxy}":
        assert expected in work.log
    assert f'"httpsProxy": "{site.proxy}"' in work.log
    assert f"{SERVER_NAME}:{hub.server.port}" in site.tunnels

    # The same variables serve the upkeep job, which finds nothing to do.
    upkeep = run_upkeep(nomad, **settings)
    assert nomad.logs(upkeep["ID"], "upkeep", "stderr") == ""
    assert exit_codes(upkeep) == {"upkeep": 0}


def test_gc_leaves_what_a_vm_has_open(nomad, cache, site):
    """It goes on with the cache of the test above."""
    (template,) = Cache(cache).entries("template")
    holder = subprocess.Popen(["qemu-io", "-r", template.disk], stdin=subprocess.PIPE)
    with holder:
        wait_for(template.is_open, "QEMU's lock")
        for file in [*cache.glob("v1/*/*/info.json"), *cache.glob("v1/note/*")]:
            os.utime(file, (0, 0))
        narc("node", "gc", "--cache", cache, "--max-gb", "0")
        listed = json.loads(narc("image", "list", "--cache", cache, "--json"))
        assert {row["id"].split("/")[0]: row["held"] for row in listed} == {"image": "in use", "template": "in use"}
    narc("node", "gc", "--cache", cache)
    assert not [entry for kind in (*KINDS, "work") for entry in (cache / "v1" / kind).iterdir()]
    assert {file.owner() for file in cache.rglob("*")} == {"narc"}


def test_a_failed_bake_shows_its_console_to_all_who_waited(nomad, cache, mirror, site):
    stock = {"image_url": f"{site.mirror}/cloud.qcow2", "image_sha256": sha256(cloud_image())}
    job = register_vm_job(nomad, name="broken", packages=["no-such-package"], **stock, **site.variables())
    children = [nomad.dispatch(job, f"broken-{number}", "junk") for number in range(2)]
    allocations = [ended(nomad, child, timeout=800) for child in children]
    logs = [nomad.logs(each["ID"], "prepare", "stderr") for each in allocations]
    assert [exit_codes(each) for each in allocations] == [{"prepare": Exit.NO_IMAGE}] * 2
    # apt gets this far only if it has read the package list, through the proxy and over TLS.
    assert all("| E: Unable to locate package no-such-package" in log for log in logs), logs
    assert "".join(logs).count("Baking the image\n") == 1
    assert "narc/broken" not in [image.info()["job"] for image in Cache(cache).entries("image")]


@pytest.mark.parametrize(
    ("path", "trusted", "message"),
    [("github/latest", True, "has the SHA-256"), ("missing", True, "404"), ("github/latest", False, "CERTIFICATE")],
)
def test_a_download_that_is_wrong_missing_or_untrusted_is_refused(nomad, site, path, trusted, message):
    settings = {"image_url": f"{site.mirror}/{path}", "image_sha256": "0" * 64, "proxy": site.proxy}
    job = register_vm_job(nomad, name="wrong", ca_certificates=site.ca if trusted else "", **settings)
    allocation = ended(nomad, nomad.dispatch(job, f"wrong-{message[:3]}", "junk"))
    assert exit_codes(allocation) == {"prepare": Exit.NO_IMAGE}
    assert message in nomad.logs(allocation["ID"], "prepare", "stderr")
