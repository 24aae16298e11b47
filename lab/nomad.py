"""A real Nomad cluster with ACLs: one server and any number of clients."""

import contextlib
import json
import signal
import subprocess
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any
from urllib.parse import quote

import httpx
import psutil

from lab.process import Daemon, free_port, scratch, wait_for
from lab.programs import IS_ROOT, program
from narc.policies import runner_policy, service_policy

NAMESPACE = "narc"
# Left alone, an agent calls on cloud metadata addresses, Consul, Docker and HashiCorp's update service.
QUIET = """
disable_update_check = true
consul {
  auto_advertise   = false
  server_auto_join = false
  client_auto_join = false
}
client {
  options = {
    "fingerprint.denylist" = "env_aws,env_gce,env_azure,env_digitalocean,consul,vault"
    "driver.denylist"      = "docker,java"
  }
}
"""


class Nomad:
    """The cluster as its operator sees it, with a management token."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.clients: dict[str, Daemon] = {}
        self.port, self.rpc_port = free_port(), free_port()
        self.address = f"http://127.0.0.1:{self.port}"
        self.http = httpx.Client(base_url=f"{self.address}/v1", timeout=30, trust_env=False)
        self.token = ""

    def start(self, config: str = "") -> None:
        server = "server {\n enabled = true\n bootstrap_expect = 1\n}\n"
        self.server = self._agent("server", self.port, self.rpc_port, server + config)
        self.wait_ready()
        self.token = self.call("POST", "/acl/bootstrap")["SecretID"]
        self.http.headers["X-Nomad-Token"] = self.token

    def wait_ready(self) -> None:
        def has_keyring() -> bool:
            with contextlib.suppress(httpx.TransportError):
                keys = self.http.get(f"{self.address}/.well-known/jwks.json")
                return keys.is_success and bool(keys.json()["keys"])
            return False

        # A client that registers before the keyring exists tries again only 15 to 30 s later.
        wait_for(has_keyring, "the Nomad server")

    def add_client(self, name: str = "node1", config: str = "", *, cpu: int = 400_000, memory: int = 400_000) -> Daemon:
        """Start a client with more HCL in `config`. By default it claims room for hundreds of runners."""
        client = f"""
            client {{
              enabled                  = true
              servers                  = ["127.0.0.1:{self.rpc_port}"]
              network_interface        = "lo"
              cpu_total_compute        = {cpu}
              memory_total_mb          = {memory}
              disk_free_mb             = 4000000
              disk_total_mb            = 4000000
              gc_disk_usage_threshold  = 99
              gc_inode_usage_threshold = 99
              gc_max_allocs            = 500
            }}
            plugin "raw_exec" {{
              config {{ enabled = true }}
            }}
        """
        self.clients[name] = self._agent(name, free_port(), free_port(), client, config)
        wait_for(lambda: self.node(name).get("Status") == "ready", f"Nomad client {name}")
        return self.clients[name]

    def node(self, name: str) -> dict[str, Any]:
        return next((node for node in self.call("GET", "/nodes") if node["Name"] == name), {})

    def _agent(self, name: str, http: int, rpc: int, *configs: str) -> Daemon:
        home = self.folder / name
        (home / "etc").mkdir(parents=True)
        serf = free_port()
        common = f"""
            name      = "{name}"
            data_dir  = "{home}"
            bind_addr = "127.0.0.1"
            ports     = {{ http = {http}, rpc = {rpc}, serf = {serf} }}
            advertise = {{ http = "127.0.0.1", rpc = "127.0.0.1", serf = "127.0.0.1" }}
            acl {{ enabled = true }}
        """
        for number, config in enumerate([QUIET + common, *configs]):
            (home / f"etc/{number}.hcl").write_text(config)
        return Daemon([program("nomad"), "agent", "-config", home / "etc"], home / "agent.log")

    def call(self, method: str, path: str, body: object = None, **params: str) -> Any:
        reply = self.http.request(method, path, json=body, params={"namespace": NAMESPACE} | params)
        if reply.is_error:
            raise RuntimeError(f"{method} {path}: {reply.status_code} {reply.text}")
        return reply.json() if reply.content else None

    def env(self, token: str | None = None) -> dict[str, str]:
        return {"NOMAD_ADDR": self.address, "NOMAD_TOKEN": token or self.token}

    def register(self, hcl: str, variables: Mapping[str, object] | None = None) -> str:
        """Register a job in narc's namespace, with the shipped runner policy if it is parameterized."""
        values = "".join(f"{name} = {json.dumps(value)}\n" for name, value in (variables or {}).items())
        job = self.call("POST", "/jobs/parse", {"JobHCL": hcl, "Variables": values, "Canonicalize": True})
        self.call("POST", f"/namespace/{NAMESPACE}", {"Name": NAMESPACE})
        self.call("POST", "/jobs", {"Job": job | {"Namespace": NAMESPACE}})
        name: str = job["ID"]
        if job["ParameterizedJob"]:
            attached = {"Namespace": NAMESPACE, "JobID": name}
            policy = {"Name": name, "Rules": runner_policy(NAMESPACE, name), "JobACL": attached}
            self.call("POST", f"/acl/policy/{name}", policy)
        return name

    def service_token(self, *jobs: str) -> str:
        """A token with the shipped service policy for these runner jobs, and nothing else."""
        name = f"narc-{len(self.call('GET', '/acl/policies'))}"
        self.call("POST", f"/acl/policy/{name}", {"Name": name, "Rules": service_policy(NAMESPACE, jobs)})
        return str(self.call("POST", "/acl/token", {"Type": "client", "Policies": [name]})["SecretID"])

    def dispatch(self, job: str, runner: str, credential: str, forge: str = "github") -> str:
        """Launch a runner by hand, as the service would. Returns the child job's id."""
        self.call("PUT", f"/var/nomad/jobs/{job}/{runner}", {"Items": {"jitconfig": credential, "forge": forge}})
        meta = {"runner_name": runner, "narc_target": "by-hand", "narc_scaleset": "by-hand"}
        reply = self.call("POST", f"/job/{job}/dispatch", {"Meta": meta, "IdPrefixTemplate": runner})
        return str(reply["DispatchedJobID"])

    def allocations(self, job: str) -> list[dict[str, Any]]:
        return list(self.call("GET", f"/job/{quote(job, safe='')}/allocations"))

    def logs(self, allocation: str, task: str, stream: str = "stdout") -> str:
        params = {"namespace": NAMESPACE, "task": task, "type": stream, "plain": "true"}
        return self.http.get(f"/client/fs/logs/{allocation}", params=params).text

    def close(self) -> None:
        """End the agents and their tasks, which are made to outlive them."""
        with contextlib.suppress(httpx.TransportError, RuntimeError, TimeoutError):
            self._stop_jobs()
        # The executors of a restarted agent are not its children, but have this cluster's folder in their arguments.
        nomad = str(program("nomad"))
        for process in psutil.process_iter(["cmdline"]):
            command = process.info["cmdline"] or []
            if command[:1] == [nomad] and any(f"{self.folder}/" in word for word in command):
                _kill_tree(process)
        for agent in [*self.clients.values(), self.server]:
            agent.stop(signal.SIGKILL)
        if IS_ROOT:
            for mount in reversed(Path("/proc/thread-self/mounts").read_text().splitlines()):
                if (point := mount.split()[1]).startswith(f"{self.folder}/"):
                    subprocess.run(["umount", "--lazy", point], check=False)

    def _stop_jobs(self) -> None:
        def running() -> list[dict[str, Any]]:
            return list(self.call("GET", "/allocations", namespace="*", filter='ClientStatus == "running"'))

        for job, namespace in {(allocation["JobID"], allocation["Namespace"]) for allocation in running()}:
            self.call("DELETE", f"/job/{quote(job, safe='')}", namespace=namespace)
        wait_for(lambda: not running(), "tasks to stop", timeout=15)


def _kill_tree(root: psutil.Process) -> None:
    with contextlib.suppress(psutil.NoSuchProcess):
        for process in [root, *root.children(recursive=True)]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()


@contextlib.contextmanager
def cluster(server_config: str = "") -> Iterator[Nomad]:
    """A running server with no namespace, job or client yet."""
    with scratch() as folder, contextlib.closing(Nomad(folder)) as nomad:
        nomad.start(server_config)
        yield nomad
