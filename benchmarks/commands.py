"""End-to-end time and peak memory of every command and of the Python API, at two workload sizes."""

import csv
import itertools
import json
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

from benchmarks.common import (
    BenchmarkContext,
    make_gin_flags,
    make_minimal_run_flags,
    measure_command,
)

MODEL_NAME = "google/flan-t5-small"
SCALES = (1, 10)
TITLES = {
    "vocab": "vocab: 1 MB",
    "clean": "clean: 5 MB",
    "preview": "preview: 5 MB",
    "pretrain": "train: 100 steps on 5 MB",
    "finetune": "train: 10 steps on 20,000 pairs",
    "predict": "predict: 50 rows",
    "score": "score: 100 rows",
    "embed": "embed: 100 rows",
    "eval": "eval: 50 rows",
    "eval_predictions": "eval --predictions: 2,000 rows",
    "python": "Python: generate, score, embed 20 rows",
    "export": "export: Small; Base",
    "audit": "audit: 4 samples, 5 MB",
    "report": "report: 20,000 logged steps",
    "plan": "plan: Small; 11B",
    "bench": "bench: 10 steps",
    "tasks": "tasks",
}
_PYTHON_API_SCRIPT = """
import csv, sys, t5jax
inputs, targets = zip(*list(csv.reader(open(sys.argv[2], newline="")))[1:])
t5jax.tune_process()
model = t5jax.load(sys.argv[1])
model.generate(inputs, max_length=32), model.score(inputs, targets), model.embed(inputs)
"""


def run_benchmark(context: BenchmarkContext) -> None:
    """Runs each workload twice: with a cold compilation cache, and with a warm one."""
    headings = (f"x{scale}: cold, warm, memory" for scale in SCALES)
    print(f"\n{'':50}" + "".join(f"{heading:>28}" for heading in headings))
    files = _InputFiles(context)
    for name, title in TITLES.items():
        if context.is_selected(title):
            cells = [
                _measure_cold_and_warm(_make_arguments(name, scale, files), files)
                for scale in SCALES
            ]
            print(f"{title:50}", *cells, sep="", flush=True)


def _measure_cold_and_warm(arguments: list[object], files: "_InputFiles") -> str:
    """Returns a table cell with both durations, and the peak memory of the second run."""
    cache_directory = files.directory / "cache"
    shutil.rmtree(cache_directory, ignore_errors=True)
    if arguments[0] != "-c":
        arguments = ["-m", "t5jax", *arguments]
    durations = []
    for _ in range(2):
        shutil.rmtree(files.output_directory, ignore_errors=True)
        peak_bytes, seconds = measure_command(
            [sys.executable, *arguments], JAX_COMPILATION_CACHE_DIR=str(cache_directory)
        )
        durations.append(seconds)
    return f"{durations[0]:10.1f} s{durations[1]:6.1f} s{peak_bytes >> 20:5} MB"


def _make_arguments(name: str, scale: int, files: "_InputFiles") -> list[object]:
    """Returns the `t5jax` arguments of the workload `name`, or `-c` and a script's."""
    checkpoint_flag = f"--checkpoint={MODEL_NAME}"
    output = files.output_directory

    def make_inference_arguments(row_count: int) -> list[object]:
        pairs = files.write_pairs(row_count * scale)
        return [name, checkpoint_flag, "--input", pairs, "--output", output / "a.csv"]

    match name:
        case "vocab":
            text = files.write_text(scale)
            return ["vocab", "--input", text, "--output", output / "v", "--size=4000"]
        case "clean":
            text = files.write_text(5 * scale)
            return ["clean", "--input", text, "--output", output, "--style=unfiltered"]
        case "preview":
            return ["preview", f"--gin.TRAIN_FILES={files.write_text(5 * scale)}"]
        case "pretrain":
            text = files.write_text(5 * scale)
            return ["train", *_make_pretraining_flags(text, output, 100 * scale)]
        case "finetune":
            bindings = [
                f"INITIAL_CHECKPOINT_PATH={files.train_tiny_model()}",
                f"TRAIN_FILES={files.write_pairs(20_000 * scale)}",
                f"MODEL_DIR={output}",
                "TRAIN_STEPS=10",
            ]
            return ["train", *make_gin_flags(["gin/runs/finetune.gin"], bindings)]
        case "predict":
            return [*make_inference_arguments(50), "--max-length=32"]
        case "score" | "embed":
            return make_inference_arguments(100)
        case "eval":
            pairs = files.write_pairs(50 * scale)
            return ["eval", checkpoint_flag, "--files", pairs, "--max-length=32"]
        case "eval_predictions":
            pairs = files.write_pairs(2000 * scale)
            predictions = files.write_predictions(2000 * scale)
            return ["eval", "--files", pairs, "--predictions", predictions]
        case "python":
            return ["-c", _PYTHON_API_SCRIPT, MODEL_NAME, files.write_pairs(20 * scale)]
        case "export":
            model_name = MODEL_NAME if scale == 1 else MODEL_NAME.replace("small", "base")
            return ["export", f"--checkpoint={model_name}", "--output", output]
        case "audit":
            checkpoint = files.train_tiny_model()
            text = files.write_text(5 * scale)
            flags = [f"--samples={4 * scale}", "--length=16", "--window=8", f"--output={output}"]
            return ["audit", f"--checkpoint={checkpoint}", "--train-files", text, *flags]
        case "report":
            return ["report", files.write_metrics(20_000 * scale), "--output", output / "a.html"]
        case "plan":
            size = "small" if scale == 1 else "11b"
            return ["plan", f"--gin_file=gin/recipes/c4/t5_{size}.gin", "--hardware=v5p-128"]
        case "bench":
            flags = _make_pretraining_flags(files.write_text(1), output, 1)
            return ["bench", *flags, f"--steps={10 * scale}"]
        case "tasks":
            return ["tasks"]
        case _:
            raise ValueError(f"Unknown workload {name!r}.")


def _make_pretraining_flags(text_path: Path, run_directory: Path, step_count: int) -> list[str]:
    bindings = "BATCH_SIZE=4", "TASK_FEATURE_LENGTHS={'inputs': 128}"
    return make_minimal_run_flags(text_path, run_directory, step_count, *bindings)


class _InputFiles:
    """Creates the workloads' input files on demand. Each method returns the path."""

    def __init__(self, context: BenchmarkContext):
        self._documents = context.documents
        self.directory = context.temporary_directory
        self.output_directory = context.temporary_directory / "out"

    def write_text(self, megabytes: int) -> Path:
        path = self.directory / f"text_{megabytes}.jsonl"
        if not path.exists():
            with path.open("w") as file:
                for index, text in enumerate(itertools.cycle(self._documents[::-1])):
                    print(json.dumps({"text": text, "url": f"https://a.test/{index}"}), file=file)
                    if file.tell() > megabytes << 20:
                        break
        return path

    def write_pairs(self, row_count: int) -> Path:
        path = self.directory / f"pairs_{row_count}.csv"
        if not path.exists():
            rows = itertools.islice(self._iterate_pairs(), row_count)
            with path.open("w", newline="") as file:
                csv.writer(file).writerows([("input", "target"), *rows])
        return path

    def write_predictions(self, row_count: int) -> Path:
        path = self.directory / f"predictions_{row_count}.txt"
        rows = itertools.islice(self._iterate_pairs(), row_count)
        path.write_text("".join(f"{text[11:80]}\n" for text, _ in rows))
        return path

    def write_metrics(self, step_count: int) -> Path:
        """Returns a run directory that has only a synthetic metrics.jsonl."""
        run_directory = self.directory / f"log_{step_count}"
        run_directory.mkdir(exist_ok=True)
        real_lines = (self.train_tiny_model() / "metrics.jsonl").read_text().splitlines()
        template = json.loads(real_lines[-1])
        lines = (
            json.dumps({**template, "step": step, "loss": 9 / step**0.1})
            for step in range(1, step_count + 1)
        )
        (run_directory / "metrics.jsonl").write_text("\n".join(lines) + "\n")
        return run_directory

    def train_tiny_model(self) -> Path:
        run_directory = self.directory / "tiny"
        if not run_directory.exists():
            flags = _make_pretraining_flags(self.write_text(1), run_directory, 20)
            measure_command([sys.executable, "-m", "t5jax", "train", *flags])
        return run_directory

    def _iterate_pairs(self) -> Iterator[tuple[str, str]]:
        """Yields spans of 10 to 60 words, each with a quarter of its words as the target."""
        words = itertools.cycle(" ".join(self._documents[::-7]).split())
        for length in itertools.cycle(range(10, 61, 7)):
            span = list(itertools.islice(words, length))
            yield f"summarize: {' '.join(span)}", " ".join(span[2 : 2 + length // 4])
