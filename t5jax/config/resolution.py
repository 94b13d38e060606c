"""Resolves an `ExperimentConfig` by deriving the defaults that depend on other settings."""

import dataclasses

from t5jax.config.schema import ExperimentConfig, ResolvedConfig
from t5jax.model import ModelConfig
from t5jax.planning.hardware import ResolvedHardware
from t5jax.training.run_config import ResolvedRun, Run
from t5jax.training.schedules import Schedule


def resolve_config(
    config: ExperimentConfig, model: ModelConfig, hardware: ResolvedHardware, steps: int | None
) -> ResolvedConfig:
    """Combines `config` with the results of the setup stages, and derives the other values.

    Args:
        steps: the number of updates. None, for a step that is only compiled or timed, gives a run
            of one update with the warmup of a long run.
    """
    return ResolvedConfig(
        run=_resolve_run(config.run, model, steps or 1),
        model=model,
        hardware=hardware,
        schedule=_resolve_schedule(config, steps),
        tuning=config.tuning.resolve_defaults(model),
        tokenizer=config.tokenizer,
        data=config.data,
        pretraining=config.pretraining,
        span_corruption=config.span_corruption,
        loss=config.loss,
        back_translation=config.back_translation,
        optimizer=config.optimizer,
        decoding=config.decoding,
    )


def _resolve_run(run: Run, model: ModelConfig, steps: int) -> ResolvedRun:
    fields = dataclasses.asdict(run)
    fields |= {"steps": steps, "relative_steps": None}
    if run.dropout_rate is None:
        fields["dropout_rate"] = 0.1 if model.feed_forward == "relu" else 0.0
    return ResolvedRun(**fields)


def _resolve_schedule(config: ExperimentConfig, steps: int | None) -> Schedule:
    schedule = config.schedule
    if not config.is_explicit("Schedule.learning_rate"):
        is_pretrained = config.run.initial_checkpoint is not None
        rate = config.optimizer.get_default_learning_rate(is_pretrained)
        schedule = dataclasses.replace(schedule, learning_rate=rate)
    if not config.is_explicit("Schedule.warmup_steps"):
        schedule = dataclasses.replace(schedule, warmup_steps=schedule.derive_warmup_steps(steps))
    return schedule
