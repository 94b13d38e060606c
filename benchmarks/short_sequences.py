"""Fine-tuning t5-small on short sequences: packing in `t5jax train` against length bucketing."""

import itertools
import json
import statistics

from benchmarks.common import (
    MODEL_NAME,
    BenchmarkContext,
    get_torch_settings,
    make_gin_flags,
    print_comparison,
    run_t5jax,
)
from t5jax.config.parsing import load_config
from t5jax.setup.data import build_pipeline
from t5jax.setup.experiment import open_experiment

STEP_COUNT = 12
GROUPED_BATCH_COUNT = 50  # As many as Transformers' own sampler sorts together.


def run_benchmark(context: BenchmarkContext) -> None:
    for task in ("glue_sst2", "glue_cola") if context.data_directory else ("sentences",):
        if context.is_selected(task):
            _compare_with_peer(context, task)


def _compare_with_peer(context: BenchmarkContext, task: str) -> None:
    if context.data_directory:
        data_bindings = [f"MIXTURE_OR_TASK_NAME={task}", f"DATA_DIR={context.data_directory}"]
    else:
        pairs = ({"input": line, "target": str(len(line) % 2)} for line in context.lines)
        (context.temporary_directory / "pairs.jsonl").write_text("\n".join(map(json.dumps, pairs)))
        data_bindings = [f"TRAIN_FILES={context.temporary_directory / 'pairs.jsonl'}"]
    files = ["gin/runs/finetune.gin"]
    run_directory = context.temporary_directory / task
    bindings = [
        *data_bindings,
        f"INITIAL_CHECKPOINT_PATH={MODEL_NAME}",
        f"MODEL_DIR={run_directory}",
        "LOG_PERIOD=1",
    ]
    bindings += [f"TRAIN_STEPS={1 + STEP_COUNT}", "EVAL_STEPS=0", "EVALUATOR_NUM_EXAMPLES=0"]
    run_t5jax("train", *make_gin_flags(files, bindings))
    first_line, *lines = map(json.loads, (run_directory / "metrics.jsonl").read_text().splitlines())
    examples_per_update = (lines[-1]["examples"] - first_line["examples"]) / STEP_COUNT
    t5jax_rate = examples_per_update / statistics.mean(line["seconds_per_step"] for line in lines)

    batch_size = round(examples_per_update)
    pipeline = build_pipeline(open_experiment(load_config(files, bindings)))
    stream = itertools.islice(
        pipeline.mixture.iterate_examples(pipeline.read_options), batch_size * GROUPED_BATCH_COUNT
    )
    examples = sorted((example for example, _ in stream), key=lambda example: len(example.inputs))
    # Batches at evenly spaced length quantiles. The first is a warmup, and is not timed.
    batch_indices = [GROUPED_BATCH_COUNT - 1]
    batch_indices += [
        int((step + 0.5) * GROUPED_BATCH_COUNT / STEP_COUNT) for step in range(STEP_COUNT)
    ]
    batches = []
    for index in batch_indices:
        features = zip(*examples[index * batch_size : (index + 1) * batch_size], strict=True)
        batches.append([[ids.tolist() for ids in feature] for feature in features])
    (context.temporary_directory / "batches.json").write_text(json.dumps(batches))
    case = {
        "model": MODEL_NAME,
        "batches": context.temporary_directory / "batches.json",
        **get_torch_settings(),
    }
    peer_rates = {}
    for attention in ("sdpa", "eager"):
        result = context.run_peer(
            "transformers_step.py", {**case, "attention": attention, "compile": False}
        )
        peer_rates[f"Transformers, {attention}, grouped by length"] = batch_size / result["seconds"]
    print_comparison(
        f"Fine-tuning on {task}, {batch_size} examples per update",
        t5jax_rate,
        peer_rates,
        "examples/s",
    )
