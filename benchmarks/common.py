"""Shared by the benchmarks: input text, subprocesses and result tables."""

import contextlib
import dataclasses
import functools
import json
import os
import re
import subprocess
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from t5jax import tasks
from t5jax.data.config import DataConfig
from t5jax.data.objectives.span_corruption import SpanCorruption
from t5jax.data.sources import base
from t5jax.data.sources.text_corpus import Corpus
from t5jax.io.files import find_files

MODEL_NAME = "google-t5/t5-small"
_MINIMAL_DIMENSIONS = {
    "d_model": 16,
    "d_ff": 32,
    "d_kv": 8,
    "num_encoder_layers": 1,
    "num_decoder_layers": 1,
}

PEER_SCRIPTS = Path(__file__).parent / "peers"
# t5jax sets these for itself, so they are set for the peers too.
_ALLOCATOR_ENVIRONMENT = {
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(1 << 35),
    "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",
}
_MEASUREMENT_SCRIPT = """
import resource, subprocess, sys, time
start = time.perf_counter()
subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss, time.perf_counter() - start)
"""


@dataclasses.dataclass
class BenchmarkContext:
    """The command-line options, and the input text that they select."""

    peer_environment: Path
    temporary_directory: Path
    text_pattern: str | None = None
    data_directory: str | None = None
    title_pattern: str = ""
    use_torch_compile: bool = False

    def is_selected(self, title: str) -> bool:
        return re.search(self.title_pattern, title) is not None

    @property
    def peer_python(self) -> Path:
        return self.peer_environment / "bin" / "python"

    @functools.cached_property
    def lines(self) -> list[str]:
        return [text for text in self.documents if len(text) < 100]

    @functools.cached_property
    def documents(self) -> list[str]:
        if self.text_pattern:
            source: base.Source = Corpus.from_paths(find_files(self.text_pattern))
        else:
            entries = tasks.create_builtin_entries(DataConfig(), SpanCorruption())
            source = entries["python_docs_span_corruption"].source
        return [record["text"] for record in base.iterate_records(source, "train")]

    @functools.cached_property
    def corpus_path(self) -> Path:
        path = self.temporary_directory / "corpus.jsonl"
        path.write_text("".join(json.dumps({"text": text}) + "\n" for text in self.documents))
        return path

    def run_peer(self, script: str, case: Any, python: str | None = None, **env: str) -> Any:
        """Runs a script of `peers/` with `case` as JSON, and parses the last line of its output."""
        command = [python or self.peer_python, PEER_SCRIPTS / script, json.dumps(case, default=str)]
        return json.loads(run_command(command, **_ALLOCATOR_ENVIRONMENT, **env).splitlines()[-1])

    @contextlib.contextmanager
    def start_peer_server(self, script: str) -> Iterator[Callable[[Any], Any]]:
        """Starts a script that serves many cases, and yields a function that sends it one."""
        pipe = subprocess.PIPE
        env = {**os.environ, **_ALLOCATOR_ENVIRONMENT}
        command = [self.peer_python, PEER_SCRIPTS / script]
        with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, env=env) as process:

            def send_case(case: Any) -> Any:
                print(json.dumps(case, default=str), file=process.stdin, flush=True)
                return json.loads(process.stdout.readline())

            yield send_case


@functools.cache
def get_torch_settings() -> dict[str, str]:
    """Returns the device and precision that t5jax would select, under PyTorch's names.

    A subprocess detects them, because initializing JAX here would reserve the GPU.
    """
    code = "from t5jax.parallel.device_info import DeviceInfo; info = DeviceInfo.detect()"
    code += "; print(info.platform, info.has_fast_bfloat16)"
    platform, has_fast_bfloat16 = run_command([sys.executable, "-c", code]).split()
    return {
        "device": "cpu" if platform == "cpu" else "cuda",
        "precision": "bfloat16" if has_fast_bfloat16 == "True" else "float32",
    }


def run_t5jax(*args: Any) -> str:
    return run_command([sys.executable, "-m", "t5jax", *args])


def make_gin_flags(files: Iterable[str], bindings: Iterable[str]) -> list[str]:
    return [
        *(f"--gin_file={name}" for name in files),
        *(f"--gin.{binding}" for binding in bindings),
    ]


def make_minimal_run_flags(
    text_path: Path, run_directory: Path, step_count: int, *extra_bindings: str
) -> list[str]:
    """Returns flags to pretrain a model so small that everything except its step dominates."""
    bindings = [f"Model.{field}={size}" for field, size in _MINIMAL_DIMENSIONS.items()]
    bindings += [f"TRAIN_FILES={text_path}", f"MODEL_DIR={run_directory}"]
    bindings += [f"TRAIN_STEPS={step_count}", *extra_bindings]
    return make_gin_flags(["gin/runs/pretrain.gin", "gin/sizes/t5/tiny.gin"], bindings)


def run_command(command: list[Any], **env: str) -> str:
    """Returns the command's stdout. Raises RuntimeError if it fails."""
    # A child's peak RSS starts at its parent's RSS, so a shell is the intermediate parent.
    command = ["sh", "-c", '"$@"; exit', "sh", *command]
    result = subprocess.run(command, capture_output=True, text=True, env={**os.environ, **env})
    if result.returncode:
        raise RuntimeError(f"{command} failed:\n{result.stderr}")
    return result.stdout


def measure_command(command: list[Any], **env: str) -> tuple[int, float]:
    """Returns the peak RSS of the command's largest process, in bytes, and its wall-clock time."""
    peak_kibibytes, seconds = run_command(
        [sys.executable, "-c", _MEASUREMENT_SCRIPT, *command], **env
    ).split()
    return 1024 * int(peak_kibibytes), float(seconds)


def print_comparison(
    title: str, t5jax_rate: float, peer_rates: Mapping[str, float], unit: str = "tokens/s"
) -> None:
    print(f"\n{title}\n  {'t5jax':48}{t5jax_rate:14,.1f} {unit}")
    for name, rate in peer_rates.items():
        print(f"  {name:48}{rate:14,.1f} {unit}  t5jax is {t5jax_rate / rate:.2f}x")
    print(
        f"  Relative to the fastest peer: {t5jax_rate / max(peer_rates.values()):.2f}x", flush=True
    )
