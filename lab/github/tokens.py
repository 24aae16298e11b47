"""Keys, tokens and ids, repeatable under `random.seed`."""

import base64
import functools
import json
import random
import time
import uuid
from dataclasses import dataclass
from typing import Any, Literal

import jwt
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa

from lab.github.switches import Switches
from lab.wire import Request

# Keys from known primes protect nothing, but cost no time and are the same in every run.
_PRIMES = [(13 << 1020) + 1125, (14 << 1020) + 309, (15 << 1020) + 1627]

Kind = Literal["installation", "registration", "admin", "queue"]


def _key(p: int, q: int) -> rsa.RSAPrivateNumbers:
    d = pow(65537, -1, (p - 1) * (q - 1))
    return rsa.RSAPrivateNumbers(p, q, d, d % (p - 1), d % (q - 1), pow(q, -1, p), rsa.RSAPublicNumbers(65537, p * q))


RUNNER_KEY = _key(_PRIMES[2], _PRIMES[0])
APP_KEY = _key(_PRIMES[1], _PRIMES[0]).private_key(unsafe_skip_rsa_key_validation=True)
APP_PEM = APP_KEY.private_bytes(
    serialization.Encoding.PEM, serialization.PrivateFormat.TraditionalOpenSSL, serialization.NoEncryption()
).decode()


def new_id() -> str:
    return str(uuid.UUID(int=random.getrandbits(128), version=4))


def opaque_jwt(**claims: object) -> str:
    """A token that parses as a JWT. It is checked by looking it up, so its signature is noise."""
    parts = b'{"typ":"JWT","alg":"HS256"}', json.dumps(claims).encode(), random.randbytes(32)
    return ".".join(base64.urlsafe_b64encode(part).decode().rstrip("=") for part in parts)


@functools.lru_cache(maxsize=4096)
def app_claims(token: str) -> dict[str, Any]:
    """The claims of a JWT that the App signed, else none. Their times are left to the caller, who has the clock."""
    try:
        return dict(json.loads(jwt.PyJWS().decode(token, APP_KEY.public_key(), ["RS256"])))
    except jwt.InvalidTokenError:
        return {}


def presented(request: Request, scheme: str = "Bearer") -> str:
    given, _, token = request.headers.get("authorization", "").partition(" ")
    return token if given.lower() == scheme.lower() else ""


@dataclass(slots=True)
class Grant:
    kind: Kind
    subject: str  # an account, a scope, a service tenant or a session, by kind
    expires: float


class Tokens:
    def __init__(self, switches: Switches) -> None:
        self.switches = switches
        self.issued: dict[str, Grant] = {}

    def now(self) -> float:
        return time.time() + self.switches.clock_skew

    def issue(self, kind: Kind, subject: str) -> str:
        expires = int(self.now() + self.switches.token_lifetime)
        token = opaque_jwt(exp=expires) if kind in ("admin", "queue") else f"{kind}_{random.getrandbits(128):032x}"
        self.issued[token] = Grant(kind, subject, expires)
        return token

    def subject(self, token: str, kind: Kind) -> str | None:
        """Whom the token is for, if it is of this kind and still good."""
        grant = self.issued.get(token)
        return grant.subject if grant and grant.kind == kind and self.now() < grant.expires else None

    def expire(self, *kinds: Kind) -> None:
        for grant in self.issued.values():
            if grant.kind in kinds or not kinds:
                grant.expires = 0
