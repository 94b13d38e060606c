"""Muon: orthogonalized momentum for the blocks' matrices, and Adam for all other weights."""

from typing import Any

import jax
import optax

from t5jax.model import Params
from t5jax.training.optimizers.definition import OptimizerDefinition


def _build_transform(beta1: float, beta2: float, epsilon: float) -> optax.GradientTransformation:
    transforms = {
        "muon": optax.contrib.scale_by_muon(
            beta=beta1, weight_dimension_numbers=_get_dimension_numbers
        ),
        "adam": optax.scale_by_adam(beta1, beta2, epsilon),
    }
    return optax.chain(optax.partition(transforms, _label_params), optax.stateless(_match_adam_rms))


def _is_block_matrix(name: str) -> bool:
    return "/layers" in name and name.endswith("kernel")


def _label_params(params: Params) -> dict[str, str]:
    return {name: "muon" if _is_block_matrix(name) else "adam" for name in params}


def _get_dimension_numbers(params: Any) -> Any:
    return jax.tree.map(lambda _: optax.contrib.MuonDimensionNumbers(), params)


def _match_adam_rms(updates: Any, _: Any) -> Params:
    """Rescales orthogonalized updates, whose RMS is `max(shape) ** -0.5`, to Adam's usual 0.2."""
    return {
        name: update * (0.2 * max(update.shape) ** 0.5 if _is_block_matrix(name) else 1)
        for name, update in updates.items()
    }


DEFINITION = OptimizerDefinition(_build_transform)
