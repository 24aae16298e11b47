"""The dashboard, against the models of Grafana's own SDK."""

import json

from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.cog.plugins import register_default_plugins
from grafana_foundation_sdk.models import dashboard, prometheus, stat, timeseries

from narc.shipped import shipped

SOURCE = json.loads(shipped("dashboards/narc.json").read_text())


def leaves(value, path=()):
    if not isinstance(value, dict | list):
        return set() if value is None else {(path, value)}
    items = value.items() if isinstance(value, dict) else enumerate(value)
    return {leaf for key, item in items for leaf in leaves(item, (*path, key))}


def test_the_sdk_knows_every_key():
    register_default_plugins()
    model = dashboard.Dashboard.from_json(SOURCE)
    # The models drop what they do not know.
    assert leaves(SOURCE) - leaves(json.loads(JSONEncoder().encode(model))) == set()
    for panel in model.panels:
        if not isinstance(panel, dashboard.RowPanel):
            assert isinstance(panel.options, stat.Options | timeseries.Options)
            assert all(isinstance(query, prometheus.Dataquery) for query in panel.targets)


def test_every_panel_follows_the_data_source_and_has_a_place_of_its_own():
    panels, cells = SOURCE["panels"], []
    assert [variable["name"] for variable in SOURCE["templating"]["list"]] == ["datasource", "target", "scaleset"]
    assert {panel["datasource"]["uid"] for panel in panels if panel["type"] != "row"} == {"${datasource}"}
    assert len({panel["id"] for panel in panels}) == len(panels)
    for x, y, w, h in ([panel["gridPos"][key] for key in "xywh"] for panel in panels):
        cells += [(column, row) for column in range(x, x + w) for row in range(y, y + h)]
    assert len(cells) == len(set(cells)) and max(cells)[0] < 24
