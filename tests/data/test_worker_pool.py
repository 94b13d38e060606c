"""Worker processes change where the examples are computed, and nothing else."""

import contextlib
import dataclasses
import gc
import itertools
import json
import subprocess
import sys
import types

import psutil
import pytest

from t5jax.data import worker_pool
from t5jax.data.examples import Lengths
from t5jax.data.objectives.config import Pretraining
from t5jax.data.objectives.registry import OBJECTIVES
from t5jax.data.objectives.salient_spans import SalientSpans, find_capitalised_names
from t5jax.data.objectives.span_corruption import SpanCorruption
from t5jax.data.objectives.tagged import LanguageTaggedObjective
from t5jax.data.shuffle import blocks
from t5jax.data.sources.text_corpus import Corpus
from t5jax.data.task import PretrainingTask, ReadOptions
from t5jax.data.worker_pool import WorkerPool
from t5jax.errors import UserError
from tests import support
from tests.pipelines import build_test_pipeline


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(blocks, "_BLOCK_BYTES", 2000)


class InlineWorker:
    def make_examples(self, block, objective, vocabulary):
        return block.make_examples(objective, vocabulary)


def start_pool():
    pool = WorkerPool()
    pool.start_workers(core_count=2)
    return pool


@pytest.fixture(scope="module")
def shared_pool():
    return start_pool()


@pytest.fixture
def read_examples(tmp_path, vocabulary):
    """A function that returns an iterator over two epochs of `lines`, as JSON values."""

    def iterate_examples(objective, pool, lines=None, **options):
        texts = support.generate_documents(200)
        lines = lines or [json.dumps({"text": f"{text} Ada came in 1867."}) for text in texts]
        path = tmp_path / "corpus.jsonl"
        path.write_text("\n".join(lines))
        task = PretrainingTask("corpus", Corpus.from_paths([path]), objective)
        read_options = ReadOptions(
            "train", vocabulary, Lengths(64, 65), epoch_count=2, worker_pool=pool, **options
        )
        for example, position in task.iterate_examples(read_options):
            yield [(ids.dtype.name, ids.tolist()) for ids in example], position

    return iterate_examples


def find_workers():
    children = psutil.Process().children()
    return {child for child in children if "t5jax.data.worker_process" in child.cmdline()}


@pytest.mark.parametrize("name", OBJECTIVES)
def test_workers_yield_the_inline_examples(name, read_examples, shared_pool, monkeypatch):
    objective = Pretraining().create_objective(name, SpanCorruption(), tags=(-1, -2))
    expected = list(read_examples(objective, None))
    monkeypatch.setattr(worker_pool.Block, "make_examples", None)  # Only in this process.
    assert expected and list(read_examples(objective, shared_pool)) == expected


@pytest.mark.parametrize("reader_count", [1, 2])
def test_batches_and_resume_are_unchanged(reader_count, corpus, vocabulary_file, shared_pool):
    inline = build_test_pipeline(
        {
            "Data.train_files": str(corpus),
            "Data.batch_size": 4,
            "Data.readers": reader_count,
            "Data.lengths": {"inputs": 64},
            "Tokenizer.path": str(vocabulary_file),
        }
    )

    def read_batches(pipeline, count, position=None):
        with contextlib.closing(pipeline.iterate_batches(position)) as batches:
            return [
                ([array.tolist() for array in packed.batch], packed.position)
                for packed in itertools.islice(batches, count)
            ]

    expected = read_batches(inline, 40)
    parallel = dataclasses.replace(inline, worker_pool=shared_pool)
    assert read_batches(parallel, 40) == expected
    assert read_batches(parallel, 23, json.loads(json.dumps(expected[16][1]))) == expected[17:]


@pytest.mark.parametrize(
    ("invalid_line", "message"),
    [("{", "not valid JSON"), ('{"text": "a", "spans": [3]}', "are not ranges")],
)
def test_error_is_raised_after_the_preceding_blocks(
    invalid_line, message, read_examples, shared_pool
):
    lines = [json.dumps({"text": f"It was in {1000 + index}."}) for index in range(300)]

    def read_until_error(pool):
        examples = []
        with pytest.raises(UserError, match=message):
            examples += read_examples(SalientSpans(), pool, [*lines, invalid_line], shuffle=False)
        return examples

    expected = read_until_error(None)
    assert expected and read_until_error(shared_pool) == expected


def test_user_tagger_runs_inline(read_examples, shared_pool):
    sentence_counts = []

    def find_entities(sentences):
        sentence_counts.append(len(sentences))
        return find_capitalised_names(sentences)

    objective = LanguageTaggedObjective(SalientSpans(find_entities), -1, False)
    assert list(read_examples(objective, shared_pool)) and sentence_counts


@pytest.mark.parametrize(("step_seconds", "expected_count"), [(0, 8), (1, 0)])
def test_workers_start_only_if_the_objective_is_busy(
    step_seconds, expected_count, read_examples, monkeypatch
):
    """On the simulated clock a block takes 0.5 s, and each of its examples `step_seconds`."""
    elapsed_seconds = 0.0

    def read_clock():
        nonlocal elapsed_seconds
        elapsed_seconds += 0.5
        return elapsed_seconds

    monkeypatch.setattr(worker_pool, "time", types.SimpleNamespace(perf_counter=read_clock))
    monkeypatch.setattr("t5jax.parallel.device_info.count_cpu_cores", lambda: 8)
    monkeypatch.setattr(worker_pool, "WorkerProcess", InlineWorker)
    pool = WorkerPool()
    examples = []
    for example in read_examples(SpanCorruption(), pool):
        examples.append(example)
        elapsed_seconds += step_seconds
    assert pool.worker_count == expected_count
    assert examples == list(read_examples(SpanCorruption(), None))


@pytest.mark.parametrize(("core_count", "expected_count"), [(1, 0), (2, 2), (16, 16), (208, 16)])
def test_worker_count_grows_with_core_count(core_count, expected_count):
    pool = WorkerPool()
    pool.start_workers(core_count)
    assert pool.worker_count == expected_count


def test_killed_worker_changes_no_example(read_examples, caplog):
    expected = list(read_examples(SpanCorruption(), None))
    other_workers = find_workers()
    examples = read_examples(SpanCorruption(), start_pool())
    first_example = next(examples)
    for worker in find_workers() - other_workers:
        worker.kill()
    assert [first_example, *examples] == expected
    assert caplog.text.count("An input worker process failed") == 1


def test_workers_end_with_their_pool(read_examples):
    other_workers, pool = find_workers(), start_pool()
    list(read_examples(SpanCorruption(), pool))
    workers = find_workers() - other_workers
    del pool
    gc.collect()
    assert len(workers) == 2 and not psutil.wait_procs(workers, timeout=10)[1]


def test_worker_exits_silently_after_its_parent():
    code = "import os; from t5jax.data.worker_process import WorkerProcess"
    code += "; worker = WorkerProcess(); os._exit(0)"
    # The worker inherits stderr, so this returns only when it has exited too.
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, timeout=60)
    assert (result.returncode, result.stderr) == (0, b"")
