"""The content and order of the report that compares runs."""

import statistics
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from t5jax.io import atomic_write
from t5jax.reports import charts, legend, page, tables
from t5jax.reports.charts import Scale, render_chart
from t5jax.reports.page import Html
from t5jax.reports.runs import VALIDATION_PREFIX, Curve, Run, are_comparable, read_runs

_LOSS_TITLES = {"loss": "Training loss", "eval/loss": "Validation loss"}
_TRAINING_CHARTS: dict[str, tuple[str, Scale]] = {
    "tokens_per_second": ("Tokens per second", "from zero"),
    "learning_rate": ("Learning rate", "from zero"),
    "gradient_norm": ("Gradient norm", "log"),
    "token_accuracy": ("Training token accuracy", "linear"),
}
_REDUNDANT_METRICS = ("eval/loss", "eval/perplexity")
_MAX_EXPANDED_CHART_COUNT = 24

_Curves = list[tuple[Run, Curve]]


def write_report(
    directories: Sequence[str | Path],
    output: str | Path,
    title: str | None = None,
    overwrite: bool = False,
) -> list[Run]:
    """Writes an HTML report that compares runs, and returns those runs.

    Args:
        directories: run directories, or directories that contain them at any depth.
        output: the path of the HTML file.
        title: the page's title; by default the run's name, or the number of runs.
        overwrite: whether to replace an existing `output`.

    Raises:
        UserError: if `output` cannot be written, or one of `directories` contains no run.
    """
    atomic_write.check_output_file(Path(output), overwrite)
    runs = read_runs(directories)
    title = title or (runs[0].name if len(runs) == 1 else f"{len(runs)} runs")
    page.write_page(
        Path(output), title, _render_sections(runs), charts.STYLE + legend.make_style(runs)
    )
    return runs


def _render_sections(runs: list[Run]) -> Iterator[Html]:
    names = dict.fromkeys(
        name for run in runs for name in run.curves if name.startswith(VALIDATION_PREFIX)
    )
    overall_names = sorted(
        (name for name in names if name.count("/") == 1), key=lambda name: name != "eval/score"
    )
    task_metric_names = sorted(name for name in names if name not in overall_names)

    yield tables.render_results(runs, overall_names)
    yield _render_footnote(
        "Each value is the last one logged. Below a validation metric is the run's best value and "
        "its step, if that was better; bold marks the best run. Tokens/s is a median, and time "
        "excludes compilation and evaluation."
    )
    if not are_comparable(runs):
        yield page.render_paragraph(
            "These runs were evaluated on different examples or tokens, so their validation "
            "metrics are not comparable, and none is marked as the best."
        )
    for run in runs:
        if warning_text := " ".join(_iterate_warnings(run)):
            yield page.render_paragraph(legend.render_label(run), ": ", warning_text)
    yield from tables.render_settings(runs)

    if len(runs) > 1:
        yield legend.render_toggles(runs)
    downsampling_note = (
        "A long curve is drawn as a mean, with its highest and lowest values pale behind it. "
        "The later loss excludes the first fifth of the steps."
    )
    yield from _render_section(
        "Loss", _render_loss_charts(runs), _render_footnote(downsampling_note)
    )
    metrics = [name for name in overall_names if name not in _REDUNDANT_METRICS]
    yield from _render_section(
        "Validation metrics", [_render_validation_chart(runs, name) for name in metrics]
    )
    training = [
        render_chart(title, _select_curves(runs, name), scale)
        for name, (title, scale) in _TRAINING_CHARTS.items()
    ]
    yield from _render_section("Speed and training", training)
    if task_metric_names:
        yield page.render_heading("Validation by task")
        yield tables.render_task_results(runs, task_metric_names)
        grid = charts.render_grid(
            (_render_validation_chart(runs, name, is_small=True) for name in task_metric_names),
            is_small=True,
        )
        yield page.render_details(
            f"Curves ({len(task_metric_names)})",
            grid,
            is_open=len(task_metric_names) <= _MAX_EXPANDED_CHART_COUNT,
        )


def _render_footnote(text: str) -> Html:
    return page.render_paragraph(page.render_tag("small", text))


def _iterate_warnings(run: Run) -> Iterator[str]:
    if not run.curves:
        yield "It has logged no step yet."
    if not run.settings:
        yield "It has no config.gin, so its settings are unknown."
    if run.malformed_line_count:
        yield f"Unreadable lines of its log were skipped: {run.malformed_line_count:,}."
    non_finite_steps = {name: x[~np.isfinite(y)] for name, (x, y) in run.curves.items()}
    first_occurrences = [(steps[0], name) for name, steps in non_finite_steps.items() if len(steps)]
    if first_occurrences:
        step, name = min(first_occurrences, key=lambda first: first[0])
        count = sum(map(len, non_finite_steps.values()))
        yield (
            f"Non-finite values: {count:,}, the first in {name} at step {step:,.0f}. "
            "They are marked above the curves."
        )


def _render_section(heading: str, rendered_charts: Sequence[Html], *footnotes: Html) -> list[Html]:
    if not any(rendered_charts):
        return []
    return [page.render_heading(heading), *footnotes, charts.render_grid(rendered_charts)]


def _render_loss_charts(runs: list[Run]) -> list[Html]:
    """The initial drop dominates the scale, so each loss is also plotted without it."""
    losses = {title: _select_curves(runs, name) for name, title in _LOSS_TITLES.items()}
    rendered_charts = [render_chart(title, curves, "log") for title, curves in losses.items()]
    rendered_charts += [
        render_chart(f"Later {title.lower()}", _drop_initial_steps(curves), "log")
        for title, curves in losses.items()
    ]
    if len(runs) > 1:
        rendered_charts += [
            render_chart(title, _index_by_tokens(curves), "log", "tokens")
            for title, curves in losses.items()
        ]
    return rendered_charts


def _render_validation_chart(runs: list[Run], name: str, is_small: bool = False) -> Html:
    scale: Scale = "log" if name.endswith("loss") else "linear"
    return render_chart(
        name.removeprefix(VALIDATION_PREFIX), _select_curves(runs, name), scale, is_small=is_small
    )


def _select_curves(runs: list[Run], name: str) -> _Curves:
    return [(run, run.curves[name]) for run in runs if name in run.curves]


def _drop_initial_steps(curves: _Curves) -> _Curves:
    """Drops the first fifth of the median run length. Returns [] if that drops no point."""
    cutoff_step = statistics.median_high([curve.x[-1] for _, curve in curves] or [0]) / 5
    if all(curve.x[0] > cutoff_step for _, curve in curves):
        return []
    return [
        (run, Curve(x[x > cutoff_step], y[x > cutoff_step]))
        for run, (x, y) in curves
        if x[-1] > cutoff_step
    ]


def _index_by_tokens(curves: _Curves) -> _Curves:
    return [
        (run, Curve(np.interp(curve.x, *tokens), curve.y))
        for run, curve in curves
        if (tokens := run.curves.get("tokens")) and np.isfinite(tokens.y).all()
    ]
