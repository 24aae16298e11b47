"""GitHub and Gitea behind one protocol."""

from narc.config import Target
from narc.forges.gitea.forge import Gitea
from narc.forges.github.forge import GitHub
from narc.forges.protocol import Forge, Queue
from narc.http import Observer, Transport

__all__ = ["Forge", "Queue", "open_forge"]


def open_forge(target: Target, transport: Transport, observe: Observer | None = None) -> Forge:
    return GitHub(target, transport, observe) if target.forge == "github" else Gitea(target, transport, observe)
