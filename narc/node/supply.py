"""Which template a job's runners get, and when its image is baked again."""

import time
from collections.abc import Mapping
from typing import Any

from narc.errors import NarcError
from narc.node.builder import Builder
from narc.node.cache import Cache, Entry, report
from narc.node.spec import Spec, digest

# Upkeep runs four times an hour. After an hour without it, runners do its work.
UPKEEP_LAPSES = 3600
RETRY_AFTER = 3600
# GitHub's API allows an address 60 calls an hour, and all nodes may share one address.
RELEASE_CHECKED_EVERY = 6 * 3600


def reason_to_bake(image: Mapping[str, Any] | None, *, key: str, oldest: float, latest_runner: str = "") -> str:
    """Why the best image that a node has will not do. Empty if it will."""
    if image is None:
        return "this node has no image yet"
    if image["recipe"] != key:
        return "the recipe has changed"
    if image.get("prebaked"):
        return ""
    if latest_runner and latest_runner != image["runner"]:
        return f"runner {latest_runner} is out"
    return "the image has grown old" if image["created"] < oldest else ""


class Supply:
    def __init__(self, cache: Cache, spec: Spec, builder: Builder) -> None:
        self.cache, self.spec, self.builder = cache, spec, builder
        self.key, self.job = spec.recipe.key(), digest(spec.job)
        self.shape_key = digest(spec.shape, spec.site, builder.fingerprint(), str(cache.root))
        self.built = False
        self.errors: list[NarcError] = []

    def for_runner(self) -> Entry:
        """The best template to be had. A runner that has one to fall back on leaves building to whoever else will."""
        kept_up = self.cache.note(f"upkeep-{self.job}", since=time.time() - UPKEEP_LAPSES) is not None
        images = self._images()
        if not (kept_up and images):
            self._bake(wait=not images)
        return self._template(wait=False, improve=not kept_up)

    def keep_up(self) -> None:
        """Bring the job's image and template up to date. What fails is raised once a fallback is safe."""
        note = f"upkeep-{self.job}"
        self.cache.write_note(note, self.cache.note(note) or [])
        self._bake(wait=True, latest_runner=self._latest_runner())
        template = self._template(wait=True, improve=True)
        image = self.cache.entry("image", template.info()["image"])
        base = self.cache.entry("base", self.spec.recipe.image_sha256)
        self.cache.write_note(note, [template.id, image.id, *([] if image.info().get("prebaked") else [base.id])])
        if self.errors:
            raise NarcError(f"runners keep the last good image, {image.name}: see above")

    def _images(self) -> list[Entry]:
        """Best first: this recipe's from new to old, then the last one that the job ran on."""
        images = self.cache.entries("image", self.key)[::-1]
        if name := self.cache.note(f"last-good-{self.job}"):
            last_good = self.cache.entry("image", name)
            images += [last_good] if last_good.exists() and last_good not in images else []
        return images

    def _bake(self, *, wait: bool, latest_runner: str = "") -> None:
        def reason() -> str:
            images = self._images()
            if images and self._is_unfit(images[0]):
                return "the last one has never passed its trial"
            best = images[0].info() if images else None
            oldest = time.time() - self.spec.max_age
            return reason_to_bake(best, key=self.key, oldest=oldest, latest_runner=latest_runner)

        if not reason():
            return
        try:
            retry_after = RETRY_AFTER if self._images() else 0
            with self.cache.workshop(f"image-{self.key}", wait=wait, retry_after=retry_after) as work:
                if why := reason():
                    report(f"Making an image: {why}")
                    facts = self.builder.image(self.cache, self.spec, work)
                    image = self.cache.entry("image", f"{self.key}-{time.time_ns() // 10**6}")
                    self.cache.publish(work, image, recipe=self.key, job=self.spec.job, **facts)
                    # The bake has just asked, so its answer is newer than the note's.
                    self.cache.write_note(f"latest-{self.key}", facts["runner"])
                    self.built = True
        except NarcError as error:
            if not self._images():
                raise
            self._carry_on(error)

    def _is_unfit(self, image: Entry) -> bool:
        info = image.info()
        retried = not info.get("prebaked") and info["created"] < time.time() - 1.5 * RETRY_AFTER
        return (
            retried and bool(self.cache.note(f"failed-{image.name}")) and not self.cache.entries("template", image.name)
        )

    def _template(self, *, wait: bool, improve: bool) -> Entry:
        templates = {image: self.cache.entry("template", f"{image.name}-{self.shape_key}") for image in self._images()}
        fallback = any(template.exists() for template in templates.values())
        for number, (image, template) in enumerate(templates.items(), 1):
            if not template.exists() and (improve or not fallback) and self.cache.claim(image):
                try:
                    self._make(image, template, wait=wait or not fallback, retry_after=RETRY_AFTER if fallback else 0)
                except NarcError as error:
                    self.cache.write_note(f"failed-{image.name}", True)
                    if number == len(templates):
                        raise
                    self._carry_on(error)
            if self.cache.claim(image, template):
                if self.cache.note(f"last-good-{self.job}") != image.name:
                    self.cache.write_note(f"last-good-{self.job}", image.name)
                return template
        raise NarcError("the image was collected just as it was needed; the next runner will make it again")

    def _make(self, image: Entry, template: Entry, *, wait: bool, retry_after: float) -> None:
        with self.cache.workshop(f"template-{template.name}", wait=wait, retry_after=retry_after) as work:
            if not template.exists():
                self.builder.template(image, self.spec, work)
                self.cache.publish(work, template, image=image.name, job=self.spec.job, **self.spec.shape._asdict())
                self.built = True

    def _latest_runner(self) -> str:
        """Empty if it does not matter or cannot be found out."""
        images = self.cache.entries("image", self.key)
        if self.spec.recipe.runner_version != "latest" or not images or images[-1].info().get("prebaked"):
            return ""
        latest = self.cache.note(f"latest-{self.key}", since=time.time() - RELEASE_CHECKED_EVERY)
        if not latest:
            try:
                self.cache.write_note(f"latest-{self.key}", latest := self.builder.latest_runner(self.spec))
            except NarcError as error:
                report(f"Cannot tell whether a new runner is out: {error}")
        return str(latest or "")

    def _carry_on(self, error: NarcError) -> None:
        self.errors.append(error)
        report(f"Carrying on with an earlier image: {error}")
