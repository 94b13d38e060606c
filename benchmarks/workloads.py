"""The real inputs of the inference benchmarks, sampled from the tasks' official files."""

import random
from typing import NamedTuple

from t5jax import tasks
from t5jax.data.config import DataConfig
from t5jax.data.objectives.span_corruption import SpanCorruption
from t5jax.evaluation.evaluators import SupervisedEvaluator

MODELS = {"t5-small": "google-t5/t5-small", "flan-t5-base": "google/flan-t5-base"}


class Workload(NamedTuple):
    """A task's split, its output limit, and the number of inputs for each of `MODELS`."""

    task: str
    split: str
    max_length: int
    input_counts: tuple[int, int]

    def read_pairs(self, data_directory: str, model: str) -> list[tuple[str, str]]:
        """Returns a fixed sample of (input, target) from the second half of the split."""
        config = DataConfig(task=self.task, data_dir=data_directory)
        (task,) = tasks.load_mixture(config, SpanCorruption()).tasks
        pairs = SupervisedEvaluator.from_task(task, self.split, None).pairs
        input_count = self.input_counts[list(MODELS).index(model)]
        sample = random.Random(0).sample(pairs[len(pairs) // 2 :], input_count)
        return [(pair.inputs, pair.targets) for pair in sample]


WORKLOADS = {
    "news": Workload("wmt_en_de", "test", 256, (256, 64)),
    "SQuAD": Workload("squad", "validation", 64, (64, 16)),
    "CNN/DM": Workload("cnn_dailymail", "test", 200, (16, 4)),
    "QNLI": Workload("glue_qnli", "validation", 8, (256, 64)),
}
