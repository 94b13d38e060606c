"""The metrics of the user's own pairs, against sacreBLEU, rouge-score, scikit-learn and SciPy."""

import gzip
import itertools
import json
import random
import unicodedata
from statistics import fmean

import pytest
import sacrebleu
from pytest import approx
from rouge_score.rouge_scorer import RougeScorer
from scipy import stats
from sklearn import metrics as sklearn_metrics
from sklearn.preprocessing import MultiLabelBinarizer

from t5jax.data.prompts.label_sets import format_label_set
from t5jax.metrics import generation, tokenization
from t5jax.tasks.pair_metrics import create_objective

TEXT_METRICS = ["accuracy", "em", "f1", "bleu", "chrf", "rouge1", "rouge2", "rougeLsum"]
# For each script of mC4, a range of letters and some of its combining marks.
SCRIPTS = {
    "Latin": ("az", "\u0301\u0323"),
    "Cyrillic": ("ая", "\u0301"),
    "Greek": ("αρ", "\u0301"),
    "Armenian": ("աֆ", ""),
    "Georgian": ("აჰ", ""),
    "Hebrew": ("את", "\u05b8\u05b4"),
    "Arabic": ("\u0628\u063a", "\u064e\u0650"),
    "Ethiopic": ("ሀቈ", ""),
    "Devanagari": ("कन", "\u093f\u0941"),
    "Bengali": ("কন", "\u09bf\u09c1"),
    "Gurmukhi": ("ਕਨ", "\u0a3f\u0a41"),
    "Gujarati": ("કન", "\u0abf\u0ac1"),
    "Tamil": ("மஹ", "\u0bbf\u0bca"),
    "Telugu": ("కన", "\u0c3f\u0c41"),
    "Kannada": ("ಕನ", "\u0cbf\u0cc0"),
    "Malayalam": ("കന", "\u0d3f\u0d4a"),
    "Sinhala": ("කන", "\u0dd2\u0dda"),
    "Hangul": ("가깋", ""),
    "Thai": ("กฮ", "\u0e31\u0e34\u0e35\u0e38\u0e48\u0e33"),
    "Lao": ("ຌຣ", "\u0eb1\u0eb4\u0eb5\u0eb8\u0ec8\u0eb3"),
    "Khmer": ("កអ", "\u17b7\u17bb"),
    "Myanmar": ("ကအ", "\u102d\u102f"),
    "Han": ("一俿", ""),
    "Kana": ("あん", ""),
}
UNSPACED_SCRIPTS = {"Thai", "Lao", "Khmer", "Myanmar", "Han", "Kana"}
LANGUAGES = "am ar de el en es he hi ja ko ru sw ta th vi yo zh".split()  # noqa: SIM905


def make_record(target):
    if isinstance(target, set):
        text = format_label_set(target)
        return {"target": text, "targets": [text], "labels": sorted(target)}
    alternatives = [target] if isinstance(target, str) else target
    return {"target": alternatives[0], "targets": alternatives}


def fit_scoring(targets):
    return create_objective(None, 1).scoring.fit_to_split(map(make_record, targets))


def score_pairs(targets, predictions):
    """A target is a text, a list of alternatives, or a set of labels."""
    return fit_scoring(targets).compute_metrics(list(map(make_record, targets)), predictions)


def compute_primary_score(targets, predictions):
    metrics = score_pairs(targets, predictions)
    return fmean(metrics[name] for name in fit_scoring(targets).primary_metrics)


def score_text(target, prediction):
    """Scores one pair with the metrics for text, whatever the target looks like."""
    return fit_scoring(["Some words of a sentence."]).compute_metrics(
        [make_record(target)], [prediction]
    )


def generate_sentences(generator, script, count):
    (first, last), marks = SCRIPTS[script]
    letters = list(map(chr, range(ord(first), ord(last) + 1)))
    separator = "" if script in UNSPACED_SCRIPTS else " "

    def generate_word():
        syllables = (generator.choice(letters) + generator.choice(["", *marks]) for _ in range(3))
        return "".join(syllables)

    return [separator.join(generate_word() for _ in range(12)) for _ in range(count)]


@pytest.mark.parametrize("script", SCRIPTS)
def test_identical_text_scores_100_and_unrelated_text_near_0_in_each_script(script):
    generator = random.Random(script)
    targets, unrelated = (generate_sentences(generator, script, 20) for _ in range(2))
    for form in ("NFC", "NFD", "NFKC"):
        copies = [unicodedata.normalize(form, target) for target in targets]
        assert score_pairs(targets, copies) == approx(dict.fromkeys(TEXT_METRICS, 100))
    metrics = score_pairs(targets, unrelated)
    assert metrics["accuracy"] == metrics["em"] == 0
    # Where the unit is a character or a syllable, a small alphabet gives matches by chance.
    unigram_limit, ngram_limit = (40, 15) if script in UNSPACED_SCRIPTS else (1, 1)
    assert max(metrics[name] for name in ("f1", "rouge1", "rougeLsum")) < unigram_limit
    assert max(metrics["bleu"], metrics["rouge2"]) < ngram_limit
    assert metrics["chrf"] < 25

    halves = [
        target[: len(target) // 2] + other[len(other) // 2 :]
        for target, other in zip(targets, unrelated, strict=True)
    ]
    half_correct = score_pairs(targets, halves)
    assert all(15 < half_correct[name] < 75 for name in TEXT_METRICS[2:]), half_correct


@pytest.mark.parametrize("language", LANGUAGES)
def test_real_text_matches_sacrebleu_in_each_language(test_data_root, language):
    (path,) = (test_data_root / "data/text_multi").glob(f"{language}.jsonl*")
    with (gzip.open if path.suffix == ".gz" else open)(path, "rt", encoding="utf-8") as file:
        texts = [json.loads(line)["text"][:100] for line in itertools.islice(file, 250)]
    texts = [" ".join(unicodedata.normalize("NFKC", text).split()) for text in texts]
    texts = random.Random(0).sample(sorted(text for text in set(texts) if text.isprintable()), 60)
    first, second, unrelated = texts[:20], texts[20:40], texts[40:]
    predictions = [a[:40] + b[40:] for a, b in zip(first, second, strict=True)]

    metrics = score_pairs(list(zip(first, second, strict=True)), predictions)
    tokenizer = "char" if language in ("ja", "th", "zh") else "intl"
    bleu = sacrebleu.corpus_bleu(predictions, [first, second], tokenize=tokenizer)
    assert metrics["bleu"] == approx(bleu.score)
    assert metrics["chrf"] == approx(sacrebleu.corpus_chrf(predictions, [first, second]).score)
    assert score_pairs(first, first) == approx(dict.fromkeys(TEXT_METRICS, 100))
    assert max(score_pairs(first, unrelated).values()) < 20


def test_every_metric_uses_all_references():
    references = [
        ["The red boat leaves at noon.", "At noon a red boat sails out of the bay."],
        ["Two oars lie in the boat.", "There are two oars in it.", "It has a pair of oars."],
        ["The ferry runs every day, at 3.50 a trip."],
    ]
    assert score_pairs(references, [alternatives[-1] for alternatives in references]) == approx(
        dict.fromkeys(TEXT_METRICS, 100)
    )
    predictions = ["At noon a red boat sails out.", "There are oars in it.", "It runs every day."]
    metrics = score_pairs(references, predictions)
    streams = list(itertools.zip_longest(*references))
    expected_bleu = sacrebleu.corpus_bleu(predictions, streams, tokenize="intl").score
    assert metrics["bleu"] == approx(expected_bleu)
    assert metrics["chrf"] == approx(sacrebleu.corpus_chrf(predictions, streams).score)
    for name in ("rouge1", "rouge2", "rougeLsum"):
        scores = map(RougeScorer([name]).score_multi, references, predictions)
        assert metrics[name] == approx(100 * fmean(score[name].fmeasure for score in scores))


def test_bleu_splits_the_unspaced_rows_of_a_mixed_file():
    targets = ["The boat leaves the harbour at noon today."] * 4 + ["今天天气很好我们去公园散步"]
    predictions = [*targets[:4], "今天天气很好我们去公园跑步"]
    spaced = [[*texts[:4], " ".join(texts[4])] for texts in (predictions, targets)]
    expected = sacrebleu.corpus_bleu(spaced[0], spaced[1:], tokenize="intl").score
    assert generation.compute_translation_metrics(targets, predictions)["bleu"] == approx(expected)


@pytest.mark.parametrize(
    ("target", "prediction"),
    [
        ("किताब", "कुतुब"),
        ("กิน", "กัน"),
        ("கடல்", "குடல்"),
        ("-5", "5"),
        ("3.14", "314"),
        ("1/2", "12"),
        ("A", "the"),
        ("A", ""),
        ("😀", "😢"),
        ("?", "!"),
    ],
)
def test_different_words_score_0(target, prediction):
    metrics = score_text(target, prediction)
    assert [metrics[name] for name in ("em", "f1", "rouge1", "rouge2", "rougeLsum")] == [0] * 5
    assert score_text(target, target) == approx(dict.fromkeys(TEXT_METRICS, 100))


@pytest.mark.parametrize(
    ("target", "prediction", "expected"),
    [
        ("The U.S. team", "US team.", 100),
        ("«Париж»", "париж", 100),
        ("東京。", "東京", 100),
        ("İzmir", "izmir", 100),
        ("1,000 km", "1000 km", 100),
        ("x = \N{MINUS SIGN}5", "x=-5", 100),
        ("well-known", "well known", 100),
        ("x = -5", "x = 5", 0),
        ("0.5 kg", "5 kg", 0),
        (".5 kg", "5 kg", 0),
        ("C++", "C", 0),
        ("vitamin A", "vitamin", 0),
        ("$5", "€5", 0),
        ("a != b", "a = b", 0),
        ("(1+2)*3", "1+2*3", 0),
    ],
)
def test_exact_match_ignores_only_insignificant_differences(target, prediction, expected):
    assert score_text(target, prediction)["em"] == expected


def test_southeast_asian_text_is_split_into_dictionary_words():
    normalized = tokenization.normalize_text("เราทำงานทุกวัน")
    assert tokenization.split_words(normalized) == ["เรา", "ทำงาน", "ทุก", "วัน"]


def test_metrics_ignore_sentencepiece_normalization(t5_vocabulary):
    targets = ["ﬁve\u00a0boats…", "１２ｋｍ", "cafe\u0301", "re\u200center", "two \u200bwords"]
    predictions = list(map(t5_vocabulary.decode, t5_vocabulary.encode(targets)))
    assert not set(targets) & set(predictions)
    assert score_pairs(targets, predictions)["accuracy"] == 100


def test_line_breaks_and_indentation_count_in_exact_matches():
    target = "if x:\r\n    go()\r\nstop()"
    assert score_text(target, "if x: \n    go()\nstop()\n") == approx(
        dict.fromkeys(TEXT_METRICS, 100)
    )
    one_line = score_text(target, "if x: go() stop()")
    assert (one_line["accuracy"], one_line["em"], one_line["chrf"]) == (0, 0, 100)
    assert score_text(target, "if x:\ngo()\nstop()")["accuracy"] == 0
    assert score_text("one two", "one\ntwo")["accuracy"] == 0


@pytest.mark.parametrize(
    ("sentences", "separator"),
    [
        (["Dr. Lee paid $3.50.", "Why did she?", "The boat left!"], " "),
        (["a boat left .", "it was red ."], " "),
        (["first point", "second item"], "\n"),
        (["船走了。", "天气很好！"], ""),
        (["नाव चली गई।", "मौसम अच्छा है।"], " "),
        (["ទូកចេញ។", "ភាសាខ្មែរ។"], " "),
    ],
)
def test_rouge_lsum_ignores_the_order_of_sentences(sentences, separator):
    metrics = score_text(separator.join(sentences), separator.join(reversed(sentences)))
    assert metrics["rougeLsum"] == approx(100)
    assert metrics["rouge2"] < 100


@pytest.mark.parametrize(
    ("targets", "expected"),
    [
        (["yes", "no", "yes"], "LABEL"),
        (["card_lost", "card_fee_charged", "top_up_failed"], "LABEL"),
        ([f"topic {n % 700}" for n in range(1000)], "LABEL"),
        (["not enough information to tell", "supported by the text"] * 2, "LABEL"),
        (["正面", "负面"] * 2, "LABEL"),
        (["01067", "20095"] * 2, "LABEL"),
        (["0", "1"] * 2, "BINARY_CLASS"),
        (["1.0", "2.0", "5.0"] * 2, "INTEGER_CLASS"),
        ([str(n % 77) for n in range(200)], "INTEGER_CLASS"),
        ([str(18 + n % 60) for n in range(200)], "EXACT_NUMBER"),
        (["-5", "2.5", "1/3"], "EXACT_NUMBER"),
        (["१२", "٣٤", "1,000"], "EXACT_NUMBER"),
        (["0.2", "3.8", "5.0"] * 9, "DECIMAL"),
        (["0,2", "3,8", "5"], "DECIMAL"),
        ([f"{n}.5" for n in range(20)] + ["unknown"], "DECIMAL"),
        (["1e999999999", "9" * 5000, "1/0"], "SHORT_ANSWER"),
        (["Paris", "in 1999", "Ada Lovelace"], "SHORT_ANSWER"),
        (["a\nb", "c\nd"] * 2, "TEXT"),
        (["The boat leaves the harbour at noon."] * 4, "TEXT"),
        (["今天天气很好，我们去公园散步。"] * 4, "TEXT"),
        ([{"a"}, set()], "LABEL_SET"),
    ],
)
def test_target_kind_determines_the_metrics_and_the_primary_score(targets, expected):
    scoring, records = fit_scoring(targets), list(map(make_record, targets))
    assert scoring.profile.kind.name == expected
    copies = [record["target"] for record in records]
    names = scoring.compute_metrics(records, copies).keys()
    assert scoring.compute_metrics(records[:1], ["?"]).keys() == names
    assert compute_primary_score(targets, copies) == approx(100)
    assert compute_primary_score(targets, ["?"] * len(targets)) == approx(0)


def test_label_metrics_match_scikit_learn():
    generator = random.Random(0)
    gold = [f"label {int(generator.paretovariate(0.3)) % 400}" for _ in range(2000)]
    predicted = [generator.choice([label, generator.choice(gold), "x", ""]) for label in gold]
    macro_f1 = sklearn_metrics.f1_score(gold, predicted, labels=sorted(set(gold)), average="macro")
    assert len(set(gold)) > 200
    assert score_pairs(gold, predicted) == approx(
        {
            "accuracy": 100 * sklearn_metrics.accuracy_score(gold, predicted),
            "macro_f1": 100 * macro_f1,
            "matthews": 100 * sklearn_metrics.matthews_corrcoef(gold, predicted),
        }
    )
    assert score_pairs([["a", "b"], "a", "c", "c"], ["b", "a", "c", "c"])["macro_f1"] == 100
    assert score_pairs(["1.0", "0.0"] * 2, ["1", "0"] * 2)["accuracy"] == 100


def test_label_set_metrics_match_scikit_learn():
    generator, labels = random.Random(0), ["sport", "arts, crafts", "政治", "tech"]
    gold = [set(generator.sample(labels, generator.randrange(4))) for _ in range(100)]
    predicted = [
        label_set ^ set(generator.sample([*labels, "x"], generator.randrange(2)))
        for label_set in gold
    ]
    binarizer = MultiLabelBinarizer(classes=[*labels, "x"])
    matrices = [binarizer.fit_transform(side) for side in (gold, predicted)]
    expected = {
        "accuracy": 100 * sklearn_metrics.accuracy_score(*matrices),
        "micro_f1": 100 * sklearn_metrics.f1_score(*matrices, average="micro"),
        "macro_f1": 100 * sklearn_metrics.f1_score(*matrices, labels=range(4), average="macro"),
    }
    assert score_pairs(gold, list(map(format_label_set, predicted))) == approx(expected)
    assert score_pairs([{"a", "b"}], ["b,a"])["accuracy"] == 100
    assert score_pairs([{"a", "b"}], ["a"])["accuracy"] == 0


def test_word_labels_are_scored_by_word():
    records = [make_record("O B-PER O"), make_record("O O")]
    scoring = create_objective(None, 1).token_classification.scoring.fit_to_split(records)
    expected = {"accuracy": 0, "word_accuracy": 60, "macro_f1": 37.5}
    assert scoring.compute_metrics(records, ["O O O", "O"]) == approx(expected)


def test_numeric_metrics_match_scipy():
    generator = random.Random(0)
    gold = [round(generator.uniform(-5, 5), 2) for _ in range(50)]
    predicted = [round(value / 2 + generator.gauss(1, 1), 2) for value in gold]
    metrics = score_pairs(list(map(str, gold)), list(map(str, predicted)))
    pearson = stats.pearsonr(gold, predicted).statistic
    assert metrics["pearson"] == approx(100 * pearson)
    assert metrics["spearman"] == approx(100 * stats.spearmanr(gold, predicted).statistic)
    assert metrics["mae"] == approx(sklearn_metrics.mean_absolute_error(gold, predicted))
    # Lin's coefficient compares the squared error with that of all pairings of the values.
    chance_error = fmean(
        (target - prediction) ** 2 for target, prediction in itertools.product(gold, predicted)
    )
    error = sklearn_metrics.mean_squared_error(gold, predicted)
    assert metrics["concordance"] == approx(100 * (1 - error / chance_error))


def test_numbers_are_compared_by_value():
    metrics = score_pairs(["0.5", "1,000", "-2", "१२"], ["1/2", "1e3", "\N{MINUS SIGN}2.0", "12"])
    assert (metrics["accuracy"], metrics["em"], metrics["mae"]) == (0, 100, 0)
    assert score_pairs(["1,5", "2,250"], ["1.5", "2,25"])["em"] == 100
    targets, predictions = ["-7", "2.71", "1/4"], ["7", "271", "14"]
    assert score_pairs(targets, predictions)["em"] == 0
    assert compute_primary_score(targets, predictions) < 5
