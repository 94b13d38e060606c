"""How an objective declares its name, its defaults and its requirements."""

import dataclasses
import enum
from collections.abc import Callable
from typing import Literal

from t5jax.data.objectives.base import UnsupervisedObjective
from t5jax.data.objectives.span_corruption import SpanCorruption

DEFAULT_NOISE_DENSITY = 0.15


class Architectures(enum.Enum):
    """The model architectures that an objective supports."""

    WITH_DECODER = enum.auto()
    """Encoder-decoders and decoder-only models: the examples have inputs and targets."""
    DECODER_ONLY = enum.auto()
    """The examples have no inputs."""
    ENCODER_ONLY = enum.auto()
    """The targets are predicted at positions of the inputs."""


@dataclasses.dataclass(frozen=True)
class ObjectiveOptions:
    """The run's settings for one objective on one corpus, with the spec's defaults applied.

    Attributes:
        language: the corpus's language code, or None if it is unknown.
        language_tag: the id of that language's tag; 0 for none.
        other_language_tags: the tag ids of the run's other corpora.
    """

    noise_density: float
    join_documents: int
    favour_rare_tokens: bool
    tagger: str | None
    span_corruption: SpanCorruption
    language: str | None
    language_tag: int
    other_language_tags: tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class ObjectiveSpec:
    """One value of `OBJECTIVE`. `registry` lists the modules that define them.

    Attributes:
        create: builds the objective for one corpus.
        noise_density: the default; None if the objective does not read that setting.
        join_documents: the default number of documents that are concatenated before chunking.
        settings: the other optional fields of `ObjectiveOptions` that `create` reads. Setting one
            that no objective of a run reads is an error.
        architectures: the models that can train on the objective.
        supports_packing: whether several examples may be packed into one row.
        needs_language_tags: whether it needs corpora in two or more languages, each with a tag.
            It then adds the tags to its examples itself.
        batch_transform: what the trainer applies to each batch before the step.
        infill_prefix: for an objective that fills in sentinels, the text that selects that mode.
        continues_inputs: whether the targets are the continuation of the inputs.
    """

    name: str
    create: Callable[[ObjectiveOptions], UnsupervisedObjective]
    _: dataclasses.KW_ONLY
    noise_density: float | None = None
    join_documents: int = 128
    settings: tuple[Literal["favour_rare_tokens", "tagger", "span_corruption"], ...] = ()
    architectures: Architectures = Architectures.WITH_DECODER
    supports_packing: bool = True
    needs_language_tags: bool = False
    batch_transform: Literal["back_translation"] | None = None
    infill_prefix: str | None = None
    continues_inputs: bool = False
