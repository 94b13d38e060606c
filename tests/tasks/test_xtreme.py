"""XTREME and closed-book QA: prompts, scores, and every layout of their files."""

import csv
import functools
import json

import pytest

from t5jax.data.objectives.supervised import HIDDEN_LABEL
from t5jax.errors import UserError
from t5jax.evaluation.evaluators import SupervisedEvaluator
from t5jax.metrics import question_answering, spans
from t5jax.tasks.xtreme import sentence_pairs, tagging
from tests import tfds_support
from tests.task_support import (
    get_mixing_fractions,
    load_mixture,
    load_task,
    read_records,
    write_files,
)


def format_prompt(name, record):
    return tuple(load_task(name).objective.format_prompt(record))


def make_qa_record(context="c", answer="c", id_="1", text="Who?"):
    return {"id": id_, "context": context, "question": text, "answers": {"text": [answer]}}


def format_squad_file(records):
    def create_paragraph(record):
        gold_answers = [{"text": text, "answer_start": 0} for text in record["answers"]["text"]]
        entry = {"id": record["id"], "question": record["question"], "answers": gold_answers}
        return {"context": record["context"], "qas": [entry]}

    return json.dumps({"data": [{"paragraphs": list(map(create_paragraph, records))}]})


def test_prompts_match_mt5():
    pair = {"premise": "P.", "hypothesis": "H.", "sentence1": "A", "sentence2": "B", "label": 1}
    assert format_prompt("xnli_de", pair) == ("xnli: premise: P. hypothesis: H.", "1")
    assert format_prompt("pawsx_ja", pair) == ("paws sentence1: A sentence2: B", "paraphrase")
    tokens = ["Ada", "Lovelace", "lived", "in", "London"]
    for tags, target in (
        ("B-PER I-PER O O B-LOC", "PER: Ada Lovelace $$ LOC: London"),
        ("I-PER I-ORG O I-ORG B-ORG", "PER: Ada $$ ORG: Lovelace $$ ORG: in $$ ORG: London"),
        ("O O O O O", "None"),
    ):
        actual = format_prompt("wikiann_en", {"tokens": tokens, "tags": tags.split()})
        assert actual == ("tag: Ada Lovelace lived in London", target)
    assert format_prompt("xquad_hi", make_qa_record("café_1 «हिन्दी»。U.S.", "U.S.")) == (
        "question: Who ? context: café_1 « हिन्दी » 。 U . S . ",
        "U . S . ",
    )


def test_span_f1_is_micro_averaged_and_ignores_malformed_spans():
    assert spans.compute_span_f1(["PER: Ada $$ LOC: London"], ["PER: Ada $$ ORG: London"]) == 50
    gold = ["PER: Al $$ PER: Al $$ ORG: a : b", "None", "LOC: Rome"]
    assert spans.compute_span_f1(gold, ["PER:Al", "None", "LOC: Rome $$ junk"]) == 80
    assert spans.compute_span_f1(["None"], ["None"]) == 0


@pytest.mark.parametrize(
    ("language", "text", "words"),
    [
        ("es", "¿La casa, del rey?", "casa del rey"),
        ("de", "Der „Dom“ des Königs", "dom königs"),
        ("vi", "chiếc xe của tôi", "xe tôi"),
        ("ar", "الكتاب والقلم", "كتاب و قلم"),
        ("zh", "北京，the 2008年", "北 京 the 2008 年"),
        ("hi", "the भारत।", "the भारत"),
    ],
)
def test_mlqa_normalization(language, text, words):
    assert question_answering.tokenize_mlqa(language, text) == words.split()


def test_paper_and_official_metrics_are_both_reported():
    def compute_metrics(name, context, gold, prediction):
        return load_task(name).objective.scoring.compute_metrics(
            [make_qa_record(context, gold)], [prediction]
        )

    chinese = "他住在北京市。", "北京市", "北京"
    assert (
        compute_metrics("xquad_zh", *chinese)["f1"],
        compute_metrics("mlqa_zh", *chinese)["f1"],
    ) == (0, 80)
    assert compute_metrics("xquad_zh", *chinese)["official_f1"] == 80
    assert compute_metrics("xquad_th", "กขค", "กขค", "กข")["official_f1"] == 80
    assert (
        compute_metrics("xquad_de", "Die U.S. Army", "U.S. Army", "U . S . Army")["official_em"]
        == 100
    )


def test_illegal_predictions_are_counted_before_and_after_nfkc():
    records = [make_qa_record("Это хлоропласт, ２７０ м.")] * 4
    predictions = ["хлоропласт ,", "chlorопласт", "270", "２７０"]
    scores = load_task("xquad_ru").objective.scoring.compute_metrics(records, predictions)
    assert (scores["illegal"], scores["illegal_nfkc"]) == (50, 25)


SIZES = {
    "xnli": ("validation", dict.fromkeys(sentence_pairs.XNLI_LANGUAGES, 2490)),
    "pawsx": ("validation", dict.fromkeys(sentence_pairs.PAWSX_LANGUAGES, 2000)),
    "xquad": ("test", dict.fromkeys("ar de el en es hi ru th tr vi zh".split(), 1190)),  # noqa: SIM905
    "mlqa": ("validation", {"ar": 517, "de": 512, "en": 1148, "es": 500, "hi": 507, "zh": 504}),
    "wikiann": ("validation", dict.fromkeys(("ar", "de", "en", "fi", "fr", "ja", "ko"), 2000)),
}


@pytest.mark.parametrize("name", SIZES)
def test_official_files_are_read_completely_and_targets_score_100(test_data_root, name):
    split, sizes = SIZES[name]
    for language, size in sizes.items():
        task = load_task(f"{name}_{language}", data_dir=test_data_root / "data")
        assert (task.language, task.count_records(split)) == (language, size)
        evaluator = SupervisedEvaluator.from_task(task, split, 50)
        metrics = task.objective.scoring.compute_metrics(
            evaluator.records, [pair.targets.strip() for pair in evaluator.pairs]
        )
        for metric in metrics.keys() - {"official_em", "official_f1"}:
            assert metrics[metric] == (0 if "illegal" in metric else 100), (language, metric)


def test_xtreme_quoting_and_truncated_ids_preserve_all_records(test_data_root):
    data_config = {"data_dir": test_data_root / "data"}
    for name, language in (("pawsx", "de"), ("pawsx", "zh"), ("xnli", "de"), ("xnli", "ur")):
        with (test_data_root / "data" / name / f"dev-{language}.tsv").open(newline="") as file:
            expected = [
                [cell.strip() for cell in row[:2]] for row in csv.reader(file, delimiter="\t")
            ]
        actual = read_records(f"{name}_{language}", "validation", **data_config)
        assert [list(record.values())[:2] for record in actual] == expected
    assert len(read_records("tydiqa_en", "train", **data_config)) == 3696
    assert len(read_records("xnli_en", "train", **data_config)) == 9999
    sentences = read_records("wikiann_en", "train", **data_config)
    assert len(sentences) == 10000
    assert any("at:4400000" in sentence["tokens"] for sentence in sentences)
    tagged = next(
        tagging.read_records(test_data_root / "data" / "ud" / "udpos-train-en.tsv.gz", "en")
    )
    assert "NOUN" in tagged["tags"]


def test_official_layouts_match_xtreme_layouts(test_data_root, tmp_path):
    def read_shared_records(name, split="validation"):
        return read_records(name, split, data_dir=test_data_root / "data")[:200]

    words = ("entailment", "neutral", "contradiction")
    xnli = ["language\tgold_label\tsentence1\tsentence2\tpairID"] + [
        f"{code}\t{words[record['label']]}\t{record['premise']}\t{record['hypothesis']}\t1"
        for code in ("de", "en")
        for record in read_shared_records(f"xnli_{code}")
    ]
    paws = ["id\tsentence1\tsentence2\tlabel"]
    paws += [
        f"1\t{record['sentence1']}\t{record['sentence2']}\t{record['label']}"
        for record in read_shared_records("pawsx_de")
    ]
    tagged = [
        "".join(f"de:{token}\t{tag}\n" for token, tag in zip(*record.values(), strict=True))
        for record in read_shared_records("wikiann_de")
    ]
    write_files(
        tmp_path,
        {
            "XNLI-1.0/xnli.dev.tsv": "\n".join(xnli),
            "x-final/de/dev_2k.tsv": "\n".join([*paws, "2\ta\tb\t"]),
            "wikiann/de/dev": "\n".join(tagged),
            "MLQA_V1/dev/dev-context-de-question-de.json": format_squad_file(
                read_shared_records("mlqa_de")
            ),
        },
    )
    for name in ("xnli_de", "xnli_en", "pawsx_de", "wikiann_de", "mlqa_de"):
        assert read_records(name, "validation", data_dir=tmp_path) == read_shared_records(name), (
            name
        )


def test_training_data_of_each_setting(tmp_path):
    qa_records = [
        make_qa_record(id_="english-1-0"),
        make_qa_record(id_="finnish-1-0"),
        make_qa_record(id_="finnish-2-0"),
    ]
    write_files(
        tmp_path,
        {
            "xnli/translate-train/en-de-translated.tsv": "a\tb\tx\ty\tcontradictory\n",
            "xnli/multinli.train.fr.tsv": "premise\thypo\tlabel\nx\ty\tcontradictory\n",
            "xnli/test-de.tsv": "x\ty\n",
            "panx/test-de.tsv": "Bonn\n\nKöln\n",
            "tydiqa/tydiqa-goldp-v1.1-train.json": format_squad_file(qa_records),
            "tydiqa/tydiqa.translate.train.en-fi.json": format_squad_file(qa_records[:1]),
            "squad/translate-train/squad.translate.train.en-de.json": format_squad_file(
                qa_records[:1]
            ),
        },
    )
    read_local_records = functools.partial(read_records, data_dir=tmp_path)
    pair = {"premise": "x", "hypothesis": "y", "label": 2}
    assert (
        read_local_records("xnli_translated_de", "train")
        == read_local_records("xnli_translated_fr", "train")
        == [pair]
    )
    assert read_local_records("xnli_de", "test") == [{**pair, "label": HIDDEN_LABEL}]
    assert not SupervisedEvaluator.from_task(
        load_task("wikiann_de", data_dir=tmp_path), "test", None
    ).has_labels
    assert (read_local_records("tydiqa_en", "train"), read_local_records("tydiqa_fi", "train")) == (
        qa_records[:1],
        qa_records[1:],
    )
    assert (
        read_local_records("tydiqa_translated_fi", "train")
        == read_local_records("mlqa_translated_de", "train")
        == qa_records[:1]
    )

    def get_training_fractions(name, **config):
        return get_mixing_fractions(load_mixture(name, **config))

    assert (
        get_training_fractions("xnli")
        == get_training_fractions("xnli", languages="de")
        == {"xnli_en": 1}
    )
    assert get_training_fractions("xquad") == get_training_fractions("mlqa") == {"mt5_squad": 1}
    for name, count in (("xnli", 15), ("pawsx", 7), ("xquad", 11), ("mlqa", 7), ("tydiqa", 9)):
        assert [*get_training_fractions(f"{name}_translate_train").values()] == [1 / count] * count
    assert [*get_training_fractions("wikiann_in_language").values()] == [1 / 40] * 40
    assert get_training_fractions("tydiqa_in_language")["tydiqa_en"] == 3696 / 49881


def test_tfds_records_match_files(test_data_root, tmp_path):
    def read_shared_records(name, split="validation"):
        return read_records(name, split, data_dir=test_data_root / "data")[:20]

    def convert_to_tfds_squad(records):
        answered = [(record, record["answers"]["text"]) for record in records]
        return [
            {**record, "title": "", "answers": {"text": texts, "answer_start": [0] * len(texts)}}
            for record, texts in answered
        ]

    codes = sentence_pairs.XNLI_LANGUAGES
    xnli = [
        {
            field: {code: record[field] if code == "de" else code for code in codes}
            for field in ("premise", "hypothesis")
        }
        | {"label": record["label"]}
        for record in read_shared_records("xnli_de")
    ]
    tagged = [
        {**record, "langs": ["de"], "spans": ["None"]}
        for record in read_shared_records("wikiann_de")
    ]
    mlqa_records = read_shared_records("mlqa_de")
    finnish = [{**record, "id": f"finnish-{record['id']}"} for record in mlqa_records]
    prepared = {
        "xnli": {"validation": xnli},
        "xtreme_xnli": {"train": xnli},
        "multi_nli": {"train": read_shared_records("xnli_en")},
        "paws_x_wiki/de": {"test": read_shared_records("pawsx_de")},
        "xtreme_pawsx/de": {"train": read_shared_records("pawsx_de")},
        "wikiann/de": {"validation": tagged},
        "mlqa/de": {"validation": convert_to_tfds_squad(mlqa_records)},
        "xquad/de": dict.fromkeys(("test", "translate-train"), convert_to_tfds_squad(mlqa_records)),
        "tydi_qa/goldp": {
            "train": convert_to_tfds_squad([*finnish, make_qa_record(id_="korean-1")]),
            **dict.fromkeys(
                ("validation-fi", "translate-train-fi"), convert_to_tfds_squad(finnish)
            ),
        },
    }
    for name, splits in prepared.items():
        tfds_support.prepare_tfds_dataset(tmp_path, name, splits)
    for name, split, reference_task in (
        ("xnli_de", "validation", "xnli_de"),
        ("xnli_translated_de", "train", "xnli_de"),
        ("xnli_en", "train", "xnli_en"),
        ("pawsx_de", "test", "pawsx_de"),
        ("pawsx_translated_de", "train", "pawsx_de"),
        ("wikiann_de", "validation", "wikiann_de"),
        ("mlqa_de", "validation", "mlqa_de"),
        ("xquad_de", "test", "mlqa_de"),
        ("xquad_translated_de", "train", "mlqa_de"),
        ("tydiqa_fi", "train", "mlqa_de"),
        ("tydiqa_fi", "validation", "mlqa_de"),
        ("tydiqa_translated_fi", "train", "mlqa_de"),
    ):
        expected = SupervisedEvaluator.from_task(
            load_task(reference_task, data_dir=test_data_root / "data"), "validation", 20
        ).pairs
        assert (
            SupervisedEvaluator.from_task(
                load_task(name, tfds_data_dir=tmp_path), split, None
            ).pairs
            == expected
        ), name


@pytest.mark.parametrize(
    ("name", "files", "message"),
    [
        ("xnli_de", {"dev-de.tsv": "a\tb\tneutral\na\tb\tmaybe\n"}, "line 2: it is not two sent"),
        ("xnli_de", {"dev-de.tsv": "a,b,neutral\n"}, "with tabs between them"),
        ("wikiann_de", {"dev-de.tsv": "Bonn\tB-LOC\nist\n"}, "line 2: it is not a token"),
        ("wikiann_de", {"dev-de.tsv": "B-LOC\tBonn\n"}, "line 1: 'Bonn' is not a tag"),
        ("mlqa_de", {"dev-context-de-question-de.json": "[]"}, "not in SQuAD 1.1's layout"),
        ("web_questions", {"trainmodel.json": "[]"}, "val.json is missing"),
        (
            "natural_questions",
            {"NQ-open.train.jsonl": '{"question": "q", "answer": "a"}'},
            "line 1",
        ),
    ],
)
def test_malformed_files_are_reported(tmp_path, name, files, message):
    write_files(tmp_path, files)
    with pytest.raises(UserError, match=message):
        read_records(name, "validation", data_dir=tmp_path)


@pytest.fixture
def evaluate(run_cli, pretrained_run, test_data_root, tmp_path):
    def run_command(*args):
        flags = "--data-dir", test_data_root / "data", "--max-length", 4, "--max-input-length", 32
        table = run_cli(
            "eval",
            "--checkpoint",
            pretrained_run,
            *flags,
            "--output-dir",
            tmp_path,
            "--overwrite",
            *args,
        ).out
        rows = {line.split("  ")[0]: line.split()[1:] for line in table.splitlines()}
        return table, rows, json.loads((tmp_path / "results.json").read_text())

    return run_command


def test_benchmark_table_has_a_row_per_language_and_the_mean(evaluate):
    _, rows, results = evaluate("--task", "xquad", "--limit", 2)
    illegal_rates = [results[f"xquad_{language}"]["illegal"] for language in SIZES["xquad"][1]]
    assert results["xquad"]["illegal"] == pytest.approx(sum(illegal_rates) / 11)
    header = "Examples em f1 official_em official_f1 illegal illegal_nfkc overlap"
    assert " ".join(rows["xquad"]) == header
    assert rows["mean"][-3] == f"{sum(illegal_rates) / 11:.2f}"
    assert (rows["th"][0], rows["mT5-Small*"]) == ("2", ["58.10"])
    assert not results["xquad"]["official"]

    table, rows, _ = evaluate("--task", "wikiann", "--languages", "de,sw,yo", "--limit", 2)
    assert "partial mean" in rows
    assert "Not found: sw yo." in table


def test_blank_gold_answers_yield_a_note_and_no_score(evaluate):
    table, _, results = evaluate("--task", "tydiqa", "--languages", "fi", "--limit", 2)
    assert results["tydiqa_fi"].keys() == {"illegal", "illegal_nfkc", "overlap", "examples"}
    assert "gold answers are blank" in table


def test_closed_book_files(test_data_root, tmp_path):
    data_config = {"data_dir": test_data_root / "data"}
    splits = ("train", "validation", "test")
    assert [load_task("web_questions", **data_config).count_records(split) for split in splits] == [
        3417,
        361,
        2032,
    ]
    assert load_task("web_questions_final", **data_config).count_records("train") == 3778
    evaluator = SupervisedEvaluator.from_task(
        load_task("natural_questions_open", **data_config), "test", None
    )
    expected_input = "nq question: when was the last time anyone was on the moon"
    assert (evaluator.example_count, evaluator.pairs[0]) == (
        3610,
        (expected_input, "14 December 1972 UTC"),
    )
    assert evaluator.select_examples([0]).score_predictions(["december, 1972"]).score == 100

    value = '(list (description "Two Words") (description Word))'
    trivia = {"Question": "Q?", "Answer": {"Value": "Coke", "Aliases": ["Coca-Cola", "Coke"]}}
    write_files(
        tmp_path,
        {
            "webquestions.examples.test.json": json.dumps(
                [{"utterance": "q", "targetValue": value}]
            ),
            "triviaqa/unfiltered-web-train.json": json.dumps({"Data": [trivia] * 10}),
            "triviaqa/unfiltered-web-dev.json": json.dumps({"Data": [trivia]}),
            "triviaqa/unfiltered-web-test-without-answers.json": '{"Data": [{"Question": "Q?"}]}',
        },
    )
    assert read_records("web_questions", "test", data_dir=tmp_path)[0]["answers"] == [
        "Two Words",
        "Word",
    ]
    evaluator = SupervisedEvaluator.from_task(
        load_task("trivia_qa", data_dir=tmp_path), "test", None
    )
    assert evaluator.pairs == [("trivia_qa question: Q?", "Coke")]
    assert (
        evaluator.score_predictions(["coca cola"]).score,
        evaluator.score_predictions(["cocacola"]).score,
    ) == (100, 0)
    final = load_task("trivia_qa_final", data_dir=tmp_path)
    assert (
        final.count_records("train"),
        SupervisedEvaluator.from_task(final, "test", None).has_labels,
    ) == (11, False)
    assert get_mixing_fractions(load_mixture("closed_book_qa"))["web_questions"] == 3417 / (
        79168 + 3417 + 78785
    )


def test_closed_book_from_tfds(get_cli_error, tmp_path):
    unused = ("matched_wiki_entity_name", "normalized_matched_wiki_entity_name", "type")
    answer = dict.fromkeys((*unused, "normalized_value"), "") | {"normalized_aliases": []}
    answer |= {"value": "A", "aliases": ["B", "A"]}
    trivia = {"question_id": "", "question_source": "", "entity_pages": [], "search_results": []}
    for name, tfds_name, prefix, row in (
        ("natural_questions", "natural_questions_open", "nq", {"answer": ["A", "B"]}),
        ("web_questions", "web_questions", "wq", {"url": "", "answers": ["A", "B"]}),
        ("trivia_qa", "trivia_qa/unfiltered.nocontext", "trivia_qa", {**trivia, "answer": answer}),
    ):
        rows = [{**row, "question": str(number)} for number in range(20)]
        tfds_support.prepare_tfds_dataset(tmp_path, tfds_name, {"train": rows})
        evaluator = SupervisedEvaluator.from_task(
            load_task(name, tfds_data_dir=tmp_path), "validation", None
        )
        assert evaluator.pairs[-1] == (f"{prefix} question: 19", "A")
        assert evaluator.score_predictions(["b"] * evaluator.example_count).score == 100
    write_files(tmp_path, {"answers.txt": "A\n"})
    flags = "--task", name, "--tfds-data-dir", tmp_path, "--split", "validation"
    assert "official order" in get_cli_error(
        "eval", *flags, "--predictions", tmp_path / "answers.txt"
    )
