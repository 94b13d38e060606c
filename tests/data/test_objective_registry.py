"""The requirements that objectives declare, as a run's settings combine them."""

import pytest

from t5jax.data.feature_converter import FeatureConverter
from t5jax.data.objectives import compatibility, registry
from t5jax.data.objectives.config import Pretraining
from t5jax.data.objectives.span_corruption import SpanCorruption
from t5jax.errors import UserError


@pytest.mark.parametrize(
    ("objectives", "expected_prefix"),
    [
        ("span_corruption", ""),
        ("replace_spans", ""),
        ("span_corruption ul2", "[NLU]"),
        ("span_corruption prefix_lm", None),
        ("drop_tokens", None),
    ],
)
def test_infill_prefix_depends_on_all_objectives(objectives, expected_prefix):
    assert Pretraining(objectives=objectives).infill_prefix == expected_prefix


def test_continues_text_only_if_no_objective_has_inputs():
    assert Pretraining(objectives="lm").continues_text
    assert not Pretraining(objectives="lm span_corruption").continues_text


@pytest.mark.parametrize(
    ("objectives", "expected"), [("word_noise back_translation", True), ("word_noise", False)]
)
def test_requirements_of_one_objective_apply_to_run(objectives, expected):
    pretraining = Pretraining(objectives=objectives)
    assert pretraining.needs_back_translation == expected
    assert pretraining.needs_language_tags == expected
    assert pretraining.supports_packing != expected


@pytest.mark.parametrize(
    ("name", "expected_density"), [("mlm", 0.15), ("mass", 0.5), ("infilling", 0.35)]
)
def test_noise_density_defaults_to_spec_value(name, expected_density):
    assert Pretraining().create_objective(name, SpanCorruption()).noise_density == expected_density
    assert (
        Pretraining(noise_density=0.2).create_objective(name, SpanCorruption()).noise_density == 0.2
    )


@pytest.mark.parametrize("corpus_languages", [["en"], ["en", "fr"]])
def test_back_translation_needs_two_tagged_languages(corpus_languages):
    spec = registry.OBJECTIVES["back_translation"]
    feature_converter = FeatureConverter(languages=("de", "en"))
    compatibility.check_languages(spec, feature_converter, "en", ["de", "en"])
    with pytest.raises(UserError, match="two languages or more"):
        compatibility.check_languages(spec, feature_converter, "en", corpus_languages)
