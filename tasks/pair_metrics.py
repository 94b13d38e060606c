"""The metrics for the user's own pairs, chosen by the kind of their targets."""

import dataclasses
import functools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from fractions import Fraction
from typing import NamedTuple, Self

from t5jax.data.examples import Record
from t5jax.data.objectives.supervised import Pair, Scoring, SupervisedObjective
from t5jax.data.prompts.label_sets import parse_label_set
from t5jax.metrics import generation, labels, multiclass, numbers
from t5jax.metrics.generation import References
from t5jax.metrics.target_kinds import TargetKind, infer_target_kind
from t5jax.metrics.tokenization import normalize_text


class TargetProfile(NamedTuple):
    """All that scoring derives from a whole split, so that any subset gets the same metrics."""

    kind: TargetKind
    decimal_comma: bool = False


@dataclasses.dataclass(frozen=True)
class PairScoring(Scoring):
    """The scoring of the user's pairs. `profile` is None until `fit_to_split` has set it."""

    profile: TargetProfile | None = None

    def fit_to_split(self, records: Iterable[Record]) -> Self:
        """Returns a copy whose metrics and description match the targets of `records`."""
        profile = self.profile or _profile_targets(records)
        metrics = _METRICS_BY_KIND[profile.kind]
        return dataclasses.replace(
            self,
            profile=profile,
            compute_metrics=functools.partial(_compute_metrics, profile),
            primary_metrics=metrics.primary_metrics,
            description=f"The targets are {profile.kind.value}. {metrics.description}",
        )

    def describe_scores(
        self, records: Sequence[Record], predictions: Sequence[str]
    ) -> Iterator[str]:
        """Yields notes on the primary metrics, and on predictions with an invalid format."""
        assert self.profile is not None
        kind = self.profile.kind
        metric_names = " and ".join(self.primary_metrics)
        yield f"the targets are {kind.value}, so the headline is {metric_names}."
        references, predictions = _normalize_texts(records, predictions)
        if kind in (TargetKind.EXACT_NUMBER, TargetKind.DECIMAL):
            gold, predicted = _parse_values(references, predictions, self.profile)
            pairs = zip(gold, predicted, strict=True)
            count = sum(
                isinstance(prediction, str) and prediction != target for target, prediction in pairs
            )
            if count:
                yield f"{count:,} answers are not numbers, and count as the mean of the targets."
        elif kind in (TargetKind.SHORT_ANSWER, TargetKind.TEXT):
            count = sum(
                prediction not in alternatives
                and prediction.split() in map(str.split, alternatives)
                for alternatives, prediction in zip(references, predictions, strict=True)
            )
            if count:
                yield (
                    f"{count:,} answers differ from their targets only in line breaks or spaces. "
                    "accuracy counts them as wrong; f1, BLEU, chrF and ROUGE ignore that layout."
                )


def create_objective(
    create_pair: Callable[[Record], Pair], max_target_length: int
) -> SupervisedObjective:
    """Returns the objective of the user's pairs, whose metrics depend on the target kind."""

    def compute_metrics(records: Sequence[Record], predictions: Sequence[str]) -> dict[str, float]:
        return _compute_metrics(_profile_targets(records), records, predictions)

    objective = SupervisedObjective(
        create_pair, PairScoring(compute_metrics, ""), max_target_length, is_user_table=True
    )
    word_scoring = PairScoring(compute_metrics, "", profile=TargetProfile(TargetKind.WORD_LABELS))
    return dataclasses.replace(
        objective, token_classification=dataclasses.replace(objective, scoring=word_scoring)
    )


def _profile_targets(records: Iterable[Record]) -> TargetProfile:
    target_counts = Counter[str]()
    for record in records:
        if "labels" in record:
            return TargetProfile(TargetKind.LABEL_SET)
        target_counts[normalize_text(record["target"])] += 1
    return TargetProfile(
        infer_target_kind(target_counts), numbers.uses_decimal_comma(target_counts)
    )


def _compute_metrics(
    profile: TargetProfile, records: Sequence[Record], predictions: Sequence[str]
) -> dict[str, float]:
    return _METRICS_BY_KIND[profile.kind].compute(*_normalize_texts(records, predictions), profile)


def _normalize_texts(
    records: Sequence[Record], predictions: Sequence[str]
) -> tuple[References, list[str]]:
    references = [list(map(normalize_text, record["targets"])) for record in records]
    return references, list(map(normalize_text, predictions))


def _parse_pairs[T](
    parse: Callable[[str], T], references: References, predictions: Sequence[str]
) -> tuple[list[T], list[T]]:
    """Returns gold and predicted values. Gold is the predicted alternative, or else the first."""
    predicted = list(map(parse, predictions))
    gold = [
        value if value in map(parse, alternatives) else parse(alternatives[0])
        for alternatives, value in zip(references, predicted, strict=True)
    ]
    return gold, predicted


def _parse_values(
    references: References, predictions: Sequence[str], profile: TargetProfile
) -> tuple[list[Fraction | str], list[Fraction | str]]:
    """Like `_parse_pairs`. A text that is not a number stays as it is."""

    def parse_value(text: str) -> Fraction | str:
        number = numbers.parse_number(text, profile.decimal_comma)
        return text if number is None else number

    return _parse_pairs(parse_value, references, predictions)


def _score_labels(
    references: References, predictions: Sequence[str], profile: TargetProfile
) -> dict[str, float]:
    return multiclass.compute_label_metrics(
        *_parse_pairs(lambda text: " ".join(text.split()), references, predictions)
    )


def _score_binary_classes(
    references: References, predictions: Sequence[str], profile: TargetProfile
) -> dict[str, float]:
    return multiclass.compute_label_metrics(*_parse_values(references, predictions, profile))


def _score_integer_classes(
    references: References, predictions: Sequence[str], profile: TargetProfile
) -> dict[str, float]:
    """Adds correlations, since the classes may be ratings."""
    gold, predicted = _parse_values(references, predictions, profile)
    regression = numbers.compute_regression_metrics(gold, predicted)
    correlations = {name: regression[name] for name in ("pearson", "spearman")}
    return multiclass.compute_label_metrics(gold, predicted) | correlations


def _score_label_sets(
    references: References, predictions: Sequence[str], profile: TargetProfile
) -> dict[str, float]:
    return multiclass.compute_label_set_metrics(
        *_parse_pairs(lambda text: set(parse_label_set(text)), references, predictions)
    )


def _score_word_labels(
    references: References, predictions: Sequence[str], profile: TargetProfile
) -> dict[str, float]:
    """A word past the end of the prediction, as after truncation, has a wrong label."""
    gold, predicted = [], []
    for expected, actual in zip(*_parse_pairs(str.split, references, predictions), strict=True):
        gold += expected
        padded = actual + [""] * len(expected)
        predicted += padded[: len(expected)]
    word_metrics = multiclass.compute_label_metrics(gold, predicted)
    return {
        "accuracy": generation.compute_accuracy(references, predictions),
        "word_accuracy": word_metrics["accuracy"],
        "macro_f1": word_metrics["macro_f1"],
    }


def _score_numbers(
    references: References, predictions: Sequence[str], profile: TargetProfile
) -> dict[str, float]:
    gold, predicted = _parse_values(references, predictions, profile)
    return {
        "accuracy": generation.compute_accuracy(references, predictions),
        "em": labels.compute_accuracy(gold, predicted),
        **numbers.compute_regression_metrics(gold, predicted),
    }


def _score_text(
    references: References, predictions: Sequence[str], profile: TargetProfile
) -> dict[str, float]:
    return {
        "accuracy": generation.compute_accuracy(references, predictions),
        **generation.compute_answer_metrics(references, predictions),
        "bleu": generation.compute_bleu(references, predictions),
        "chrf": generation.compute_chrf(references, predictions),
        **generation.compute_rouge(references, predictions),
    }


class _Metrics(NamedTuple):
    compute: Callable[[References, Sequence[str], TargetProfile], dict[str, float]]
    primary_metrics: tuple[str, ...]
    description: str


_LABEL_RULES = "macro_f1 is the mean over the labels of the gold data."
_NUMBER_RULES = (
    "accuracy compares texts and em values. concordance is Lin's correlation coefficient, and mae "
    "is in the targets' unit; in these, an answer that is not a number counts as the gold mean."
)
_TEXT_RULES = (
    "accuracy is exact match in NFKC. em and f1 ignore case and sentence punctuation. BLEU (intl, "
    "or char for scripts without spaces) and chrF are sacreBLEU's, and ROUGE is rouge-score's over "
    "words of any script. Every metric uses all references."
)
_METRICS_BY_KIND = {
    TargetKind.LABEL: _Metrics(_score_labels, ("macro_f1",), _LABEL_RULES),
    TargetKind.BINARY_CLASS: _Metrics(_score_binary_classes, ("macro_f1",), _LABEL_RULES),
    TargetKind.INTEGER_CLASS: _Metrics(_score_integer_classes, ("macro_f1",), _LABEL_RULES),
    TargetKind.LABEL_SET: _Metrics(_score_label_sets, ("micro_f1", "macro_f1"), _LABEL_RULES),
    TargetKind.WORD_LABELS: _Metrics(_score_word_labels, ("macro_f1",), _LABEL_RULES),
    TargetKind.EXACT_NUMBER: _Metrics(_score_numbers, ("em", "concordance"), _NUMBER_RULES),
    TargetKind.DECIMAL: _Metrics(_score_numbers, ("concordance",), _NUMBER_RULES),
    TargetKind.SHORT_ANSWER: _Metrics(_score_text, ("accuracy",), _TEXT_RULES),
    TargetKind.TEXT: _Metrics(_score_text, ("chrf",), _TEXT_RULES),
}
