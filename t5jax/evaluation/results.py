"""Evaluation results: benchmark averages, and their formatting as text tables."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sequence
from statistics import fmean
from typing import Any

from t5jax.data.mixtures.mixture import Mixture
from t5jax.evaluation import published
from t5jax.evaluation.base import EvaluationResult, Evaluator
from t5jax.io.text_table import Alignment, format_table


@dataclasses.dataclass(frozen=True)
class TaskResult:
    """The result of one task.

    Attributes:
        evaluator: holds the evaluated examples.
        evaluation: the metrics and predictions.
        has_official_size: whether the number of examples is that of the official split.
        notes: reasons why the scores may not be comparable with published ones.
        decoding: the decoding settings; None for a prediction file.
        is_limited: whether `--limit` may have excluded examples.
    """

    evaluator: Evaluator
    evaluation: EvaluationResult
    has_official_size: bool
    notes: list[str]
    decoding: dict[str, Any] | None
    is_limited: bool = False


@dataclasses.dataclass(frozen=True)
class MixtureResults:
    """The results of one task or mixture.

    Attributes:
        mixture: the evaluated tasks.
        split: the evaluated split.
        source: the checkpoint or prediction file.
        model_size: the published model size to compare with, such as `Base`.
        tasks: the results by task name.
        missing_splits: by task name, an error message for each split that was not found.
    """

    mixture: Mixture
    split: str
    source: str
    model_size: str
    tasks: Mapping[str, TaskResult]
    missing_splits: Mapping[str, str]

    def get_scores(self) -> dict[str, dict[str, Any]]:
        """Returns `{task: {metric: value}}`, plus a benchmark's average under its name."""
        scores: dict[str, dict[str, Any]] = {
            name: {**result.evaluation.metrics, "examples": result.evaluator.example_count}
            for name, result in self.tasks.items()
        }
        benchmark_names = [name for group in self.mixture.benchmark_groups for name in group]
        benchmark_results = self._benchmark_results
        task_scores = {
            name: result.evaluation.score
            for name, result in benchmark_results.items()
            if result.evaluation.score is not None
        }
        if task_scores:
            results = benchmark_results.values()
            mean_metrics = _compute_mean_metrics(results) if self.mixture.is_multilingual else {}
            is_complete = len(task_scores) == len(benchmark_names)
            scores[self.mixture.name] = {
                **mean_metrics,
                "average": self.mixture.average_scores(task_scores),
                "official": is_complete and all(result.has_official_size for result in results),
                "examples": sum(result.evaluator.example_count for result in results),
            }
        return scores

    @property
    def _benchmark_results(self) -> dict[str, TaskResult]:
        """The results of the tasks that count in the benchmark's average."""
        names = (name for group in self.mixture.benchmark_groups for name in group)
        return {name: self.tasks[name] for name in names if name in self.tasks}

    @property
    def languages(self) -> dict[str, str]:
        """The language of each task of a multilingual benchmark; otherwise empty."""
        if not (self.mixture.is_multilingual and self._benchmark_results):
            return {}
        return {task.name: getattr(task, "language", "") for task in self.mixture.tasks}

    def format_language_table(self) -> Iterator[str]:
        """Yields the lines of a table with a row per language, the mean and published means."""
        benchmark_results = self._benchmark_results
        published_means = published.get_language_means(self.mixture.name, self.model_size)
        metrics = list(
            dict.fromkeys(
                metric
                for result in benchmark_results.values()
                for metric in result.evaluation.metrics
            )
        )

        def format_row(
            label: str, example_count: str, values: Mapping[str, float]
        ) -> Sequence[str]:
            return label, example_count, *(_format_score(values.get(metric)) for metric in metrics)

        rows = [(self.mixture.name, "Examples", *metrics)] + [
            format_row(
                self.languages[name],
                f"{result.evaluator.example_count:,}",
                result.evaluation.metrics,
            )
            for name, result in benchmark_results.items()
        ]
        is_complete = len(benchmark_results) == len(self.mixture.benchmark_groups)
        mean_metrics = _compute_mean_metrics(benchmark_results.values())
        rows.append(format_row("mean" if is_complete else "partial mean", "", mean_metrics))
        published_means = {
            model: means for model, means in published_means.items() if means.keys() & metrics
        }
        rows += [format_row(f"{model}*", "", means) for model, means in published_means.items()]
        score_alignments: list[Alignment] = ["right"] * len(metrics)
        yield from format_table(rows, ["left", "right", *score_alignments])
        yield ""
        if published_means:
            yield "* Published means over all the languages; test sets, but for TyDi QA."

    def format_rows(self) -> Iterator[Sequence[str]]:
        """Yields rows of task name, example count, metric name, score and published score."""
        for task, scores in self.get_scores().items():
            leading_cells = (task, f"{scores.pop('examples'):,}")
            label = "average" if scores.pop("official", True) else "partial average"
            for metric, value in scores.items() or [("(no score)", None)]:
                published_score = published.get_score(task, metric, self.model_size)
                if metric == "average":
                    metric, published_score = label, self._compute_published_average()
                yield *leading_cells, metric, _format_score(value), _format_score(published_score)
                leading_cells = ("", "")

    def _compute_published_average(self) -> float | None:
        """Averages over the evaluated tasks only, whereas GLUE's leaderboard includes WNLI."""
        scores = {}
        for name, result in self._benchmark_results.items():
            metrics = result.evaluator.primary_metrics or result.evaluation.metrics
            published_scores = [
                published.get_score(name, metric, self.model_size) for metric in metrics
            ]
            if not published_scores or None in published_scores:
                return None
            scores[name] = fmean(filter(None, published_scores))
        return self.mixture.average_scores(scores)

    def format_notes(self) -> Iterator[str]:
        """Yields the notes on missing splits and on tasks, with identical notes merged."""
        languages = self.languages
        if languages and self.missing_splits:
            codes = " ".join(languages[name] for name in self.missing_splits)
            yield f"Not found: {codes}. {next(iter(self.missing_splits.values()))}"
        else:
            yield from dict.fromkeys(self.missing_splits.values())
        tasks_by_note: dict[str, list[str]] = {}
        for name, result in self.tasks.items():
            for note in result.notes:
                tasks_by_note.setdefault(note, []).append(languages.get(name, name))
        yield from (f"{' '.join(names)}: {note}" for note, names in tasks_by_note.items())
        if not self.get_scores().get(self.mixture.name, {}).get("official", True):
            yield "The average is of what was found; do not compare it with others."


def format_results(mixture_results: Sequence[MixtureResults]) -> Iterator[str]:
    """Yields the report's lines: one shared table, and one per multilingual benchmark."""
    yield f"{mixture_results[0].source} on the {mixture_results[0].split} split\n"
    rows = [
        row for results in mixture_results if not results.languages for row in results.format_rows()
    ]
    if rows:
        has_published = any(row[-1] for row in rows)
        header = "Task", "Examples", "Metric", "Score", f"T5-{mixture_results[0].model_size}*"
        alignments: list[Alignment] = ["left", "right", "left", "right", "right"]
        column_count = 5 if has_published else 4
        cells = [row[:column_count] for row in (header, *rows)]
        yield from format_table(cells, alignments[:column_count])
        yield ""
        if has_published:
            yield "* Published, after fine-tuning on each task; test sets, but for SQuAD."
    for results in mixture_results:
        if results.languages:
            yield from results.format_language_table()
        yield from results.format_notes()


def _compute_mean_metrics(results: Iterable[TaskResult]) -> dict[str, float]:
    """Returns the mean of each metric that all `results` have."""
    task_metrics = [result.evaluation.metrics for result in results]
    common_names = [
        name for name in task_metrics[0] if all(name in metrics for metrics in task_metrics)
    ]
    return {name: fmean(metrics[name] for metrics in task_metrics) for name in common_names}


def _format_score(number: float | None) -> str:
    return "" if number is None else f"{number:.2f}"
