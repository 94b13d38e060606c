"""Checks that a model and its corpora meet an objective's requirements."""

from collections.abc import Collection

from t5jax.data.feature_converter import FeatureConverter
from t5jax.data.objectives.registry import OBJECTIVES
from t5jax.data.objectives.spec import Architectures, ObjectiveSpec
from t5jax.errors import UserError


def check_model(spec: ObjectiveSpec, feature_converter: FeatureConverter) -> None:
    """Raises `UserError` if the model of `feature_converter` can never train on `spec`."""
    architecture = feature_converter.architecture
    if feature_converter.head != "masked_token":
        raise UserError(
            "A model with a classification head cannot train on unlabelled text. "
            "To adapt it to that text, set Model.head = 'masked_token'."
        )
    if (spec.architectures is Architectures.ENCODER_ONLY) != (architecture == "encoder"):
        raise UserError(
            f"OBJECTIVE {spec.name} is incompatible with Model.architecture = {architecture!r}: "
            f"{' and '.join(_list_names(Architectures.ENCODER_ONLY))} are for "
            "gin/architectures/encoder.gin, and the others need a decoder."
        )
    if spec.architectures is Architectures.DECODER_ONLY and not feature_converter.is_decoder_only:
        raise UserError(f"OBJECTIVE {spec.name} has no inputs for an encoder. Use prefix_lm.")


def check_languages(
    spec: ObjectiveSpec,
    feature_converter: FeatureConverter,
    language: str | None,
    corpus_languages: Collection[str],
) -> None:
    """Raises `UserError` if the model's language tags are incompatible with `spec`.

    Args:
        language: the language of the corpus to which `spec` is applied.
        corpus_languages: the languages of all the run's corpora, with "" for an unknown one.
    """
    has_inputs = spec.architectures is not Architectures.DECODER_ONLY
    if has_inputs and feature_converter.is_decoder_only and language in feature_converter.languages:
        names = " or ".join(_list_names(Architectures.DECODER_ONLY))
        raise UserError(f"A model with no encoder takes language tags only with OBJECTIVE {names}.")
    has_all_tags = {*corpus_languages} <= {*feature_converter.languages}
    if spec.needs_language_tags and not (len(corpus_languages) >= 2 and has_all_tags):
        raise UserError(
            f"OBJECTIVE {spec.name} needs text in two languages or more, as in TRAIN_FILES = "
            "'text/{language}.txt', and a model that has a tag for each."
        )


def _list_names(architectures: Architectures) -> list[str]:
    return [spec.name for spec in OBJECTIVES.values() if spec.architectures is architectures]
