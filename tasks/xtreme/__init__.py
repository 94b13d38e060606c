"""The tasks of XTREME (Hu et al., 2020) that mT5 was tested on, in each of its settings."""

from collections.abc import Iterator

from t5jax.data.config import DataConfig
from t5jax.data.mixtures.mixture import Mixture
from t5jax.data.task import SupervisedTask
from t5jax.tasks.xtreme import qa, sentence_pairs, udpos, wikiann

_WITH_TRANSLATIONS = ("xnli", "pawsx", "xquad", "mlqa", "tydiqa")

ALIASES = {
    **{f"mt5_{name}_zeroshot": name for name in _WITH_TRANSLATIONS},
    **{f"mt5_{name}_translate_train": f"{name}_translate_train" for name in _WITH_TRANSLATIONS},
    "mt5_tydiqa": "tydiqa_in_language",
    "mt5_ner_zeroshot": "wikiann",
    "mt5_ner_multilingual": "wikiann_in_language",
}


def create_tasks(config: DataConfig) -> Iterator[SupervisedTask | Mixture]:
    """Yields the tasks and mixtures of every XTREME benchmark."""
    for module in (sentence_pairs, qa, wikiann, udpos):
        yield from module.create_tasks(config)
