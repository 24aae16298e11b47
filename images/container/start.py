"""A runner container's entry point: apply the site's settings as root, then run the runner as the user `runner`."""

import json
import os
import subprocess
import sys
from pathlib import Path

from narc.exits import Exit
from narc.guest import runner, site

SECRETS = Path("/secrets")


def main() -> int:
    if (SECRETS / "api.sock").exists():
        runner.say("Nomad's API socket is in reach of jobs; keep the volumes of the shipped Podman job")
        return Exit.GUEST_FAILED
    settings = json.loads(os.environ.get("NARC_SITE", "{}"))
    settings = {"proxy": "", "no_proxy": "", "ca_certificates": "", "env": {}} | settings
    if settings["ca_certificates"]:
        site.CA_FILE.write_text(settings["ca_certificates"].strip() + "\n")
        subprocess.run(["update-ca-certificates"], check=True, stdout=subprocess.DEVNULL)
    # Nomad's variables describe the cluster, and are none of a job's business.
    env = {name: value for name, value in os.environ.items() if not name.startswith(("NOMAD_", "NARC_"))}
    env |= {"HOME": "/home/runner", "USER": "runner"} | site.job_env(settings)
    file = SECRETS / "credential"
    return runner.run(*runner.parse_credential(file.read_text() if file.exists() else ""), env, user="runner")


if __name__ == "__main__":
    sys.exit(main())
