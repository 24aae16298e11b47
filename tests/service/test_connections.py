"""Mutual TLS, private CAs, proxies, and credentials that change under a running service."""

import ssl

import pytest
import trustme

from lab import github as simulator
from lab.namespace import ADDRESS
from lab.process import wait_for
from lab.proxy import tunnelling
from lab.service import running, scale_set, target


@pytest.fixture
def ca(tmp_path):
    ca = trustme.CA()
    ca.cert_pem.write_to_path(tmp_path / "ca.pem")
    return ca


def test_mutual_tls_with_a_rotated_certificate_and_token(nomad, github, job, ca, tmp_path):
    agent = ca.issue_cert("client.global.nomad")
    agent.cert_chain_pems[0].write_to_path(tmp_path / "agent.pem")
    agent.private_key_pem.write_to_path(tmp_path / "agent.key")
    tls = f"""tls {{
        http = true
        verify_https_client = true
        ca_file = "{tmp_path}/ca.pem"
        cert_file = "{tmp_path}/agent.pem"
        key_file = "{tmp_path}/agent.key"
    }}"""
    nomad.add_client("secure", tls)
    address = nomad.call("GET", f"/node/{nomad.node('secure')['ID']}")["HTTPAddr"]
    trustme.CA().issue_cert("cli").private_key_and_cert_chain_pem.write_to_path(tmp_path / "cli.pem")
    (tmp_path / "token").write_text("00000000-0000-0000-0000-000000000000")
    env = {
        "NOMAD_ADDR": f"https://{address}/",
        "NOMAD_TLS_SERVER_NAME": "client.global.nomad",
        "NOMAD_CACERT": f"{tmp_path}/ca.pem",
        "NOMAD_CLIENT_CERT": f"{tmp_path}/cli.pem",
        "NOMAD_CLIENT_KEY": f"{tmp_path}/cli.pem",
        "NOMAD_TOKEN_FILE": f"{tmp_path}/token",
    }
    with running(nomad, target(github, "acme", scale_set("linux", job)), env=env, wait=False) as narc:
        (entry,) = wait_for(lambda: narc.log("out of touch"), "the stranger's certificate to be refused")
        assert "HTTP" not in entry["error"]
        ca.issue_cert("cli").private_key_and_cert_chain_pem.write_to_path(tmp_path / "cli.pem")
        wait_for(lambda: "HTTP 403" in narc.http.get("/healthz").text, "the unknown token to be refused")
        (tmp_path / "token").write_text(f"{nomad.service_token(job)}\n")
        ci = github.queue("acme", "linux")
        assert wait_for(lambda: ci.result, "the job") == "succeeded"


@pytest.mark.parametrize("trust", ["ca_file", "SSL_CERT_FILE", None])
def test_a_forge_behind_a_proxy_and_a_private_ca(nomad, job, ca, tmp_path, trust):
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    ca.issue_cert("forge.test").configure_cert(context)
    with (
        simulator.served(ssl=context) as github,
        tunnelling({"forge.test:443": (ADDRESS, github.server.port)}) as proxy,
    ):
        github.world.url = "https://forge.test"
        env = {"https_proxy": proxy.url, "HTTP_PROXY": proxy.url}
        env |= {trust: f"{tmp_path}/ca.pem"} if trust == "SSL_CERT_FILE" else {}
        more = {"ca_file": f"{tmp_path}/ca.pem"} if trust == "ca_file" else {}
        with running(nomad, target(github, "acme", scale_set("linux", job), **more), env=env, wait=bool(trust)) as narc:
            if not trust:
                wait_for(lambda: "certificate verify failed" in str(narc.status().get("troubles")), "the refusal")
        assert set(proxy.asked) == {"forge.test:443"}
        assert bool(github.scale_sets()) == bool(trust)
