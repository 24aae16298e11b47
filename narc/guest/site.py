"""Settings that belong to a site, not to an image: resolvers, proxy, private CA, registry mirror and environment.

They are applied at boot, so changing one needs no bake, and an image that is passed around holds no proxy password.
"""

import json
import subprocess
from pathlib import Path
from typing import Any, TypedDict

from narc.guest import host

CA_FILE = Path("/usr/local/share/ca-certificates/narc.crt")
CA_BUNDLE = "/etc/ssl/certs/ca-certificates.crt"


class Site(TypedDict):
    dns: list[str]
    proxy: str
    no_proxy: str
    ca_certificates: str
    docker_mirror: str
    env: dict[str, str]


def load() -> Site:
    site: Site = json.loads(host.read_disk(host.find_disk(host.SITE)))
    return site


def proxy_env(site: Site) -> dict[str, str]:
    """Programs disagree on the case of these names, so there are both."""
    if not site["proxy"]:
        return {}
    direct = ",".join(filter(None, ["localhost", "127.0.0.1", site["no_proxy"]]))
    lower = {"http_proxy": site["proxy"], "https_proxy": site["proxy"], "no_proxy": direct}
    return lower | {name.upper(): value for name, value in lower.items()}


def job_env(site: Site) -> dict[str, str]:
    # Node and Python's requests bring their own roots and ignore the system's.
    trust = {"NODE_EXTRA_CA_CERTS": str(CA_FILE), "REQUESTS_CA_BUNDLE": CA_BUNDLE, "SSL_CERT_FILE": CA_BUNDLE}
    return proxy_env(site) | (trust if site["ca_certificates"] else {}) | site["env"]


def configure_network(site: Site) -> None:
    resolv = Path("/etc/resolv.conf")
    resolv.unlink(missing_ok=True)
    resolv.write_text("".join(f"nameserver {server}\n" for server in site["dns"]))
    if CA_FILE.exists() and CA_FILE.read_text() != site["ca_certificates"]:
        CA_FILE.unlink()
        subprocess.run(["update-ca-certificates", "--fresh"], check=True, stdout=subprocess.DEVNULL)
    if site["ca_certificates"] and not CA_FILE.exists():
        # update-ca-certificates takes seconds of every boot. The file keeps these in the bundle when it next runs.
        CA_FILE.write_text(site["ca_certificates"])
        with Path(CA_BUNDLE).open("a") as bundle:
            bundle.write(site["ca_certificates"])


def configure_docker(site: Site, home: Path) -> None:
    """The daemon pulls through the mirror and the proxy, and the client hands the proxy on to containers."""
    proxy = proxy_env(site)
    Path("/run/narc-docker.env").write_text("".join(f"{name}={value}\n" for name, value in proxy.items()))
    if site["docker_mirror"]:
        _merge(Path("/etc/docker/daemon.json"), {"registry-mirrors": [site["docker_mirror"]]})
    if proxy:
        default = {"httpProxy": site["proxy"], "httpsProxy": site["proxy"], "noProxy": proxy["no_proxy"]}
        _merge(home / ".docker/config.json", {"proxies": {"default": default}})


def _merge(file: Path, settings: dict[str, Any]) -> None:
    file.write_text(json.dumps(json.loads(file.read_text()) | settings))
