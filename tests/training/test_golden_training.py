"""The model, the loss and Adafactor against T5X's reference values, in float32."""

import jax
import numpy as np
import pytest

from t5jax.data.unpacking import unpack_batch
from t5jax.model import ComputeConfig, Model
from t5jax.parallel.mesh import make_mesh
from t5jax.training.loss import Loss, compute_loss_totals
from t5jax.training.optimizers import Optimizer
from t5jax.training.schedules import Schedule
from t5jax.training.step import Trainer
from tests.support import GOLDEN_CONFIGS, GoldenReference, assert_close


@pytest.fixture(scope="module", params=GOLDEN_CONFIGS)
def golden(request, test_data_root):
    return GoldenReference(test_data_root, request.param)


def test_logits_match_t5x(golden):
    model, batch = Model(golden.config), unpack_batch(golden.config, golden.batch)

    @jax.jit
    def compute_logits(params):
        return model.compute_logits(params, model.compute_states(params, batch))

    is_token = golden.arrays["batch/decoder_loss_weights"] > 0
    for step in (0, 10):
        actual = np.asarray(compute_logits(golden.get_params(f"params_{step}")))
        np.testing.assert_allclose(
            actual[is_token], golden.arrays[f"logits_{step}"][is_token], atol=2e-5
        )


def test_loss_and_gradient_norms_match_t5x(golden):
    def compute_objective(params):
        batch = unpack_batch(golden.config, golden.batch)
        loss_totals = compute_loss_totals(Model(golden.config), Loss(), 7, params, batch)
        return loss_totals.objective, loss_totals

    gradients, loss_totals = jax.jit(jax.grad(compute_objective, has_aux=True))(
        golden.get_params("params_0")
    )
    loss_totals = jax.device_get(loss_totals)
    assert loss_totals.token_count == golden.arrays["weight_sum"]
    assert loss_totals.objective == pytest.approx(golden.arrays["loss_0"], rel=1e-5)
    assert loss_totals.z_loss == pytest.approx(golden.arrays["z_loss_0"], rel=1e-5)
    assert loss_totals.cross_entropy == pytest.approx(
        loss_totals.objective - loss_totals.z_loss, rel=1e-5
    )
    norms = [np.linalg.norm(gradients[name]) for name in golden.arrays["grad_names"]]
    np.testing.assert_allclose(norms, golden.arrays["grad_norms_0"], rtol=1e-4)


def test_label_smoothing_matches_t5x(golden):
    loss_totals = jax.jit(compute_loss_totals, static_argnums=(0, 1, 2))(
        Model(golden.config),
        Loss(label_smoothing=0.1),
        24,
        golden.get_params("params_10"),
        unpack_batch(golden.config, golden.batch),
    )
    assert loss_totals.objective == pytest.approx(golden.arrays["smoothed_loss_10"], rel=1e-5)


@pytest.mark.parametrize(
    ("family", "threshold", "prefix"),
    [("t5_1_0", 128, ""), ("t5_1_0", 16, "factored/"), ("t5_1_1", 24, "")],
)
def test_ten_adafactor_updates_match_t5x(test_data_root, family, threshold, prefix):
    golden = GoldenReference(test_data_root, family)
    trainer = Trainer(
        Model(golden.config, ComputeConfig(mesh=make_mesh())),
        Loss(),
        Optimizer(min_dim_size_to_factor=threshold),
        Schedule(learning_rate=0.05, warmup_steps=4),
        microbatch_size=2,
        scan=bool(prefix),
    )
    state = trainer.create_state(jax.device_put(golden.get_params("params_0")))
    for step in range(10):
        state, step_metrics = trainer.train_step(state, golden.batch, 0, 10)
        expected = golden.arrays[f"{prefix}train/loss"][step]
        assert step_metrics.loss_totals.objective == pytest.approx(expected, rel=1e-4)
        expected_rate = golden.arrays["train/learning_rate"][step]
        assert step_metrics.learning_rate == pytest.approx(expected_rate, rel=1e-4)
        if step + 1 in (1, 2, 10):
            assert_close(
                trainer.unstack_state(state).params,
                golden.get_params(f"{prefix}params_{step + 1}"),
                1e-4,
            )
