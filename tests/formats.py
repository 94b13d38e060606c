"""A serializer and a random record generator for each format of examples."""

import csv
import io
import json
from collections.abc import Callable
from typing import NamedTuple

from t5jax.tasks.xtreme import udpos, wikiann

_CHARACTERS = "ab é中🙂\"',;#<&\\\u00a0\u2028\x85"


class Format(NamedTuple):
    """`serialize` maps records to the content of each file, with the main file first."""

    task: str
    generate_record: Callable
    serialize: Callable


def generate_text(rng):
    return f"x{''.join(rng.choices(_CHARACTERS, k=rng.randint(0, 8)))}y"


def format_quoted_tsv(rows, **dialect):
    content = io.StringIO()
    csv.writer(content, delimiter="\t", lineterminator="\n", **dialect).writerows(rows)
    return content.getvalue()


def format_tsv(rows):
    return "".join("\t".join(map(str, row)) + "\n" for row in rows)


def format_json_lines(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def _make_tagged_generator(tags):
    def generate(rng, _):
        tokens = [rng.choice([generate_text(rng), '"', "#", ","]) for _ in range(rng.randint(1, 5))]
        return {"tokens": ["Word", "more", *tokens], "tags": rng.choices(tags, k=len(tokens) + 2)}

    return generate


def _make_token_serializer(format_rows):
    return lambda records: {
        "dev-de.tsv": "\n".join(
            format_rows(zip(record["tokens"], record["tags"], strict=True)) for record in records
        )
    }


def _serialize_conllu(records):
    def format_sentence(record):
        words = enumerate(zip(record["tokens"], record["tags"], strict=True), 1)
        rows = [["1-2", *"_" * 9], *([n, token, "_", tag, *"_" * 6] for n, (token, tag) in words)]
        return f"# text = {' '.join(record['tokens'])}\n{format_tsv(rows)}\n"

    return {"de_x-ud-dev.conllu": "".join(map(format_sentence, records))}


def _make_text_generator(*fields, label_count=0, has_index=False):
    def generate(rng, index):
        record = {field: generate_text(rng) for field in fields}
        record |= {"label": rng.randrange(label_count)} if label_count else {}
        return record | ({"idx": index} if has_index else {})

    return generate


def _make_table_serializer(name, header, format_rows):
    def serialize(records):
        rows = [list(record.values())[:3] for record in records]
        return {name: format_rows([header, *rows] if header else rows)}

    return serialize


def _generate_squad(rng, index):
    fields = {"id": str(index), "context": generate_text(rng), "question": generate_text(rng)}
    return {**fields, "answers": {"text": [generate_text(rng), generate_text(rng)]}}


def _serialize_squad(records):
    def format_paragraph(record):
        answers = [{"text": answer} for answer in record["answers"]["text"]]
        return {"context": record["context"], "qas": [{**record, "answers": answers}]}

    content = {"data": [{"paragraphs": list(map(format_paragraph, records))}]}
    return {"dev-v1.1.json": json.dumps(content, ensure_ascii=False, indent=1)}


def _generate_closed_book(rng, _):
    question, *answers = (generate_text(rng) for _ in range(3))
    return {"question": question, "answers": answers, "target": answers[0]}


def _serialize_web_questions(records):
    def format_row(record):
        descriptions = (
            f"(description {json.dumps(answer, ensure_ascii=False)})"
            for answer in record["answers"]
        )
        return {"utterance": record["question"], "targetValue": f"(list {' '.join(descriptions)})"}

    return {"webquestions.examples.test.json": json.dumps(list(map(format_row, records)))}


def _serialize_trivia_qa(records):
    rows = [
        {
            "Question": record["question"],
            "Answer": {"Value": record["target"], "Aliases": record["answers"]},
        }
        for record in records
    ]
    return {"unfiltered-web-dev.json": json.dumps({"Data": rows})}


def _generate_multirc(rng, index):
    record = _make_text_generator("paragraph", "question", "answer", label_count=2)(rng, index)
    return {**record, "idx": dict.fromkeys(("paragraph", "question", "answer"), index)}


def _format_multirc_row(record):
    index_field = {"idx": record["idx"]["answer"]}
    answers = [{"text": record["answer"], "label": record["label"], **index_field}]
    questions = [{"question": record["question"], "answers": answers, **index_field}]
    return {"passage": {"text": record["paragraph"], "questions": questions}, **index_field}


def _generate_record_task(rng, index):
    record = _make_text_generator("passage", "query")(rng, index)
    entities = [record["passage"][:2]]
    indices = {"passage": index, "query": index}
    return {**record, "entities": entities, "answers": entities, "idx": indices}


def _format_record_task_row(record):
    index_field, answers = {"idx": record["idx"]["query"]}, [{"text": record["answers"][0]}]
    passage = {"text": record["passage"], "entities": [{"start": 0, "end": 1}]}
    return {
        "passage": passage,
        "qas": [{"query": record["query"], "answers": answers, **index_field}],
    } | index_field


def _generate_wsc(rng, index):
    spans = {"span1_index": 0, "span1_text": "Al", "span2_index": 1, "span2_text": "he"}
    return {
        **spans,
        "text": f"Al he {generate_text(rng)}",
        "label": rng.randrange(2),
        "idx": index,
    }


def _format_wsc_row(record):
    target = {name: value for name, value in record.items() if name.startswith("span")}
    rest = {name: record[name] for name in record.keys() - target}
    return dict(sorted(rest.items())) | {"target": target, "label": bool(record["label"])}


def _generate_dpr(rng, _):
    options = {"candidates": ["Al", "Bo"], "label": rng.randrange(2)}
    return {"sentence": generate_text(rng), "pronoun": "he", **options}


def _serialize_dpr(records):
    entries = (
        f"{record['sentence']}\nhe\nAl,Bo\n{record['candidates'][record['label']]}\n"
        for record in records
    )
    return {"test.c.txt": "\n".join(entries)}


def _make_json_lines_serializer(name, format_row=dict):
    return lambda records: {name: format_json_lines(map(format_row, records))}


def _serialize_aligned(records):
    return {
        f"newstest2013.{language}": format_tsv([record[language]] for record in records)
        for language in ("en", "de")
    }


def _serialize_sgml(records):
    def format_document(language):
        escaped = (
            record[language].replace("&", "&amp;").replace("<", "&lt;") for record in records
        )
        return "<doc>\n" + "".join(f'<seg id="1">{text}</seg>\n' for text in escaped) + "</doc>\n"

    return {
        "newstest2013-src.en.sgm": format_document("en"),
        "newstest2013-ref.de.sgm": format_document("de"),
    }


_generate_pair = _make_text_generator("sentence1", "sentence2", label_count=2)
_generate_indexed_pair = _make_text_generator(
    "sentence1", "sentence2", label_count=2, has_index=True
)
_MRPC_HEADER, _PAWS_HEADER = (
    ["#1 String", "#2 String", "Quality"],
    ["sentence1", "sentence2", "label"],
)

FORMATS = {
    "conllu": Format("udpos_de", _make_tagged_generator(udpos.TAGS), _serialize_conllu),
    "tokens": Format(
        "wikiann_de", _make_tagged_generator(wikiann.TAGS), _make_token_serializer(format_tsv)
    ),
    "tokens from a spreadsheet": Format(
        "udpos_de", _make_tagged_generator(udpos.TAGS), _make_token_serializer(format_quoted_tsv)
    ),
    "glue": Format(
        "glue_mrpc",
        _generate_indexed_pair,
        _make_table_serializer("dev.tsv", _MRPC_HEADER, format_tsv),
    ),
    "glue from a spreadsheet": Format(
        "glue_mrpc",
        _generate_indexed_pair,
        _make_table_serializer("dev.tsv", _MRPC_HEADER, format_quoted_tsv),
    ),
    "pawsx": Format(
        "pawsx_de",
        _generate_pair,
        _make_table_serializer("de/dev_2k.tsv", _PAWS_HEADER, format_tsv),
    ),
    "pawsx from a spreadsheet": Format(
        "pawsx_de",
        _generate_pair,
        _make_table_serializer("dev-de.tsv", _PAWS_HEADER, format_quoted_tsv),
    ),
    "pawsx from xtreme": Format(
        "pawsx_de", _generate_pair, _make_table_serializer("dev-de.tsv", [], format_quoted_tsv)
    ),
    "squad": Format("squad", _generate_squad, _serialize_squad),
    "natural questions": Format(
        "natural_questions",
        _generate_closed_book,
        _make_json_lines_serializer(
            "NQ-open.dev.jsonl",
            lambda record: {"question": record["question"], "answer": record["answers"]},
        ),
    ),
    "web questions": Format("web_questions", _generate_closed_book, _serialize_web_questions),
    "trivia": Format("trivia_qa", _generate_closed_book, _serialize_trivia_qa),
    "boolq": Format(
        "super_glue_boolq",
        _make_text_generator("passage", "question", label_count=2, has_index=True),
        _make_json_lines_serializer("val.jsonl"),
    ),
    "multirc": Format(
        "super_glue_multirc",
        _generate_multirc,
        _make_json_lines_serializer("val.jsonl", _format_multirc_row),
    ),
    "record": Format(
        "super_glue_record",
        _generate_record_task,
        _make_json_lines_serializer("val.jsonl", _format_record_task_row),
    ),
    "wsc": Format(
        "super_glue_wsc", _generate_wsc, _make_json_lines_serializer("val.jsonl", _format_wsc_row)
    ),
    "dpr": Format("dpr", _generate_dpr, _serialize_dpr),
    "summaries": Format(
        "cnn_dailymail",
        _make_text_generator("article", "highlights"),
        _make_json_lines_serializer("val.jsonl"),
    ),
    "aligned": Format("wmt_en_de", _make_text_generator("en", "de"), _serialize_aligned),
    "sgml": Format("wmt_en_de", _make_text_generator("en", "de"), _serialize_sgml),
}

_INSERTED_BYTES = [b'"', b"\t", b"\n", b"\r", b"\0", b"\xff", b"[", b"-", b"\\ud800"]
_JSON_VALUES = [None, "", "x", "\ud800", -1, 0.5, float("inf"), True, [], [None], {}, {"a": 1}]


def corrupt_bytes(data, rng):
    """Returns `data` truncated, or with a few bytes deleted, changed or inserted."""
    offset = rng.randrange(len(data))
    tails = [
        b"",
        data[offset + rng.randint(1, 20) :],
        rng.randbytes(1) + data[offset + 1 :],
        rng.choice(_INSERTED_BYTES) + data[offset:],
    ]
    return data[:offset] + rng.choice(tails)


def corrupt_json(value, rng):
    """Returns `value` with one element, at any depth, deleted or replaced by another type."""
    if not value or not isinstance(value, dict | list) or rng.random() < 0.1:
        return rng.choice(_JSON_VALUES)
    changed = value.copy()
    key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    changed[key] = corrupt_json(value[key], rng)
    if rng.random() < 0.1:
        del changed[key]
    return changed
