"""Tasks from the user's own files: pretraining documents, input-target pairs, or parallel text."""

import dataclasses
import logging

from t5jax.data.config import DataConfig, Member
from t5jax.data.mixtures import languages
from t5jax.data.mixtures.mixture import Mixture
from t5jax.data.objectives.base import UnsupervisedObjective
from t5jax.data.sources import leakage
from t5jax.data.sources.text_corpus import Corpus
from t5jax.data.sources.validation_files import ValidationFilter
from t5jax.data.task import PretrainingTask, RecordTask, Task
from t5jax.tasks import pair_files, parallel

log = logging.getLogger(__name__)

NAME = "files"


def _get_members(config: DataConfig) -> dict[str, tuple[DataConfig, Member]]:
    """Returns, by name, the configuration of each mixture member that consists of files."""
    members = {NAME: (config, Member())}
    for name, member in (config.mixture or {}).items():
        members[name] = config.get_member_config(name, member), member
    return {
        name: (member_config, member)
        for name, (member_config, member) in members.items()
        if (member_config.train_files or member_config.validation_files) and not member_config.task
        if name not in config.leave_out
    }


def create_mixtures(config: DataConfig, objective: UnsupervisedObjective) -> dict[str, Mixture]:
    """Returns a mixture for each member of `config` that consists of files, by name.

    The validation data of every member is excluded from the training data of all members.
    """
    members = _get_members(config)
    validation_filter = ValidationFilter(member_config for member_config, _ in members.values())
    mixtures = {}
    for name, (member_config, member) in members.items():
        if member.rate and validation_filter.trains_on_validation_files(member_config):
            log.warning(
                "The validation files of %s are trained on, so its scores are inflated.", name
            )
        mixtures[name] = _create_mixture(name, member_config, objective, validation_filter)
        for task in mixtures[name].tasks:
            _add_validation_split(validation_filter.index, task, member_config, member)

    # Training data may be read only after every member has been added to the index.
    training_mixtures = [mixtures[name] for name, (_, member) in members.items() if member.rate]
    corpora = {
        task.name: task.source
        for mixture in training_mixtures
        for task in mixture.tasks
        if isinstance(task.source, Corpus)
    }
    for name, corpus in corpora.items():
        corpus.check_overlap(name, leakage.MAX_SCANNED_BYTES // len(corpora))
    return {
        name: _set_language_rates(mixtures[name], member_config)
        for name, (member_config, _) in members.items()
    }


def _create_mixture(
    name: str,
    config: DataConfig,
    objective: UnsupervisedObjective,
    validation_filter: ValidationFilter,
) -> Mixture:
    """Returns one task, or one for each language or direction. No record is read."""
    if config.files_hold == "parallel":
        return parallel.create_mixture(config, name, validation_filter)
    train, validation = validation_filter.find_files(config)
    index = (
        None if validation_filter.trains_on_validation_files(config) else validation_filter.index
    )

    def create_task(task_name: str, language: str) -> RecordTask:
        paths = train.get(language, []), validation.get(language, [])
        if config.files_hold == "pairs":
            filter_train = validation_filter.make_pair_filter(task_name, config)
            return pair_files.create_task(task_name, *paths, config, filter_train)
        corpus = Corpus(
            lambda: paths, config.text_field, config.skip_broken_lines, config.document_unit, index
        )
        return PretrainingTask(task_name, corpus, objective)

    available_languages = list({**train, **validation})
    if available_languages == [""]:
        return Mixture.from_task(create_task(name, ""))
    tasks = [
        dataclasses.replace(create_task(languages.get_task_name(name, code), code), language=code)
        for code in languages.select_languages(config.languages, available_languages, "the files")
    ]
    return Mixture(name, [(task, 1.0) for task in tasks], is_multilingual=True)


def _add_validation_split(
    index: leakage.ValidationIndex, task: Task, config: DataConfig, member: Member
) -> None:
    if isinstance(task.source, Corpus) and not task.source.has_validation_files:
        if member.evaluate:
            index.add_holdout_corpus(task.source)
    elif "validation" in task.splits:
        index.add_source(task.source, is_parallel=config.files_hold == "parallel")


def _set_language_rates(mixture: Mixture, config: DataConfig) -> Mixture:
    """A language's rate is its size to the power `config.language_alpha`."""
    if not mixture.is_multilingual or config.files_hold == "parallel":
        return mixture
    tasks, alpha = mixture.tasks, config.language_alpha
    if config.files_hold == "documents":
        return languages.build_language_mixture(mixture.name, tasks, alpha, "text_bytes")
    rates = [
        (task, (task.count_records("train") or 0) ** alpha if "train" in task.splits else 0)
        for task in tasks
    ]
    return dataclasses.replace(
        mixture, rates=rates, benchmark_groups=[[task.name] for task in tasks]
    )
