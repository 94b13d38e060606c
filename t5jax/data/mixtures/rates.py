"""Equal and proportional mixing, which override a mixture's rates."""

import dataclasses
from collections.abc import Iterable, Sequence

from t5jax.data.config import DataConfig
from t5jax.data.mixtures.mixture import Mixture
from t5jax.data.task import Task
from t5jax.errors import UserError


def apply_mixing(mixture: Mixture, config: DataConfig) -> Mixture:
    """Returns `mixture` with the rates that `config.mixing` specifies.

    Raises:
        UserError: a mixing setting has no effect, or the tasks' sizes are not comparable.
    """
    _check_mixing_settings(mixture, config)
    if config.mixing is None:
        return mixture
    rates = {task.name: 1.0 for task, _ in mixture.task_fractions}
    if config.mixing == "proportional":
        rates = _compute_rates_by_size(mixture.task_fractions, config)
    return dataclasses.replace(
        mixture, rates=[(task, rates.get(task.name, 0.0)) for task in mixture.tasks]
    )


def compute_proportional_rates(
    sizes: Iterable[float], temperature: float = 1.0, limit: float | None = None
) -> list[float]:
    """Returns the unnormalized rate `min(size, limit) ** (1 / temperature)` for each size."""
    return [min(size, limit or size) ** (1 / temperature) for size in sizes]


def _check_mixing_settings(mixture: Mixture, config: DataConfig) -> None:
    """Raises a `UserError` for a setting that would have no effect on the rates."""
    defaults = DataConfig()
    for name in "mixing_temperature", "mixing_limit", "corpus_examples":
        value, default = getattr(config, name), getattr(defaults, name)
        if value != default and config.mixing != "proportional":
            raise UserError(
                f"Data.{name} = {value} applies only to Data.mixing = 'proportional', which "
                f"replaces the rates of the mixture. Set that too, or set Data.{name} = {default}."
            )
    if config.mixing and len(mixture.task_fractions) == 1:
        raise UserError(
            f"Data.mixing = {config.mixing!r} has no effect, since only "
            f"{mixture.task_fractions[0][0].name} is trained on. Name several tasks or sets of "
            "files in MIXTURE, or set Data.mixing = None."
        )
    if config.corpus_examples:
        corpus_count = sum(task.is_corpus for task, _ in mixture.task_fractions)
        if corpus_count in (0, len(mixture.task_fractions)):
            raise UserError(
                "Data.corpus_examples is the size of a corpus beside labelled tasks, but "
                f"{mixture.name} has {'only corpora' if corpus_count else 'no corpus'}. Set "
                "Data.corpus_examples = None."
            )


def _compute_rates_by_size(
    task_fractions: Sequence[tuple[Task, float]], config: DataConfig
) -> dict[str, float]:
    """Among labelled tasks, the corpora count as one task and keep their relative fractions."""
    corpus_fractions = {task.name: fraction for task, fraction in task_fractions if task.is_corpus}
    corpus_size = config.corpus_examples or config.mixing_limit
    if not corpus_size or len(corpus_fractions) == len(task_fractions):
        corpus_fractions = {}
    tasks = [task for task, _ in task_fractions if task.name not in corpus_fractions]
    sizes = _get_task_sizes(tasks, config.train_split)
    task_rates = compute_proportional_rates(sizes, config.mixing_temperature, config.mixing_limit)
    rates = {task.name: rate for task, rate in zip(tasks, task_rates, strict=True)}
    for task in tasks:
        if task.copy_of and task.copy_of in rates:
            rates |= {name: rates[name] / 2 for name in (task.name, task.copy_of)}
    (corpus_rate,) = compute_proportional_rates([corpus_size or 0], config.mixing_temperature)
    return rates | {
        name: corpus_rate * fraction / sum(corpus_fractions.values())
        for name, fraction in corpus_fractions.items()
    }


def _get_task_sizes(tasks: Sequence[Task], split: str) -> list[int]:
    """Returns example counts; or bytes for corpora, whose records vary from sentences to books."""
    counts = [count for task in tasks if (count := task.count_records(split)) is not None]
    if len(counts) == len(tasks):
        return counts
    if counts or not all(task.is_corpus for task in tasks):
        raise UserError(
            "Proportional mixing needs sizes of one kind: corpora only, or tasks that all know "
            "their number of examples. Say how many a corpus counts as in Data.corpus_examples, "
            "and give each SeqIO source `num_input_examples`; or give the rates in the mixture "
            "itself and leave Data.mixing unset."
        )
    return [sum(shard.size for shard in task.source.get_shards(split)) for task in tasks]
