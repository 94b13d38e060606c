"""Builds the mixture of a run from its settings: members, languages, token caps and rates."""

from collections.abc import Callable

from t5jax.data.config import DataConfig, Member
from t5jax.data.mixtures import languages
from t5jax.data.mixtures.mixture import Mixture
from t5jax.data.mixtures.rates import apply_mixing
from t5jax.data.sources.token_cap import TokenCap
from t5jax.data.task import Task
from t5jax.errors import UserError, format_suggestions

MixtureLookup = Callable[[str, DataConfig], Mixture]
"""Returns the mixture for a member, given the member's name and its `DataConfig`."""


def build_mixture(config: DataConfig, lookup: MixtureLookup, files_task_name: str) -> Mixture:
    """Returns the mixture that `config` describes.

    Args:
        config: the data settings of the run.
        lookup: resolves each member to its tasks.
        files_task_name: the name of the member that `config.train_files` forms.

    Raises:
        UserError: there is no data, a task occurs twice, or a setting applies to no task.
    """
    members = _collect_members(config, files_task_name)
    parts = [
        (_apply_member_settings(lookup(name, member_config), member_config, member), member.rate)
        for name, (member_config, member) in members.items()
        if name not in config.leave_out
    ]
    if config.languages and not any(part.is_multilingual for part, _ in parts):
        raise UserError(
            "LANGUAGES goes with a multilingual mixture, such as mc4_span_corruption or xnli, or "
            "with files by language, as in TRAIN_FILES = 'text/{language}.jsonl'."
        )
    if config.mixture or not parts:
        mixture = Mixture.from_mixtures("the mixture", parts)
    else:
        ((mixture, _),) = parts
    if config.corpus_tokens and not any(task.is_corpus for task in mixture.tasks):
        raise UserError(f"CORPUS_TOKENS truncates a corpus, but {mixture.name} has none.")
    known_names = [*members, *(task.name for task in mixture.tasks)]
    unknown_names = [name for name in config.leave_out if name not in known_names]
    if unknown_names:
        name = unknown_names[0]
        raise UserError(
            f"LEAVE_OUT names {name}, which is not in {mixture.name}."
            f"{format_suggestions(name, known_names)}"
        )
    return apply_mixing(mixture.exclude_tasks(config.leave_out), config)


def _collect_members(
    config: DataConfig, files_task_name: str
) -> dict[str, tuple[DataConfig, Member]]:
    """Sorts `config.mixture` by name, so that its order does not affect the data order."""
    members = {}
    if config.task or config.train_files or config.validation_files:
        members[config.task or files_task_name] = config, Member()
    for name, member in sorted((config.mixture or {}).items()):
        if name in members:
            raise UserError(f"{name} is in the mixture twice. Name it only once.")
        members[name] = config.get_member_config(name, member), member
    if not members:
        raise UserError("There is no data: set TRAIN_FILES, MIXTURE_OR_TASK_NAME or MIXTURE.")
    return members


def _apply_member_settings(mixture: Mixture, config: DataConfig, member: Member) -> Mixture:
    def configure_task(task: Task) -> Task:
        if config.corpus_tokens:
            task = task.with_token_cap(TokenCap(config.train_split, config.corpus_tokens))
        return task if member.evaluate else task.without_evaluation()

    if config.languages and mixture.is_multilingual and mixture.benchmark_groups:
        mixture = languages.filter_languages(mixture, config.languages)
    return mixture.map_tasks(configure_task)
