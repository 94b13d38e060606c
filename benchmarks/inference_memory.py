"""The peak memory of `predict`, with a very small model, as the number of inputs grows."""

import itertools
import sys

from benchmarks.common import BenchmarkContext, make_minimal_run_flags, measure_command, run_t5jax


def run_benchmark(context: BenchmarkContext) -> None:
    directory = context.temporary_directory
    text_path, vocabulary_path = directory / "inputs.txt", directory / "small.model"
    run_t5jax(
        "vocab", f"--input={context.corpus_path}", f"--output={vocabulary_path}", "--size=512"
    )
    binding = f"VOCABULARY_PATH={vocabulary_path}"
    run_t5jax("train", *make_minimal_run_flags(context.corpus_path, directory / "run", 1, binding))
    lines = [" ".join(text.split()[:3]) + "\n" for text in context.documents]
    flags = f"--checkpoint={directory / 'run'}", f"--input={text_path}", "--max-length=2"
    for input_count in 100_000, 1_000_000:
        text_path.write_text("".join(itertools.islice(itertools.cycle(lines), input_count)))
        peak_bytes, seconds = measure_command([sys.executable, "-m", "t5jax", "predict", *flags])
        print(f"{input_count:,} inputs: {peak_bytes >> 20} MB, {seconds:.0f} s", flush=True)
