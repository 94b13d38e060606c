"""The tables that compare the progress, metrics and settings of runs."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from t5jax.metrics.direction import get_metric_sign
from t5jax.reports import legend, numbers, page
from t5jax.reports.page import Html, render_tag
from t5jax.reports.runs import VALIDATION_PREFIX, Curve, Run, are_comparable

_MISSING_CELL = "–"

_Columns = dict[str, list[str]]  # For each heading, one cell per run.


def render_results(runs: Sequence[Run], validation_names: Sequence[str]) -> Html:
    """Returns the table of each run's progress, training loss and `validation_names`."""

    def format_column(name: str, format_cell: Callable[[Curve], str]) -> list[str]:
        return [
            format_cell(run.curves[name]) if name in run.curves else _MISSING_CELL for run in runs
        ]

    columns: _Columns = {
        "Steps": [_format_steps(run) for run in runs],
        "Tokens": format_column("tokens", lambda curve: numbers.format_abbreviated(curve.y[-1])),
        "Tokens/s": format_column("tokens_per_second", _format_median),
        "Time": format_column("seconds_per_step", _format_training_time),
        "Training\nloss": format_column("loss", lambda curve: numbers.format_metric(curve.y[-1])),
    }
    for name in validation_names:
        heading = f"Validation\n{name.removeprefix(VALIDATION_PREFIX)}"
        columns[heading] = _render_metric_cells(runs, name)
    return _render_run_table(runs, columns, is_numeric=True)


def render_task_results(runs: Sequence[Run], names: Sequence[str]) -> Html:
    """Returns the table of the per-task validation metrics `names`."""
    columns = {
        name.removeprefix(VALIDATION_PREFIX): _render_metric_cells(runs, name) for name in names
    }
    return _render_run_table(runs, columns, is_numeric=True, transposed_heading="Task and metric")


def render_settings(runs: Sequence[Run]) -> list[Html]:
    """Returns the differing settings, then the shared ones collapsed. MODEL_DIR is omitted."""
    runs = [run for run in runs if run.settings]
    names = dict.fromkeys(name for run in runs for name in run.settings if name != "MODEL_DIR")
    columns = {name: [run.settings.get(name, _MISSING_CELL) for run in runs] for name in names}
    differing = {name: cells for name, cells in columns.items() if len(set(cells)) > 1}
    shared = [(name, cells[0]) for name, cells in columns.items() if name not in differing]
    parts = [page.render_heading("Settings")] if runs else []
    if differing:
        parts.append(
            _render_run_table(runs, differing, is_numeric=False, transposed_heading="Setting")
        )
    elif len(runs) > 1:
        parts.append(page.render_paragraph("The runs have the same settings."))
    if shared:
        summary = "Settings that the runs share" if len(runs) > 1 else f"Settings of {runs[0].name}"
        parts.append(
            page.render_details(
                f"{summary} ({len(shared)})", page.render_table(["Setting", "Value"], shared)
            )
        )
    return parts


def _render_run_table(
    runs: Sequence[Run], columns: _Columns, is_numeric: bool, transposed_heading: str | None = None
) -> Html:
    """With `transposed_heading`, the runs become columns if that makes the table narrower."""
    labels = [legend.render_label(run) for run in runs]
    if transposed_heading and len(columns) > max(len(runs), 4):
        header = [transposed_heading, *labels]
        rows = [(name, *cells) for name, cells in columns.items()]
    else:
        header = ["Run", *columns]
        rows = list(zip(labels, *columns.values(), strict=True))
    return page.render_table(
        header, rows, numeric_columns=range(1, len(header)) if is_numeric else ()
    )


def _format_steps(run: Run) -> str:
    completed_steps = int(max((curve.x[-1] for curve in run.curves.values()), default=0))
    lengths = (run.settings.get(name, "") for name in ("TRAIN_STEPS", "TRAIN_STEPS_RELATIVE"))
    planned_steps = next((int(length) for length in lengths if length.isdecimal()), 0)
    if completed_steps < planned_steps:
        return _append_note(f"{completed_steps:,}", f"of {planned_steps:,}")
    return f"{completed_steps:,}"


def _format_median(curve: Curve) -> str:
    finite = curve.y[np.isfinite(curve.y)]
    return numbers.format_abbreviated(float(np.median(finite))) if len(finite) else _MISSING_CELL


def _format_training_time(seconds_per_step: Curve) -> str:
    steps, seconds = np.diff(seconds_per_step.x, prepend=0), seconds_per_step.y
    return numbers.format_duration(np.sum(steps * seconds, where=np.isfinite(seconds)))


def _render_metric_cells(runs: Sequence[Run], name: str) -> list[str]:
    """Returns each run's final value, bold for the best run, and any better earlier value."""
    sign = get_metric_sign(name)
    curves = {run.index: run.curves[name] for run in runs if name in run.curves}
    final_values = [sign * curve.y[-1] for curve in curves.values() if math.isfinite(curve.y[-1])]
    best_final_value = max(final_values) if len(final_values) > 1 and are_comparable(runs) else None

    def render_cell(curve: Curve) -> str:
        final = numbers.format_metric(curve.y[-1])
        final = render_tag("b", final) if sign * curve.y[-1] == best_final_value else final
        is_finite = np.isfinite(curve.y)
        best_index = np.argmax(np.where(is_finite, sign * curve.y, -np.inf))
        if not is_finite.any() or curve.y[best_index] == curve.y[-1]:
            return final
        return _append_note(
            final,
            f"best {numbers.format_metric(curve.y[best_index])} at {curve.x[best_index]:,.0f}",
        )

    return [
        render_cell(curves[run.index]) if run.index in curves else _MISSING_CELL for run in runs
    ]


def _append_note(text: str, note: str) -> Html:
    return page.join_html([text, "\n", render_tag("small", note)])
