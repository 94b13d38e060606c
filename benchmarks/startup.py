"""Startup time: from the command line to the first result, with a warm compilation cache."""

import json
import subprocess
import sys
import time

from benchmarks.common import MODEL_NAME, BenchmarkContext, run_command, run_t5jax

SENTENCE = "translate English to German: The house is wonderful."
TRANSFORMERS_SCRIPT = f"""
import transformers
tokenizer = transformers.AutoTokenizer.from_pretrained({json.dumps(MODEL_NAME)})
model = transformers.AutoModelForSeq2SeqLM.from_pretrained({json.dumps(MODEL_NAME)})
print(tokenizer.decode(model.generate(**tokenizer({json.dumps(SENTENCE)}, return_tensors="pt"))[0]))
"""


def run_benchmark(context: BenchmarkContext) -> None:
    """Runs each command twice, and reports the second time."""
    for attempt in range(2):
        first_update_seconds = _measure_time_to_first_update(context, attempt)
        start = time.perf_counter()
        run_t5jax("predict", "--checkpoint", MODEL_NAME, SENTENCE)
        t5jax_seconds = time.perf_counter() - start
        start = time.perf_counter()
        run_command(
            [context.peer_python, "-c", TRANSFORMERS_SCRIPT], HF_HUB_OFFLINE="1" if attempt else ""
        )
        peer_seconds = time.perf_counter() - start
    print(f"\nStartup to the first update of a tiny model: {first_update_seconds:.1f} s")
    print(
        "A new process for one sentence: "
        f"t5jax {t5jax_seconds:.1f} s, Transformers {peer_seconds:.1f} s",
        flush=True,
    )


def _measure_time_to_first_update(context: BenchmarkContext, attempt: int) -> float:
    flags = [
        "--gin_file=gin/runs/pretrain.gin",
        "--gin_file=gin/sizes/t5_1_1/tiny.gin",
        f"--gin.TRAIN_FILES={context.corpus_path}",
        f"--gin.MODEL_DIR={context.temporary_directory / f'launch_{attempt}'}",
        "--gin.BATCH_SIZE=2",
        "--gin.TRAIN_STEPS=1000",
    ]
    start = time.perf_counter()
    command = [sys.executable, "-m", "t5jax", "train", *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        next(line for line in process.stderr or () if line.startswith("Step 1/"))
        process.kill()
    return time.perf_counter() - start
