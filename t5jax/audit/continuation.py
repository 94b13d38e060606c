"""Adapts any pretrained generative model to continue a text and to score one."""

import dataclasses
import functools
import itertools
from collections.abc import Sequence

import numpy as np

from t5jax.errors import UserError
from t5jax.inference.config import Decoding
from t5jax.inference.predictor import Predictor
from t5jax.vocabulary import Ids

_SCORED_SPAN_LENGTH = 3
_MAX_SAMPLED_SPAN_LENGTH = 12
_UNSCORED_PREFIX_LENGTH = 5


@dataclasses.dataclass(frozen=True)
class CompletionModel:
    """A text completion interface over a predictor.

    A language model reads the preceding text in its decoder; any other model gets it as its input.

    Attributes:
        is_infilling: whether the model was trained to fill in spans. Its input then ends with a
            sentinel, and it generates a few tokens per call, so it is called repeatedly.
        context_length: the number of preceding tokens that the encoder sees.
    """

    predictor: Predictor
    is_infilling: bool
    context_length: int

    def __post_init__(self) -> None:
        if not self.predictor.model.config.can_generate:
            raise UserError("An encoder-only model generates no text, so it cannot be audited.")

    def sample(self, prompts: Sequence[Ids], decoding: Decoding) -> list[Ids]:
        """Returns each prompt's ids, followed by up to `decoding.max_length` sampled tokens."""
        texts = list(prompts)
        max_lengths = [len(prompt) + decoding.max_length for prompt in prompts]
        if self.is_infilling:
            decoding = dataclasses.replace(decoding, max_length=1 + _MAX_SAMPLED_SPAN_LENGTH)
        active_indices, sample_offset = list(range(len(texts))), 0
        while active_indices:
            inputs = [self._make_inputs(texts[index]) for index in active_indices]
            predictions = self.predictor.predict(inputs, decoding, sample_offset)
            continuations = {
                index: self._extract_continuation(best.ids)
                for index, (best,) in zip(active_indices, predictions, strict=True)
            }
            for index, ids in continuations.items():
                texts[index] = np.concatenate([texts[index], ids])[: max_lengths[index]]
            sample_offset += len(active_indices)
            active_indices = [
                index
                for index in active_indices
                if self.is_infilling
                and continuations[index].size
                and len(texts[index]) < max_lengths[index]
            ]
            decoding = dataclasses.replace(decoding, first_temperature=None, temperature=1.0)
        self.predictor.pop_warnings()  # Discarded: samples are meant to reach the length limit.
        return texts

    def compute_token_losses(self, texts: Sequence[str]) -> list[np.ndarray]:
        """Returns each text's per-token negative log-likelihoods, without the unscored prefix."""
        predictor = self.predictor
        encoded = predictor.vocabulary.encode_plain(texts)
        text_boundaries = [self._list_span_boundaries(len(ids)) for ids in encoded]
        spans = [
            (ids, start, end)
            for ids, boundaries in zip(encoded, text_boundaries, strict=True)
            for start, end in itertools.pairwise(boundaries)
        ]
        inputs = [self._make_inputs(ids[:start]) for ids, start, _ in spans]
        (empty_target,) = predictor.feature_converter.encode_targets([""], predictor.vocabulary)
        target_prefix = np.concatenate([empty_target[:-1], self._sentinel])
        targets = [np.concatenate([target_prefix, ids[start:end]]) for ids, start, end in spans]
        span_scores = predictor.compute_token_scores(inputs, targets)
        span_losses = (-scores[len(target_prefix) :] for scores in span_scores)
        return [
            np.concatenate([[], *itertools.islice(span_losses, len(boundaries) - 1)])
            for boundaries in text_boundaries
        ]

    @property
    def _sentinel(self) -> Ids:
        """The first sentinel id if the model infills; otherwise empty."""
        return self.predictor.vocabulary.sentinel_ids[: 1 if self.is_infilling else 0]

    def _list_span_boundaries(self, length: int) -> list[int]:
        """Returns the boundaries of the spans that are each scored in one forward pass."""
        start = min(_UNSCORED_PREFIX_LENGTH, length // 2)
        if self.predictor.feature_converter.is_continuation:
            start = 0
        span_length = _SCORED_SPAN_LENGTH if self.is_infilling else length + 1
        return [*range(start, length, span_length), length]

    def _make_inputs(self, ids: Ids) -> Ids:
        empty_input = self._empty_input
        if self.predictor.feature_converter.is_continuation:
            return np.concatenate([empty_input, ids])
        context = ids[-max(1, self.context_length + 1 - len(empty_input)) :]
        return np.concatenate([empty_input[:-1], context, self._sentinel, empty_input[-1:]])

    @functools.cached_property
    def _empty_input(self) -> Ids:
        """The encoding of an empty text: any prefix, then EOS or a language tag."""
        return self.predictor.encode([""])[0]

    def _extract_continuation(self, prediction_ids: list[int]) -> Ids:
        """Returns the generated text's ids, up to the next sentinel."""
        ids = np.array(prediction_ids[1:] if self.is_infilling else prediction_ids, np.int32)
        return ids[np.isin(ids, self.predictor.vocabulary.sentinel_ids).cumsum() == 0]
