"""One curve as SVG paths, downsampled to a size that is independent of its length."""

import itertools

import numpy as np

from t5jax.reports.axes import Axis
from t5jax.reports.page import Html, join_html, render_tag
from t5jax.reports.runs import Curve

VIEWBOX_SIZE = 1000  # The side of the square view box, which is stretched to fill the chart.


def render_curve(curve: Curve, x_axis: Axis, y_axis: Axis, bin_count: int) -> Html:
    """Returns the SVG paths of `curve`.

    A curve with over `2 * bin_count` points is drawn as each bin's mean, over its extremes. A
    non-finite value leaves a gap in the line, and a marker above the chart.
    """
    x_positions, is_finite = x_axis.normalize(curve.x), np.isfinite(curve.y)
    bin_indices = np.floor(x_positions * bin_count)
    paths = []
    if not is_finite.all():
        _, first_indices = np.unique(bin_indices[~is_finite], return_index=True)
        markers = "".join(
            f"M{x * VIEWBOX_SIZE:.0f} -25v-30" for x in x_positions[~is_finite][first_indices]
        )
        paths.append(render_tag("path", class_="not-finite", d=markers))

    segment_ids = np.cumsum(~is_finite)  # Points with the same number of gaps before them.
    points = np.stack([x_positions, 1 - y_axis.normalize(curve.y), segment_ids], 1)[is_finite]
    if len(points) > 2 * bin_count:
        _, starts, sizes = np.unique(bin_indices[is_finite], return_index=True, return_counts=True)
        extreme_points = points[_find_extreme_indices(points, starts)]
        paths.append(render_tag("path", class_="extremes", d=_format_path_data(extreme_points)))
        means = np.add.reduceat(points[:, :2], starts) / sizes[:, None]
        points = np.column_stack([means, points[starts, 2]])
    paths.append(render_tag("path", d=_format_path_data(points)))

    _, first_indices, sizes = np.unique(points[:, 2], return_index=True, return_counts=True)
    isolated_indices = first_indices[sizes == 1]
    if len(isolated_indices):
        paths.append(
            render_tag("path", class_="dots", d=_format_path_data(points[isolated_indices]))
        )
    return join_html(paths)


def _find_extreme_indices(points: np.ndarray, starts: np.ndarray) -> list[int]:
    """Returns the indices of the first and last points, and of each bin's minimum and maximum."""
    indices = {0, len(points) - 1}
    for start, end in itertools.pairwise([*starts, len(points)]):
        heights = points[start:end, 1]
        indices |= {start + int(heights.argmin()), start + int(heights.argmax())}
    return sorted(indices)


def _format_path_data(points: np.ndarray) -> str:
    """Uses relative moves for brevity. Each segment starts with a zero-length line, a dot."""
    coordinates = np.rint(points[:, :2] * VIEWBOX_SIZE).astype(int)
    moves = np.diff(coordinates, axis=0, prepend=0)
    is_start = np.diff(points[:, 2], prepend=-1) != 0
    return "".join(
        f"m{x} {y}l0 0" if is_segment_start else f" {x} {y}"
        for (x, y), is_segment_start in zip(moves.tolist(), is_start, strict=True)
    ).replace(" -", "-")
