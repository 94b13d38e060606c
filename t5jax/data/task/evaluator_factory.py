"""The interface through which a task selects its evaluator, which a higher layer implements."""

from typing import Any, Protocol

from t5jax.data.objectives.supervised import SupervisedObjective
from t5jax.data.sources.base import Source
from t5jax.data.task.read_options import ReadOptions
from t5jax.vocabulary import Vocabulary


class LabelledRecords(Protocol):
    """The subset of `SupervisedTask` that evaluation uses."""

    @property
    def name(self) -> str: ...

    @property
    def source(self) -> Source: ...

    @property
    def objective(self) -> SupervisedObjective: ...


class SeqioExamples(Protocol):
    """The subset of `SeqioTask` that evaluation uses."""

    @property
    def task(self) -> Any:
        """The `seqio.Task`."""

    @property
    def code_digest(self) -> str:
        """A digest of the modules that define it."""

    @property
    def vocabulary(self) -> Vocabulary: ...

    def get_dataset(self, options: ReadOptions) -> Any:
        """Returns its examples as a `tf.data.Dataset`."""


class EvaluatorFactory[T](Protocol):
    """A visitor with one method for each form of evaluation data. None means no evaluation."""

    def from_records(self, task: LabelledRecords) -> T | None: ...

    def from_seqio(self, task: SeqioExamples) -> T | None: ...
