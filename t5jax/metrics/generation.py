"""Metrics for generated text in any script, with one or more references per example.

Except in `compute_translation_metrics`, texts must be results of `tokenization.normalize_text`.
"""

import itertools
from collections.abc import Sequence
from statistics import fmean

from t5jax.metrics import question_answering, tokenization
from t5jax.metrics.bleu_rouge import ROUGE_TYPES

References = Sequence[Sequence[str]]
"""For each example, all of its correct texts."""


def compute_accuracy(references: References, predictions: Sequence[str]) -> float:
    """Returns the percentage of predictions that equal one of their references."""
    pairs = zip(references, predictions, strict=True)
    return 100 * fmean(prediction in alternatives for alternatives, prediction in pairs)


def compute_answer_metrics(references: References, predictions: Sequence[str]) -> dict[str, float]:
    """Returns exact match, which requires the same lines, and token F1, for the best reference."""
    matches, f1_scores = [], []
    for alternatives, prediction in zip(references, predictions, strict=True):
        predicted_lines, *reference_lines = map(_tokenize_lines, (prediction, *alternatives))
        predicted = list(itertools.chain(*predicted_lines))
        expected = [list(itertools.chain(*lines)) for lines in reference_lines]
        is_match = predicted_lines in reference_lines
        matches.append(is_match)
        if is_match:
            f1_scores.append(1.0)
        else:
            f1_scores.append(
                max(question_answering.compute_token_f1(predicted, tokens) for tokens in expected)
            )
    return {"em": 100 * fmean(matches), "f1": 100 * fmean(f1_scores)}


def compute_bleu(references: References, predictions: Sequence[str]) -> float:
    """Returns sacreBLEU's corpus BLEU with the `intl` tokenizer.

    That tokenizer makes one token of a whole clause in a script without spaces, so a corpus or a
    single example in such a script is split into characters, as by the `char` tokenizer. N-gram
    orders that no prediction is long enough for are left out, and do not make the score 0.
    """
    from sacrebleu.metrics import BLEU

    is_corpus_unspaced = tokenization.is_unspaced(
        "".join(alternatives[0] for alternatives in references)
    )
    rows = []
    for alternatives, prediction in zip(references, predictions, strict=True):
        by_character = is_corpus_unspaced or tokenization.is_unspaced(alternatives[0])
        rows.append(
            [" ".join(text) if by_character else text for text in (prediction, *alternatives)]
        )
    hypotheses, *streams = itertools.zip_longest(*rows)
    metric = BLEU(tokenize="intl", smooth_method="exp", force=True, effective_order=True)
    return metric.corpus_score(hypotheses, streams).score


def compute_chrf(references: References, predictions: Sequence[str]) -> float:
    """Returns sacreBLEU's corpus chrF."""
    from sacrebleu.metrics import CHRF

    return CHRF().corpus_score(predictions, list(itertools.zip_longest(*references))).score


def compute_translation_metrics(
    targets: Sequence[str], predictions: Sequence[str]
) -> dict[str, float]:
    """Returns BLEU and chrF of raw texts, for one reference per example."""
    references = [[tokenization.normalize_text(target)] for target in targets]
    predictions = list(map(tokenization.normalize_text, predictions))
    return {
        "bleu": compute_bleu(references, predictions),
        "chrf": compute_chrf(references, predictions),
    }


def compute_rouge(references: References, predictions: Sequence[str]) -> dict[str, float]:
    """Returns the mean F-measures of rouge-score for the best reference, without stemming."""
    from rouge_score.rouge_scorer import RougeScorer

    scorer = RougeScorer(ROUGE_TYPES, tokenizer=_WhitespaceTokenizer())
    scores = []
    for alternatives, prediction in zip(references, predictions, strict=True):
        predicted, *expected = map(_format_for_rouge, (prediction, *alternatives))
        if predicted in expected:  # rouge-score gives 0 to a copy that has no n-gram.
            scores.append(dict.fromkeys(ROUGE_TYPES, 1.0))
        else:
            best_scores = scorer.score_multi(expected, predicted)
            scores.append({name: score.fmeasure for name, score in best_scores.items()})
    return {name: 100 * fmean(score[name] for score in scores) for name in ROUGE_TYPES}


def _tokenize_lines(text: str) -> list[list[str]]:
    return [tokenization.split_answer_tokens(line) for line in text.split("\n") if line]


def _format_for_rouge(text: str) -> str:
    """Returns a line of space-separated words per sentence, or `text` if it has no words."""
    sentences = map(tokenization.split_words, tokenization.split_sentences(text))
    return "\n".join(" ".join(words) for words in sentences if words) or text


class _WhitespaceTokenizer:
    def tokenize(self, text: str) -> list[str]:
        return text.split()
