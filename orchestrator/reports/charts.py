"""Charts as SVG, drawn by pygal. They hold no script and no style: page.css colours them by series."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, get_args

import pygal
from pygal.style import Style

from orchestrator.base.wording import dollars, printable, span
from orchestrator.reports.page import Bars, Chart, Curves, Point, StretchKind, Timeline, TradeOff, Usage

WIDE_PX = 1000
NARROW_PX = 400
LETTER_PX = 7.5
MOST_LANES = 6
"""A timeline has a lane for each attempt. Any more attempts take turns in these."""

_STRETCH_KINDS = get_args(StretchKind)
_UNUSED_TAGS = {"defs", "desc", "script"}
_ROUND_SECONDS = (
    *(1, 2, 5, 10, 15, 30),
    *(60 * minutes for minutes in (1, 2, 5, 10, 15, 30)),
    *(3600 * hours for hours in (1, 2, 3, 6, 12, 24, 48, 168)),
)
_ROUND_DOLLARS = [digit * 10.0**power for power in range(-5, 7) for digit in (1, 2, 5)]
_LINE_BREAK = (None, None)

AxisLabel = dict[str, Any]
"""As pygal takes it: a `value` and its `label`."""


class Drawing(NamedTuple):
    """A chart as the page's template takes it."""

    svg: str
    legend: dict[int, str]
    """By the number of the series."""
    css_class: str


def draw(chart: Chart, width: int) -> Drawing:
    """Draw a chart that is `width` pixels wide."""
    if isinstance(chart, TradeOff):
        return _draw_trade_off(chart, width)
    if isinstance(chart, Timeline):
        return _draw_timeline(chart, width)
    if isinstance(chart, Curves):
        return _draw_curves(chart, width)
    if isinstance(chart, Usage):
        return _draw_usage(chart, width)
    if chart.over_time:
        return _draw_columns(chart, width)
    return _draw_bars(chart, width)


def _draw_columns(bars: Bars, width: int) -> Drawing:
    totals = [sum(column) for column in zip(*bars.series.values(), strict=True)]
    ticks = _ticks(0, max(totals), 5)
    graph = _new_graph(pygal.StackedBar, width, 260, y_labels=_labels(ticks, _short_dollars), range=(0, ticks[-1]))
    label_every = math.ceil(len(bars.labels) * 70 / width)
    x_labels = [label if index % label_every == 0 else "" for index, label in enumerate(bars.labels)]
    # Without empty columns on both sides, a few days would fill the width with a few slabs.
    padding = max((8 - len(bars.labels)) // 2, 0)
    graph.x_labels = [""] * padding + x_labels + [""] * padding
    for name in bars.series:
        graph.add(name, [None] * padding + _bar_values(bars, name, dollars) + [None] * padding)
    return Drawing(_render(graph), dict(enumerate(bars.series)), "parts")


def _draw_bars(bars: Bars, width: int) -> Drawing:
    ticks = _ticks(0, max(max(values) for values in bars.series.values()), width // 130)
    format_value: Callable[[float], str]
    if bars.unit == "usd":
        format_value = dollars
        labels = _labels(ticks, _short_dollars)
    else:
        format_value = "{:.2f} GiB".format
        labels = _labels(ticks, "{:g}".format)
    height = 50 + len(bars.labels) * (10 + 18 * len(bars.series))
    graph = _new_graph(pygal.HorizontalBar, width, height, y_labels=labels, range=(0, ticks[-1]))
    # pygal draws from the bottom up.
    graph.x_labels = [printable(label) for label in reversed(bars.labels)]
    for name in bars.series:
        graph.add(name, _bar_values(bars, name, format_value)[::-1])
    return Drawing(_render(graph), dict(enumerate(bars.series)), "bars")


def _bar_values(bars: Bars, series: str, format_value: Callable[[float], str]) -> list[Any]:
    return [
        _with_tooltip(value, f"{label}, {series}: {format_value(value)}")
        for label, value in zip(bars.labels, bars.series[series], strict=True)
    ]


def _draw_trade_off(chart: TradeOff, width: int) -> Drawing:
    """Draw offers by time and cost. Both axes are logarithmic, since offers differ by factors."""
    points = [point for series in chart.series.values() for point in series]
    least_usd = min((point.y for point in points if point.y), default=1)
    if not all(point.y for point in points):
        # Zero has no logarithm, so what is free is drawn well below the cheapest price.
        least_usd /= 4

    def position(point: Point) -> tuple[float, float]:
        return math.log(3600 * point.x), math.log(max(point.y, least_usd))

    xs, ys = zip(*map(position, points), strict=True)
    x_range = (min(xs) - 2 * _margin(xs), max(xs) + _margin(xs))
    y_range = (min(ys) - 1.5 * _margin(ys), max(ys) + _margin(ys))
    graph = _new_graph(
        pygal.XY,
        width,
        380,
        xrange=x_range,
        range=y_range,
        x_labels=_log_labels(_ROUND_SECONDS, x_range, width // 90, _short_span),
        y_labels=_log_labels(_ROUND_DOLLARS, y_range, 8, _short_dollars),
        x_title="time to finish",
        dots_size=5,
    )
    graph.add("frontier", [position(point) for point in chart.frontier], show_dots=False)
    for name, series in chart.series.items():
        graph.add(name, [_with_tooltip(position(point), point.description) for point in series], stroke=False)
    labels_by_tooltip = {printable(point.description): point.label for point in (*points, chart.chosen) if point.label}
    graph.add_xml_filter(lambda root: _label_dots(graph, root, labels_by_tooltip, printable(chart.chosen.description)))
    legend = {**dict(enumerate(chart.series, 1)), 0: "no offer is both faster and cheaper"}
    return Drawing(_render(graph), legend, "offers")


def _margin(values: Sequence[float]) -> float:
    return 0.08 * (max(values) - min(values)) + 0.01


def _draw_timeline(chart: Timeline, width: int) -> Drawing:
    """Draw the curves and the attempts in one plot, so that they share their axis. The lanes lie below the curves."""
    values = [point.y for curve in (*chart.curves, chart.held_out) for point in curve]
    ticks = [0.0]
    y_labels = []
    height = 80
    if values:
        ticks = _ticks(min(values), max(values), 5)
        y_labels = _labels(ticks, "{:.4g}".format)
        height += 220

    attempts = list(dict.fromkeys(stretch.attempt for stretch in chart.stretches))
    lanes = min(len(attempts), MOST_LANES)
    lane_height = (ticks[-1] - ticks[0]) / 10 or 1
    lane_y = {attempt: ticks[0] - lane_height * (1.3 + index % lanes) for index, attempt in enumerate(attempts)}
    for attempt in attempts[:lanes]:
        label = f"#{attempt}" if len(attempts) == lanes else " "
        y_labels.append({"value": lane_y[attempt], "label": label})

    end_s = max(stretch.until_s for stretch in chart.stretches)
    graph = _new_graph(
        pygal.XY,
        width,
        height + 22 * lanes,
        xrange=(0, end_s),
        range=(ticks[0] - lane_height * (lanes + 0.9), ticks[-1]),
        x_labels=_time_labels(end_s, width),
        y_labels=y_labels,
        x_title="time since the launch",
        allow_interruptions=True,
        dots_size=4,
    )
    for kind in _STRETCH_KINDS:
        graph.add(kind, _stretch_lines(chart, kind, lane_y))
    graph.add(chart.metric, _curve_lines(chart.curves), show_dots=False)
    held_out = [_with_tooltip((point.x, point.y), point.description) for point in chart.held_out]
    graph.add("held-out", held_out, stroke=False)
    return Drawing(_render(graph), _timeline_legend(chart), "timeline")


def _draw_curves(chart: Curves, width: int) -> Drawing:
    points = [point for curve in chart.series.values() for point in curve]
    ticks = _ticks(min(point.y for point in points), max(point.y for point in points), 5)
    last_step = max(point.x for point in points)
    steps = [step for step in _ticks(0, last_step, width // 90) if step <= last_step and step == int(step)]
    graph = _new_graph(
        pygal.XY,
        width,
        280,
        xrange=(0, last_step),
        range=(ticks[0], ticks[-1]),
        x_labels=_labels(steps, "{:,.0f}".format),
        y_labels=_labels(ticks, "{:.4g}".format),
        x_title="step",
    )
    for name, curve in chart.series.items():
        graph.add(printable(name), [(point.x, point.y) for point in curve], show_dots=len(curve) == 1)
    legend = {number: name for number, name in enumerate(chart.series) if chart.series[name]}
    return Drawing(_render(graph), legend, "curves")


def _time_labels(end_s: float, width: int) -> list[AxisLabel]:
    tick_s = next((seconds for seconds in _ROUND_SECONDS if end_s / seconds <= width // 100), end_s / 3)
    return _labels([index * tick_s for index in range(int(end_s / tick_s) + 1)], _short_span)


def _draw_usage(chart: Usage, width: int) -> Drawing:
    ticks = [tick for tick in _ticks(0, chart.top, 4) if tick <= chart.top]
    graph = _new_graph(
        pygal.XY,
        width,
        130,
        xrange=(0, chart.end_s),
        range=(0, chart.top or 1),
        x_labels=_time_labels(chart.end_s, width),
        y_labels=_labels(ticks, "{:g}".format),
        allow_interruptions=True,
        show_dots=False,
    )
    graph.add("use", _curve_lines(chart.curves))
    legend = {0: chart.label}
    if chart.limits:
        graph.add("limit", _curve_lines(chart.limits))
        legend[1] = "total"
    return Drawing(_render(graph), legend, "usage")


def _stretch_lines(chart: Timeline, kind: StretchKind, lane_y: dict[int, float]) -> list[Any]:
    """Give a line for each stretch of a kind, with a tooltip at its middle."""
    points = []
    for stretch in chart.stretches:
        if stretch.kind == kind:
            y = lane_y[stretch.attempt]
            middle = _with_tooltip(((stretch.from_s + stretch.until_s) / 2, y), stretch.description)
            points += [(stretch.from_s, y), middle, (stretch.until_s, y), _LINE_BREAK]
    return points


def _curve_lines(curves: Iterable[Sequence[Point]]) -> list[Any]:
    points: list[Any] = []
    for curve in curves:
        points += [(point.x, point.y) for point in curve]
        points.append(_LINE_BREAK)
    return points


def _timeline_legend(chart: Timeline) -> dict[int, str]:
    legend = {}
    if chart.curves:
        legend[len(_STRETCH_KINDS)] = f"training {chart.metric}"
    if chart.held_out:
        legend[len(_STRETCH_KINDS) + 1] = f"held-out {chart.metric}"
    drawn_kinds = {stretch.kind for stretch in chart.stretches}
    return legend | {number: kind for number, kind in enumerate(_STRETCH_KINDS) if kind in drawn_kinds}


def _new_graph(graph_class: Any, width: int, height: int, **settings: Any) -> Any:
    style = Style(label_font_size=12, major_label_font_size=12, title_font_size=12)
    plain = {"css": (), "js": (), "show_legend": False, "disable_xml_declaration": True, "truncate_label": -1}
    return graph_class(width=width, height=height, style=style, margin=8, margin_right=20, **plain, **settings)


def _with_tooltip(value: Any, tooltip: str) -> Any:
    """Attach the text that a browser shows when the pointer rests on a value. A bar of zero is not drawn."""
    return {"value": value, "label": printable(tooltip)} if value else None


def _render(graph: Any) -> str:
    graph.xml_filters.insert(0, _strip_svg)
    return str(graph.render(is_unicode=True))


def _strip_svg(root: Any) -> Any:
    """Remove pygal's scripts, styles and comments, and turn its labels into the browser's own tooltips."""
    root.attrib.pop("id", None)
    for parent in list(root.iter()):
        for child in list(parent):
            if child.tag == "desc" and child.get("class") == "label":
                child.tag = "title"
            is_comment = not isinstance(child.tag, str)
            if is_comment or child.tag in _UNUSED_TAGS or "tooltip" in child.get("class", "").split():
                parent.remove(child)
    return root


def _label_dots(graph: Any, root: Any, labels_by_tooltip: dict[str, str], chosen: str) -> Any:
    """Ring the chosen dot, and write labels beside dots. One that would run into another is left to the tooltip."""
    taken: list[tuple[float, float]] = []
    for group in sorted(root.iter("g"), key=lambda group: group.findtext("title") != chosen):
        label = labels_by_tooltip.get(group.findtext("title") or "")
        dot = group.find("circle")
        if not label or dot is None:
            continue
        x = float(dot.get("cx"))
        y = float(dot.get("cy"))
        if group.findtext("title") == chosen and not taken:
            graph.svg.node(group, "circle", cx=x, cy=y, r=9, class_="chosen")
        if all(abs(x - other_x) > 90 or abs(y - other_y) > 14 for other_x, other_y in taken):
            # No offer lies below and to the left of one on the frontier.
            has_room = x > LETTER_PX * len(label)
            place = {"x": x - 4, "class_": "name before"} if has_room else {"x": 0, "class_": "name"}
            graph.svg.node(group, "text", y=y + 20, **place).text = printable(label)
            taken.append((x, y))
    return root


def _ticks(low: float, high: float, most: int) -> list[float]:
    """Choose round values for an axis, of which the first and the last enclose the range."""
    if math.isclose(low, high):
        high = low + (abs(low) / 10 or 1)
    power = 10.0 ** math.floor(math.log10((high - low) / most))
    step = next(digit * power for digit in (1, 2, 5, 10) if (high - low) / (digit * power) <= most)
    return [round(index * step, 12) for index in range(math.floor(low / step), math.ceil(high / step) + 1)]


def _labels(values: Sequence[float], format_value: Callable[[float], str]) -> list[AxisLabel]:
    return [{"value": value, "label": format_value(value)} for value in values]


def _log_labels(
    round_values: Sequence[float], log_range: tuple[float, float], most: int, format_value: Callable[[float], str]
) -> list[AxisLabel]:
    """Label a logarithmic axis with the round values on it, or with even steps if it has fewer than two."""
    low, high = map(math.exp, log_range)
    values = [value for value in round_values if low <= value <= high]
    if len(values) < 2:
        values = [value for value in _ticks(low, high, 4) if low <= value <= high]
    stride = math.ceil(len(values) / most) or 1
    return [{"value": math.log(value), "label": format_value(value)} for value in values[::stride]]


def _short_dollars(usd: float) -> str:
    if usd == int(usd):
        return f"${usd:,.0f}"
    if round(usd, 2) == round(usd, 9):
        return f"${usd:.2f}"
    return f"${usd:.6f}".rstrip("0")


def _short_span(seconds: float) -> str:
    return span(seconds).removesuffix(" 00m").removesuffix(" 00s")
