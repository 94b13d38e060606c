"""The optimizers that `Optimizer.kind` accepts."""

import importlib
from typing import TYPE_CHECKING, Literal

from t5jax.training.optimizers.definition import OptimizerDefinition

# Each is the name of a module in this package that has a `DEFINITION`.
_KINDS = (
    "adafactor",
    "adamw",
    "scaled_adamw",
    "muon",
)

OPTIMIZERS: dict[str, OptimizerDefinition] = {
    kind: importlib.import_module(f"t5jax.training.optimizers.{kind}").DEFINITION for kind in _KINDS
}

if TYPE_CHECKING:
    OptimizerKind = str
else:
    OptimizerKind = Literal[*OPTIMIZERS]
