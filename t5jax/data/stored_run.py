"""The input pipeline's state and settings, as stored in a checkpoint."""

import dataclasses
from collections.abc import Mapping

from t5jax.data.config import DataConfig
from t5jax.data.examples import Json, Lengths


@dataclasses.dataclass(frozen=True)
class MixingSettings:
    """The fields of `DataConfig` that determine the rates of a mixture.

    Attributes:
        members: the `rate` and `language_alpha` of each member of `DataConfig.mixture`, by name.
    """

    members: Mapping[str, tuple[float, float | None]]
    language_alpha: float
    mixing: str | None
    mixing_temperature: float
    mixing_limit: int | None
    corpus_examples: int | None

    @classmethod
    def from_config(cls, config: DataConfig) -> "MixingSettings":
        return cls(
            {
                name: (member.rate, member.language_alpha)
                for name, member in (config.mixture or {}).items()
            },
            config.language_alpha,
            config.mixing,
            config.mixing_temperature,
            config.mixing_limit,
            config.corpus_examples,
        )


@dataclasses.dataclass(frozen=True)
class StoredRun:
    """The state and the settings of a run's data pipeline when a checkpoint was saved.

    Attributes:
        position: the result of `DataPipeline.merge_positions` at `step`; None at the start.
        fingerprints: the fingerprint of the training split of each task, by task name.
    """

    position: Json
    step: int
    fingerprints: Mapping[str, str]
    seed: int
    shuffle: bool
    lengths: Lengths
    mixing: MixingSettings
