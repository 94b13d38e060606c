"""Time to a validation loss: newer optimizers against Adafactor, each tuned in the same way.

    python -m benchmarks.optimizers --text 'corpus/*' --output-directory runs/optimizers

It takes about an hour on two cores. Run the same command again to resume.
"""

import argparse
import dataclasses
import json
import statistics
import sys
import tempfile
from pathlib import Path

from benchmarks.common import make_gin_flags, run_t5jax

STEP_COUNT = 600
SEEDS = (0, 1)
SHORTER_RUN_FRACTIONS = (0.5, 0.7)
BASELINE = "Adafactor, final decay"


@dataclasses.dataclass(frozen=True)
class Candidate:
    optimizer: str
    schedule: str
    initial_learning_rate: float


CANDIDATES = {
    "Adafactor, inverse square root": Candidate("adafactor", "inverse_sqrt", 0.04),
    BASELINE: Candidate("adafactor", "warmup_stable_decay", 0.04),
    "Scaled AdamW, final decay": Candidate("scaled_adamw", "warmup_stable_decay", 0.04),
    "Muon, final decay": Candidate("muon", "warmup_stable_decay", 0.08),
}


@dataclasses.dataclass
class Study:
    text: str
    directory: Path

    def train_model(
        self, candidate: Candidate, learning_rate: float, run_directory: Path, **settings: object
    ) -> list[dict]:
        """Trains, unless the run has finished, and returns the records of metrics.jsonl."""
        vocabulary = self.directory / "spiece.model"
        if not vocabulary.exists():
            flags = [f"--input={self.text}", f"--output={vocabulary}", "--size=3996"]
            run_t5jax("vocab", *flags)
        files = (
            "runs/pretrain",
            "sizes/t5_1_1/tiny",
            f"optimizers/{candidate.optimizer}",
            f"schedules/{candidate.schedule}",
        )
        settings = {
            "MODEL_DIR": run_directory,
            "TRAIN_FILES": self.text,
            "VOCABULARY_PATH": vocabulary,
            "TASK_FEATURE_LENGTHS": {"inputs": 64},
            "BATCH_SIZE": 64,
            "LEARNING_RATE": learning_rate,
            "WARMUP_STEPS": 60,
            "EVAL_PERIOD": 75,
            **settings,
        }
        bindings = [f"{name}={value}" for name, value in settings.items()]
        if not (run_directory / f"checkpoint_{settings['TRAIN_STEPS']}").exists():
            run_t5jax("train", *make_gin_flags((f"gin/{name}.gin" for name in files), bindings))
        return list(map(json.loads, (run_directory / "metrics.jsonl").read_text().splitlines()))

    def get_loss_curve(
        self,
        candidate: Candidate,
        learning_rate: float,
        seed: int = 0,
        steps: int = STEP_COUNT,
        precision: str = "float32",
    ) -> dict[int, float]:
        """Returns the validation loss by step."""
        name = f"{candidate.optimizer}_{candidate.schedule}_{learning_rate}"
        run_directory = self.directory / f"{name}_{seed}_{steps}_{precision}"
        lines = self.train_model(
            candidate,
            learning_rate,
            run_directory,
            RANDOM_SEED=seed,
            TRAIN_STEPS=steps,
            PRECISION=precision,
        )
        return {line["step"]: line["eval/loss"] for line in lines if "eval/loss" in line}

    def tune_learning_rate(self, candidate: Candidate) -> float:
        """Doubles or halves the learning rate, on the first seed, until it is a local minimum."""
        learning_rate = candidate.initial_learning_rate
        while True:
            losses = {
                trial_rate: self.get_loss_curve(candidate, trial_rate)[STEP_COUNT]
                for trial_rate in (learning_rate, learning_rate / 2, learning_rate * 2)
            }
            best_rate = min(losses, key=losses.__getitem__)
            if best_rate == learning_rate:
                print(candidate.optimizer, candidate.schedule, losses, file=sys.stderr, flush=True)
                return learning_rate
            learning_rate = best_rate

    def measure_step_times(self) -> dict[str, float]:
        """Times short runs in two interleaved rounds, so that machine drift affects all equally."""
        step_times: dict[str, list[float]] = {name: [] for name in CANDIDATES}
        for name, candidate in [*CANDIDATES.items()] * 2:
            with tempfile.TemporaryDirectory() as run_directory:
                short_run = {"TRAIN_STEPS": 40, "LOG_PERIOD": 1, "EVAL_STEPS": 0}
                lines = self.train_model(
                    candidate,
                    candidate.initial_learning_rate,
                    Path(run_directory),
                    PRECISION="float32",
                    **short_run,
                )
            step_times[name] += [line["seconds_per_step"] for line in lines[5:]]
        return {name: statistics.median(seconds) for name, seconds in step_times.items()}


def plot_curves(
    curves: dict[str, list[dict[int, float]]], seconds: dict[str, float], path: Path
) -> None:
    from matplotlib import figure

    chart = figure.Figure(figsize=(7, 4), layout="constrained")
    axes = chart.subplots()
    for index, (name, seed_curves) in enumerate(curves.items()):
        for seed, curve in enumerate(seed_curves):
            times = [step * seconds[name] for step in curve]
            style = {"linestyle": "--" if seed else "-", "label": None if seed else name}
            axes.plot(times, list(curve.values()), color=f"C{index}", **style)
    axes.set(xlabel="Seconds of training (solid and dashed: two seeds)", ylabel="Validation loss")
    axes.legend()
    axes.grid(alpha=0.3)
    chart.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", required=True, help="documents to pretrain on")
    parser.add_argument(
        "--output-directory", "--folder", required=True, type=Path, help="for the runs and the plot"
    )
    args = parser.parse_args()
    study = Study(args.text, args.output_directory.absolute())

    learning_rates = {
        name: study.tune_learning_rate(candidate) for name, candidate in CANDIDATES.items()
    }
    curves = {
        name: [study.get_loss_curve(candidate, learning_rates[name], seed) for seed in SEEDS]
        for name, candidate in CANDIDATES.items()
    }
    target_losses = [curve[STEP_COUNT] for curve in curves[BASELINE]]

    def count_steps_to_target(name: str) -> int | None:
        """Returns the fewest steps that reach the baseline's loss on every seed, or None.

        Each shorter run is trained separately, since it needs its own final decay.
        """
        if any(
            curve[STEP_COUNT] > target_loss
            for curve, target_loss in zip(curves[name], target_losses, strict=True)
        ):
            return None
        sufficient_steps = STEP_COUNT
        if name == BASELINE:
            return sufficient_steps
        for fraction in sorted(SHORTER_RUN_FRACTIONS, reverse=True):
            steps = round(fraction * STEP_COUNT)
            if any(
                study.get_loss_curve(CANDIDATES[name], learning_rates[name], seed, steps)[steps]
                > target_losses[seed]
                for seed in SEEDS
            ):
                break
            sufficient_steps = steps
        return sufficient_steps

    required_steps = {name: count_steps_to_target(name) for name in CANDIDATES}
    bfloat16_loss = study.get_loss_curve(
        CANDIDATES[BASELINE], learning_rates[BASELINE], precision="bfloat16"
    )[STEP_COUNT]
    seconds = study.measure_step_times()
    for name, steps in required_steps.items():
        losses = ", ".join(f"{curve[STEP_COUNT]:.3f}" for curve in curves[name])
        reached = f"{steps} steps, {steps * seconds[name]:.0f} s" if steps else "not reached"
        print(f"{name}: lr {learning_rates[name]}, losses {losses}, {seconds[name]:.3f} s/step")
        print(f"  To the baseline's loss on both seeds: {reached}")
    relative_difference = bfloat16_loss / target_losses[0] - 1
    print(f"The baseline in bfloat16: {bfloat16_loss:.3f}, {relative_difference:+.2%}")
    plot_curves(curves, seconds, study.directory / "optimizers.png")


if __name__ == "__main__":
    main()
