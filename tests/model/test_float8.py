"""Float8 training, emulated on the CPU."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from t5jax.model.ops import float8
from tests import support
from tests.steps import make_batch, make_trainer


@jax.jit
def differentiate_matmul(x, kernel, scales, cotangent):
    output, vjp_function = jax.vjp(float8.compute_matmul, x, kernel, [scales])
    return output, *vjp_function(cotangent.astype(jnp.bfloat16))


@pytest.mark.parametrize(("input_scale", "gradient_scale"), [(1, 1), (1e4, 1e-8), (1e-2, 100)])
def test_calibrated_matmul_matches_float32_at_any_magnitude(input_scale, gradient_scale):
    rng = np.random.default_rng(0)
    x, kernel, cotangent = (
        rng.standard_normal(shape, np.float32) * np.float32(scale)
        for shape, scale in (((64, 32), input_scale), ((32, 48), 0.1), ((64, 48), gradient_scale))
    )
    histories = float8.create_histories({"encoder/layers_0/mlp/wo/kernel": kernel})
    (name,) = histories
    for _ in range(float8.CALIBRATION_PASSES + 1):
        scales = float8.compute_scales(histories)[name]
        *actual, (observed,) = differentiate_matmul(x, kernel, scales, cotangent)
        histories = float8.record_maxima(histories, {name: observed})
    np.testing.assert_allclose(observed, [np.abs(a).max() for a in (x, kernel, cotangent)], 0.15)
    for array, expected in zip(
        actual, (x @ kernel, cotangent @ kernel.T, x.T @ cotangent), strict=True
    ):
        error = np.linalg.norm(np.float32(array) - expected) / np.linalg.norm(expected)
        assert 0.01 < error < 0.08, "expected only float8 rounding error"


@pytest.mark.slow
def test_calibration_changes_only_the_scaling_and_takes_maxima_over_microbatches():
    def calibrate_maxima(microbatch_size):
        trainer = make_trainer(microbatch_size, precision="bfloat16", fuse_projections=True)
        trainer = dataclasses.replace(trainer, use_float8=True)
        state = trainer.create_state(trainer.initialize_params(0))
        before = jax.tree.map(np.array, state)
        after = jax.device_get(
            trainer.calibrate_scaling(trainer.train_step, state, make_batch(), 0, 3)
        )
        jax.tree.map(np.testing.assert_array_equal, before[:3], after[:3])
        return np.stack([history[:, -1] for history in after.scaling.values() if history.ndim])

    full_batch_maxima = calibrate_maxima(8)
    assert full_batch_maxima.shape == (18, 3) and full_batch_maxima.min() > 0
    np.testing.assert_allclose(calibrate_maxima(2), full_batch_maxima, rtol=0.3)


@pytest.mark.slow
def test_resume_is_bitwise_identical_and_precision_can_change(run_cli, make_tiny_flags, tmp_path):
    run_cli("train", *make_tiny_flags(PRECISION="float8", MODEL_DIR=tmp_path / "uninterrupted"))
    assert "float8" in run_cli("train", *make_tiny_flags(PRECISION="float8", TRAIN_STEPS=2)).err
    run_cli("train", *make_tiny_flags())
    support.assert_checkpoints_identical(tmp_path / "run", tmp_path / "uninterrupted")
    run_cli("train", *make_tiny_flags(PRECISION="bfloat16", TRAIN_STEPS=8))
    run_cli("train", *make_tiny_flags(PRECISION="float8", TRAIN_STEPS=10))
    scaling_paths = [tmp_path / "run" / f"checkpoint_{step}" / "scaling" for step in (6, 8, 10)]
    assert [path.exists() for path in scaling_paths] == [True, False, True]


@pytest.mark.slow
def test_validation_loss_is_within_one_percent_of_bfloat16(run_cli, make_tiny_flags, tmp_path):
    metrics = {}
    for precision in ("bfloat16", "float8"):
        run_directory = tmp_path / precision
        settings = {"TRAIN_STEPS": 1000, "LOG_PERIOD": 500, "EVAL_STEPS": 6}
        run_cli("train", *make_tiny_flags(PRECISION=precision, MODEL_DIR=run_directory, **settings))
        metrics[precision] = support.read_metrics(run_directory)
    losses = {precision: records[-1]["eval/loss"] for precision, records in metrics.items()}
    assert losses["float8"] < metrics["float8"][0]["loss"] / 2
    assert losses["float8"] != losses["bfloat16"]
    assert losses["float8"] == pytest.approx(losses["bfloat16"], rel=0.01)
