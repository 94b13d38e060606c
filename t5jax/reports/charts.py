"""Line charts in SVG. The lines stretch to any width, while the labels keep their size."""

import statistics
from collections.abc import Iterable, Sequence
from typing import Literal

import numpy as np

from t5jax.reports import legend, lines
from t5jax.reports.axes import Axis
from t5jax.reports.page import Html, render_tag
from t5jax.reports.runs import Curve, Run

Scale = Literal["linear", "log", "from zero"]

STYLE = """
.charts { display: grid; gap: 1.25rem 2rem; margin: 1rem 0; --height: 15rem;
  grid-template-columns: repeat(auto-fill, minmax(min(27rem, 100%), 1fr)) }
.charts.small { --height: 8rem; grid-template-columns: repeat(auto-fill, minmax(17rem, 1fr)) }
figure { margin: 0; min-width: 0; break-inside: avoid; display: grid; align-content: space-between;
  grid-template-columns: 100% }
figcaption { font-weight: 600; font-size: .9rem }
figcaption small { font-weight: 400 }
figure svg { overflow: visible }
figure > svg { width: calc(100% - 4.1rem); height: var(--height); margin: .9rem 0 1.4rem 3.2rem }
figure line { stroke: var(--rule) }
figure text { font-size: 11px; fill: var(--faint) }
.x text { text-anchor: middle; translate: 0 17px }
.y text { text-anchor: end; translate: -6px 4px }
path { fill: none; stroke: var(--colour); stroke-dasharray: var(--dashes); stroke-width: 1.6;
  stroke-linecap: round; stroke-linejoin: round; vector-effect: non-scaling-stroke }
path[class] { stroke-dasharray: none }
.extremes { stroke-width: 1; stroke-opacity: .4 }
.dots { stroke-width: 5 }
.not-finite { stroke-width: 3; stroke-linecap: butt }
"""

_MAX_BIN_COUNT = 300
# Divided among a chart's curves.
_TOTAL_BIN_COUNT, _SMALL_CHART_TOTAL_BIN_COUNT = 3000, 80
_MIN_BIN_COUNT = 8
_LOG_X_LENGTH_RATIO = 30  # The x axis is logarithmic if longest / median run length exceeds this.


def render_grid(charts: Iterable[Html], is_small: bool = False) -> Html:
    """Lays out `charts` in a responsive grid."""
    return render_tag("div", *charts, class_="charts small" if is_small else "charts")


def render_chart(
    title: str,
    curves: Sequence[tuple[Run, Curve]],
    scale: Scale = "linear",
    x_name: str = "step",
    is_small: bool = False,
) -> Html:
    """Returns a figure with one line for each run, or empty HTML if there are no `curves`.

    Args:
        title: the caption.
        curves: each run with its curve.
        scale: the scale of the y axis. "log" applies only if the values span a factor of 10.
        x_name: the quantity on the x axis, for the caption.
        is_small: whether to downsample the curves further, for a grid of small charts.
    """
    if not curves:
        return Html()
    x_axis = _make_x_axis([curve.x for _, curve in curves])
    y_axis = _make_y_axis([curve.y for _, curve in curves], scale)
    total_bin_count = _SMALL_CHART_TOTAL_BIN_COUNT if is_small else _TOTAL_BIN_COUNT
    bin_count = min(max(total_bin_count // len(curves), _MIN_BIN_COUNT), _MAX_BIN_COUNT)
    run_groups = (
        legend.render_run_group(run, lines.render_curve(curve, x_axis, y_axis, bin_count))
        for run, curve in curves
    )
    view_box = f"0 0 {lines.VIEWBOX_SIZE} {lines.VIEWBOX_SIZE}"
    plot = render_tag("svg", *run_groups, viewBox=view_box, preserveAspectRatio="none")
    note = f"by {x_name}"
    if x_axis.is_log:
        note += " (log)"
    if y_axis.is_log:
        note += ", log scale"
    caption = render_tag("figcaption", title, " ", render_tag("small", note))
    return render_tag(
        "figure", caption, render_tag("svg", *_render_grid_lines(x_axis, y_axis), plot, role="img")
    )


def _make_x_axis(x_arrays: list[np.ndarray]) -> Axis:
    start, ends = min(x[0] for x in x_arrays), [x[-1] for x in x_arrays]
    if start > 0 and max(ends) > _LOG_X_LENGTH_RATIO * statistics.median_low(ends):
        return Axis.from_range(start, max(ends), may_be_log=True)
    return Axis.from_range(0, max(ends), may_be_log=False)


def _make_y_axis(y_arrays: list[np.ndarray], scale: Scale) -> Axis:
    values = np.concatenate([y[np.isfinite(y)] for y in y_arrays])
    low, high = (values.min(), values.max()) if len(values) else (0, 1)
    low = min(low, 0) if scale == "from zero" else low
    return Axis.from_range(low, high, scale == "log", margin=0.04)  # A peak must not look clipped.


def _render_grid_lines(x_axis: Axis, y_axis: Axis) -> list[Html]:
    x_elements, y_elements = [], []
    for position, label in x_axis.compute_ticks():
        x = f"{position:.1%}"
        x_elements += [
            render_tag("line", x1=x, x2=x, y2="100%"),
            render_tag("text", label, x=x, y="100%"),
        ]
    for position, label in y_axis.compute_ticks():
        y = f"{1 - position:.1%}"
        y_elements += [render_tag("line", y1=y, y2=y, x2="100%"), render_tag("text", label, y=y)]
    return [render_tag("g", *x_elements, class_="x"), render_tag("g", *y_elements, class_="y")]
