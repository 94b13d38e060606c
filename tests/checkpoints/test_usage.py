"""The `Usage` that a checkpoint stores, and the step that a run directory resolves to."""

import json
import shutil

import pytest

import t5jax
from t5jax.checkpoints import open_checkpoint
from t5jax.checkpoints.export import export_checkpoint
from t5jax.checkpoints.usage import Usage
from t5jax.errors import UserError
from tests import support

USAGE = Usage(
    prefix="paints:",
    input_columns=("body",),
    target_column="mood",
    labels=("green", "red"),
    input_length=600,
    target_length=8,
    decoding={"beam_size": 2, "alpha": 0.6, "max_length": 6, "ban_sentinels": True},
)


@pytest.fixture(scope="module")
def exported(pretrained_run, tmp_path_factory):
    checkpoint = open_checkpoint(str(pretrained_run))
    checkpoint.usage = USAGE
    directory = tmp_path_factory.mktemp("exported") / "model"
    export_checkpoint(checkpoint, checkpoint.vocabulary, directory)
    return directory


def test_exported_model_keeps_prefix_columns_and_decoding_defaults(
    run_cli, exported, pretrained_run, tmp_path
):
    assert open_checkpoint(str(exported)).usage == USAGE
    (tmp_path / "new.csv").write_text("source,body\nmarket,the old bay\n")
    output = run_cli("predict", "--checkpoint", exported, "--input", tmp_path / "new.csv", "--json")
    (expected,) = t5jax.load(pretrained_run).answers("paints: the old bay", **USAGE.decoding)
    row = json.loads(output.out)
    assert (row["input"], row["prediction"]) == ("the old bay", expected.text)
    assert row["score"] == pytest.approx(expected.score, abs=1e-5)
    assert "1 of 1 predictions are not labels" in output.err
    assert t5jax.load(exported).answers("the old bay")[0].ids == expected.ids


def test_options_override_the_decoding_defaults(run_cli, exported):
    predictor = t5jax.load(exported)._predictor
    sampling = predictor.get_decoding({"temperature": 1.0})
    assert (sampling.beam_size, sampling.max_length, sampling.ban_sentinels) == (1, 6, True)
    assert predictor.get_decoding({"max_length": 9}, max_length=3).max_length == 9
    assert predictor.max_input_length == 600
    output = run_cli("predict", "--checkpoint", exported, "--answers", 2, "--json", "the bay")
    assert len(json.loads(output.out)["answers"]) == 2


@pytest.mark.slow
def test_transformers_reads_the_prefix_and_decoding_defaults(
    run_peer_script, exported, vocabulary, tmp_path
):
    assert run_peer_script("read_defaults.py", exported, tmp_path) == {
        "prefix": "paints: ",
        "num_beams": 2,
        "max_length": 7,
        "suppress_tokens": vocabulary.sentinel_ids.tolist(),
    }
    assert open_checkpoint(str(tmp_path)).usage == USAGE


@pytest.mark.parametrize("best_type", ["link", "file", "copy"])
def test_run_directory_resolves_to_its_best_step(tmp_path, best_type):
    for step in (2, 4):
        shutil.copytree(support.FIXTURES / "format_1/checkpoint_4", tmp_path / f"checkpoint_{step}")
    assert open_checkpoint(str(tmp_path)).source == str(tmp_path / "checkpoint_4")
    best, expected = tmp_path / "best", tmp_path / "checkpoint_2"
    if best_type == "link":
        best.symlink_to("checkpoint_2")
    elif best_type == "file":
        best.write_text("checkpoint_2")
    else:
        expected = shutil.copytree(expected, best)
    assert open_checkpoint(str(tmp_path)).source == str(expected)
    if best_type != "copy":
        assert open_checkpoint(str(best)).source == str(expected)
        shutil.rmtree(expected)
        with pytest.raises(UserError, match=r"best does not point to.*checkpoint_4"):
            open_checkpoint(str(tmp_path))
