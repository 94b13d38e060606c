"""Exact match and token F1 for short answers, by the rules of SQuAD, MLQA and TriviaQA."""

import re
import string
import unicodedata
from collections import Counter
from collections.abc import Callable, Sequence
from statistics import fmean

_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)
_SPACED_PUNCTUATION = str.maketrans(dict.fromkeys(string.punctuation + "‘’´", " "))
_ARTICLES = {
    "en": r"\b(?:a|an|the)\b",
    "es": r"\b(?:un|una|unos|unas|el|la|los|las)\b",
    "de": r"\b(?:ein|eine|einen|einem|eines|einer|der|die|das|den|dem|des)\b",
    "vi": r"\b(?:của|là|cái|chiếc|những)\b",
    "ar": "ال",  # Even inside a word.
}

Tokenizer = Callable[[str], list[str]]
"""Normalizes an answer, and splits it into the tokens that are compared."""


def tokenize_squad(text: str) -> list[str]:
    """Returns lowercase words, without ASCII punctuation or English articles."""
    return _split_without_articles(text.lower().translate(_NO_PUNCTUATION), "en")


def tokenize_trivia_qa(text: str) -> list[str]:
    """Like `tokenize_squad`, but punctuation separates words."""
    return _split_without_articles(text.lower().translate(_SPACED_PUNCTUATION), "en")


def tokenize_mlqa(language: str, text: str) -> list[str]:
    """Returns lowercase words, or Chinese characters, without punctuation or articles."""
    text = text.lower().translate(_NO_PUNCTUATION)
    text = "".join(
        character for character in text if not unicodedata.category(character).startswith("P")
    )
    if language == "zh":
        text = re.sub("[\u4e00-\u9fa5]", r" \g<0> ", text)
    return _split_without_articles(text, language)


def tokenize_characters(text: str) -> list[str]:
    """Returns the characters of the SQuAD tokens, for a script without spaces."""
    return list("".join(tokenize_squad(text)))


def compute_squad_metrics(
    gold: Sequence[Sequence[str]], predicted: Sequence[str], tokenize: Tokenizer = tokenize_squad
) -> dict[str, float]:
    """Returns `em` and `f1`, scoring each prediction against its best reference.

    Args:
        gold: the reference answers of each example.
        predicted: the prediction for each example.
        tokenize: applied to references and predictions.
    """
    pairs = [
        (tokenize(prediction), [tokenize(option) for option in references])
        for references, prediction in zip(gold, predicted, strict=True)
    ]
    exact_matches = [prediction in references for prediction, references in pairs]
    f1_scores = [
        max(compute_token_f1(prediction, reference) for reference in references)
        for prediction, references in pairs
    ]
    return {"em": 100 * fmean(exact_matches), "f1": 100 * fmean(f1_scores)}


def compute_illegal_rates(contexts: Sequence[str], predicted: Sequence[str]) -> dict[str, float]:
    """Returns the percentage of predictions not in their context, raw and after NFKC."""
    pairs = list(zip(contexts, predicted, strict=True))
    normalized_pairs = [[unicodedata.normalize("NFKC", text) for text in pair] for pair in pairs]
    return {
        "illegal": _compute_illegal_rate(pairs),
        "illegal_nfkc": _compute_illegal_rate(normalized_pairs),
    }


def _compute_illegal_rate(pairs: Sequence[Sequence[str]]) -> float:
    return 100 * fmean(prediction not in context for context, prediction in pairs)


def _split_without_articles(text: str, language: str) -> list[str]:
    if language in _ARTICLES:
        text = re.sub(_ARTICLES[language], " ", text)
    return text.split()


def compute_token_f1(prediction: list[str], gold: list[str]) -> float:
    """Returns the F1, from 0 to 1, of two token multisets."""
    common_count = (Counter(prediction) & Counter(gold)).total()
    return 2 * common_count / (len(prediction) + len(gold)) if common_count else 0.0
