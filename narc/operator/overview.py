"""Lays out `narc status`. Every cell is a Text, so that nothing from a forge or a user is read as markup."""

from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

from rich.console import Group, RenderableType
from rich.table import Column, Table
from rich.text import Text

from narc.core.model import State
from narc.operator.replicas import Status
from narc.operator.text import age, printable

if TYPE_CHECKING:
    from narc.service.report import ScaleSetReport

_COLOURS = {"pending": "yellow", "starting": "cyan", "idle": "green", "busy": "blue", "ending": "magenta"}
_ORDER = {state.value: place for place, state in enumerate(State)}


def overview(status: Status) -> RenderableType:
    return Group(*_parts(status))


def _parts(status: Status) -> Iterator[RenderableType]:
    report = status.report
    yield _text(f"narc {report['version']}, {report['role']} at {status.url}", "dim")
    if report["config_error"]:
        yield _text(f"The last reload was refused, and the old configuration stands: {report['config_error']}", "red")
    if not status.leads:
        yield _text("No replica that answers is the leader. If the leader died, another takes over within 30 s.", "red")
    if not report["scalesets"]:
        yield from (_text(f"{name}: {trouble}", "red") for name, trouble in report["troubles"].items())
    for target in dict.fromkeys(each["target"] for each in report["scalesets"]):
        scale_sets = [each for each in report["scalesets"] if each["target"] == target]
        yield Group("", _text(target, "bold"), _scale_sets(scale_sets))
        if reasons := list(_reasons(scale_sets, report["unmatched"].get(target, []))):
            yield Group("", *reasons)
        if any(each["runners"] for each in scale_sets):
            yield Group("", _runners(scale_sets))


def _scale_sets(scale_sets: "Sequence[ScaleSetReport]") -> Table:
    table = _table(["SCALE SET", "JOB"], ["WAITING", "RUNNING", "RUNNERS", "WARM", "MAX"])
    for each in scale_sets:
        waiting = _text("?" if each["waiting"] is None else each["waiting"], "" if each["waiting"] == 0 else "yellow")
        counts = each["running"], len(each["runners"]), each["warm"], each["max"]
        table.add_row(_text(each["name"], "bold"), _text(each["job"]), waiting, *map(_text, counts))
    return table


def _reasons(scale_sets: "Sequence[ScaleSetReport]", unmatched: Iterable[Sequence[str]]) -> Iterator[Text]:
    for each in scale_sets:
        name = each["name"]
        if each["leaving"] and not each["trouble"]:
            yield _text(f"{name}: it has left the configuration, and goes when its runners have ended")
        elif each["why"]:
            waited = f" (no job has started for {age(each['waited'])})" if each["waited"] >= 1 else ""
            yield _text(f"{name}: {each['why']}{waited}", "red" if each["trouble"] else "yellow")
        if each["notice"]:
            yield _text(f"{name}: {each['notice']}", "yellow")
    for labels in unmatched:
        yield _text(f"Jobs wait for [{', '.join(labels)}], and no scale set has these labels", "yellow")


def _runners(scale_sets: "Sequence[ScaleSetReport]") -> Table:
    table = _table(["RUNNER", "SCALE SET", "STATE", "NODE"], ["AGE"])
    # A name must stay whole, to be given to `narc logs`.
    table.columns[0].no_wrap = True
    for each in scale_sets:
        for runner in sorted(each["runners"], key=lambda runner: (_ORDER.get(runner["state"], 0), -runner["age"])):
            state = _text(runner["state"], _COLOURS.get(runner["state"], ""))
            where = _text(runner["node"] or "-"), _text(age(runner["age"]))
            table.add_row(_text(runner["name"]), _text(each["name"]), state, *where)
    return table


def _table(words: Iterable[str], numbers: Iterable[str]) -> Table:
    columns = [Column(name, overflow="fold") for name in words] + [Column(name, justify="right") for name in numbers]
    return Table(*columns, box=None, pad_edge=False, header_style="dim")


def _text(value: object, style: str = "") -> Text:
    return Text(printable(value), style)
