"""Span corruption on the English text that ships with Python: help topics and docstrings."""

import ast
import functools
import sysconfig
import tokenize
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from pydoc_data import topics

from t5jax.data.config import DataConfig
from t5jax.data.objectives.base import UnsupervisedObjective
from t5jax.data.sources import base
from t5jax.data.sources.leakage import is_holdout_text
from t5jax.data.task import PretrainingTask

_EXCLUDED_DIRECTORIES = {
    "site-packages",
    "dist-packages",
    "test",
    "tests",
    "idle_test",
    "encodings",
}
_MIN_WORDS = 8
_HOLDOUT_ONE_IN = 25


def create_tasks(config: DataConfig, objective: UnsupervisedObjective) -> Iterator[PretrainingTask]:
    """Yields the pretraining task on Python's documentation."""
    description = "span corruption on Python's own documentation; needs no download"
    yield PretrainingTask(
        "python_docs_span_corruption", _PythonDocs(), objective, description, "en"
    )


class _PythonDocs(base.Source):
    splits = ("train", "validation")

    def get_shards(self, split: str) -> Sequence[base.Shard]:
        return _create_shards(is_validation=split != "train")

    def count_records(self, split: str) -> None:
        return None


@functools.cache
def _create_shards(is_validation: bool) -> Sequence[base.Shard]:
    paragraphs = (
        paragraph
        for paragraph in _collect_paragraphs()
        if is_holdout_text(paragraph, _HOLDOUT_ONE_IN) == is_validation
    )
    return base.spool_records({"text": paragraph} for paragraph in paragraphs)


@functools.cache
def _collect_paragraphs() -> list[str]:
    """Returns the distinct prose paragraphs, so that none is in both splits."""
    texts = [*topics.topics.values(), *_iterate_stdlib_docstrings()]
    paragraphs = {" ".join(part.split()) for text in texts for part in text.split("\n\n")}
    return sorted(filter(_is_prose, paragraphs))


def _is_prose(paragraph: str) -> bool:
    letter_count = sum(map(str.isalpha, paragraph))
    is_sentence = paragraph.count(" ") >= _MIN_WORDS - 1 and ">>>" not in paragraph
    return is_sentence and letter_count > 0.72 * len(paragraph)


def _iterate_stdlib_docstrings() -> Iterator[str]:
    """Yields the standard library's docstrings. Its modules are parsed, never imported."""
    root = Path(sysconfig.get_path("stdlib"))
    packages = [
        path for path in root.iterdir() if path.is_dir() and path.name not in _EXCLUDED_DIRECTORIES
    ]
    for path in [
        *root.glob("*.py"),
        *(file for package in packages for file in package.rglob("*.py")),
    ]:
        if _EXCLUDED_DIRECTORIES.isdisjoint(path.relative_to(root).parts):
            with tokenize.open(path) as file, warnings.catch_warnings(action="ignore"):
                yield from _iterate_docstrings(ast.parse(file.read()))


def _iterate_docstrings(node: ast.Module | ast.ClassDef | ast.FunctionDef) -> Iterator[str]:
    yield ast.get_docstring(node) or ""
    for child in node.body:
        if isinstance(child, ast.ClassDef | ast.FunctionDef):
            yield from _iterate_docstrings(child)
