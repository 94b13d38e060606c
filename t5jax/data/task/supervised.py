"""Tasks on labelled records."""

import dataclasses
from collections.abc import Sequence
from typing import Self

from t5jax.data.examples import Record
from t5jax.data.feature_converter import FeatureConverter
from t5jax.data.objectives.config import Pretraining
from t5jax.data.objectives.masked_tokens import TranslationLanguageModelling
from t5jax.data.objectives.spec import DEFAULT_NOISE_DENSITY
from t5jax.data.objectives.supervised import OfficialSplits, SupervisedObjective
from t5jax.data.sources import base
from t5jax.data.task.base import Task
from t5jax.data.task.evaluator_factory import EvaluatorFactory
from t5jax.data.task.pretraining import PretrainingTask
from t5jax.data.task.record_task import RecordTask
from t5jax.errors import UserError


@dataclasses.dataclass(frozen=True)
class SupervisedTask(RecordTask):
    """Labelled records, with their prompts and metrics in `objective`."""

    objective: SupervisedObjective

    has_builtin_metrics = True

    @property
    def target_language(self) -> str | None:
        translation = self.objective.translation
        return translation.target_language if translation else None

    @property
    def official_splits(self) -> OfficialSplits:
        return self.objective.official_splits

    def adapt_to_model(self, feature_converter: FeatureConverter) -> Self:
        feature_converter = dataclasses.replace(
            feature_converter, field_names=self.objective.feature_converter.field_names
        )
        if self.language:
            feature_converter = feature_converter.with_languages(
                self.language, self.target_language
            )
        objective = dataclasses.replace(
            self._get_head_objective(feature_converter), feature_converter=feature_converter
        )
        if (
            feature_converter.source_language
            and feature_converter.target_language
            and objective.translation
        ):
            objective = dataclasses.replace(
                objective, format_prompt=objective.translation.format_tagged_prompt
            )
        return dataclasses.replace(self, objective=objective)

    def prepare_for_training(
        self,
        feature_converter: FeatureConverter,
        pretraining: Pretraining,
        corpus_languages: Sequence[str],
    ) -> Sequence[Task]:
        """An encoder without a classification head trains on parallel text with TLM."""
        predicts_masked_tokens = (
            feature_converter.architecture == "encoder" and feature_converter.head == "masked_token"
        )
        if predicts_masked_tokens and self.objective.translation:
            return [self._create_tlm_task(pretraining)]
        if feature_converter.is_decoder_only and self.objective.feature_converter.source_language:
            raise UserError("Set Pretraining.language_tags = False to fine-tune a language model.")
        return super().prepare_for_training(feature_converter, pretraining, corpus_languages)

    def collect_labels(self, feature_converter: FeatureConverter, split: str) -> set[str]:
        objective = self._get_head_objective(feature_converter)
        targets = objective.label_words or (
            target
            for record in base.iterate_records(self.source, split)
            for target in objective.get_target_texts([record])
        )
        return {label for target in targets for label in feature_converter.split_labels(target)}

    def create_evaluator[T](self, factory: EvaluatorFactory[T]) -> T | None:
        return factory.from_records(self)

    def get_input_texts(self, records: Sequence[Record]) -> list[str]:
        return [pair.inputs for pair in self.objective.get_training_pairs(records)]

    def get_subject_texts(self, records: Sequence[Record]) -> list[str]:
        return self.objective.get_subject_texts(records)

    def _get_head_objective(self, feature_converter: FeatureConverter) -> SupervisedObjective:
        token_objective = self.objective.token_classification
        if feature_converter.head == "word" and token_objective:
            return token_objective
        return self.objective

    def _create_tlm_task(self, pretraining: Pretraining) -> PretrainingTask:
        feature_converter = self.objective.feature_converter
        if not (feature_converter.source_language and feature_converter.target_language):
            raise UserError("TLM needs a tag for each language: add gin/objectives/tlm.gin.")
        objective = TranslationLanguageModelling(
            noise_density=pretraining.noise_density or DEFAULT_NOISE_DENSITY,
            favour_rare_tokens=pretraining.favour_rare_tokens,
            tags=(
                feature_converter.get_language_tag(feature_converter.source_language),
                feature_converter.get_language_tag(feature_converter.target_language),
            ),
        )
        fields = {
            field.name: getattr(self, field.name)
            for field in dataclasses.fields(RecordTask)
            if field.init
        }
        fields["objective"] = objective
        return PretrainingTask(**fields)
