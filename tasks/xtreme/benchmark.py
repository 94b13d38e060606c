"""A multilingual benchmark, with its zero-shot, translate-train and in-language mixtures."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence

from t5jax.data.mixtures.languages import get_task_name
from t5jax.data.mixtures.mixture import Mixture
from t5jax.data.objectives.supervised import SupervisedObjective
from t5jax.data.sources.base import Source
from t5jax.data.task import SupervisedTask

LanguageSpecs = Mapping[str, tuple[Source, SupervisedObjective]]
"""The source and the objective of a task, by language code."""


@dataclasses.dataclass(frozen=True)
class Benchmark:
    """One task in many languages. Every training setting is evaluated on the same tasks.

    Attributes:
        name: the name of the zero-shot mixture, and the prefix of all other names.
        title: the display name.
        languages: the data of each evaluated language.
        english_task: the training task, if it is not the English task's own training split.
        translated: machine translations of the English training data.
        in_language_rates: the mixing rate of each language's own training data, if it has any.
    """

    name: str
    title: str
    languages: LanguageSpecs
    english_task: SupervisedTask | None = None
    translated: LanguageSpecs = dataclasses.field(default_factory=dict)
    in_language_rates: Mapping[str, float] = dataclasses.field(default_factory=dict)

    def create_entries(self) -> Iterator[SupervisedTask | Mixture]:
        """Yields a task for each language, and a mixture for each training setting."""
        evaluation_tasks = _create_language_tasks(self.name, self.languages, self.title)
        translated_tasks = _create_language_tasks(
            f"{self.name}_translated", self.translated, "its training data, translated"
        )
        yield from (*evaluation_tasks, *translated_tasks)

        def create_mixture(
            suffix: str, description: str, rates: Sequence[tuple[SupervisedTask, float]]
        ) -> Mixture:
            groups = [[task.name] for task in evaluation_tasks]
            description = f"{self.title} in {len(evaluation_tasks)} languages, {description}"
            return Mixture(
                self.name + suffix,
                rates,
                description,
                benchmark_groups=groups,
                is_multilingual=True,
            )

        zero_shot_rates = [
            (task, float(task.language == "en" and not self.english_task))
            for task in evaluation_tasks
        ]
        if self.english_task:
            zero_shot_rates.append((self.english_task, 1.0))
        yield create_mixture("", "trained on English (zero-shot)", zero_shot_rates)
        if translated_tasks:
            rates = [*zero_shot_rates, *((task, 1.0) for task in translated_tasks)]
            yield create_mixture(
                "_translate_train", "trained on English and its translations", rates
            )
        if self.in_language_rates:
            rates = [
                (task, self.in_language_rates[task.language or ""]) for task in evaluation_tasks
            ]
            yield create_mixture("_in_language", "trained on them all", rates)


def _create_language_tasks(
    family: str, specs: LanguageSpecs, description: str
) -> list[SupervisedTask]:
    return [
        SupervisedTask(get_task_name(family, language), source, objective, description, language)
        for language, (source, objective) in specs.items()
    ]
