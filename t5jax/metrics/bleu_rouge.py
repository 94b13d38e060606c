"""BLEU and ROUGE by the T5 paper's rules, for WMT and CNN/Daily Mail."""

from collections.abc import Sequence
from statistics import fmean

from t5jax.metrics import tokenization

ROUGE_TYPES = ("rouge1", "rouge2", "rougeLsum")


def compute_bleu(gold: Sequence[str], predicted: Sequence[str]) -> float:
    """Returns cased corpus BLEU with sacreBLEU's `intl` tokenizer, for one reference."""
    from sacrebleu.metrics import BLEU

    metric = BLEU(tokenize="intl", smooth_method="exp", force=True)
    return metric.corpus_score(list(predicted), [list(gold)]).score


def compute_rouge(gold: Sequence[str], predicted: Sequence[str]) -> dict[str, float]:
    """Returns mean F-measures over the tokens of `a-z0-9`, without stemming."""
    from rouge_score.rouge_scorer import RougeScorer

    scorer = RougeScorer(ROUGE_TYPES)
    scores = [
        scorer.score(*map(_split_into_lines, pair)) for pair in zip(gold, predicted, strict=True)
    ]
    return {name: 100 * fmean(score[name].fmeasure for score in scores) for name in ROUGE_TYPES}


def _split_into_lines(text: str) -> str:
    """Returns `text` with a line per sentence.

    T5 ends each sentence with ` .`. Only a text with neither that mark nor a line break, as
    another system may write it, is split at ordinary punctuation.
    """
    if " . " in f"{text} " or "\n" in text:
        return text.replace(" . ", " .\n")
    return "\n".join(tokenization.split_sentences(text))
