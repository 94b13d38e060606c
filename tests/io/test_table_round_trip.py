"""A table written by `csv` or pandas round-trips, or is rejected."""

import csv
import json
import random

import pandas as pd
import pytest

from t5jax.data.sources import inference_inputs
from t5jax.data.sources.pair_file import PairFile
from t5jax.errors import UserError
from t5jax.io.tables.columns import TableOptions

WORDS = ["the", "old bay", "ferry", "sank.", "it's", "é", "渡船", "12", "-3.5", "text", "label"]
PUNCTUATION = ["a,", "b;", '"so"', '6"', '"', "x|y", "a\nb", "a\tb", "\\", "=1", "#"]
LABELS = [["yes", "no"], ["0", "1", "2"], ["None", "mild", "severe"], ["NA", "EU"], ["a, b", "c"]]
NAMES = [("input", "target"), ("Text", "Label"), ("question", "answer"), ("SOURCE", "TARGET")]
FORMATS = [(".csv", ","), (".csv", ";"), (".csv", "|"), (".csv", "\t"), (".tsv", "\t")]
QUOTING = [csv.QUOTE_MINIMAL, csv.QUOTE_MINIMAL, csv.QUOTE_ALL, csv.QUOTE_NONNUMERIC]


def make_columns(rng):
    """Returns the inputs and the targets."""
    pieces = WORDS + rng.sample(PUNCTUATION, rng.choice([0, 1, 2, len(PUNCTUATION)]))
    row_count = rng.choice([1, 2, 3, 5, 12, 40])

    def make_texts():
        return [" ".join(rng.choices(pieces, k=rng.randint(2, 6))) for _ in range(row_count)]

    labels = rng.choice(LABELS)
    labels = (labels * row_count)[:row_count]
    return make_texts(), rng.choice([make_texts(), labels])


def add_metadata(rng, columns):
    row_count = len(next(iter(columns.values())))
    metadata = {
        "id": list(range(row_count)),
        "Date of purchase": [f"2026-01-{1 + index % 28:02}" for index in range(row_count)],
        "notes": [rng.choice(["", "checked twice, by hand"]) for _ in range(row_count)],
        "weight": [rng.random() / 1e6 for _ in range(row_count)],
    }
    items = [*columns.items(), *rng.sample([*metadata.items()], rng.choice([0, 0, 1, 4]))]
    return dict(rng.sample(items, len(items)))


def write_table(rng, directory, columns, has_header):
    suffix, delimiter = rng.choice(FORMATS)
    path, encoding = directory / f"table{suffix}", rng.choice(["utf-8", "utf-8-sig"])
    options = {"quoting": rng.choice(QUOTING), "lineterminator": rng.choice(["\n", "\r\n"])}
    writers = ["csv", "csv", "pandas", "pandas"]
    if has_header:
        writers.append("json")
    writer = rng.choice(writers)
    if writer == "json":
        path = path.with_suffix(".jsonl")
        pd.DataFrame(columns).to_json(path, orient="records", lines=True)
    elif writer == "pandas":
        options |= {"index": has_header and rng.random() < 0.5, "header": has_header}
        pd.DataFrame(columns).to_csv(path, sep=delimiter, encoding=encoding, **options)
    else:
        rows = list(zip(*columns.values(), strict=True))
        if has_header:
            rows.insert(0, list(columns))
        with path.open("w", newline="", encoding=encoding) as file:
            csv.writer(file, delimiter=delimiter, **options).writerows(rows)
    return path


def count_rejections(tmp_path, seeds, has_header, with_targets):
    rejection_count = 0
    for seed in seeds:
        rng = random.Random(seed)
        texts, targets = make_columns(rng)
        if has_header and not with_targets:
            texts = [text if rng.random() < 0.9 else "" for text in texts]
        input_name, target_name = rng.choice(NAMES)
        columns = {input_name: texts}
        if with_targets or rng.random() < 0.5:
            columns[target_name] = targets
        if has_header:
            columns = add_metadata(rng, columns)
        path = write_table(rng, tmp_path, columns, has_header)
        try:
            records = list(
                inference_inputs.read_inputs(path, TableOptions(with_targets=with_targets)).records
            )
        except UserError as error:
            assert path.name in str(error)
            rejection_count += 1
            continue
        assert [record["input"] for record in records] == texts, (seed, path.read_bytes())
        if with_targets:
            assert [record["target"] for record in records] == targets, (seed, path.read_bytes())
    return rejection_count


@pytest.mark.parametrize(
    ("has_header", "with_targets", "max_rejections"),
    # Without a header, a CSV of inputs may be one column whose texts contain the delimiter.
    [(True, True, 0), (True, False, 1), (False, True, 15), (False, False, 80)],
)
def test_table_round_trips_or_is_rejected(tmp_path, has_header, with_targets, max_rejections):
    assert count_rejections(tmp_path, range(150), has_header, with_targets) <= max_rejections


@pytest.mark.parametrize("suffix", [".csv", ".tsv", ".jsonl"])
def test_label_lists_round_trip_through_pandas(tmp_path, suffix):
    labels = [["it's", "a, b"], [], ['say "no"'], ["None"]]
    frame, path = pd.DataFrame({"text": list("wxyz"), "labels": labels}), tmp_path / f"a{suffix}"
    if suffix == ".jsonl":
        path.write_text("".join(json.dumps(row) + "\n" for row in frame.to_dict("records")))
    else:
        frame.to_csv(path, sep="," if suffix == ".csv" else "\t")
    assert [record["labels"] for record in PairFile(path, TableOptions())] == list(
        map(sorted, labels)
    )
