"""The jitted, sharded train step and evaluation step, and the training state."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh

from t5jax.data.examples import Batch, Lengths
from t5jax.data.unpacking import unpack_batch
from t5jax.model import Model, ModelBatch, Params
from t5jax.model import parameter_layout as layout
from t5jax.model.ops import float8
from t5jax.model.parameter_layout import Arrays
from t5jax.parallel import mesh as meshes
from t5jax.parallel.device_info import DeviceInfo
from t5jax.training.accumulation import accumulate_microbatches
from t5jax.training.batch_transform import BatchTransform, IdentityTransform
from t5jax.training.execution_plan import ExecutionPlan, TrainingPrecision
from t5jax.training.loss import (
    Loss,
    LossTotals,
    compute_loss_mask,
    compute_loss_totals,
    get_loss_chunk_length,
    prepend_inputs_to_targets,
)
from t5jax.training.optimizers import Optimizer
from t5jax.training.schedules import Schedule
from t5jax.training.tuning import Tuning, UnfreezingSchedule

_PENDING_PASSES_KEY = "pending_calibration_passes"


class TrainState(NamedTuple):
    """The arrays that a train step updates.

    Attributes:
        step: the number of completed updates.
        params: all weights, including frozen ones.
        optimizer_state: the state for the trainable weights.
        scaling: the float8 scaling histories; empty in any other precision.
    """

    step: jax.Array
    params: Params
    optimizer_state: Arrays
    scaling: Arrays


class StepMetrics(NamedTuple):
    """The metrics of one train step, computed with the weights before its update."""

    loss_totals: LossTotals
    gradient_norm: jax.Array
    learning_rate: jax.Array


@dataclasses.dataclass(frozen=True)
class Trainer:
    """The compiled functions of one run, on the model's mesh.

    With `scan`, and on a GPU, a `TrainState` stacks the layers of each stack along a leading axis.
    `create_state` takes, and `unstack_state` returns, one array per layer, as in a checkpoint.

    Attributes:
        microbatch_size: the number of rows, on all devices, in one step of gradient accumulation.
        scan: use `lax.scan` over the layers, so that compile time does not grow with the depth.
        batch_transform: applied to each micro-batch before the loss, with the current weights.
        use_float8: run the blocks' weight matmuls in float8 during training.
        compiler_options: XLA options for the train step and the evaluation step.
        unfreezing: the step at which each layer is unfrozen; None if no unfreezing is scheduled.
    """

    model: Model
    loss: Loss
    optimizer: Optimizer
    schedule: Schedule
    microbatch_size: int
    scan: bool = False
    tuning: Tuning = dataclasses.field(default_factory=Tuning)
    batch_transform: BatchTransform | None = None
    use_float8: bool = False
    compiler_options: tuple[tuple[str, str | int], ...] = ()
    unfreezing: UnfreezingSchedule | None = None

    @property
    def mesh(self) -> Mesh:
        """The model's device mesh."""
        assert self.model.compute.mesh is not None
        return self.model.compute.mesh

    @property
    def max_pending_steps(self) -> int:
        """The number of dispatched steps that the host need not wait for: 1 on an accelerator."""
        return 0 if self.model.compute.platform == "cpu" else 1

    @property
    def precision(self) -> TrainingPrecision:
        """The precision of the weight matmuls in a train step."""
        return "float8" if self.use_float8 else self.model.compute.precision

    @property
    def _stacks_layers(self) -> bool:
        """On a GPU, stacking reduces the kernel launches of the optimizer from thousands to few."""
        return self.scan or self.model.compute.platform == "gpu"

    def describe_hardware(self) -> str:
        """Returns a log line with the devices and the execution plan."""
        compute = self.model.compute
        mesh = meshes.get_mesh_shape(self.mesh)
        plan = ExecutionPlan(
            mesh, self.precision, compute.remat, self.microbatch_size, compute.attention
        )
        scan_suffix = ", layers scanned" if self.scan else ""
        return f"Hardware: {DeviceInfo.detect()}, {plan}{scan_suffix}."

    @functools.cached_property
    def checkpoint_shapes(self) -> Any:
        """A `TrainState` of sharded `ShapeDtypeStruct`s, with one array per layer."""
        return self._add_shardings(jax.eval_shape(self._initialize_state, self.model.shapes))

    @functools.cached_property
    def state_shapes(self) -> Any:
        """`checkpoint_shapes` in the layout of the train step, where layers may be stacked."""
        if not self._stacks_layers:
            return self.checkpoint_shapes
        return self._add_shardings(jax.eval_shape(self._stack_state, self.checkpoint_shapes))

    def initialize_params(self, seed: int) -> Params:
        """Returns random weights for `seed`, initialized directly with their shardings."""
        init = jax.jit(self.model.init, out_shardings=_get_shardings(self.checkpoint_shapes.params))
        return init(jax.random.key(seed))

    def create_state(
        self,
        params: Params,
        optimizer_state: Arrays | None = None,
        step: int = 0,
        scaling: Arrays | None = None,
    ) -> TrainState:
        """Returns a `TrainState` at `step`. The train step donates the arrays; do not reuse them.

        Args:
            params: all weights, with one array per layer.
            optimizer_state: likewise; None initializes it.
            step: the number of completed updates.
            scaling: the float8 histories. Without them, a float8 state needs `calibrate_scaling`.
        """
        shardings = _get_shardings(self.checkpoint_shapes)
        if optimizer_state is None:
            init_optimizer = jax.jit(self.optimizer.init, out_shardings=shardings.optimizer_state)
            optimizer_state = init_optimizer(self.tuning.select_trainable(params))
        scaling = scaling or jax.jit(self._create_scaling, out_shardings=shardings.scaling)()
        state = TrainState(
            jax.device_put(np.int32(step), shardings.step), params, optimizer_state, scaling
        )
        if not self._stacks_layers:
            return state
        stack_state = jax.jit(self._stack_state, out_shardings=_get_shardings(self.state_shapes))
        return stack_state(state)

    def unstack_state(self, state: TrainState) -> TrainState:
        """Returns `state` with one array per layer. It may be invalid once `state` is donated."""
        return self._jitted_unstack_state(state) if self._stacks_layers else state

    def unstack_weights(self, params: Params) -> Params:
        """Converts a state's `params` to one array for each layer."""
        return self._jitted_unstack_weights(params) if self._stacks_layers else dict(params)

    def stack_weights(self, params: Params) -> Params:
        """The inverse of `unstack_weights`."""
        if not self._stacks_layers:
            return params
        shardings = _get_shardings(self.state_shapes.params)
        return jax.jit(layout.stack_layers, out_shardings=shardings)(params)

    @functools.cached_property
    def train_step(self) -> jax.stages.Wrapped:
        """`(state, batch, seed, total_steps) -> (state, StepMetrics)`. It donates `state`."""
        state_shardings = _get_shardings(self.state_shapes)
        batch_sharding = meshes.make_batch_sharding(self.mesh)
        replicated = meshes.make_sharding(self.mesh)
        return jax.jit(
            self._run_step,
            in_shardings=(state_shardings, batch_sharding, replicated, replicated),
            out_shardings=(state_shardings, replicated),
            donate_argnums=0,
            compiler_options=dict(self.compiler_options),
        )

    def compile_train_step(self, batch_size: int, lengths: Lengths) -> jax.stages.Compiled:
        """Returns `train_step` compiled for this batch shape, and caches it. Needs no weights."""
        key = (batch_size, lengths)
        if key not in self._compiled_steps:
            shapes = (
                jax.ShapeDtypeStruct((batch_size, width), jnp.int32)
                for width in lengths.batch_widths
            )
            self._compiled_steps[key] = self.train_step.lower(
                self.state_shapes, Batch(*shapes), 0, 1
            ).compile()
        return self._compiled_steps[key]

    def calibrate_scaling(
        self, train_step: Callable[..., Any], state: TrainState, *arguments: Any
    ) -> TrainState:
        """Measures a new float8 state's scaling by calling `train_step(state, *arguments)`.

        The calibration passes donate `state`, and update only `scaling`. Any other state is
        returned unchanged.
        """
        for _ in range(int(state.scaling.get(_PENDING_PASSES_KEY, 0))):
            state, _ = train_step(state, *arguments)
        return state

    @functools.cached_property
    def _compiled_steps(self) -> dict[tuple[int, Lengths], jax.stages.Compiled]:
        return {}

    @functools.cached_property
    def eval_step(self) -> Callable[[Params, Batch], LossTotals]:
        """`(state.params, batch) -> LossTotals`, without dropout."""

        def evaluate_batch(params: Params, packed_batch: Batch) -> LossTotals:
            weights = self._prepare_weights(params)
            batch = self._select_loss_targets(unpack_batch(self.model.config, packed_batch))

            def evaluate_microbatch(microbatch: ModelBatch) -> tuple[LossTotals, Arrays]:
                microbatch = self._transform.transform_batch(self.model, params, microbatch)
                return self._compute_loss_totals(weights, microbatch), {}

            microbatch_count = batch.row_count // self.microbatch_size
            return accumulate_microbatches(
                evaluate_microbatch, batch, microbatch_count, self.model.compute
            )[0]

        return jax.jit(
            evaluate_batch,
            in_shardings=(
                _get_shardings(self.state_shapes.params),
                meshes.make_batch_sharding(self.mesh),
            ),
            out_shardings=meshes.make_sharding(self.mesh),
            compiler_options=dict(self.compiler_options),
        )

    def _initialize_state(self, params: Params) -> TrainState:
        optimizer_state = self.optimizer.init(self.tuning.select_trainable(params))
        return TrainState(jnp.zeros((), jnp.int32), params, optimizer_state, self._create_scaling())

    def _create_scaling(self) -> Arrays:
        if not self.use_float8:
            return {}
        histories = float8.create_histories(self.model.shapes)
        return {**histories, _PENDING_PASSES_KEY: jnp.int32(float8.CALIBRATION_PASSES)}

    def _stack_state(self, state: TrainState) -> TrainState:
        return TrainState(state.step, *map(layout.stack_layers, state[1:]))

    @functools.cached_property
    def _jitted_unstack_state(self) -> Callable[[TrainState], TrainState]:
        return jax.jit(
            lambda state: TrainState(state.step, *map(layout.unstack_layers, state[1:])),
            out_shardings=_get_shardings(self.checkpoint_shapes),
        )

    @functools.cached_property
    def _jitted_unstack_weights(self) -> Callable[[Params], Params]:
        return jax.jit(
            layout.unstack_layers, out_shardings=_get_shardings(self.checkpoint_shapes.params)
        )

    def _add_shardings(self, state: Any) -> Any:
        """Arrays with their weight's shape get its sharding. The rest are small, and replicated."""

        def add_sharding(
            path: tuple[Any, ...], array: jax.ShapeDtypeStruct
        ) -> jax.ShapeDtypeStruct:
            parts = getattr(path[-1], "key", "").split("/")
            suffixes = ("/".join(parts[start_index:]) for start_index in range(len(parts)))
            name = next((suffix for suffix in suffixes if suffix in state.params), None)
            has_weight_shape = name is not None and array.shape == state.params[name].shape
            axes = layout.get_logical_axes(name) if name and has_weight_shape else ()
            sharding = meshes.make_sharding(self.mesh, axes, array.shape)
            return jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=sharding)

        return jax.tree.map_with_path(add_sharding, state)

    def _select_loss_targets(self, batch: ModelBatch) -> ModelBatch:
        return prepend_inputs_to_targets(batch) if self.loss.on_inputs else batch

    @property
    def _transform(self) -> BatchTransform:
        return self.batch_transform or IdentityTransform()

    def _compute_loss_totals(
        self, params: Params, batch: ModelBatch, *row_arguments: jax.Array | None
    ) -> LossTotals:
        mesh, platform = meshes.get_mesh_shape(self.mesh), self.model.compute.platform
        chunk_length = get_loss_chunk_length(
            self.model.config, platform, mesh, self.microbatch_size
        )
        return compute_loss_totals(
            self.model, self.loss, chunk_length, params, batch, *row_arguments
        )

    def _prepare_weights(self, params: Params) -> Params:
        """Converts `params` for the model. An accelerator casts block kernels once per update."""
        compute = self.model.compute
        weights = params if self.scan else layout.unstack_layers(params)
        if compute.platform == "cpu":
            return weights
        return {
            name: weight.astype(compute.precision) if layout.is_block_kernel(name) else weight
            for name, weight in weights.items()
        }

    def _run_step(
        self, state: TrainState, packed_batch: Batch, seed: jax.Array, total_steps: jax.Array
    ) -> tuple[TrainState, StepMetrics]:
        batch = unpack_batch(self.model.config, packed_batch)
        key = jax.random.fold_in(jax.random.key(seed), state.step)
        seeds_B2 = jax.random.bits(key, (batch.row_count, 2), jnp.uint32)
        weights_B = self._transform.compute_row_weights(batch, state.step)
        batch = self._select_loss_targets(batch)
        token_count = jnp.maximum(compute_loss_mask(self.model.config, batch).sum(), 1)
        histories = {
            name: history for name, history in state.scaling.items() if name != _PENDING_PASSES_KEY
        }

        gradients, loss_totals, maxima = self._compute_gradients(
            state.params,
            float8.compute_scales(histories),
            token_count,
            (batch, seeds_B2, weights_B),
        )

        learning_rate = self.schedule.compute_learning_rate(state.step, total_steps)
        params, optimizer_state = self._apply_gradients(state, gradients, learning_rate)
        updated = TrainState(state.step + 1, params, optimizer_state, state.scaling)
        if self.use_float8:
            pending_pass_count = state.scaling[_PENDING_PASSES_KEY]
            scaling = float8.record_maxima(histories, maxima)
            updated = optax.tree.where(pending_pass_count > 0, state, updated)._replace(
                scaling={**scaling, _PENDING_PASSES_KEY: jnp.maximum(pending_pass_count - 1, 0)}
            )
        return updated, StepMetrics(loss_totals, _compute_norm(gradients), learning_rate)

    def _apply_gradients(
        self, state: TrainState, gradients: Params, learning_rate: jax.Array
    ) -> tuple[Params, Arrays]:
        """Returns the next weights and optimizer state."""
        trainable, unfreezing = self.tuning.select_trainable(state.params), self.unfreezing
        directions, optimizer_state = self.optimizer.update(
            gradients,
            state.optimizer_state,
            trainable,
            unfreezing.get_start_steps if unfreezing else None,
        )
        updated = optax.tree.add_scale(trainable, -learning_rate, directions)
        if unfreezing:
            updated = unfreezing.revert_frozen_layers(state.step, updated, trainable)
            optimizer_state = unfreezing.revert_frozen_layers(
                state.step, optimizer_state, state.optimizer_state
            )
        return state.params | updated, optimizer_state

    def _compute_gradients(
        self, params: Params, scales: Arrays, token_count: jax.Array, inputs: tuple[Any, ...]
    ) -> tuple[Params, LossTotals, Arrays]:
        """Returns the batch's float32 gradients, its loss totals, and the observed float8 maxima.

        `inputs` is `(batch, seeds_B2, weights_B)`. Each data-parallel replica accumulates its local
        micro-batches, so gradients are reduced over the `data` axis only once.
        """
        microbatch_count = inputs[0].row_count // self.microbatch_size
        if meshes.get_mesh_shape(self.mesh).data == 1:
            totals, maxima = self._compute_local_gradients(
                params, scales, token_count, microbatch_count, inputs
            )
        else:
            compute = dataclasses.replace(self.model.compute, is_per_replica=True)
            replica = dataclasses.replace(self, model=Model(self.model.config, compute))
            compute_replica_gradients = functools.partial(
                replica._compute_local_gradients, params, scales, token_count, microbatch_count
            )
            totals, maxima = meshes.run_per_replica(compute_replica_gradients, inputs, self.mesh)
            totals = jax.tree.map(lambda x: x.sum(axis=0, dtype=jnp.float32), totals)
            maxima = jax.tree.map(lambda x: x.max(axis=0), maxima)
        gradients, loss_totals = totals
        if self._stacks_layers:
            gradients, maxima = layout.stack_layers(gradients), layout.stack_layers(maxima)
        return optax.tree.cast(gradients, jnp.float32), loss_totals, maxima

    def _compute_local_gradients(
        self,
        params: Params,
        scales: Arrays,
        token_count: jax.Array,
        microbatch_count: int,
        inputs: Any,
    ) -> tuple[tuple[Params, LossTotals], Arrays]:
        weights = self._prepare_weights(params)

        def differentiate_microbatch(inputs: tuple[Any, ...]) -> tuple[Any, Arrays]:
            batch, seeds_B2, weights_B = inputs
            batch = self._transform.transform_batch(self.model, params, batch)

            def compute_loss(trainable: Params, scales: Arrays) -> tuple[jax.Array, LossTotals]:
                loss_totals = self._compute_loss_totals(
                    weights | trainable | scales, batch, seeds_B2, weights_B
                )
                return loss_totals.objective / token_count, loss_totals

            (gradients, maxima), loss_totals = jax.grad(compute_loss, (0, 1), has_aux=True)(
                self.tuning.select_trainable(weights), self._prepare_weights(scales)
            )
            gradients = {
                name: meshes.constrain_to_axes(gradient, self.mesh, *layout.get_logical_axes(name))
                for name, gradient in gradients.items()
            }
            return (gradients, loss_totals), maxima

        return accumulate_microbatches(
            differentiate_microbatch, inputs, microbatch_count, self.model.compute
        )


def _compute_norm(gradients: Params) -> jax.Array:
    """Returns the global L2 norm, from row means so that XLA reuses those of Adafactor."""
    sums = (jnp.square(x).mean(axis=-1).sum() * x.shape[-1] for x in gradients.values())
    return jnp.sqrt(sum(sums))


def _get_shardings(shapes: Any) -> Any:
    return jax.tree.map(lambda array: array.sharding, shapes)
