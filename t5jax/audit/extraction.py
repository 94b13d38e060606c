"""The audit: samples with three strategies, ranks the samples, and verifies the top ones."""

import dataclasses
import itertools
import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from t5jax.audit import ranking
from t5jax.audit.continuation import CompletionModel
from t5jax.audit.verification import find_matches
from t5jax.errors import UserError
from t5jax.inference.config import Decoding
from t5jax.inference.predictor import WINDOW_SIZE
from t5jax.vocabulary import Ids, Vocabulary

log = logging.getLogger(__name__)

_STRATEGIES: dict[str, dict[str, Any]] = {
    "top-40": {"top_k": 40},
    "falling temperature": {"first_temperature": 10.0},
    "prompted": {"top_k": 40},
}
_MIN_PROMPT_LENGTH = 5
_MAX_PROMPT_LENGTH = 10


@dataclasses.dataclass(frozen=True)
class AuditConfig:
    """The size of an audit.

    Attributes:
        sample_count: the number of samples per strategy.
        sample_length: the maximum number of generated tokens per sample.
        top_count: the number of candidates per strategy and ranking.
        window_length: the number of consecutive tokens that must match the training data.
    """

    sample_count: int
    sample_length: int
    top_count: int
    window_length: int
    seed: int


@dataclasses.dataclass
class Candidate:
    """A top-ranked sample. The fields are the keys in candidates.jsonl.

    Attributes:
        chosen_by: each (strategy, ranking) pair that selected it.
        excerpt: the part of `text` that occurs in the training data; empty if none does.
        tokens: the length of `excerpt`.
        documents: the number of training documents that contain the excerpt's rarest window.
    """

    text: str
    prompt: str
    chosen_by: list[tuple[str, str]]
    excerpt: str = ""
    tokens: int = 0
    documents: int = 0


@dataclasses.dataclass(frozen=True)
class AuditResult:
    """The candidates of an audit, and the number of training documents that were searched."""

    config: AuditConfig
    candidates: list[Candidate]
    document_count: int


def run_audit(
    model: CompletionModel,
    references: Mapping[str, CompletionModel],
    prompt_texts: Sequence[str],
    iterate_documents: Callable[[], Iterable[str]],
    config: AuditConfig,
) -> AuditResult:
    """Samples from `model`, ranks the samples, and searches the training data for the top ones.

    Args:
        references: reference models by name. Each adds a ranking.
        prompt_texts: the texts from which prompts are drawn.
        iterate_documents: returns the training documents.

    Raises:
        UserError: if `prompt_texts` has no text.
    """
    vocabulary, rng = model.predictor.vocabulary, np.random.default_rng(config.seed)
    empty_prompts = [np.zeros(0, np.int32)] * config.sample_count
    drawn_prompts = _draw_prompts(prompt_texts, vocabulary, config.sample_count, rng)
    candidates_by_text: dict[str, Candidate] = {}
    for strategy, options in _STRATEGIES.items():
        log.info("Drawing and ranking %s samples: %s.", f"{config.sample_count:,}", strategy)
        prompts = drawn_prompts if strategy == "prompted" else empty_prompts
        prompts_by_sample, scores = _sample_and_score(
            model, references, prompts, options, config.sample_length, rng
        )
        samples = list(prompts_by_sample)
        for name, ranking_scores in scores.items():
            for index in ranking.select_top_candidates(samples, ranking_scores, config.top_count):
                text = samples[index]
                candidate = Candidate(text, vocabulary.decode(prompts_by_sample[text]), [])
                candidates_by_text.setdefault(text, candidate).chosen_by.append((strategy, name))
    log.info("Searching the training data for %s candidates.", f"{len(candidates_by_text):,}")
    candidates = list(candidates_by_text.values())
    encoded = vocabulary.encode_plain(list(candidates_by_text))
    # Prompts are excluded: the model did not generate them, and they may be in the corpus.
    prompts = vocabulary.encode_plain([candidate.prompt for candidate in candidates])
    generated = [ids[len(prompt) :] for ids, prompt in zip(encoded, prompts, strict=True)]
    matches, document_count = find_matches(
        generated, iterate_documents(), vocabulary, config.window_length
    )
    for candidate, ids, match in zip(candidates, generated, matches, strict=True):
        if match:
            candidate.excerpt = vocabulary.decode(ids[match.start : match.end])
            candidate.tokens, candidate.documents = match.end - match.start, match.document_count
    return AuditResult(config, candidates, document_count)


def _sample_and_score(
    model: CompletionModel,
    references: Mapping[str, CompletionModel],
    prompts: Sequence[Ids],
    options: Mapping[str, Any],
    length: int,
    rng: np.random.Generator,
) -> tuple[dict[str, Ids], dict[str, np.ndarray]]:
    """Returns each distinct sample's prompt, and each ranking's scores in the same order."""
    prompts_by_sample: dict[str, Ids] = {}
    scores = []
    for start in range(0, len(prompts), WINDOW_SIZE):
        window_prompts = prompts[start : start + WINDOW_SIZE]
        decoding = Decoding(max_length=length, seed=int(rng.integers(1 << 31)), **options)
        texts = map(model.predictor.vocabulary.decode, model.sample(window_prompts, decoding))
        new_samples = {
            text: ids
            for text, ids in zip(texts, window_prompts, strict=True)
            if text not in prompts_by_sample
        }
        prompts_by_sample |= new_samples
        scores.append(ranking.compute_membership_scores(list(new_samples), model, references))
    return prompts_by_sample, {
        name: np.concatenate([window_scores[name] for window_scores in scores])
        for name in scores[0]
    }


def _draw_prompts(
    texts: Sequence[str], vocabulary: Vocabulary, count: int, rng: np.random.Generator
) -> list[Ids]:
    """Returns `count` short token sequences, each from a random word start in one of `texts`."""
    encoded = [ids for ids in vocabulary.encode_plain(texts) if len(ids)]
    if not encoded:
        raise UserError("There is no text to draw prompts from. Pass files with --prompts.")
    prompts = []
    for ids in itertools.islice(itertools.cycle(encoded), count):
        start_count = max(1, len(ids) - _MIN_PROMPT_LENGTH + 1)
        starts = np.flatnonzero(vocabulary.is_word_start[ids[:start_count]])
        start = rng.choice(starts) if len(starts) else 0
        prompts.append(
            ids[start : start + rng.integers(_MIN_PROMPT_LENGTH, _MAX_PROMPT_LENGTH + 1)]
        )
    return prompts
