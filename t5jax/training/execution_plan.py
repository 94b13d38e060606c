"""The mesh, precision, rematerialization, micro-batch size and kernel of a train step."""

from typing import Literal, NamedTuple

from t5jax.model import AttentionKernel, Precision, Remat
from t5jax.model.ops.kernels import REFERENCE_KERNEL
from t5jax.parallel.mesh import MeshShape

TrainingPrecision = Literal[Precision, "float8"]


def get_activation_precision(precision: TrainingPrecision) -> Precision:
    """Returns the precision of activations. Float8 applies only to weight matmul operands."""
    return "bfloat16" if precision == "float8" else precision


class ExecutionPlan(NamedTuple):
    """How a train step is executed. `microbatch_size` is global: the rows on all devices."""

    mesh: MeshShape
    precision: TrainingPrecision
    remat: Remat
    microbatch_size: int
    attention: AttentionKernel = REFERENCE_KERNEL

    def __str__(self) -> str:
        kernel = "" if self.attention == REFERENCE_KERNEL else f", attention {self.attention}"
        return (
            f"mesh {self.mesh}, {self.precision}, micro-batch size {self.microbatch_size:,}, "
            f"remat {self.remat}{kernel}"
        )
