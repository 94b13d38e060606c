"""`t5jax eval`: results, averages, submissions, and the released t5-small's scores."""

import json
import re

import pytest

from t5jax import tasks
from t5jax.data.config import DataConfig
from t5jax.data.objectives.span_corruption import SpanCorruption
from t5jax.evaluation import published
from t5jax.evaluation.base import EvaluationResult
from t5jax.evaluation.evaluators import SupervisedEvaluator
from t5jax.evaluation.results import MixtureResults, TaskResult
from tests import tfds_support
from tests.task_support import load_task, write_files


@pytest.fixture
def evaluate(run_cli, tmp_path):
    def run_command(*flags):
        run_command.table = run_cli(
            "eval", *flags, "--output-dir", tmp_path / "out", "--overwrite"
        ).out
        run_command.details = json.loads((tmp_path / "out" / "details.json").read_text())
        return json.loads((tmp_path / "out" / "results.json").read_text())

    return run_command


def test_prediction_file_is_scored(evaluate, get_cli_error, test_data_root, tmp_path):
    flags = (
        "--task",
        "glue_cola",
        "--data-dir",
        test_data_root / "data",
        "--predictions",
        tmp_path / "a.txt",
    )
    (tmp_path / "a.txt").write_text("acceptable\r\n" * 1043 + "\r\n")
    expected = {"matthews": 0, "accuracy": pytest.approx(69.13, abs=0.01), "examples": 1043}
    assert evaluate(*flags) == {"glue_cola": expected}
    assert evaluate.details["tasks"]["glue_cola"]["official_size"]
    assert "51.10" in evaluate.table
    (tmp_path / "a.txt").write_text("acceptable\n" * 1042)
    assert "1,042 predictions" in get_cli_error("eval", *flags)


def test_squad_reports_paper_and_official_metrics(evaluate, tmp_path):
    gold_answers = [{"text": "U.S. team"}, {"text": "The U.S. side"}]
    paragraph = {
        "context": "The U.S. team won 3-1.",
        "qas": [{"id": "q", "question": "Who?", "answers": gold_answers}],
    }
    write_files(
        tmp_path,
        {
            "dev-v1.1.json": json.dumps({"data": [{"paragraphs": [paragraph]}]}),
            "a.txt": "U . S . team",
        },
    )
    evaluator = SupervisedEvaluator.from_task(
        load_task("squad", data_dir=tmp_path), "validation", None
    )
    assert evaluator.pairs == [
        ("question: Who ? context: The U . S . team won 3 - 1 . ", "U . S . team")
    ]
    assert set(evaluator.scoring.compute_metrics(evaluator.records, ["U . S . team"]).values()) == {
        100
    }
    assert evaluator.scoring.postprocess(evaluator.records[0], "won 3 - 1") == "won 3-1"
    scores = evaluate(
        "--task", "squad", "--data-dir", tmp_path, "--predictions", tmp_path / "a.txt"
    )
    assert scores["squad"] == {"em": 0, "f1": pytest.approx(40), "examples": 1}
    assert "raw gold" in evaluate.details["tasks"]["squad"]["rules"]
    assert "1 examples, not the official 10,570" in evaluate.table


# The T5 paper's baseline: each task's metrics, and the average that it reports.
BASELINE_SCORES = {
    "glue": (
        83.28,
        {
            "cola": [53.84],
            "sst2": [92.68],
            "mrpc": [92.07, 88.92],
            "stsb": [88.02, 87.94],
            "qqp": [88.67, 91.56],
            "mnli_matched": [84.24],
            "mnli_mismatched": [84.57],
            "qnli": [90.48],
            "rte": [76.28],
            "wnli": [0],
        },
    ),
    "super_glue": (
        71.36,
        {
            "boolq": [76.62],
            "cb": [91.22, 91.96],
            "copa": [66.2],
            "multirc": [66.13, 25.78],
            "record": [69.05, 68.16],
            "rte": [75.34],
            "wic": [68.04],
            "wsc": [78.56],
        },
    ),
}


@pytest.mark.parametrize("benchmark", BASELINE_SCORES)
def test_averages_match_the_paper_and_are_official_only_when_complete(benchmark):
    average, scores = BASELINE_SCORES[benchmark]
    mixture = tasks.load_mixture(DataConfig(task=benchmark), SpanCorruption())

    def get_benchmark_scores(missing_task=None, incomplete_task=None):
        evaluator = SupervisedEvaluator(None, [{}], [])
        results = {
            f"{benchmark}_{name}": TaskResult(
                evaluator,
                EvaluationResult({}, sum(values) / len(values), []),
                name != incomplete_task,
                [],
                None,
            )
            for name, values in scores.items()
            if name != missing_task
        }
        mixture_results = MixtureResults(mixture, "validation", "", "Base", results, {})
        return mixture_results.get_scores()[benchmark]

    assert get_benchmark_scores()["average"] == pytest.approx(average, abs=0.01)
    assert get_benchmark_scores()["official"]
    assert not get_benchmark_scores(missing_task="rte")["official"]
    assert not get_benchmark_scores(incomplete_task="rte")["official"]


def test_benchmark_reports_missing_splits(evaluate, pretrained_run, test_data_root):
    flags = "--task", "super_glue", "--data-dir", test_data_root / "data", "--max-length", 4
    scores = evaluate(
        "--checkpoint", pretrained_run, *flags, "--limit", 2, "--max-input-length", 64
    )
    assert scores["super_glue"]["official"] is False
    assert "super_glue_record" not in scores
    assert "partial average" in evaluate.table
    assert "no superglue/ReCoRD/val.jsonl" in evaluate.table
    assert re.search("super_glue_boolq.*: 2 of 2 inputs were truncated", evaluate.table)
    assert evaluate.details["tasks"]["super_glue_cb"]["decoding"]["max_length"] == 4


def format_jsonl(*rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


MULTIRC_PASSAGE = {
    "questions": [
        {"idx": 4, "question": "q", "answers": [{"idx": n, "text": "a"} for n in (8, 9)]}
    ],
    "text": "t",
}
WSC_TARGET = {"span1_text": "Al", "span1_index": 0, "span2_text": "he", "span2_index": 2}


@pytest.mark.parametrize(
    ("name", "content", "predictions", "filename", "expected"),
    [
        (
            "glue_cola",
            "index\tsentence\n0\ta\n1\tb\n",
            "acceptable\nwhat",
            "CoLA.tsv",
            "index\tprediction\n0\t1\n1\t0\n",
        ),
        (
            "glue_stsb",
            "index\tsentence1\tsentence2\n0\ta\tb\n",
            "5.2",
            "STS-B.tsv",
            "index\tprediction\n0\t5.0\n",
        ),
        (
            "glue_rte",
            "index\tsentence1\tsentence2\n0\ta\tb\n",
            "not_entailment",
            "RTE.tsv",
            "index\tprediction\n0\tnot_entailment\n",
        ),
        (
            "glue_wnli_referent",
            "index\tsentence1\tsentence2\n0\tAl ran as he was late.\tAl was late.\n",
            "Al",
            "WNLI.tsv",
            "index\tprediction\n0\t1\n",
        ),
        (
            "super_glue_boolq",
            format_jsonl({"idx": 3, "question": "q", "passage": "p"}),
            "True",
            "BoolQ.jsonl",
            format_jsonl({"idx": 3, "label": "true"}),
        ),
        (
            "super_glue_wsc",
            format_jsonl({"idx": 0, "text": "Al says he ran", "target": WSC_TARGET}),
            "Al",
            "WSC.jsonl",
            format_jsonl({"idx": 0, "label": "True"}),
        ),
        (
            "super_glue_multirc",
            format_jsonl({"idx": 2, "passage": MULTIRC_PASSAGE}),
            "True\nFalse",
            "MultiRC.jsonl",
            format_jsonl(
                {
                    "idx": 2,
                    "passage": {
                        "questions": [
                            {"idx": 4, "answers": [{"idx": 8, "label": 1}, {"idx": 9, "label": 0}]}
                        ]
                    },
                }
            ),
        ),
    ],
)
def test_submission_files(evaluate, tmp_path, name, content, predictions, filename, expected):
    write_files(
        tmp_path, {"test.jsonl" if "super" in name else "test.tsv": content, "a.txt": predictions}
    )
    scores = evaluate(
        "--task",
        name,
        "--data-dir",
        tmp_path,
        "--split",
        "test",
        "--predictions",
        tmp_path / "a.txt",
    )
    assert scores[name].keys() == {"examples"}
    assert (tmp_path / "out" / "submission" / filename).read_text() == expected


def test_metrics_of_user_pairs_depend_on_the_targets(evaluate, tmp_path):
    flags = "--files", tmp_path / "pairs.tsv", "--predictions", tmp_path / "a.txt"
    write_files(
        tmp_path,
        {"pairs.tsv": "a b\tyes\nc d\tno\ne f\tyes\ng h\tno\n", "a.txt": "yes\nno\nno\nno\n"},
    )
    expected = {"accuracy": 75, "macro_f1": 73.33, "matthews": 57.74, "examples": 4}
    assert evaluate(*flags)["files"] == pytest.approx(expected, abs=0.01)
    write_files(
        tmp_path, {"pairs.tsv": "a b\tпаром ушёл в туман\n", "a.txt": "паром ушёл в туман\n"}
    )
    scores = evaluate(*flags)["files"]
    assert [scores[name] for name in ("bleu", "chrf", "rouge2", "f1")] == pytest.approx([100] * 4)


# Measured with CTranslate2 in float32: the scores, and the tolerance.
REFERENCE_SCORES = {
    "glue_cola": ({"matthews": 0, "accuracy": 69.13}, 0.5),
    "glue_mrpc": ({"f1": 86.78, "accuracy": 80.88}, 0.6),
    "glue_sst2": ({"accuracy": 89.68}, 0.4),
    "glue_stsb": ({"pearson": 85.39, "spearman": 85.18}, 0.3),
    "glue_qnli": ({"accuracy": 90.13}, 0.2),
    "glue_rte": ({"accuracy": 50.54}, 1.1),
    "squad": ({"em": 76.45, "f1": 84.88}, 0.3),
    "wmt_en_de": ({"bleu": 24.16}, 0.2),
}


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=pytest.mark.slow if name == "glue_mrpc" else pytest.mark.full)
        for name in REFERENCE_SCORES
    ],
)
def test_released_t5_small_matches_reference_scores(evaluate, t5_small, test_data_root, name):
    expected, tolerance = REFERENCE_SCORES[name]
    scores = evaluate(
        "--checkpoint", "google-t5/t5-small", "--task", name, "--data-dir", test_data_root / "data"
    )
    assert {metric: scores[name][metric] for metric in expected} == pytest.approx(
        expected, abs=tolerance
    )


def test_predictions_are_matched_in_official_order_not_tfds_order(evaluate, tmp_path):
    rows = [{"idx": n, "sentence": f"s{n}", "label": int(n == 0)} for n in (2, 0, 1)]
    tfds_support.prepare_tfds_dataset(tmp_path, "glue/sst2", {"validation": rows})
    flags = "--task", "glue_sst2", "--tfds-data-dir", tmp_path, "--predictions"
    write_files(tmp_path, {"a.txt": "positive\nnegative\n0\n"})
    expected = {"accuracy": pytest.approx(200 / 3), "examples": 3}
    assert evaluate(*flags, tmp_path / "a.txt")["glue_sst2"] == expected
    assert "1 answers are none of negative, positive" in evaluate.table
    assert (
        evaluate(*flags, tmp_path / "out" / "glue_sst2.predictions.jsonl")["glue_sst2"] == expected
    )


@pytest.mark.parametrize(("benchmark", "average"), [("glue", 78.48), ("super_glue", 63.3)])
def test_published_average_covers_the_same_tasks(benchmark, average):
    """SuperGLUE's equals the leaderboard's. GLUE's 77.4 includes WNLI's 69.2 as one of nine."""
    mixture = tasks.load_mixture(DataConfig(task=benchmark), SpanCorruption())
    results = {}
    for task in mixture.tasks:
        metrics = {metric: 0 for name, metric in published._SCORES if name == task.name}
        evaluator = SupervisedEvaluator(task.objective, [{}], [])
        results[task.name] = TaskResult(evaluator, EvaluationResult(metrics, 0, []), True, [], None)
    *_, last_row = MixtureResults(mixture, "validation", "", "Small", results, {}).format_rows()
    assert float(last_row[-1]) == pytest.approx(average, abs=0.06)
