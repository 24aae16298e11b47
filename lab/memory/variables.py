"""Nomad's Variables and their locks."""

import time

from lab.wire import Request, Response, Route, reply


class Variables:
    def __init__(self) -> None:
        self.items: dict[str, dict[str, str]] = {}
        self._locks: dict[str, tuple[str, float]] = {}  # the lock's id, and when it was last renewed
        self.routes: dict[str, Route] = {
            "GET /v1/vars": self._list,
            "GET /v1/var/(.+)": self._read,
            "PUT /v1/var/(.+)": self._write,
            "DELETE /v1/var/(.+)": self._delete,
        }

    def holder(self, path: str) -> str | None:
        """A lock lapses after twice its 10 s TTL, and is free after its 1 s delay."""
        id, renewed = self._locks.get(path, ("", 0))
        return id if time.time() < renewed + 21 else None

    def restart_timers(self) -> None:
        self._locks = {path: (id, time.time()) for path, (id, _) in self._locks.items()}

    def _list(self, request: Request) -> Response:
        return reply([{"Path": path} for path in sorted(self.items) if path.startswith(request.url.query["prefix"])])

    def _read(self, request: Request, path: str) -> Response:
        if path.startswith("nomad/"):
            return Response(403, body=b"Permission denied")
        return reply({"Path": path, "Items": self.items[path]}) if path in self.items else Response(404)

    def _write(self, request: Request, path: str) -> Response:
        body = request.json()
        if verb := next((key for key in request.url.query if key.startswith("lock-")), None):
            return reply({}, 200 if self._lock(verb, path, body["Lock"]["ID"]) else 409)
        self.items[path] = body["Items"]
        return reply(body)

    def _lock(self, verb: str, path: str, id: str) -> bool:
        holder = self.holder(path)
        if holder != id and (holder or verb != "lock-acquire"):
            return False
        if verb == "lock-renew" and time.time() > self._locks[path][1] + 20:
            return False
        self._locks[path] = id, 0 if verb == "lock-release" else time.time()
        return True

    def _delete(self, request: Request, path: str) -> Response:
        self.items.pop(path, None)
        return Response(204)
