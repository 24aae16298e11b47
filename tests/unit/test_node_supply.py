"""The cache over days and weeks, with a builder that makes small files instead of running QEMU."""

import fcntl
import json
import os
import struct
from concurrent.futures import ThreadPoolExecutor

import pytest
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st

from narc.cli import main
from narc.errors import NarcError
from narc.node import spec
from narc.node.cache import DISK, Cache
from narc.node.collect import Item, collect, plan
from narc.node.supply import Supply

HOUR, DAY = 3600, 86400


class Node:
    def __init__(self, folder):
        self.folder, self.cache = folder, Cache(folder)
        self.cache.create()
        self.built, self.broken, self.during_bake = [], set(), None
        self.release, self.qemu, self.prebaked = "2.1.0", "7.2", False

    def fingerprint(self):
        return [self.qemu]

    def image(self, cache, spec, work):
        self.build("image", work)
        if self.during_bake:
            self.during_bake()
        return {"runner": self.release, "source": "cloud.img", "prebaked": self.prebaked}

    def template(self, image, spec, work):
        self.build("template", work)

    def latest_runner(self, spec):
        if "github" in self.broken:
            raise NarcError("GitHub is down")
        return self.release

    def build(self, kind, work):
        self.built.append(kind)
        (work / DISK).write_bytes(b"x" * 8192)
        if kind in self.broken:
            raise NarcError(f"the {kind} broke")

    def supply(self, memory=4096, job="ci", **recipe):
        image = {"image_url": "https://images.example/cloud.img", "image_sha256": "0" * 64}
        return Supply(self.cache, spec.parse(image | {"job": job, "memory": memory, "recipe": recipe}), self)

    def runner(self, **settings):
        return self.supply(**settings).for_runner()

    def upkeep(self, **settings):
        self.supply(**settings).keep_up()

    def work_done(self):
        done, self.built = self.built, []
        return done

    def wait(self, seconds):
        """Date everything back."""
        for file in [*self.cache.root.glob("*/*/info.json"), *self.cache.root.glob("note/*")]:
            then = file.stat().st_mtime - seconds
            if file.name == "info.json":
                info = json.loads(file.read_text())
                file.write_text(json.dumps(info | {"created": info["created"] - seconds}))
            os.utime(file, (then, then))

    def collect(self, unused_for=7 * DAY, budget=2**40):
        return [item.id.split("/")[0] for item in collect(self.cache, unused_for=unused_for, budget=budget)]


@pytest.fixture
def node(tmp_path):
    return Node(tmp_path)


@pytest.fixture
def prepared(node):
    node.upkeep()
    assert node.work_done() == ["image", "template"]
    return node


def test_twenty_runners_on_an_empty_node_build_once(node):
    with ThreadPoolExecutor(20) as pool:
        assert len(set(pool.map(lambda _: node.runner(), range(20)))) == 1
    assert node.work_done() == ["image", "template"]


def test_a_failed_first_bake_leaves_nothing_and_the_next_runner_tries_again(node):
    node.broken = {"image"}
    with pytest.raises(NarcError, match="the image broke"):
        node.runner()
    assert not list(node.cache.root.glob("[iw]*/*"))
    node.broken = set()
    assert node.runner().exists()


@pytest.mark.parametrize("change", [{"memory": 8192}, {"proxy": "http://proxy"}, {"env": {"A": "b"}}])
def test_another_shape_or_site_needs_a_template_but_no_bake(prepared, change):
    assert prepared.runner(**change) != prepared.runner()
    assert prepared.work_done() == ["template"]


def test_a_template_does_not_outlive_its_qemu(prepared):
    old, prepared.qemu = prepared.runner(), "8.2"
    assert prepared.runner() != old
    assert prepared.work_done() == ["template"]


def test_runners_keep_the_last_good_image_until_upkeep_has_the_new_recipe_ready(prepared):
    old, meanwhile = prepared.runner(), []
    assert prepared.runner(packages=["hello"]) == old
    prepared.during_bake = lambda: meanwhile.append(prepared.runner(packages=["hello"]))
    prepared.upkeep(packages=["hello"])
    assert meanwhile == [old]
    assert prepared.runner(packages=["hello"]) != old
    assert prepared.work_done() == ["image", "template"]


@pytest.mark.parametrize("broken", ["image", "template"])
def test_runners_keep_the_last_good_image_if_the_rebake_fails(prepared, broken):
    old, prepared.broken = prepared.runner(), {broken}
    for _ in range(2):
        with pytest.raises(NarcError, match="last good image"):
            prepared.upkeep(packages=["hello"])
    assert prepared.work_done().count(broken) == 1
    assert prepared.runner(packages=["hello"]) == old
    prepared.wait(2 * HOUR)
    prepared.broken = set()
    prepared.upkeep(packages=["hello"])
    assert prepared.runner(packages=["hello"]) != old


def test_an_image_that_keeps_failing_its_trial_is_baked_again(node):
    node.broken = {"template"}
    with pytest.raises(NarcError, match="the template broke"):
        node.upkeep()
    node.wait(2 * HOUR)
    node.broken = set()
    node.upkeep()
    assert node.work_done() == ["image", "template", "image", "template"]
    node.wait(2 * HOUR)
    node.upkeep()
    assert node.work_done() == []


def test_another_jobs_image_is_no_fallback(prepared):
    prepared.broken = {"image"}
    with pytest.raises(NarcError, match="the image broke"):
        prepared.runner(job="other", packages=["hello"])


def test_upkeep_rebakes_once_for_a_new_runner(prepared):
    prepared.release = "2.2.0"
    prepared.wait(7 * HOUR)
    prepared.upkeep()
    prepared.upkeep()
    assert prepared.work_done() == ["image", "template"]


def test_a_pinned_runner_is_not_replaced(node):
    node.upkeep(runner_version="2.1.0")
    node.release = "2.2.0"
    node.wait(DAY)
    node.upkeep(runner_version="2.1.0")
    assert node.work_done() == ["image", "template"]


def test_upkeep_rebakes_an_old_image_even_if_it_cannot_ask_github(prepared):
    prepared.wait(6 * DAY)
    prepared.upkeep()
    assert prepared.work_done() == []
    prepared.wait(2 * DAY)
    prepared.broken = {"github"}
    prepared.upkeep()
    assert prepared.work_done() == ["image", "template"]


def test_a_centrally_baked_image_is_never_baked_again(node):
    node.prebaked = True
    node.upkeep()
    node.release = "2.2.0"
    node.wait(99 * DAY)
    node.upkeep()
    assert node.work_done() == ["image", "template"]


@pytest.mark.parametrize(("wait", "change"), [(2 * HOUR, {"packages": ["hello"]}), (8 * DAY, {})])
def test_without_upkeep_one_runner_rebakes_and_the_others_do_not_wait(prepared, wait, change):
    old, meanwhile = prepared.runner(), []
    prepared.wait(wait)
    prepared.during_bake = lambda: meanwhile.append(prepared.runner(**change))
    assert prepared.runner(**change) != old
    assert meanwhile == [old]


def test_gc_removes_what_has_been_replaced_once_it_is_old(prepared):
    prepared.upkeep(packages=["hello"])
    prepared.wait(6 * DAY)
    assert prepared.collect() == []
    prepared.wait(2 * DAY)
    current = prepared.runner(packages=["hello"], max_age_days=30)
    assert prepared.collect() == ["template", "image"]
    assert current.exists()
    assert not list(prepared.cache.root.glob("work/*"))


def test_gc_spares_what_is_kept_up_just_claimed_or_open_whatever_the_budget(prepared):
    prepared.wait(HOUR / 2)
    assert prepared.collect(0, 0) == []
    prepared.wait(DAY)
    template = prepared.runner()
    assert prepared.collect(0, 0) == []
    prepared.wait(DAY)
    with template.disk.open() as disk:
        fcntl.fcntl(disk, fcntl.F_OFD_SETLK, struct.pack("hhqqi", fcntl.F_RDLCK, 0, 100, 1, 0))
        assert prepared.collect(0, 0) == []
    assert prepared.collect(0, 0) == ["template", "image"]


def test_gc_removes_a_dead_builders_work_but_not_a_live_ones(node):
    (dead := node.cache.root / "work/image-dead").mkdir()
    with node.cache.workshop("image-live") as live:
        node.collect()
        assert (dead.exists(), live.exists()) == (False, True)


def test_image_list_shows_the_cache(prepared):
    listing = CliRunner().invoke(main, ["image", "list", "--cache", prepared.folder]).output
    assert "cloud.img, runner 2.1.0" in listing
    assert "2 CPUs, 4096 MB, kvm" in listing
    assert "kept up" in listing


@st.composite
def caches(draw):
    def item(name, needs=""):
        return Item(name, draw(st.integers(1, 9)), draw(st.integers(0, 9)), draw(st.sampled_from(["", "", "x"])), needs)

    images = [item(f"image/{number}") for number in range(draw(st.integers(1, 4)))]
    needs = draw(st.lists(st.sampled_from([image.id for image in images]), max_size=5))
    return images + [item(f"template/{number}", image) for number, image in enumerate(needs)]


@given(caches(), st.integers(0, 10), st.integers(0, 60))
def test_a_plan_spares_what_is_held_breaks_no_template_and_meets_the_budget_if_it_can(items, unused_since, budget):
    doomed = plan(items, unused_since=unused_since, budget=budget)
    kept = {item.id: item for item in items if item not in doomed}
    held = {name for item in items if item.held for name in (item.id, item.needs)}
    assert len(doomed) == len(set(doomed))
    assert not held & {item.id for item in doomed}
    assert all(item.needs in kept for item in kept.values() if item.needs)
    assert sum(item.size for item in kept.values()) <= budget or kept.keys() <= held
    if sum(item.size for item in items) <= budget:
        assert all(item.last_used < unused_since for item in doomed)
