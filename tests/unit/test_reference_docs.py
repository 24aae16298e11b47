"""The reference pages list every setting, metric, ending and cause, and nothing else."""

import re

from lab.memory.world import simulate
from lab.programs import REPO
from narc.config.settings import Config, Table
from narc.core.model import Reason
from narc.core.waiting import Cause
from narc.service.gauges import Gauges


def listed(page, heading=""):
    """The names in the first column of a page's tables, or of one section's."""
    text = (REPO / "docs" / page).read_text()
    section = text.split(f"## {heading}\n")[1].split("\n## ")[0] if heading else text
    return set(re.findall(r"^\| `([a-z_]+)` \|", section, re.MULTILINE))


def test_settings():
    keys = {key for table in [Config, *Table.__subclasses__()] for key in table.model_fields}
    assert listed("configuration.md") == keys - {"nomad", "target", "auth", "scaleset", "schedule"}


def test_metrics():
    (narc,) = simulate(lambda world: world.start(world.target("github"))).processes
    families = [*narc.metrics.registry.collect(), *Gauges(lambda: narc.report).collect()]
    assert listed("metrics.md") == {each.name + ("_total" if each.type == "counter" else "") for each in families}


def test_endings_and_causes():
    assert listed("operations.md", "How runners end") == set(Reason)
    assert listed("operations.md", "Why a job waits") == set(Cause)
