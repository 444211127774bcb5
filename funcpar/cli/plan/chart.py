"""Draws figures against the count of devices, as inline SVG that the page's style sheet colours."""

import html
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

_WIDTH, _HEIGHT = 400, 250
_LEFT, _RIGHT, _TOP, _BOTTOM = 48, 388, 12, 210
"""The edges of the plotting area."""
_INSET = 18
"""The room between the area's sides and the outermost counts."""
_LABEL_WIDTH = 26
_MOST_TICKS = 5


class Series(NamedTuple):
    """One line of a chart."""

    name: str
    style: str
    """A class of the style sheet."""
    values: dict[int, float]
    """The value at each count of devices that has one."""


def chart(title: str, counts: Sequence[int], series: Sequence[Series], show: Callable[[float], str]) -> str:
    """Returns a figure with a logarithmic axis of the sorted counts, and a linear one of values from 0."""
    drawn = [each for each in series if each.values]
    ticks = _ticks(max((value for each in drawn for value in each.values.values()), default=1))
    xs = _positions(counts)

    def y_of(value: float) -> float:
        return round(_BOTTOM - (_BOTTOM - _TOP) * value / ticks[-1], 1)

    shapes = _count_labels(xs)
    for tick in ticks:
        shapes.append(f'<path class="grid" d="M{_LEFT} {y_of(tick)}H{_RIGHT}"/>')
        shapes.append(f'<text x="{_LEFT - 6}" y="{y_of(tick) + 4}" text-anchor="end">{show(tick)}</text>')
    for each in drawn:
        points = " ".join(f"{xs[count]},{y_of(value)}" for count, value in each.values.items())
        shapes.append(f'<polyline class="{each.style}" points="{points}"/>')
        for count, value in each.values.items():
            tip = f"<title>{html.escape(each.name)} on {count}: {show(value)}</title>"
            shapes.append(f'<circle class="{each.style}" cx="{xs[count]}" cy="{y_of(value)}">{tip}</circle>')
    legend = "".join(
        f'<li><i class="swatch {each.style}"></i>{html.escape(each.name)}</li>' for each in drawn
    )
    return (
        f"<section><h2>{html.escape(title)}</h2>"
        f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="{html.escape(title)}">'
        f'{"".join(shapes)}</svg><ul class="legend">{legend or "<li>Nothing fits</li>"}</ul></section>'
    )


def _ticks(largest: float) -> list[float]:
    """Returns round values from 0 to at least `largest`."""
    power = 10.0 ** math.floor(math.log10(largest / _MOST_TICKS))
    step = next(factor * power for factor in (1, 2, 5, 10, 20) if factor * power * _MOST_TICKS >= largest)
    return [index * step for index in range(math.ceil(largest / step) + 1)]


def _positions(counts: Sequence[int]) -> dict[int, float]:
    """Returns each count's x coordinate."""
    if len(counts) == 1:
        return {counts[0]: (_LEFT + _RIGHT) / 2}
    scale = (_RIGHT - _LEFT - 2 * _INSET) / math.log(counts[-1] / counts[0])
    return {count: round(_LEFT + _INSET + scale * math.log(count / counts[0]), 1) for count in counts}


def _count_labels(xs: dict[int, float]) -> list[str]:
    """Returns the horizontal axis's labels, without those that would overlap the one before."""
    labels = [f'<text x="{(_LEFT + _RIGHT) / 2}" y="{_HEIGHT - 4}" text-anchor="middle">devices</text>']
    last_x = -math.inf
    for count, x in xs.items():
        if x - last_x >= _LABEL_WIDTH:
            labels.append(f'<text x="{x}" y="{_BOTTOM + 18}" text-anchor="middle">{count}</text>')
            last_x = x
    return labels
