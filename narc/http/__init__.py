"""Calls to Nomad and the forges: deadlines, bounds, and errors that hold no secret."""

from narc.http.api import Api, Observer
from narc.http.link import Link
from narc.http.wire import ApiError, Call, Reply, Route, Transport

__all__ = ["Api", "ApiError", "Call", "Link", "Observer", "Reply", "Route", "Transport"]
