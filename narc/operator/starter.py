"""The files that `narc init` writes."""

import json
from dataclasses import dataclass

from narc.policies import runner_policy, service_policy
from narc.shipped import shipped

SCALE_SET = "nomad-linux"
TOKEN_FILE = "secrets/token"

_CONFIG = """\
# narc's configuration. Paths start from this file's folder. After a change, run `narc deploy`.

# listen = ":9090"  # /healthz, /metrics and /status under `narc run`; the Nomad job gets its port from Nomad

[nomad]
namespace = {namespace}  # for narc alone: the service may stop any job in it

[[target]]
url = {url}
forge = "{forge}"
# ca_file = "ca.pem"  # if a private CA signed the forge's certificate

[target.auth]
token_file = "{token_file}"
{app}
# A workflow picks this with `runs-on: {scale_set}`. Repeat the table for each kind of runner.
[[target.scaleset]]
name = "{scale_set}"
job = "{job}"  # the `name` in a file under runners/, or a runner job of your own
max = 10  # runners at once
warm = 0  # idle runners kept ready
# labels = ["{scale_set}"]
# max_duration = "6h15m"  # a job that runs longer is stopped
# idle_timeout = "5m"  # a surplus idle runner is retired after this
# start_timeout = "4m"  # a runner that is not online by then is replaced

# [[target.scaleset.schedule]]  # other warm and max at certain hours
# cron = "* 8-18 * * MON-FRI"
# timezone = "Europe/Berlin"
# warm = 2
"""
_APP = """\
# Or, in its place, a GitHub App:
# app_client_id = "Iv23..."
# private_key_file = "secrets/app.pem"
"""
_SERVICE = """\
# Variables of jobs/narc.nomad.hcl, the service.
namespace = {namespace}

# replicas     = 2
# node_pool    = "default"
# host_network = "default" # /status and /metrics ask for no password, so name a private one
# env          = {{ https_proxy = "http://proxy.example.org:3128" }}
"""
_RUNNER = """\
# One shape of runner: variables of jobs/narc-runner-{kind}.nomad.hcl, which describes them all.
# For another shape, copy this file within its folder, change the name, and give that name as a scale set's `job`.
name      = "{job}"
namespace = {namespace}

{image}

cpus   = 2
memory = 4096 # MB

# labels    = ["large"] # run only on nodes installed with these --labels, or with none
# node_pool = "default"
"""


@dataclass(frozen=True, slots=True, kw_only=True)
class Choices:
    url: str
    forge: str
    namespace: str
    kind: str  # of runner
    image: str
    checksum: str = ""

    @property
    def job(self) -> str:
        return f"narc-runner-{self.kind}"

    @property
    def shape_file(self) -> str:
        return f"runners/{self.kind}/{self.job}.vars.hcl"


def configuration(choices: Choices) -> str:
    return _CONFIG.format(
        namespace=_quoted(choices.namespace),
        url=_quoted(choices.url),
        forge=choices.forge,
        token_file=TOKEN_FILE,
        app=_APP if choices.forge == "github" else "",
        scale_set=SCALE_SET,
        job=choices.job,
    )


def deployment_files(choices: Choices) -> dict[str, str]:
    """By path."""
    namespace, url = _quoted(choices.namespace), _quoted(choices.image).replace("${", "$${").replace("%{", "%%{")
    image = f'image_url    = {url}\nimage_sha256 = "{choices.checksum}"' if choices.kind == "qemu" else f"image = {url}"
    return {
        "narc.vars.hcl": _SERVICE.format(namespace=namespace),
        choices.shape_file: _RUNNER.format(kind=choices.kind, job=choices.job, namespace=namespace, image=image),
        **{f"jobs/{file.name}": file.read_text() for file in sorted(shipped("jobs").glob("*.nomad.hcl"))},
        "acl/service.hcl": service_policy(choices.namespace, [choices.job]),
        "acl/runner.hcl": runner_policy(choices.namespace, choices.job),
        "secrets/.gitignore": "*\n",
    }


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
