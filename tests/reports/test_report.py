"""`t5jax report`, tested through the HTML page that it writes."""

import json
import math
import os
import re
from html.parser import HTMLParser
from xml.etree import ElementTree

import numpy as np
import pytest

from t5jax.reports import page
from t5jax.reports.axes import Axis
from t5jax.reports.comparison import write_report
from tests import support
from tests.fake_gcs import FakeGcs

HTML_INJECTION = """</title><script>alert("x")</script><img src=x> &amp; '"""


def write_run(directory, steps=range(10, 101, 10), settings=None, **metrics):
    """Each metric is a function of the step, or its values by step. `eval__x` is `eval/x`."""
    metrics = {
        "loss": lambda step: 2 + 10 / step,
        "tokens": lambda step: 1000 * step,
        "tokens_per_second": lambda step: 500.0 if step == 10 else 2000.0,
        "seconds_per_step": lambda step: 0.5,
        **{name.replace("__", "/"): metric for name, metric in metrics.items()},
    }
    directory.mkdir(parents=True)
    with (directory / "metrics.jsonl").open("w") as log:
        for step in steps:
            line = {
                name: metric(step) if callable(metric) else metric.get(step)
                for name, metric in metrics.items()
            }
            line = {name: value for name, value in line.items() if value is not None}
            print(json.dumps({"step": step, **line}), file=log)
    settings = {"MODEL_DIR": str(directory), "TRAIN_STEPS": 100, **(settings or {})}
    (directory / "config.gin").write_text(
        "".join(f"{name} = {value!r}\n" for name, value in settings.items())
    )
    return directory


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self._tree = ElementTree.TreeBuilder()
        self.source = path.read_text("utf-8")
        self.feed(self.source.strip())
        self.root = self._tree.close()

    def handle_starttag(self, tag, attrs):
        self._tree.start(tag, dict(attrs))
        if tag in ("meta", "input"):
            self._tree.end(tag)

    def handle_endtag(self, tag):
        assert self._tree.end(tag).tag == tag

    def handle_data(self, data):
        self._tree.data(data)

    def get_tables(self):
        """Returns each table as `{row: {column: text}}`."""
        tables = [
            [list(map(get_text, row)) for row in table.iter("tr")]
            for table in self.root.iter("table")
        ]
        return [
            {row[0]: dict(zip(header[1:], row[1:], strict=True)) for row in rows}
            for header, *rows in tables
        ]

    def get_notes(self):
        return {get_text(p[0]): get_text(p) for p in self.root.iterfind("body/p[span]")}

    def get_charts(self):
        return {get_text(figure[0]): figure for figure in self.root.iter("figure")}

    def get_paths(self, caption):
        """Returns the path data of a chart's first run, by CSS class."""
        line = self.get_charts()[caption].find("svg/svg/g")
        return {path.get("class", "line"): path.get("d") for path in line.iter("path")}


def get_text(element):
    return " ".join("".join(element.itertext()).split())


def parse_points(path):
    """Returns the x and y coordinates of SVG path data, scaled to [0, 1]."""
    x, y = np.array(re.findall(r"-?\d+", path), int).reshape(-1, 2).cumsum(0).T / 1000
    return x, 1 - y


@pytest.fixture
def report(run_cli, tmp_path):
    def run(*args):
        run_cli("report", *args, "--output", tmp_path / "report.html", "--overwrite")
        return Page(tmp_path / "report.html")

    return run


def test_tables_compare_results_and_differing_settings(report, tmp_path):
    first = write_run(
        tmp_path / "first",
        settings={"LEARNING_RATE": 0.01},
        eval__loss={50: 2.5, 100: 2.75},
        eval__score={50: 60.0, 100: 70.0},
    )
    second = write_run(
        tmp_path / "second",
        settings={"LEARNING_RATE": 0.02, "Loss.new": True},
        eval__loss={50: 3.0, 100: 2.625},
        eval__score={50: 80.0, 100: 65.0},
    )
    parsed = report(first, second)
    results, differing, shared = parsed.get_tables()
    assert results["first"] == {
        "Steps": "100",
        "Tokens": "100k",
        "Tokens/s": "2k",
        "Time": "0:00:50",
        "Training loss": "2.100",
        "Validation score": "70.00",
        "Validation loss": "2.750 best 2.500 at 50",
    }
    assert results["second"]["Validation score"] == "65.00 best 80.00 at 50"
    assert [get_text(bold) for bold in parsed.root.iter("b")] == ["70.00", "2.625"]
    assert differing == {
        "first": {"LEARNING_RATE": "0.01", "Loss.new": "–"},
        "second": {"LEARNING_RATE": "0.02", "Loss.new": "True"},
    }
    assert shared == {"TRAIN_STEPS": {"Value": "100"}}
    for caption in ("Validation loss by tokens", "score by step", "Tokens per second by step"):
        assert [get_text(t) for t in parsed.get_charts()[caption].iter("title")] == [
            "first",
            "second",
        ]


def test_settings_are_read_as_a_run_writes_them(report, tmp_path):
    from t5jax.config.gin_parser import render_settings

    run = write_run(tmp_path / "run")
    values = {"Run.model_dir": "x", "Run.relative_steps": 500, "Data.prefix": "a\nb = 'c'"}
    (run / "config.gin").write_text("# A header.\n" + render_settings(values))
    results, settings = report(run).get_tables()
    assert results["run"]["Steps"] == "100 of 500"
    assert settings == {
        "TRAIN_STEPS_RELATIVE": {"Value": "500"},
        "INPUT_PREFIX": {"Value": repr(values["Data.prefix"])},
    }


def test_user_text_is_escaped_and_no_resource_is_loaded(report, tmp_path):
    name = HTML_INJECTION.replace("/", "")
    metrics = {f"eval/{HTML_INJECTION}/loss": {100: 1.0}, f"eval/{name}": {100: math.nan}}
    write_run(tmp_path / "runs" / name, settings={"INPUT_PREFIX": HTML_INJECTION}, **metrics)
    write_run(tmp_path / "runs" / os.fsdecode(b"caf\xe9"))
    parsed = report(tmp_path / "runs", "--title", HTML_INJECTION)
    assert not {"script", "img", "link", "a"} & {element.tag for element in parsed.root.iter()}
    assert not [e for e in parsed.root.iter() if {"src", "href"} & set(e.attrib)]
    assert not re.search(r"url\(|@import|alert", parsed.root.findtext("head/style"))
    assert parsed.root.findtext("head/title") == parsed.root.findtext("body/h1") == HTML_INJECTION
    results, differing, _, tasks = parsed.get_tables()
    assert list(results) == [name, r"caf\udce9"]
    assert differing[name]["INPUT_PREFIX"] == repr(HTML_INJECTION)
    assert tasks[name] == {f"{HTML_INJECTION}/loss": "1.000"}


def test_plain_strings_are_escaped(tmp_path):
    bold = page.render_tag("b", "<", title='">')
    long_text = HTML_INJECTION * 9
    parts = [
        page.render_paragraph(bold, bold + "!"),
        page.render_table(["n", "<"], [["1", long_text]], numeric_columns=[0]),
    ]
    page.write_page(tmp_path / "page.html", "Title", parts)
    parsed = Page(tmp_path / "page.html")
    assert [(b.text, b.get("title")) for b in parsed.root.iter("b")] == [("<", '">')]
    cells = [(cell.text, cell.get("class")) for cell in parsed.root.iter("td")]
    assert cells == [("1", "number"), (long_text, "long")]


def test_downsampling_bounds_page_size_and_keeps_spikes(report, tmp_path):
    spikes = {300_050: 8.0, 700_050: 1.0}
    steps = range(50, 1_000_001, 50)
    parsed = report(write_run(tmp_path / "run", steps, loss=lambda step: spikes.get(step, 2.0)))
    assert len(parsed.source) < 30_000
    x, y = parse_points(parsed.get_paths("Training loss by step")["extremes"])
    assert (x[y.argmax()], x[y.argmin()]) == (0.3, 0.7)
    assert (np.median(y) - y.min()) / np.ptp(y) == pytest.approx(1 / 7, abs=0.002)


def test_report_scales_to_30_runs_of_101_languages(tmp_path):
    losses = {f"eval/l{i}/loss": lambda step, i=i: i + 1 / step for i in range(101)}
    for seed in range(30):
        write_run(tmp_path / "study" / f"seed{seed}", range(1, 21), **losses)
    runs = write_report([tmp_path / "study"], tmp_path / "report.html")
    parsed = Page(tmp_path / "report.html")
    assert [run.name for run in runs] == [f"seed{seed}" for seed in range(30)]
    assert len(parsed.source) < 1_500_000
    assert len(set(re.findall(r"--colour: .*", parsed.source))) == 30
    assert len(parsed.get_tables()[-1]) == 101
    assert parsed.get_tables()[-1]["l7/loss"]["seed29"] == "7.050"
    assert sum(caption.startswith("l") for caption in parsed.get_charts()) == 101


def test_incomplete_and_corrupt_runs_are_reported(report, tmp_path):
    with (write_run(tmp_path / "live", [10]) / "metrics.jsonl").open("a") as log:
        log.write('{"step": 20, "loss": 1.')
    with (write_run(tmp_path / "corrupt", [10, 20]) / "metrics.jsonl").open("ab") as log:
        log.write(b'\xff\0\n[1]\n{"loss": 1}\n\n{"step": 20, "loss": 7, "a": null}\n')
        log.write(b'{"step": 15, "loss": 9}\n')
    (tmp_path / "corrupt" / "config.gin").unlink()
    write_run(tmp_path / "new", [])
    parsed = report(tmp_path)
    (results, _), notes = parsed.get_tables(), parsed.get_notes()
    assert [(name, row["Steps"], row["Training loss"]) for name, row in results.items()] == [
        ("corrupt", "20", "7.000"),
        ("live", "10 of 100", "3.000"),
        ("new", "0 of 100", "–"),
    ]
    assert list(notes) == ["corrupt", "new"]
    assert re.search("no config.gin.*skipped: 3", notes["corrupt"])
    assert not [caption for caption in parsed.get_charts() if "validation" in caption.lower()]
    assert "dots" in report(tmp_path / "live").get_paths("Training loss by step")
    assert not report(tmp_path / "new").get_charts()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("length", [100, 2000])
def test_non_finite_values_are_marked_and_never_the_best(report, tmp_path, length):
    run = write_run(
        tmp_path / "run",
        range(1, length + 1),
        loss=lambda step: math.nan if step == length // 2 else 2 + 1 / step,
        gradient_norm=lambda step: math.inf,
        eval__loss={70: 3.0, 80: -math.inf, 90: math.nan},
    )
    parsed = report(run)
    (results, _), notes = parsed.get_tables(), parsed.get_notes()
    assert results["run"]["Validation loss"] == "nan best 3.000 at 70"
    assert f"{length + 3:,}, the first in gradient_norm at step 1." in notes["run"]
    paths = parsed.get_paths("Training loss by step")
    assert re.findall(r"M(\d+)", paths["not-finite"]) == ["500"]
    assert paths["line"].count("m") == 2
    assert not parsed.get_paths("Gradient norm by step")["line"]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("may_be_log", [False, True])
@pytest.mark.parametrize(
    "ends", [(0, 0), (3, 3), (2, 2 + 1e-12), (-5, 0.1), (1.1, 12), (5e-324, 1), (-1e308, 1e308)]
)
def test_axis_has_two_to_six_distinct_ticks(ends, may_be_log):
    positions, labels = zip(*Axis.from_range(*ends, may_be_log).compute_ticks(), strict=True)
    assert 2 <= len(set(labels)) == len(labels) <= 6
    assert [0, *positions, 1] == sorted([0, *positions, 1])


def test_much_longer_run_makes_the_x_axis_logarithmic(report, tmp_path):
    write_run(tmp_path / "brief")
    write_run(tmp_path / "long", [10, 100_000])
    assert (
        parse_points(report(tmp_path).get_paths("Training loss by step (log)")["line"])[0].max()
        == 0.25
    )


def test_short_run_is_excluded_from_the_later_loss_chart(report, tmp_path):
    write_run(tmp_path / "begun", [1, 10])
    write_run(tmp_path / "done")
    parsed = report(tmp_path)
    assert [
        get_text(t) for t in parsed.get_charts()["Later training loss by step"].iter("title")
    ] == ["done"]
    assert parse_points(parsed.get_paths("Later training loss by step")["line"])[0].min() == 0.3


def test_runs_are_deduplicated_and_uniquely_named(report, tmp_path, monkeypatch):
    for name in ("a[1]/x/run", "a[1]/y/run", "a[1]/y/other"):
        write_run(tmp_path / name)
    (tmp_path / "link").symlink_to(tmp_path / "a[1]/y/run")
    monkeypatch.chdir(tmp_path / "a[1]/y/run")
    parsed = report(".", tmp_path / "a[1]", tmp_path / "link")
    assert list(parsed.get_tables()[0]) == ["y/run", "x/run", "y/other"]


def test_invalid_arguments_raise_one_error_and_overwrite_nothing(get_cli_error, tmp_path):
    run, output = write_run(tmp_path / "first"), tmp_path / "report.html"
    log = run / "metrics.jsonl"
    before = log.read_bytes()
    assert "--overwrite" in get_cli_error("report", run, "--output", log)
    assert "is a directory" in get_cli_error("report", run, "--output", run, "--overwrite")
    assert "Nothing can be written" in get_cli_error("report", run, "--output", log / "report.html")
    assert log.read_bytes() == before
    assert "Did you mean first?" in get_cli_error("report", tmp_path / "frist", "--output", output)
    assert "MODEL_DIR" in get_cli_error("report", log, "--output", output)
    log.write_text('{"epoch": 1}\n')
    assert "not a t5jax run's log" in get_cli_error("report", run, "--output", output)
    assert not output.exists()


def test_remote_runs_give_the_same_page_without_jax_or_tensorflow(report, tmp_path):
    code = """
import sys
from t5jax.cli.main import main
assert main(sys.argv[1:]) == 0
assert not {"jax", "tensorflow", "gin"} & set(sys.modules)
"""
    for name in ("a/run", "b/run", "c"):
        write_run(tmp_path / "runs" / name, eval__loss={50: 2.0, 100: 1.0})
    with FakeGcs() as store:
        url = store.upload(tmp_path / "runs", "runs")
        args = "report", f"{url}/a/run/", url, "--output", tmp_path / "remote.html"
        try:
            support.run_python(code, *args, env=store.make_environment(tmp_path))
        finally:
            store.shutdown()
    assert Page(tmp_path / "remote.html").source == report(tmp_path / "runs").source
