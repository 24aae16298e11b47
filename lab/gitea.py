"""A real, throw-away Gitea with Actions."""

import base64
import contextlib
import itertools
import json
import signal
import subprocess
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import httpx
import yaml

from lab.gitea_runner import Client, Json
from lab.namespace import ADDRESS
from lab.process import Daemon, free_port, scratch, wait_for
from lab.programs import program

ADMIN, PASSWORD = "lab", "throwaway-password-1"
RUN_SIZE = 50
CONFIG = """
I_AM_BEING_UNSAFE_RUNNING_AS_ROOT = true
[server]
HTTP_ADDR = {host}
HTTP_PORT = {port}
ROOT_URL = {url}/
LOCAL_ROOT_URL = {url}/
USE_SUB_URL_PATH = {under_path}
DISABLE_SSH = true
OFFLINE_MODE = true
[database]
DB_TYPE = sqlite3
SQLITE_JOURNAL_MODE = WAL
SQLITE_TIMEOUT = 20000
[security]
INSTALL_LOCK = true
PASSWORD_HASH_ALGO = pbkdf2_v1
[log]
LEVEL = Warn
[cron.update_checker]
ENABLED = false
[actions]
ENABLED = true
"""


class Gitea:
    """Gitea as its administrator sees it. A repo is "owner/name"; a scope is a repo, an org, or "" for the instance."""

    def __init__(self, folder: Path, sub_path: str, config: str) -> None:
        self.folder, self.port = folder, free_port()
        self.url = f"http://{ADDRESS}:{self.port}/{sub_path.strip('/')}".rstrip("/")
        self.http = httpx.Client(base_url=f"{self.url}/api/v1", timeout=60, trust_env=False)
        self._numbers = itertools.count(1)
        (folder / "custom/conf").mkdir(parents=True)
        settings = CONFIG.format(host=ADDRESS, port=self.port, url=self.url, under_path=bool(sub_path))
        (folder / "custom/conf/app.ini").write_text(settings + config)
        command: list[str | Path] = [program("gitea"), "--work-path", folder]
        env = {"HOME": str(folder), "PATH": f"{program('gitea').parent}:/usr/bin:/bin"}
        account = ["--username", ADMIN, "--password", PASSWORD, "--email", "lab@example.invalid"]
        for step in ["migrate"], ["admin", "user", "create", "--admin", "--must-change-password=false", *account]:
            subprocess.run([*command, *step], env=env, check=True, capture_output=True)
        self.daemon = Daemon([*command, "web"], folder / "gitea.log", env)
        self.token = ""

    def wait_ready(self) -> None:
        def healthy() -> bool:
            with contextlib.suppress(httpx.TransportError):
                return self.http.get(f"{self.url}/api/healthz").is_success
            return False

        wait_for(healthy, "Gitea")

    def kill(self) -> None:
        self.daemon.stop(signal.SIGKILL)

    def start(self) -> None:
        """Come back after `kill`, on the same port and with the same data."""
        self.daemon.start()
        self.wait_ready()

    def call(self, method: str, path: str, body: object = None, **params: Any) -> Any:
        reply = self.http.request(method, path, json=body, params=params)
        if reply.is_error:
            raise RuntimeError(f"{method} {path}: {reply.status_code} {reply.text}")
        return reply.json() if reply.content else None

    def add_user(self, name: str) -> str:
        account = {"username": name, "password": PASSWORD, "email": f"{name}@example.invalid"}
        self.call("POST", "/admin/users", account | {"must_change_password": False})
        return name

    def add_token(self, user: str = ADMIN, scopes: Sequence[str] = ("all",)) -> str:
        body = {"name": f"token-{next(self._numbers)}", "scopes": list(scopes)}
        reply = self.http.post(f"/users/{user}/tokens", json=body, auth=(user, PASSWORD))
        return str(reply.raise_for_status().json()["sha1"])

    def add_org(self, name: str, owner: str = ADMIN) -> str:
        self.call("POST", f"/admin/users/{owner}/orgs", {"username": name})
        return name

    def add_repo(self, repo: str) -> str:
        """Its owner, a user or an org, is made as an org if there is none."""
        owner, name = repo.split("/")
        if self.http.get(f"/users/{owner}").status_code == 404:
            self.add_org(owner)
        self.call("POST", f"/admin/users/{owner}/repos", {"name": name, "auto_init": True, "default_branch": "main"})
        return repo

    def push(self, repo: str, workflow: str, text: str, message: str = "Set a workflow") -> None:
        """Commit a workflow file, such as "ci.yml". Every `on: push` workflow of the repo then runs anew."""
        path = f"/repos/{repo}/contents/.gitea/workflows/{workflow}"
        change, old = {"content": base64.b64encode(text.encode()).decode(), "message": message}, self.http.get(path)
        self.call(
            "PUT" if old.is_success else "POST", path, change | ({"sha": old.json()["sha"]} if old.is_success else {})
        )

    def dispatch(self, repo: str, workflow: str) -> list[Json]:
        """Run a workflow, which cancels its earlier run. Returns the new jobs."""
        self.call("POST", f"/repos/{repo}/actions/workflows/{workflow}/dispatches", {"ref": "main"})
        runs = self.call("GET", f"/repos/{repo}/actions/runs", page=1, limit=50)["workflow_runs"]
        run = max(run["id"] for run in runs if run["path"].startswith(f"{workflow}@"))
        return list(self.call("GET", f"/repos/{repo}/actions/runs/{run}/jobs")["jobs"])

    def queue(self, repo: str, labels: str | Sequence[str], script: str = "true", count: int = 1) -> list[Json]:
        """Queue `count` jobs, and disturb no others. Each 50 are one run, as Gitea is very slow with larger ones."""
        if count > RUN_SIZE:
            sizes = [min(RUN_SIZE, count - done) for done in range(0, count, RUN_SIZE)]
            return [job for size in sizes for job in self.queue(repo, labels, script, size)]
        job: Json = {"runs-on": labels if isinstance(labels, str) else list(labels), "steps": [{"run": script}]}
        if count > 1:
            job["strategy"] = {"fail-fast": False, "matrix": {"n": list(range(count))}}
        workflow = f"queued-{next(self._numbers)}.yml"
        self.push(repo, workflow, yaml.safe_dump({"on": "workflow_dispatch", "jobs": {"test": job}}), "[skip ci]")
        return self.dispatch(repo, workflow)

    def cancel(self, job: Json) -> None:
        """Cancel the job's whole run, with the button on its page: the REST API has no call for it."""
        with httpx.Client(trust_env=False, timeout=60) as browser:
            browser.post(f"{self.url}/user/login", data={"user_name": ADMIN, "password": PASSWORD})
            browser.get(job["html_url"])
            run = job["html_url"].rpartition("/jobs/")[0]
            browser.post(
                f"{run}/cancel", headers={"x-csrf-token": browser.cookies.get("_csrf") or ""}
            ).raise_for_status()

    def jobs(self, scope: str = "", *statuses: str) -> list[Json]:
        """All jobs, or those that are "queued", "in_progress", "completed" and so on."""
        return list(self.call("GET", f"{_path(scope)}/actions/jobs", status=list(statuses))["jobs"])

    def job(self, job: Json) -> Json:
        """The job as it is now. A finished one has a `conclusion`."""
        return dict(self.call("GET", job["url"]))

    def log(self, job: Json) -> str:
        return self.http.get(f"{job['url']}/logs").raise_for_status().text

    def runners(self, scope: str = "") -> list[Json]:
        return list(self.call("GET", f"{_path(scope)}/actions/runners")["runners"])

    def remove_runner(self, number: int) -> None:
        self.call("DELETE", f"/admin/actions/runners/{number}")

    def mint(self, scope: str, name: str, labels: Sequence[str]) -> str:
        """Register an ephemeral runner with no autoscaler. Returns the text of its `.runner` file."""
        token = self.call("POST", f"{_path(scope)}/actions/runners/registration-token")["token"]
        client = Client({"address": self.url}, proxies={})
        runner = client.call("Register", name=name, token=token, labels=list(labels), ephemeral=True)["runner"]
        file = {"id": int(runner["id"]), "address": self.url, "labels": [f"{label}:host" for label in labels]}
        return json.dumps({key: runner[key] for key in ("uuid", "name", "token", "ephemeral")} | file)


def _path(scope: str) -> str:
    return f"/repos/{scope}" if "/" in scope else f"/orgs/{scope}" if scope else "/admin"


def play(runner_file: str) -> Client:
    """Be the runner of this `.runner` text: `declare()`, `task = fetch()`, `update(task, "success")`."""
    return Client(json.loads(runner_file), proxies={})


@contextlib.contextmanager
def served(sub_path: str = "", config: str = "") -> Iterator[Gitea]:
    """A running Gitea with only its administrator. `config` is more of app.ini, starting inside [actions]."""
    with scratch() as folder:
        gitea = Gitea(folder, sub_path, config)
        try:
            gitea.wait_ready()
            gitea.token = gitea.add_token()
            gitea.http.headers["Authorization"] = f"token {gitea.token}"
            yield gitea
        finally:
            gitea.kill()
            gitea.http.close()
