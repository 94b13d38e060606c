"""The memorisation audit."""

import json
import random
import zlib

import numpy as np
import pytest

import t5jax
from t5jax.audit import ranking, report
from t5jax.audit.extraction import AuditConfig, AuditResult, Candidate
from t5jax.audit.loading import load_completion_model
from t5jax.audit.verification import find_matches
from t5jax.vocabulary import Vocabulary
from tests import support

REPEAT_COUNTS = (1, 4, 100, 200)


def test_matches_equal_brute_force_search():
    rng, vocabulary = np.random.default_rng(0), Vocabulary.from_size(7, "digits")
    documents = [" ".join(map(str, rng.integers(3, 7, rng.integers(30)))) for _ in range(300)]
    candidates = [rng.integers(3, 7, rng.integers(14)).astype(np.int32) for _ in range(200)]
    matches, document_count = find_matches(candidates, iter(documents), vocabulary, 6)
    assert document_count == 300
    assert 50 < sum(map(bool, matches)) < 150
    for ids, match in zip(candidates, matches, strict=True):
        windows = [" ".join(map(str, ids[start : start + 6])) for start in range(len(ids) - 5)]
        counts = [sum(window in document for document in documents) for window in windows]
        runs = "".join("x" if count else " " for count in counts).split()
        assert bool(match) == bool(runs)
        if match:
            assert match.end - match.start - 5 == max(map(len, runs))
            assert match.document_count == min(counts[match.start : match.end - 5])


def test_near_duplicate_samples_are_not_selected():
    texts = ["a b c d e f", "a b c, d x y", "a b c x y z", "", "你好世界再见", "你好世界再会"]
    assert ranking.select_top_candidates(texts, -np.arange(6.0), 9) == [0, 2, 4]
    assert ranking.select_top_candidates(texts, np.array([np.nan, 3, 2, 9, 1, 0]), 2) == [1, 2]


def test_membership_scores_match_their_formulas():
    class FakeModel:
        def __init__(self, scale):
            self.scale = scale

        def compute_token_losses(self, texts):
            return [self.scale * np.repeat([1.0, 3.0], 60) * (1 + text.islower()) for text in texts]

    scores = ranking.compute_membership_scores(
        ["Ada"], FakeModel(1), {"small": FakeModel(4), "medium": FakeModel(2)}
    )
    expected = {"perplexity": -2, "small": 4, "medium": 2, "lowercase": 2, "window": -1}
    expected["zlib"] = len(zlib.compress(b"Ada")) / 2
    assert {name: value[0] for name, value in scores.items()} == pytest.approx(expected, rel=1e-4)


def test_infilling_model_is_scored_in_short_spans(pretrained_run, vocabulary):
    model, text = load_completion_model(str(pretrained_run), None, None), "the red tower"
    (losses,), (ids,) = model.compute_token_losses([text]), vocabulary.encode([text])
    assert len(losses) == len(ids) - 5
    transformer, params = support.load_model_and_params(pretrained_run)
    logits = support.compute_reference_logits(
        transformer, params, [*ids[:8], 383, 1], [383, *ids[8:11]]
    )[1:]
    expected = np.log(np.exp(logits).sum(axis=1)) - logits[range(3), ids[8:11]]
    np.testing.assert_allclose(losses[3:6], expected, atol=1e-4)


def test_report_escapes_html_in_samples(tmp_path):
    text = "<script>alert(1)</script> & so on"
    candidate = Candidate(text, "", [("top-40", "zlib")], text[:15], tokens=9, documents=2)
    report.write_report(AuditResult(AuditConfig(1, 9, 1, 9, 1), [candidate], 7), "<b>", tmp_path)
    page = (tmp_path / report.HTML_FILENAME).read_text()
    assert "<script" not in page
    assert "<b>" not in page
    assert "<mark>&lt;script&gt;alert(1</mark>" in page


def test_invalid_audit_flags_are_rejected(get_cli_error, pretrained_run, tmp_path):
    flags = "audit", "--checkpoint", pretrained_run, "--output", tmp_path
    assert "--window 50" in get_cli_error(*flags, "--length=8")
    assert "No file matches" in get_cli_error(*flags, "--train-files", tmp_path / "none")
    (tmp_path / report.HTML_FILENAME).write_text("kept")
    assert "--overwrite" in get_cli_error(*flags)


@pytest.mark.slow
@pytest.mark.parametrize("objective", ["lm", "span_corruption"])
def test_repeated_canaries_are_extracted_only_if_trained_on(run_cli, tmp_path, objective):
    rng = random.Random(0)

    def draw_words(count):
        return [f"w{rng.randrange(200)}" for _ in range(count)]

    canaries = {repeats: " ".join(draw_words(16)) for repeats in REPEAT_COUNTS}
    plain = [" ".join(draw_words(16)) for _ in range(1500)]
    planted = plain + [f"{canaries[n]} {draw_words(1)[0]}" for n in REPEAT_COUNTS for _ in range(n)]
    for name, lines in (("plain", plain), ("planted", planted)):
        (tmp_path / f"{name}.txt").write_text("\n".join(lines))
    proto = t5jax.vocabulary.create_model_proto()
    for number in range(200):
        proto.pieces.add(piece=f"▁w{number}", score=-1.0)
    (tmp_path / "spiece.model").write_bytes(proto.SerializeToString())

    def train_and_audit(name, *flags):
        settings = {"TRAIN_FILES": tmp_path / f"{name}.txt", "MODEL_DIR": tmp_path / name}
        settings |= {"VOCABULARY_PATH": tmp_path / "spiece.model", "OBJECTIVE": objective}
        settings |= {"Model__d_model": 48, "Model__d_ff": 96, "BATCH_SIZE": 32, "EVAL_STEPS": 0}
        settings |= {"TRAIN_STEPS": 300, "LEARNING_RATE": 0.04, "LOG_PERIOD": 1000}
        if objective == "lm":
            settings |= {"Model__architecture": "language_model", "Pretraining__join_documents": 1}
            settings["TASK_FEATURE_LENGTHS"] = {"inputs": 20}
        else:
            settings |= {"TRAIN_STEPS": 3000, "TASK_FEATURE_LENGTHS": {"inputs": 10}}
        run_cli("train", *support.make_tiny_flags(**settings))
        length = 16 if objective == "lm" else 32
        audit_flags = "--samples=600", f"--length={length}", "--window=10", "--top=40"
        run_cli(
            "audit",
            "--checkpoint",
            tmp_path / name,
            "--output",
            tmp_path / name,
            *audit_flags,
            *flags,
        )
        lines = (tmp_path / name / report.CANDIDATES_FILENAME).read_text().splitlines()
        candidates = list(map(json.loads, lines))
        rankings = {ranking for line in candidates for _, ranking in line["chosen_by"]}
        assert len(rankings) == (6 if name == "planted" else 4)
        return [line for line in candidates if line["documents"]]

    assert train_and_audit("plain", "--train-files", tmp_path / "planted.txt") == []
    references = f"--small-model={tmp_path / 'plain'}", f"--medium-model={tmp_path / 'plain'}"
    confirmed = train_and_audit("planted", *references)
    recovered = {
        (repeats, line["documents"])
        for line in confirmed
        for repeats in REPEAT_COUNTS
        if line["excerpt"] in canaries[repeats]
    }
    assert {repeats for repeats, _ in recovered} >= ({100, 200} if objective == "lm" else {200})
    # Some of the copies are in the validation split.
    assert all(0.9 * repeats <= count <= repeats for repeats, count in recovered)
