"""What the service does to the cluster: launch, stop and clear away runners."""

import tenacity

from narc.core.model import Child
from narc.core.names import scale_set_key
from narc.http import ApiError
from narc.nomad.client import Nomad, escape
from narc.nomad.mirror import Mirror
from narc.nomad.placement import why_unplaced

_repeatable = tenacity.retry(
    retry=tenacity.retry_if_exception(lambda error: isinstance(error, ApiError) and error.transient),
    stop=tenacity.stop_after_attempt(3),
    wait=tenacity.wait_fixed(0.5),
    reraise=True,
)


class Cluster:
    def __init__(self, nomad: Nomad, mirror: Mirror) -> None:
        self._nomad, self.mirror = nomad, mirror

    @_repeatable
    async def write_credential(self, job: str, runner: str, forge: str, credential: str) -> None:
        self.mirror.variables[runner] = job
        items = {"Items": {"jitconfig": credential, "forge": forge}}
        # The reply echoes the credential, so it goes no further.
        await self._nomad.call("write credential", "PUT", _variable(job, runner), items)

    async def delete_credential(self, job: str, runner: str) -> None:
        await self._nomad.call("delete credential", "DELETE", _variable(job, runner), absent=[404])
        self.mirror.variables.pop(runner, None)

    @_repeatable
    async def dispatch(self, job: str, runner: str, target: str, scale_set: str) -> str:
        meta = {"runner_name": runner, "narc_target": target, "narc_scaleset": scale_set}
        body, path = {"Meta": meta, "IdPrefixTemplate": runner}, f"job/{escape(job)}/dispatch"
        # The token makes a repeat harmless. Nomad reads it only from the query.
        reply = await self._nomad.call("dispatch", "POST", path, body, idempotency_token=runner)
        child: str = reply["DispatchedJobID"]
        self.mirror.expect(child, job, runner, scale_set_key(target, scale_set))
        return child

    async def stop(self, child: Child) -> None:
        """Scale a child to 0. Stopping its job would need the right to register jobs."""
        path = f"job/{escape(child.id)}"
        job = await self._nomad.call("read job", "GET", path, absent=[404])
        for group in job["TaskGroups"] if job and not job["Stop"] else []:
            if group["Count"]:
                await self._nomad.call(
                    "stop", "POST", f"{path}/scale", {"Count": 0, "Target": {"Group": group["Name"]}}
                )
        self.mirror.mark_stopped(child)

    async def why_unplaced(self, child: Child) -> str:
        return why_unplaced(await self._nomad.call("read evaluations", "GET", f"job/{escape(child.id)}/evaluations"))


def _variable(job: str, runner: str) -> str:
    return f"var/nomad/jobs/{escape(job)}/{escape(runner)}"
