"""Any valid path works as a run directory, a checkpoint, an input and an output."""

import json
import os
import random
import shutil

import jax
import numpy as np
import pytest

from t5jax.checkpoints import native
from t5jax.cli import gin_flags
from t5jax.cli.main import parse_arguments
from t5jax.errors import UserError
from t5jax.io import files, storage
from tests import support
from tests.cleaning import test_clean

FRAGMENTS = (
    *("[1]", "[", "]", "[!a]", "*", "**", "?", "{a,b}", "{0}", "{", "%", "%20", "%s", "#", "@"),
    *(" ", "'", '"', "\\", "$HOME", "~", "&", ";", "|", ",", "=", "gs:", "(", "-", ".x", "\t"),
    *("é", "e\u0301", "日本語", "עברית", "🚢", "run", "1"),
)
OLD_CHECKPOINT = support.FIXTURES / "format_1" / "checkpoint_4"


def generate_names(seed, count):
    """Returns `count` names of several fragments each. Every fragment is in at least one."""
    rng = random.Random(seed)
    fragments = [*FRAGMENTS, *rng.choices(FRAGMENTS, k=2 * count)]
    rng.shuffle(fragments)
    return ["n" + "".join(fragments[index::count]) for index in range(count)]


def test_files_are_found_and_read_under_any_name(tmp_path):
    names = [*FRAGMENTS, *generate_names(0, 100), "line\nbreak", os.fsdecode(b"caf\xe9")]
    for index, name in enumerate(name for name in names if name not in ("*", ".x")):
        directory = tmp_path / str(index) / name
        decoy = directory.with_name("1")  # What `[1]`, `?`, `[!a]` and `**` would match.
        for parent in (decoy, directory):
            parent.mkdir(parents=True, exist_ok=True)
            (parent / f"{name}.txt").write_text("expected" if parent is directory else "decoy")
        path = directory / f"{name}.txt"
        for pattern in (directory, path, directory / "*.txt", directory / "**" / "*.txt"):
            assert files.find_files(str(pattern)) == [path], pattern
        assert storage.glob_files_in(directory, "*") == [path]
        assert list(files.iterate_lines(path)) == ["expected"]


def test_path_in_gin_flag_needs_no_quotes():
    """Gin itself reads `%name` as a macro, and ignores whitespace around a value."""
    paths = [*(f"{fragment}/run" for fragment in FRAGMENTS), *generate_names(3, 50), "2027.10"]
    for path in (path.strip() for path in paths if not path.startswith("%")):
        config = gin_flags.load_config(parse_arguments(["train", f"--gin.MODEL_DIR={path}"]))
        assert config.run.model_dir == path


def test_checkpoint_round_trips_under_any_name(tmp_path, vocabulary):
    source = native.NativeCheckpoint(OLD_CHECKPOINT)
    writer = native.CheckpointWriter(source.config, vocabulary, lambda: None)
    expected = np.arange(600, dtype=np.float32)
    shapes = {"a/b": jax.ShapeDtypeStruct(expected.shape, expected.dtype)}
    for name in (*generate_names(1, 8), "logs:", "line\nbreak", os.fsdecode(b"caf\xe9")):
        path = tmp_path / name / "checkpoint_1"
        path.parent.mkdir()
        writer.start_save(
            path, 1, {"weights": {"a/b": jax.device_put(expected)}}, source.metadata
        )()
        assert (path / "weights" / "manifest.ocdbt").is_file(), name
        np.testing.assert_array_equal(
            native.NativeCheckpoint(path).read_weights(shapes)["a/b"], expected
        )


def test_checkpoint_without_merged_index_opens_unmodified(tmp_path):
    """Version 0.3.0 wrote these under a path with a glob character."""
    path = shutil.copytree(OLD_CHECKPOINT, tmp_path / "run[1]" / "checkpoint_4")
    (path / "weights" / "manifest.ocdbt").unlink()
    shutil.rmtree(path / "weights" / "d")
    expected_files = sorted(path.rglob("*"))
    support.assert_checkpoints_identical(path, OLD_CHECKPOINT)
    assert sorted(path.rglob("*")) == expected_files


def test_unreadable_checkpoint_is_not_committed(
    get_cli_error, make_tiny_flags, tmp_path, monkeypatch
):
    monkeypatch.setattr("etils.epath.gpath.PosixGPath.glob", lambda self, pattern: iter(()))
    assert "checkpoint_6 could not be saved" in get_cli_error("train", *make_tiny_flags())
    assert not (tmp_path / "run" / "checkpoint_6").exists()


@pytest.mark.parametrize("pattern", ["", "/*.txt", "/part-?.txt", "/part-1.txt", "/**/*.txt"])
def test_dangling_symlink_among_shards_is_an_error(tmp_path, pattern):
    (tmp_path / "part-0.txt").write_text("text")
    (tmp_path / "part-1.txt").symlink_to("unmounted/part-1.txt")
    with pytest.raises(UserError, match=r"part-1\.txt is a link to unmounted/part-1\.txt"):
        files.find_files(f"{tmp_path}{pattern}")
    assert files.find_files(f"{tmp_path}/*0.txt") == [tmp_path / "part-0.txt"]


def test_symlink_cycle_yields_each_file_once(tmp_path):
    (tmp_path / "a.txt").write_text("text")
    (tmp_path / "cycle").symlink_to(tmp_path)
    assert files.find_files(str(tmp_path)) == [tmp_path / "a.txt"]


@pytest.mark.slow
@pytest.mark.parametrize("name", generate_names(2, 2))
def test_every_command_works_under_any_name(
    run_cli, make_tiny_flags, corpus, vocabulary_file, tmp_path, monkeypatch, name
):
    (directory := tmp_path / name).mkdir()
    monkeypatch.chdir(directory)
    run, finetuned, exported = (
        directory / f"{name}{role}" for role in ("run", "tuned", "exported")
    )
    documents = shutil.copy(corpus, directory / f"{name}.jsonl")
    vocabulary = shutil.copy(vocabulary_file, directory / f"{name}.model")
    pairs = directory / f"{name}pairs.jsonl"
    rows = ({"input": text, "target": text.split()[0]} for text in support.generate_documents(8))
    pairs.write_text("".join(json.dumps(row) + "\n" for row in rows))
    pages = test_clean.write_pages(
        directory / f"{name}pages.jsonl", [("a.org", test_clean.make_prose("fog"))]
    )

    settings = {"TRAIN_FILES": documents, "VOCABULARY_PATH": vocabulary, "MODEL_DIR": run.name}
    run_cli("preview", *make_tiny_flags(**settings))
    run_cli("plan", *make_tiny_flags(**settings))
    run_cli("train", *make_tiny_flags(**settings))
    resumed = run_cli("train", "--gin_file", run / "config.gin", "--gin.TRAIN_STEPS=8")
    assert "at step 6 of 8" in resumed.err
    finetuning_flags = support.make_gin_flags(
        MODEL_DIR=finetuned,
        INITIAL_CHECKPOINT_PATH=run,
        TRAIN_FILES=pairs,
        TASK_FEATURE_LENGTHS={"inputs": 32, "targets": 8},
        BATCH_SIZE=8,
        TRAIN_STEPS=1,
    )
    run_cli("train", "--gin_file=gin/runs/finetune.gin", *finetuning_flags)

    run_cli("export", "--checkpoint", finetuned, "--output", exported)
    support.assert_checkpoints_identical(finetuned, exported)
    commands = [
        ("predict", "--checkpoint", exported, "--input", pairs, "--max-length=4", "--output"),
        ("score", "--checkpoint", finetuned, "--input", pairs, "--output"),
        ("embed", "--checkpoint", finetuned, "--input", pairs, "--output"),
        ("eval", "--checkpoint", finetuned, "--files", pairs, "--max-length=4", "--output-dir"),
        ("vocab", "--input", documents, "--size=300", "--output"),
        ("clean", "--input", pages, "--output"),
        ("audit", "--checkpoint", run, "--samples=4", "--length=16", "--window=10", "--output"),
        ("report", run, finetuned, "--output"),
    ]
    for command in commands:
        output = directory / f"{name}{command[0]}.jsonl"
        run_cli(*command, output)
        assert any(output.iterdir()) if output.is_dir() else output.stat().st_size, command
