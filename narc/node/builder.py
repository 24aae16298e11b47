"""The slow work behind `narc.node.supply`. It is imported late, so that a prepared node loads none of it."""

from pathlib import Path
from typing import Any

from narc.node import machine
from narc.node.cache import Cache, Entry
from narc.node.spec import Spec


class Builder:
    def fingerprint(self) -> list[object]:
        return machine.fingerprint()

    def image(self, cache: Cache, spec: Spec, work: Path) -> dict[str, Any]:
        from narc.node.bake import make_image

        return make_image(cache, spec, work)

    def template(self, image: Entry, spec: Spec, work: Path) -> None:
        from narc.node.template import make_template

        make_template(image, spec, work)

    def latest_runner(self, spec: Spec) -> str:
        from narc.guest.install import github_release
        from narc.node.download import through

        with through(spec.site):
            return github_release(mirror=spec.recipe.runner_mirror).version
