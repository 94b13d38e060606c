"""Runs an experiment's training in one directory and one process. Finished runs are skipped."""

import dataclasses
import json
from collections.abc import Sequence
from pathlib import Path

from benchmarks.common import make_gin_flags
from t5jax.cli.main import main


def run_cli(*args: object) -> None:
    if exit_status := main([str(arg) for arg in args]):
        raise SystemExit(exit_status)


@dataclasses.dataclass(frozen=True)
class Experiment:
    directory: Path

    def train_vocabulary(self, size: int, *patterns: object) -> Path:
        path = self.directory / "spiece.model"
        if not path.exists():
            flags = f"--output={path}", f"--size={size}", "--sample-megabytes=5"
            run_cli("vocab", *flags, "--input", *patterns)
        return path

    def train_model(self, name: str, files: Sequence[str], **settings: object) -> Path:
        """Returns the run directory. The keyword `Data__pack=False` sets `Data.pack=False`."""
        run_directory = self.directory / name
        bindings = [f"{key.replace('__', '.')}={value}" for key, value in settings.items()]
        if not (run_directory / f"checkpoint_{settings['TRAIN_STEPS']}").exists():
            flags = make_gin_flags((f"gin/{file}.gin" for file in files), bindings)
            run_cli("train", *flags, f"--gin.MODEL_DIR={run_directory}")
        return run_directory


def read_last_metrics(run_directory: Path) -> dict[str, float]:
    return json.loads((run_directory / "metrics.jsonl").read_text().splitlines()[-1])
