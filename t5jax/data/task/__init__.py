"""The task interface, `Task`, and its implementations for pretraining and supervised data.

The third implementation, for user-defined SeqIO tasks, is `t5jax.data.seqio.task.SeqioTask`; it
is separate because it imports TensorFlow. Callers never test a task's class.
"""

from t5jax.data.shuffle.block_examples import Objective
from t5jax.data.task.base import Task
from t5jax.data.task.pretraining import PretrainingTask
from t5jax.data.task.read_options import (
    ExampleIterator,
    NoExamplesError,
    ReadOptions,
    TaskHistory,
    make_reader_options,
)
from t5jax.data.task.record_task import RecordTask
from t5jax.data.task.supervised import SupervisedTask

__all__ = [
    "ExampleIterator",
    "NoExamplesError",
    "Objective",
    "PretrainingTask",
    "ReadOptions",
    "RecordTask",
    "SupervisedTask",
    "Task",
    "TaskHistory",
    "make_reader_options",
]
