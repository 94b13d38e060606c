"""The settings that choose and configure the objectives."""

import dataclasses
from typing import TYPE_CHECKING, Annotated, Literal

import pydantic

from t5jax.data.objectives.base import UnsupervisedObjective
from t5jax.data.objectives.registry import OBJECTIVES
from t5jax.data.objectives.span_corruption import SpanCorruption
from t5jax.data.objectives.spec import (
    DEFAULT_NOISE_DENSITY,
    Architectures,
    ObjectiveOptions,
    ObjectiveSpec,
)
from t5jax.data.objectives.tagged import LanguageTaggedObjective
from t5jax.errors import UserError
from t5jax.settings import WORD_LIST_VALIDATOR, NonEmptyStr, PositiveInt, settings

if TYPE_CHECKING:
    ObjectiveName = str
else:
    ObjectiveName = Literal[*OBJECTIVES]


@settings
class Pretraining:
    """The objectives on unlabelled text. A value here overrides the same one of `SpanCorruption`.

    Attributes:
        objectives: several objectives divide each corpus's mixing rate equally.
        noise_density: the fraction of tokens that are corrupted. By default 0.15; 0.5 for `mass`,
            and 0.35 for `infilling`.
        join_documents: how many documents are concatenated before chunking. By default 128, or 1
            for the objectives that depend on a text's order or on whole sentences.
        favour_rare_tokens: in `mlm`, mask rare tokens more often.
        tagger: `module:function` or `file.py:function`, which finds named entities for
            `salient_spans`. By default, runs of capitalised words are used.
        language_tags: whether to tag each text with its language. By default, true if the model has
            language tags or language embeddings.
    """

    objectives: Annotated[
        tuple[ObjectiveName, ...], WORD_LIST_VALIDATOR, pydantic.Field(min_length=1)
    ] = ("span_corruption",)
    noise_density: Annotated[float, pydantic.Field(gt=0, lt=1)] | None = None
    join_documents: PositiveInt | None = None
    favour_rare_tokens: bool = False
    tagger: NonEmptyStr | None = None
    language_tags: bool | None = None

    @property
    def specs(self) -> list[ObjectiveSpec]:
        return [OBJECTIVES[name] for name in self.objectives]

    @property
    def supports_packing(self) -> bool:
        """Whether several examples may be packed into one row."""
        return all(spec.supports_packing for spec in self.specs)

    @property
    def needs_language_tags(self) -> bool:
        return any(spec.needs_language_tags for spec in self.specs)

    @property
    def needs_back_translation(self) -> bool:
        """Whether the trainer must generate inputs for each batch."""
        return any(spec.batch_transform == "back_translation" for spec in self.specs)

    @property
    def continues_text(self) -> bool:
        """Whether no example has inputs, so that a prompt is the start of a text."""
        return all(spec.architectures is Architectures.DECODER_ONLY for spec in self.specs)

    @property
    def infill_prefix(self) -> str | None:
        """The prefix of a prompt whose sentinel the model fills in.

        None if no objective fills in sentinels, or if one teaches the model to continue its inputs.
        """
        if any(spec.continues_inputs for spec in self.specs):
            return None
        prefixes = (spec.infill_prefix for spec in self.specs if spec.infill_prefix is not None)
        return max(prefixes, key=len, default=None)

    def check_unused_settings(self, span_corruption: SpanCorruption) -> None:
        """Raises `UserError` if no objective reads a value set here or in `span_corruption`."""
        used: set[str] = {name for spec in self.specs for name in spec.settings}
        if any(spec.noise_density for spec in self.specs):
            used.add("noise_density")
        values = {
            "span_corruption": span_corruption != SpanCorruption(),
            "noise_density": self.noise_density,
            "favour_rare_tokens": self.favour_rare_tokens,
            "tagger": self.tagger,
        }
        for name, value in values.items():
            if value and name not in used:
                is_group = name == "span_corruption"
                setting = "The SpanCorruption settings" if is_group else f"Pretraining.{name}"
                raise UserError(
                    f"{setting} would have no effect on {' and '.join(self.objectives)}."
                )

    def create_objective(
        self,
        name: str,
        span_corruption: SpanCorruption,
        language: str | None = None,
        tags: tuple[int, ...] = (0,),
    ) -> UnsupervisedObjective:
        """Returns the objective `name` for a corpus in `language`, without the tagging wrapper.

        Args:
            span_corruption: the run's `SpanCorruption` settings.
            tags: the tag id of `language`, then those of the run's other corpora.
        """
        spec = OBJECTIVES[name]
        options = ObjectiveOptions(
            noise_density=self.noise_density or spec.noise_density or DEFAULT_NOISE_DENSITY,
            join_documents=self.join_documents or spec.join_documents,
            favour_rare_tokens=self.favour_rare_tokens,
            tagger=self.tagger,
            span_corruption=dataclasses.replace(
                span_corruption,
                noise_density=self.noise_density or span_corruption.noise_density,
                join_documents=self.join_documents or span_corruption.join_documents,
            ),
            language=language,
            language_tag=tags[0],
            other_language_tags=tags[1:],
        )
        return spec.create(options)

    def create_objectives(
        self,
        span_corruption: SpanCorruption,
        language: str | None = None,
        tags: tuple[int, ...] | None = None,
        has_decoder: bool = True,
    ) -> list[UnsupervisedObjective]:
        """Returns each of `objectives`, as `create_objective` does, with its language tags.

        Args:
            tags: None if the text is untagged. To derive lengths only, `(0,)` is sufficient.
            has_decoder: whether a tag also starts the targets.
        """
        objectives = []
        for spec in self.specs:
            objective = self.create_objective(spec.name, span_corruption, language, tags or (0,))
            if tags and not spec.needs_language_tags:
                objective = LanguageTaggedObjective(
                    objective, tags[0], prepend_to_targets=has_decoder
                )
            objectives.append(objective)
        return objectives
