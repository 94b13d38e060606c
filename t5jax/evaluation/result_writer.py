"""The output directory of `t5jax eval`: one model's results on one split, written task by task."""

import hashlib
import itertools
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from t5jax import __version__
from t5jax.data.objectives.supervised import Submission
from t5jax.errors import UserError
from t5jax.evaluation import submissions
from t5jax.evaluation.base import EvaluationResult, Evaluator
from t5jax.evaluation.results import MixtureResults
from t5jax.io import atomic_write, json_files

_SCORES_FILENAME = "results.json"
_DETAILS_FILENAME = "details.json"
_TABLE_FILENAME = "results.md"
_SUBMISSION_DIRECTORY = "submission"
_TABLE_HEADER = "| Task | Examples | Metric | Score |\n|---|--:|---|--:|"
_GENERATED_TABLE = re.compile(rf"{re.escape(_TABLE_HEADER)}\n(\| `.*` \| \S+ \|\n)*".encode())
_BLANK_ROW = {"input": "", "target": "", "prediction": ""}


def compute_digest(*parts: Any) -> str:
    """Returns the first 16 hexadecimal digits of the SHA-256 of `parts`, serialized as JSON."""
    return hashlib.sha256(json.dumps(parts, default=str).encode()).hexdigest()[:16]


class ResultWriter:
    """Writes results to a directory, and reads cached results from it.

    Args:
        path: the output directory.
        overwrite: if False, only files that the directory's details.json lists are replaced.
    """

    def __init__(self, path: Path, overwrite: bool):
        atomic_write.check_writable(path)
        self.path, self._overwrite = path, overwrite
        self._scores: dict[str, dict[str, Any]] = {}
        self._details: dict[str, Any] = {"tasks": {}}
        self._outdated_paths: set[Path] = set()

    def begin_evaluation(
        self,
        model_digest: str,
        split: str,
        evaluators: Mapping[str, Evaluator],
        task_digests: Mapping[str, str],
    ) -> None:
        """Checks the directory for conflicts, and loads its results if they are still valid.

        Args:
            model_digest: a digest of the weights.
            split: the evaluated split.
            evaluators: by task name.
            task_digests: by task name, a digest of everything else that the scores depend on.

        Raises:
            UserError: without `overwrite`, if an output file was written by another program, or the
                stored results are for another model, split, examples or settings.
        """
        self._task_digests = task_digests
        self._details = {"model": model_digest, "split": split, "tasks": {}}
        stored = self._read_details()
        generated_paths = self._list_generated_paths(stored) if stored else set()
        if self._overwrite:
            self._outdated_paths = generated_paths
            return
        for path in sorted(self._list_output_paths(evaluators, split) - generated_paths):
            if path.exists():
                raise UserError(
                    f"{path} exists, and `t5jax eval` did not write it. Choose another "
                    "--output-dir, or add --overwrite to replace the file."
                )
        if not (stored and (self.path / _SCORES_FILENAME).exists()):
            return
        with json_files.translate_schema_errors(self.path, "t5jax eval"):
            tasks = stored["tasks"]
            changed_tasks = [
                name
                for name in task_digests
                if name in tasks and tasks[name]["work"] != task_digests[name]
            ]
        is_same_model = (stored["model"], stored["split"]) == (model_digest, split)
        if changed_tasks or not is_same_model:
            conflict = "another model or split"
            if is_same_model:
                conflict = f"{changed_tasks[0]} with other examples or settings"
            raise UserError(
                f"{self.path} holds the results of {conflict}. Choose another --output-dir, or "
                "add --overwrite."
            )
        self._details = stored
        self._scores = json_files.read_json(self.path / _SCORES_FILENAME)

    def read_cached_result(self, task: str) -> tuple[EvaluationResult, list[str]] | None:
        """Returns the stored result and notes of `task`, or None if it has not been evaluated."""
        details = self._details["tasks"].get(task)
        path = self._get_predictions_path(task)
        if not (details and task in self._scores and path.exists()):
            return None
        metrics = {name: value for name, value in self._scores[task].items() if name != "examples"}
        predictions = list(
            json_files.read_json_lines(path, lambda row: [] if row == _BLANK_ROW else [row])
        )
        return EvaluationResult(metrics, details["score"], predictions), details["notes"]

    def write_task_result(self, results: MixtureResults, task: str) -> None:
        """Writes the files of `task`, one of the tasks of `results`, and updates the averages."""
        while self._outdated_paths:
            self._outdated_paths.pop().unlink(missing_ok=True)
        result = results.tasks[task]
        evaluator, predictions = result.evaluator, result.evaluation.predictions
        submission = None if result.is_limited else _get_submission(evaluator, results.split)
        self._details["tasks"][task] = {
            "rules": evaluator.scoring_rules,
            "official_size": result.has_official_size,
            "decoding": result.decoding,
            "score": result.evaluation.score,
            "notes": result.notes,
            "submission": submission and submission.filename,
            "work": self._task_digests[task],
        }
        notes = self._details.setdefault("notes_of", {})
        notes[results.mixture.name] = list(results.format_notes())
        self._details |= {
            "source": results.source,
            "version": __version__,
            "notes": [*itertools.chain(*notes.values()), *self.describe_submission()],
        }
        # A stored average is never replaced by one over fewer examples.
        for name, scores in results.get_scores().items():
            if scores["examples"] >= self._scores.get(name, scores)["examples"]:
                self._scores[name] = scores

        # details.json is written first, so that it lists every file even after an interruption.
        _write_lines(self.path / _DETAILS_FILENAME, [json.dumps(self._details, indent=2)])
        _write_lines(self._get_predictions_path(task), _format_predictions(evaluator, predictions))
        if submission:
            lines = evaluator.format_submission([row["prediction"] for row in predictions])
            _write_lines(self.path / _SUBMISSION_DIRECTORY / submission.filename, lines)
        _write_lines(self.path / _SCORES_FILENAME, [json.dumps(self._scores, indent=2)])
        _write_lines(self.path / _TABLE_FILENAME, self._format_markdown())

    def describe_submission(self) -> list[str]:
        """Returns a message for each benchmark whose submission is incomplete."""
        filenames = {task.get("submission") for task in self._details["tasks"].values()}
        filenames |= {path.name for path in (self.path / _SUBMISSION_DIRECTORY).glob("*")}
        return list(submissions.describe_missing_files(filenames))

    def _read_details(self) -> dict[str, Any] | None:
        """Returns None if details.json is missing or was written by another program."""
        if not (path := self.path / _DETAILS_FILENAME).is_file():
            return None
        try:
            details = json.loads(path.read_bytes())
        except ValueError:
            return None
        is_generated = (
            isinstance(details, dict) and {"model", "split", "notes_of"} <= details.keys()
        )
        return details if is_generated else None

    def _list_generated_paths(self, details: Mapping[str, Any]) -> set[Path]:
        """Returns the files of the evaluations in `details`, except for an edited results.md."""
        paths = {self.path / _SCORES_FILENAME, self.path / _DETAILS_FILENAME}
        with json_files.translate_schema_errors(self.path, "t5jax eval"):
            for name, task in details["tasks"].items():
                paths.add(self._get_predictions_path(Path(name).name))
                filenames = submissions.ALL_FILENAMES if details["split"] == "test" else set()
                if "submission" in task:  # Version 0.3.0 did not record the filename.
                    filenames &= {task["submission"]}
                paths |= {self.path / _SUBMISSION_DIRECTORY / filename for filename in filenames}
        table_path = self.path / _TABLE_FILENAME
        if table_path.is_file() and _GENERATED_TABLE.fullmatch(table_path.read_bytes()):
            paths.add(table_path)
        return paths

    def _list_output_paths(self, evaluators: Mapping[str, Evaluator], split: str) -> set[Path]:
        paths = {
            self.path / name for name in (_SCORES_FILENAME, _DETAILS_FILENAME, _TABLE_FILENAME)
        }
        for name, evaluator in evaluators.items():
            paths.add(self._get_predictions_path(name))
            if submission := _get_submission(evaluator, split):
                paths.add(self.path / _SUBMISSION_DIRECTORY / submission.filename)
        return paths

    def _get_predictions_path(self, task: str) -> Path:
        return self.path / f"{task}.predictions.jsonl"

    def _format_markdown(self) -> Iterable[str]:
        yield _TABLE_HEADER
        for task, scores in self._scores.items():
            prefix = "" if scores.get("official", True) else "partial "
            for metric in (name for name in scores if name not in ("examples", "official")):
                example_count, score = scores["examples"], scores[metric]
                yield f"| `{task}` | {example_count:,} | {prefix}`{metric}` | {score:.2f} |"


def _get_submission(evaluator: Evaluator, split: str) -> Submission | None:
    return evaluator.official_splits.submission if split == "test" else None


def _format_predictions(
    evaluator: Evaluator, predictions: Sequence[Mapping[str, Any]]
) -> Iterable[str]:
    """Returns JSON lines, with a blank row for each row of the user's table that has no record."""
    rows = list(predictions)
    for index in evaluator.skipped_rows:
        if index <= len(rows):
            rows.insert(index, _BLANK_ROW)
    return map(atomic_write.encode_json, rows)


def _write_lines(path: Path, lines: Iterable[str]) -> None:
    with (
        atomic_write.write_atomically(path) as temporary_path,
        temporary_path.open("w", encoding="utf-8") as file,
    ):
        file.writelines(f"{line}\n" for line in lines)
