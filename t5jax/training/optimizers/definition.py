"""The registry entry of an optimizer."""

import dataclasses
import inspect
from collections.abc import Callable

import optax


@dataclasses.dataclass(frozen=True)
class OptimizerDefinition:
    """One value of `Optimizer.kind`.

    Attributes:
        build_transform: returns the transformation from gradients to update directions, without
            the learning rate, its sign or weight decay. Its parameters are named after the fields
            of `Optimizer` that it reads.
        has_relative_steps: whether each direction is multiplied by its weight's root mean square.
        learning_rate: the default peak learning rate for a newly initialized model.
        finetuning_learning_rate: the default peak learning rate for a pretrained model.
    """

    build_transform: Callable[..., optax.GradientTransformation]
    has_relative_steps: bool = True
    learning_rate: float = 0.01
    finetuning_learning_rate: float = 0.001

    @property
    def setting_names(self) -> tuple[str, ...]:
        """The fields of `Optimizer` that `build_transform` reads."""
        return tuple(inspect.signature(self.build_transform).parameters)
