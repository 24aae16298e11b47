"""Names that say whose a runner is.

Variables and registrations carry nothing but a name, so the name is the proof of ownership. These forms are stored in
Nomad and at the forge: changing them would orphan what earlier releases made.
"""

import hashlib
import re


def scale_set_key(target: str, name: str) -> str:
    """What identifies a scale set, however its URL and name are spelled."""
    return _digest(f"{target.rstrip('/')}\n{name}".lower())[:16]


def runner_prefix(deployment: str, target: str, name: str) -> str:
    """How the names of a scale set's runners begin. Two deployments that serve one forge get different prefixes."""
    slug = re.sub("[^a-z0-9]+", "-", name.lower())[:24].strip("-") or "narc"
    return f"{slug}-{_digest(deployment + scale_set_key(target, name))[:8]}-"


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()
