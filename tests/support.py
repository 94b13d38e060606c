"""Shared test helpers: synthetic text, tiny runs, subprocesses and T5X's golden values."""

import json
import os
import random
import subprocess
import sys
import time
from pathlib import Path

import jax
import numpy as np

from t5jax.checkpoints import open_checkpoint
from t5jax.data.examples import Batch
from t5jax.data.unpacking import unpack_batch
from t5jax.model import Model, ModelConfig

ROOT = Path(__file__).parent.parent
FIXTURES = ROOT / "tests" / "fixtures"

WORDS = (  # noqa: SIM905
    "harbour ferry baker driver flour fog bay island morning evening river bridge market tower "
    "garden window letter candle mountain valley red green blue quiet old young carries sees "
    "finds opens follows paints the a near under beyond"
).split()


def generate_documents(count, seed=0):
    """Returns `count` sentences of 3 to 40 random words."""
    rng = random.Random(seed)
    return [" ".join(rng.choices(WORDS, k=rng.randint(3, 40))) + "." for _ in range(count)]


def write_corpus(path, count=1000):
    """Writes `count` synthetic documents to `path` as JSON lines, and returns `path`."""
    path.write_text(
        "".join(json.dumps({"text": text}) + "\n" for text in generate_documents(count))
    )
    return path


def make_gin_flags(**settings):
    """Converts keywords to flags: `Data__pack=False` becomes `--gin.Data.pack=False`."""
    return [f"--gin.{name.replace('__', '.')}={value}" for name, value in settings.items()]


def get_gin_bindings(flags):
    """Returns the `NAME=VALUE` of each `--gin.NAME=VALUE` in `flags`."""
    return [flag.removeprefix("--gin.") for flag in flags if flag.startswith("--gin.")]


def make_tiny_flags(**settings):
    """Returns the flags of a tiny run. Most tests share its shapes, and so its compiled step."""
    defaults = {
        "Model__d_model": 16,
        "Model__d_ff": 32,
        "Model__d_kv": 8,
        "Model__num_heads": 2,
        "Model__num_encoder_layers": 1,
        "Model__num_decoder_layers": 1,
        "Optimizer__min_dim_size_to_factor": 16,
        "TASK_FEATURE_LENGTHS": {"inputs": 32},
        "BATCH_SIZE": 8,
        "TRAIN_STEPS": 6,
        "LOG_PERIOD": 2,
        "EVAL_STEPS": 2,
    }
    files = ["--gin_file=gin/runs/pretrain.gin", "--gin_file=gin/sizes/t5/tiny.gin"]
    return [*files, *make_gin_flags(**{**defaults, **settings})]


def read_metrics(run_directory):
    """Returns the records of metrics.jsonl."""
    return [json.loads(line) for line in (run_directory / "metrics.jsonl").read_text().splitlines()]


def read_last_logged_step(run_directory):
    """Returns the step of the last complete line of metrics.jsonl, or 0 if there is none."""
    path = run_directory / "metrics.jsonl"
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    if not lines:
        return 0
    first_field = lines[-1].split(",")[0]
    return int(first_field.split()[-1])


def read_metrics_without_timings(run_directory):
    timing_keys = ("tokens_per_second", "seconds_per_step")
    return [
        {key: value for key, value in record.items() if key not in timing_keys}
        for record in read_metrics(run_directory)
    ]


def load_model_and_params(checkpoint_path):
    checkpoint = open_checkpoint(str(checkpoint_path))
    model = Model(checkpoint.config)
    return model, checkpoint.read_weights(model.shapes)


def assert_checkpoints_identical(actual_path, expected_path):
    """Asserts that the weights of two checkpoints are bitwise identical."""
    _, actual = load_model_and_params(actual_path)
    _, expected = load_model_and_params(expected_path)
    assert actual.keys() == expected.keys()
    for name in actual:
        assert np.asarray(actual[name]).tobytes() == np.asarray(expected[name]).tobytes(), name


def assert_close(actual, expected, tolerance):
    """Asserts that two dictionaries of arrays are equal within an absolute `tolerance`."""
    assert actual.keys() == expected.keys()
    for name in actual:
        np.testing.assert_allclose(
            actual[name], expected[name], atol=tolerance, rtol=0, err_msg=name
        )


def start_t5jax(*args, env=None, **options):
    """Starts `t5jax` in a subprocess. `options` are passed to `subprocess.Popen`."""
    command = [sys.executable, "-m", "t5jax", *map(str, args)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(command, env={**os.environ, **(env or {})}, **{**pipes, **options})


def wait_for_exit(process, expected_status=0, timeout_seconds=300):
    """Returns stdout and stderr. Asserts the exit status, and that there is no traceback."""
    try:
        stdout, stderr = process.communicate(timeout=timeout_seconds)
    finally:
        process.kill()
    assert process.returncode == expected_status, stderr
    assert "Traceback" not in (stderr or ""), stderr
    return stdout, stderr


def wait_until(condition, process, timeout_seconds=120):
    """Polls `condition`. Fails if `process` exits first."""
    deadline = time.monotonic() + timeout_seconds
    while not condition():
        assert process.poll() is None, process.stderr.read()
        assert time.monotonic() < deadline
        time.sleep(0.005)


def run_python(code, *args, env=None, executable=sys.executable):
    """Runs `code` in a subprocess, and returns its stdout."""
    command = [executable, "-c", code, *map(str, args)]
    environment = {**os.environ, **(env or {})}
    result = subprocess.run(command, capture_output=True, text=True, env=environment, cwd=ROOT)
    assert result.returncode == 0, result.stderr
    return result.stdout


_GOLDEN_DIMENSIONS = {
    "vocab_size": 256,
    "d_model": 32,
    "d_kv": 8,
    "num_encoder_layers": 2,
    "num_decoder_layers": 2,
}
GOLDEN_CONFIGS = {
    "t5_1_0": ModelConfig(
        **_GOLDEN_DIMENSIONS,
        num_heads=2,
        d_ff=40,
        feed_forward="relu",
        tie_logits=True,
        scale_logits=True,
    ),
    "t5_1_1": ModelConfig(
        **_GOLDEN_DIMENSIONS,
        num_heads=4,
        d_ff=24,
        feed_forward="gated-gelu",
        tie_logits=False,
        scale_logits=False,
    ),
}


class GoldenReference:
    """The inputs, parameters and outputs that T5X recorded for one tiny model."""

    def __init__(self, test_data_root, family):
        self.family, self.config = family, GOLDEN_CONFIGS[family]
        self.arrays = dict(np.load(test_data_root / "golden" / f"{family}_tiny.npz"))
        features = (
            "encoder_input_tokens",
            "encoder_segment_ids",
            "decoder_target_tokens",
            "decoder_segment_ids",
        )
        self.batch = Batch(*(self.arrays[f"batch/{name}"] for name in features))

    def get_params(self, prefix):
        """Returns the arrays under `prefix`, by their names without it."""
        return {
            name.removeprefix(f"{prefix}/"): array
            for name, array in self.arrays.items()
            if name.startswith(f"{prefix}/")
        }


@jax.jit(static_argnums=0)
def _compute_logits(model, params, inputs, targets):
    batch = unpack_batch(model.config, Batch(inputs, inputs > 0, targets, targets * 0 + 1))
    return model.compute_logits(params, model.compute_states(params, batch))


def compute_reference_logits(model, params, inputs, targets):
    """Returns logits `[len(targets), V]` from one forward pass, without a KV cache."""
    padded = (np.pad(ids, (0, -len(ids) % 32))[None] for ids in (inputs, targets))
    return np.asarray(_compute_logits(model, params, *padded))[0, : len(targets)]
