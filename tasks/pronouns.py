"""Pronoun resolution (WSC, DPR and WNLI), where the model generates a pronoun's referent."""

import re
from collections.abc import Callable, Mapping, Sequence

from t5jax.data.examples import Record
from t5jax.data.objectives.supervised import (
    OfficialSplits,
    Pair,
    Scoring,
    Submission,
    SupervisedObjective,
)
from t5jax.metrics import labels

PairBuilder = Callable[[Record], Pair]

_PRONOUNS = frozenset(("he", "she", "they", "it", "her", "his", "their", "them", "him"))
_ARTICLES = ("a", "an", "the")
_DETERMINERS = frozenset(
    "a an the this that these those my your his her our their whose which each every few many "  # noqa: SIM905
    "much some".split()
)
_RULES = (
    "The model names the pronoun's referent; that counts as True if, determiners apart, its words "
    "contain the candidate's or the other way round."
)


def create_objective(
    create_pair: PairBuilder, sizes: Mapping[str, int], submission: Submission | None = None
) -> SupervisedObjective:
    """Returns the objective of a pronoun resolution task with binary labels.

    Args:
        create_pair: returns a pair whose target is a candidate referent. The record's label says
            whether the candidate is correct; only correct ones are trained on.
        sizes: the official split sizes.
        submission: the leaderboard's file format.
    """

    def compute_metrics(records: Sequence[Record], predictions: Sequence[str]) -> dict[str, float]:
        gold = [record["label"] for record in records]
        predicted = parse_predictions(create_pair, records, predictions)
        return {"accuracy": labels.compute_accuracy(gold, predicted)}

    return SupervisedObjective(
        create_pair,
        Scoring(compute_metrics, _RULES),
        target_length=62,
        official_splits=OfficialSplits(sizes, submission=submission),
        format_training_pairs=lambda record: [create_pair(record)] if record["label"] == 1 else [],
    )


def parse_predictions(
    create_pair: PairBuilder, records: Sequence[Record], predictions: Sequence[str]
) -> list[int]:
    """Returns `match_referent` for each prediction and its record's candidate."""
    return [
        match_referent(prediction, create_pair(record).targets)
        for record, prediction in zip(records, predictions, strict=True)
    ]


def get_submission_labels(
    create_pair: PairBuilder, records: Sequence[Record], predictions: Sequence[str]
) -> list[int]:
    """Returns class indices. A submission cannot mark invalid predictions, so they are 0."""
    return [max(label, 0) for label in parse_predictions(create_pair, records, predictions)]


def match_referent(prediction: str, candidate: str) -> int:
    """Returns 1 if `prediction` names `candidate`, 0 if not, and `INVALID` if it is empty.

    Determiners are ignored, and either text's words may contain the other's.
    """
    predicted_words, candidate_words = (
        set(text.lower().split()) - _DETERMINERS for text in (prediction, candidate)
    )
    if not predicted_words:
        return labels.INVALID
    if ("'" in prediction) != ("'" in candidate):  # "Bob's hat" is not Bob.
        return 0
    return int(predicted_words <= candidate_words or candidate_words <= predicted_words)


def create_wsc_pair(record: Record) -> Pair:
    """Marks the pronoun, also in rows with a wrong index or punctuation after the pronoun."""
    words, pronoun = record["text"].split(" "), record["span2_text"].split(" ")[0]
    pronoun_pattern = re.compile(rf"{re.escape(pronoun)}(\W*)")
    matches = {
        index: match
        for index, word in enumerate(words)
        if (match := pronoun_pattern.fullmatch(word))
    }
    if matches:
        index = min(matches, key=lambda index: abs(index - record["span2_index"]))
        words[index] = f"*{pronoun}* {matches[index][1]}".rstrip()
    return Pair("wsc: " + " ".join(words), record["span1_text"])


def create_dpr_pair(record: Record) -> Pair:
    """Marks the pronoun's first occurrence. The target is the correct candidate."""
    pronoun = re.compile(rf"(?<= ){re.escape(record['pronoun'])}(?=[ .,])")
    sentence = pronoun.sub(r"*\g<0>*", record["sentence"], count=1)
    return Pair(f"wsc: {sentence}", record["candidates"][record["label"]])


def create_wnli_pair(record: Record) -> Pair:
    """Converts to WSC's format. `sentence2` repeats part of `sentence1` with a candidate.

    The candidate replaces a pronoun, which is found as the one whose context recurs the most.
    """
    words, hypothesis = record["sentence1"].split(), record["sentence2"].split()
    normalized_words, normalized_hypothesis = (
        [word.lower().rstrip(".,?!") for word in side] for side in (words, hypothesis)
    )

    def match_context(index: int) -> tuple[int, int, int]:
        """Returns the count of recurring context words, and the candidate's start and stop."""
        before_count, start = _find_longest_prefix(
            normalized_words[:index][::-1], normalized_hypothesis[::-1]
        )
        after_count, stop = _find_longest_prefix(
            normalized_words[index + 1 :], normalized_hypothesis
        )
        candidate_start = len(hypothesis) - start if before_count else 0
        candidate_stop = stop if after_count else len(hypothesis)
        return before_count + after_count, candidate_start, candidate_stop

    pronoun_indices = [index for index, word in enumerate(normalized_words) if word in _PRONOUNS]
    if not pronoun_indices:
        return Pair(f"wsc: {record['sentence1']}", record["sentence2"])
    index = max(pronoun_indices, key=lambda index: match_context(index)[0])
    _, start, stop = match_context(index)
    if start >= stop:  # The matches overlap or cross; the one after the pronoun is more reliable.
        start = 0
    start = max(
        (i for i in range(start, stop) if normalized_hypothesis[i] in _ARTICLES), default=start
    )
    candidate = re.sub(r"'s?$", "", " ".join(hypothesis[start:stop]).rstrip(".,?!"))
    words[index] = re.sub(r"^\w+", r"*\g<0>*", words[index])
    return Pair("wsc: " + " ".join(words), candidate)


def _find_longest_prefix(words: Sequence[str], within: Sequence[str]) -> tuple[int, int]:
    """Returns the length and start of the longest prefix of `words` found in `within`."""
    for length in range(min(len(words), len(within)), 0, -1):
        for start in range(len(within) - length, -1, -1):
            if within[start : start + length] == words[:length]:
                return length, start
    return 0, 0
