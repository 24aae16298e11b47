"""Finds the service's replicas, and asks them how things stand."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from yarl import URL

from narc.errors import NarcError
from narc.http import Api, ApiError, Route
from narc.operator.session import SERVICE, Session, nomad_remedy

if TYPE_CHECKING:  # loading the service would take most of the time of `narc status`
    from narc.service.report import Report

_PATIENCE = 3


@dataclass(frozen=True, slots=True)
class Status:
    url: str
    report: "Report"

    @property
    def leads(self) -> bool:
        return self.report["role"] == "leader"

    @property
    def faults(self) -> dict[str, str]:
        """By scale set, what keeps it from launching runners."""
        # Only a launch can show that failures are over, so they count only while one is wanted.
        failing = (each for each in self.report["scalesets"] if each["cause"] == "backing_off" and each["wanted"])
        return {f"{each['target']} {each['name']}": str(each["why"]) for each in failing} | self.report["troubles"]

    @property
    def healthy(self) -> bool:
        return self.leads and not self.faults


def read_url(text: str) -> URL:
    """A replica's address as people type it: with or without the scheme, or the path of one of its pages."""
    try:
        url = URL(text.strip() if "://" in text else f"http://{text.strip()}")
        if url.scheme in ("http", "https") and url.host and not url.user:
            return url.with_path(url.path.rstrip("/").removesuffix("/status"))
    except ValueError:
        pass
    raise NarcError("--url must be an address such as http://10.0.0.5:9090, with no user name")


async def discover(session: Session) -> list[URL]:
    found = await session.nomad.call("find the service", "GET", f"service/{SERVICE}", absent=[404], timeout=_PATIENCE)
    return [URL.build(scheme="http", host=each["Address"], port=each["Port"]) for each in found or []]


async def find(session: Session, listen: tuple[str, int]) -> Status:
    """Ask the replicas that Nomad knows of, or else the one that this machine would run."""
    try:
        urls = await discover(session)
        lookup = f"Nomad has no service {SERVICE} in the namespace {session.nomad.namespace}; `narc deploy` starts it."
    except ApiError as error:
        urls, lookup = [], f"{error}. {nomad_remedy(error)}"
    host = {"": "127.0.0.1", "0.0.0.0": "127.0.0.1", "::": "::1"}.get(listen[0], listen[0])
    try:
        return await ask(session, urls or [URL.build(scheme="http", host=host, port=listen[1])])
    except NarcError as error:
        if urls:
            lookup = "Nomad lists these replicas. `narc doctor` says whether they run."
        raise NarcError(f"{error}\n{lookup}\nIf the service is at another address, give --url.") from None


async def ask(session: Session, urls: Sequence[URL]) -> Status:
    """The leader's status as soon as it answers, or else a standby's."""
    asking = [asyncio.create_task(_ask(session, url)) for url in urls]
    standbys, failures = [], []
    try:
        for answer in asyncio.as_completed(asking):
            status = await answer
            if isinstance(status, ApiError):
                failures.append(f"\n  {status}")
            elif status.leads:
                return status
            else:
                standbys.append(status)
    finally:
        for task in asking:
            task.cancel()
    if standbys:
        return standbys[0]
    raise NarcError(f"No replica of narc answers.{''.join(sorted(failures))}")


async def _ask(session: Session, url: URL) -> Status | ApiError:
    api = Api(str(url), session.transport, at_once=1)
    api.route = Route(use_proxy=False)
    try:
        report = await api.call("status", "GET", url / "status", {}, timeout=_PATIENCE)
    except ApiError as error:
        return error
    if not isinstance(report, dict) or not {"role", "troubles", "scalesets"} <= report.keys():
        return ApiError(f"{url}: what answers there is not narc")
    return Status(str(url), report)  # type: ignore[arg-type]
