"""Charts as SVG, drawn by pygal. They hold no script and no style: page.css colours them by series."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import pygal
from pygal.style import Style

from orchestrator.base.wording import dollars, printable, span
from orchestrator.reports.page import Bars, Chart, Point, Timeline, TradeOff

WIDE, NARROW = 1000, 400
MOST_LANES = 6

_KINDS = ("training", "start-up", "redone", "failed")
_NO_INK = {"defs", "desc", "script"}
_SECONDS = (
    1,
    2,
    5,
    10,
    15,
    30,
    60,
    120,
    300,
    600,
    900,
    1800,
    *(3600 * hours for hours in (1, 2, 3, 6, 12, 24, 48, 168)),
)


class Drawing(NamedTuple):
    svg: str
    legend: dict[int, str]
    """By the number of the series."""
    kind: str


def draw(chart: Chart, width: int) -> Drawing:
    if isinstance(chart, Bars):
        return (_columns if chart.over_time else _bars)(chart, width)
    return _trade_off(chart, width) if isinstance(chart, TradeOff) else _timeline(chart, width)


def _columns(bars: Bars, width: int) -> Drawing:
    totals = [sum(each) for each in zip(*bars.series.values(), strict=True)]
    ticks, every = _ticks(0, max(totals), 5), math.ceil(len(bars.labels) * 70 / width)
    # A few days would fill the width with a few slabs.
    gap = [""] * max((8 - len(bars.labels)) // 2, 0)
    graph = _graph(pygal.StackedBar, width, 260, y_labels=_labels(ticks, _short_dollars), range=(0, ticks[-1]))
    graph.x_labels = [*gap, *(label * (number % every == 0) for number, label in enumerate(bars.labels)), *gap]
    for name, values in bars.series.items():
        told = [_told(usd, f"{label}, {name}: {dollars(usd)}") for label, usd in zip(bars.labels, values, strict=True)]
        graph.add(name, [*(None for _ in gap), *told, *(None for _ in gap)])
    return Drawing(_svg(graph), dict(enumerate(bars.series)), "parts")


def _bars(bars: Bars, width: int) -> Drawing:
    words = dollars if bars.unit == "usd" else lambda gib: f"{gib:.2f} GiB"
    ticks = _ticks(0, max(max(values) for values in bars.series.values()), width // 130)
    labels = _labels(ticks, _short_dollars if bars.unit == "usd" else lambda gib: f"{gib:g}")
    height = 50 + len(bars.labels) * (10 + 18 * len(bars.series))
    graph = _graph(pygal.HorizontalBar, width, height, y_labels=labels, range=(0, ticks[-1]))
    graph.x_labels = [printable(label) for label in reversed(bars.labels)]
    for name, values in bars.series.items():
        told = [_told(each, f"{label}, {name}: {words(each)}") for label, each in zip(bars.labels, values, strict=True)]
        graph.add(name, told[::-1])
    return Drawing(_svg(graph), dict(enumerate(bars.series)), "bars")


def _trade_off(chart: TradeOff, width: int) -> Drawing:
    """Both axes are logarithmic, since offers differ by factors."""
    points = [point for each in chart.series.values() for point in each]
    least_usd = min((each.y for each in points if each.y), default=1) / (1 if all(each.y for each in points) else 4)

    def place(point: Point) -> tuple[float, float]:
        return math.log(3600 * point.x), math.log(max(point.y, least_usd))

    xs, ys = zip(*map(place, points), strict=True)
    pad_x, pad_y = (0.08 * (max(each) - min(each)) + 0.01 for each in (xs, ys))
    xrange, yrange = (min(xs) - pad_x, max(xs) + 2 * pad_x), (min(ys) - pad_y, max(ys) + pad_y)
    amounts = [digit * 10.0**power for power in range(-5, 7) for digit in (1, 2, 5)]
    graph = _graph(
        pygal.XY,
        width,
        380,
        xrange=xrange,
        range=yrange,
        x_labels=_log_labels(_SECONDS, xrange, width // 90, _short_span),
        y_labels=_log_labels(amounts, yrange, 8, _short_dollars),
        x_title="time to finish",
        dots_size=5,
    )
    graph.add("frontier", [place(each) for each in chart.frontier], show_dots=False)
    for name, each in chart.series.items():
        graph.add(name, [_told(place(point), point.about) for point in each], stroke=False)
    named = {printable(point.about): point.label for point in points if point.label}
    graph.add_xml_filter(lambda root: _name_dots(graph, root, named))
    legend = {**dict(enumerate(chart.series, 1)), 0: "no offer is both faster and cheaper"}
    return Drawing(_svg(graph), legend, "offers")


def _timeline(chart: Timeline, width: int) -> Drawing:
    """One plot holds both, so that they share their axis. The attempts' pools lie below the curve's lowest value."""
    values = [point.y for curve in (*chart.curves, chart.held_out) for point in curve]
    ticks = _ticks(min(values), max(values), 5) if values else [0.0]
    numbers = list(dict.fromkeys(each.attempt for each in chart.stretches))
    pools, pool = min(len(numbers), MOST_LANES), (ticks[-1] - ticks[0]) / 10 or 1
    heights = {number: ticks[0] - pool * (1.3 + place % pools) for place, number in enumerate(numbers)}
    end_s = max(each.until_s for each in chart.stretches)
    step_s = next((each for each in _SECONDS if end_s / each <= width // 100), end_s / 3)
    y_labels = _labels(ticks, lambda value: f"{value:.4g}") if values else []
    y_labels += [
        {"value": heights[number], "label": f"#{number}" * (len(numbers) == pools) or " "} for number in numbers[:pools]
    ]
    graph = _graph(
        pygal.XY,
        width,
        80 + 22 * pools + 220 * bool(values),
        xrange=(0, end_s),
        range=(ticks[0] - pool * (pools + 0.9), ticks[-1]),
        x_labels=_labels([n * step_s for n in range(int(end_s / step_s) + 1)], _short_span),
        y_labels=y_labels,
        x_title="time since the launch",
        allow_interruptions=True,
        dots_size=4,
    )
    for kind in _KINDS:
        pieces = (
            [(each.from_s, y), _told(((each.from_s + each.until_s) / 2, y), each.about), (each.until_s, y)]
            for each in chart.stretches
            if each.kind == kind
            for y in [heights[each.attempt]]
        )
        graph.add(kind, [point for piece in pieces for point in (*piece, (None, None))])
    curves = ([(point.x, point.y) for point in curve] for curve in chart.curves)
    graph.add(chart.metric, [point for curve in curves for point in (*curve, (None, None))], show_dots=False)
    graph.add("held-out", [_told((point.x, point.y), point.about) for point in chart.held_out], stroke=False)
    legend = {4: f"training {chart.metric}"} if chart.curves else {}
    legend |= {5: f"held-out {chart.metric}"} if chart.held_out else {}
    legend |= {number: kind for number, kind in enumerate(_KINDS) if any(each.kind == kind for each in chart.stretches)}
    return Drawing(_svg(graph), legend, "timeline")


def _graph(kind: Any, width: int, height: int, **settings: Any) -> Any:
    style = Style(label_font_size=12, major_label_font_size=12, title_font_size=12)
    plain = {"css": (), "js": (), "show_legend": False, "disable_xml_declaration": True, "truncate_label": -1}
    return kind(width=width, height=height, style=style, margin=8, margin_right=20, **plain, **settings)


def _told(value: Any, about: str) -> Any:
    """A browser shows the label when the pointer rests on it."""
    return {"value": value, "label": printable(about)} if value else None


def _svg(graph: Any) -> str:
    graph.xml_filters.insert(0, _bare)
    return str(graph.render(is_unicode=True))


def _bare(root: Any) -> Any:
    root.attrib.pop("id", None)
    for parent in list(root.iter()):
        for child in list(parent):
            if child.tag == "desc" and child.get("class") == "label":
                child.tag = "title"
            if not isinstance(child.tag, str) or child.tag in _NO_INK or "tooltip" in child.get("class", "").split():
                parent.remove(child)
    return root


def _name_dots(graph: Any, root: Any, names: dict[str, str]) -> Any:
    """A name that would run into another is left to the dot's tooltip."""
    taken: list[tuple[float, float]] = []
    for group in list(root.iter("g")):
        if (name := names.get(group.findtext("title") or "")) and (dot := group.find("circle")) is not None:
            x, y = float(dot.get("cx")), float(dot.get("cy"))
            if all(abs(x - other_x) > 90 or abs(y - other_y) > 14 for other_x, other_y in taken):
                graph.svg.node(group, "text", x=x - 6, y=y + 19, class_="name").text = printable(name)
                taken.append((x, y))
    return root


def _ticks(low: float, high: float, most: int) -> list[float]:
    """Round values, of which the first and the last enclose the range."""
    high = low + (abs(low) / 10 or 1) if math.isclose(low, high) else high
    power = 10.0 ** math.floor(math.log10((high - low) / most))
    step = next(digit * power for digit in (1, 2, 5, 10) if (high - low) / (digit * power) <= most)
    return [round(n * step, 12) for n in range(math.floor(low / step), math.ceil(high / step) + 1)]


def _labels(values: Sequence[float], words: Callable[[float], str]) -> list[dict[str, Any]]:
    return [{"value": value, "label": words(value)} for value in values]


def _log_labels(
    values: Sequence[float], within: tuple[float, float], most: int, words: Callable[[float], str]
) -> list[dict[str, Any]]:
    low, high = map(math.exp, within)
    if len(inside := [value for value in values if low <= value <= high]) < 2:
        inside = [value for value in _ticks(low, high, 4) if low <= value <= high]
    return [
        {"value": math.log(value), "label": words(value)} for value in inside[:: math.ceil(len(inside) / most) or 1]
    ]


def _short_dollars(usd: float) -> str:
    return (
        f"${usd:,.0f}"
        if usd == int(usd)
        else f"${usd:.2f}"
        if round(usd, 2) == round(usd, 9)
        else f"${usd:.6f}".rstrip("0")
    )


def _short_span(seconds: float) -> str:
    return span(seconds).removesuffix(" 00m").removesuffix(" 00s")
