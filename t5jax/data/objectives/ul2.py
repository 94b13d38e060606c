"""UL2's mixture of denoisers (Tay et al., 2022)."""

import dataclasses
import functools
from collections.abc import Sequence

import numpy as np

from t5jax.data.examples import Example, Lengths, Record, Rng
from t5jax.data.objectives.base import UnsupervisedObjective
from t5jax.data.objectives.language_modelling import PrefixLanguageModelling
from t5jax.data.objectives.span_corruption import SpanCorruption
from t5jax.data.objectives.spec import ObjectiveSpec
from t5jax.data.objectives.token_arrays import chunk_documents, map_grouped_by_length
from t5jax.errors import UserError
from t5jax.vocabulary import Ids, Vocabulary

Denoiser = SpanCorruption | PrefixLanguageModelling

_SPAN_SETTINGS_BY_MODE = {
    "[NLU]": ((3, 0.15), (8, 0.15)),
    "[NLG]": ((3, 0.5), (8, 0.5), (64, 0.15), (64, 0.5)),
}
DENOISERS: Sequence[tuple[str, Denoiser]] = (
    *(
        (mode, SpanCorruption(mean_span_length=span_length, noise_density=density))
        for mode, settings in _SPAN_SETTINGS_BY_MODE.items()
        for span_length, density in settings
    ),
    ("[S2S]", PrefixLanguageModelling(target_fraction=0.25)),
)
_UNLIMITED_LENGTH = 1 << 30


@dataclasses.dataclass(frozen=True)
class MixtureOfDenoisers(UnsupervisedObjective):
    """Each example samples one of `DENOISERS`, whose mode prefix is prepended to its inputs."""

    join_documents: int

    def count_sentinels(self, length: int) -> int:
        return max(
            denoiser.count_noise_tokens_and_spans(
                denoiser.get_max_chunk_length(Lengths(length, length))
            )[1]
            for _, denoiser in DENOISERS
            if isinstance(denoiser, SpanCorruption)
        )

    def check_lengths(self, vocabulary: Vocabulary, lengths: Lengths) -> None:
        super().check_lengths(vocabulary, lengths)
        if lengths.inputs < 2 * max(map(len, _encode_modes(vocabulary))):
            raise UserError(
                f"Inputs of {lengths.inputs} tokens are too short for UL2's mode prefixes."
            )

    def __call__(
        self, records: Sequence[Record], vocabulary: Vocabulary, lengths: Lengths, rng: Rng
    ) -> list[Example]:
        modes = _encode_modes(vocabulary)
        chunk_lengths = [
            _get_chunk_length(denoiser, lengths._replace(inputs=lengths.inputs - len(mode)))
            for mode, (_, denoiser) in zip(modes, DENOISERS, strict=True)
        ]
        chunks_by_denoiser: list[list[Ids]] = [[] for _ in DENOISERS]
        documents = self.tokenize_documents(records, vocabulary)
        for text in chunk_documents(documents, _UNLIMITED_LENGTH, self.join_documents):
            offset = 0
            max_chunk_count = len(text) // min(chunk_lengths) + 1
            for denoiser_index in rng.integers(len(DENOISERS), size=max_chunk_count):
                if offset < len(text):
                    end = offset + chunk_lengths[denoiser_index]
                    chunks_by_denoiser[denoiser_index].append(text[offset:end])
                    offset = end
        examples = []
        for mode, (_, denoiser), chunks in zip(modes, DENOISERS, chunks_by_denoiser, strict=True):
            create_examples = functools.partial(
                denoiser.create_examples, vocabulary=vocabulary, lengths=lengths, rng=rng
            )
            examples += [
                Example(np.concatenate([mode, inputs]), targets)
                for inputs, targets in map_grouped_by_length(chunks, create_examples)
            ]
        return [examples[index] for index in rng.permutation(len(examples)).tolist()]


def _encode_modes(vocabulary: Vocabulary) -> list[Ids]:
    return vocabulary.encode([mode for mode, _ in DENOISERS])


def _get_chunk_length(denoiser: Denoiser, lengths: Lengths) -> int:
    if isinstance(denoiser, SpanCorruption):
        return denoiser.get_max_chunk_length(lengths)
    return denoiser.get_chunk_length(lengths)


OBJECTIVES = (
    ObjectiveSpec(
        "ul2", lambda options: MixtureOfDenoisers(options.join_documents), infill_prefix="[NLU]"
    ),
)
