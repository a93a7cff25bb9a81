import base64
import codecs
import csv
import json
import re
from functools import partial
from html.parser import HTMLParser
from pathlib import Path
from typing import get_args
from xml.etree import ElementTree

import pytest
import torch

import retroopt
from retroopt import Arm, Comparison, RetroWrapper
from tests import helpers as h
from tests.compare.test_runner import compare, scripted, train

STORED = Path(__file__).parent / "comparisons"
NAMES = ["<script>alert(1)</script>", '=HYPERLINK("x"),y', r"_$\frac{$ 学習", "red\x1b[31m\n"]


@pytest.fixture(scope="module")
def result():
    return compare(train, arms=dict.fromkeys(NAMES, RetroWrapper), grid={"lr": [0.1, 1e30]})


class Page(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.texts = set(), []
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)

    def handle_data(self, data):
        self.texts.append(data)


def test_html_is_self_contained_and_names_stay_text(result, tmp_path):
    result.to_html(tmp_path / "report.html", title="<b>")
    source = (tmp_path / "report.html").read_text(encoding="utf-8")
    for page in (Page(source), Page(result._repr_html_())):
        assert set(NAMES) <= set(page.texts)
        assert not page.tags & {"script", "link", "b"}
    pictures = re.findall(r'src="([^"]*)"', source)
    assert len(pictures) == 3
    for picture in pictures:
        svg = base64.b64decode(picture.removeprefix("data:image/svg+xml;base64,"))
        text = "".join(ElementTree.fromstring(svg).itertext())
        assert all(name in text for name in NAMES[:3])


def test_csv_names_stay_text_and_figures_stay_numbers(result, tmp_path):
    result.to_csv(tmp_path / "rows.csv")
    with open(tmp_path / "rows.csv", encoding="utf-8-sig", newline="") as file:
        records = list(csv.DictReader(file))
    assert [r["arm"] for r in records[1:5]] == [NAMES[0], "'" + NAMES[1], *NAMES[2:]]
    assert float(records[1]["difference"]) == result.rows[1].difference < 0


def test_the_terminal_gets_no_control_characters(result):
    assert r"red\x1b[31m\n" in str(result)


@pytest.mark.parametrize("resave", [bytes, lambda b: codecs.BOM_UTF8 + b.replace(b"\n", b"\r\n")])
def test_json_round_trip(result, tmp_path, resave):
    path = tmp_path / "saved.json"
    result.to_json(path)
    path.write_bytes(resave(path.read_bytes()))
    assert Comparison.load(path) == result


@pytest.mark.parametrize("file", sorted(STORED.glob("format-*.json")), ids=lambda file: file.stem)
def test_stored_comparisons_keep_loading(file):
    # Each run scored seed + gain + momentum, and seed 2 crashed at momentum 9.
    stored = Comparison.load(file)
    assert (stored.row("a", momentum=0).mean, stored.row("a", momentum=9).failed) == (2, 1)
    assert stored.row("a", momentum=0).tuned == {"gain": 1}
    assert "ZeroDivisionError" in stored.runs[-1].error


def test_saved_comparisons_open_with_the_table_that_they_had():
    for file in [*STORED.glob("*.json"), *(h.ROOT / "benchmarks" / "results").rglob("*.json")]:
        saved = json.loads(file.read_text(encoding="utf-8"))
        if "runs" in saved:
            rows = json.loads(json.dumps([vars(row) for row in Comparison.load(file).rows]))
            assert [{name: row[name] for name in saved["rows"][0]} for row in rows] == saved["rows"]


def test_a_comparison_of_format_1_is_still_judged_at_its_last_report():
    # Each run reported a score of 1 at its best validation, and then one of 2 + seed.
    stored = Comparison.load(STORED / "last-report-format-1.json")
    assert stored.row("plain").mean == stored.on("score", "max").row("plain").mean == 2.5


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"format": 1, "ru', "damaged"),
        ("[]", "damaged"),
        ('{"format": 1}', "damaged"),
        ('{"format": 99}', "Upgrade"),
    ],
)
def test_a_foreign_file(tmp_path, content, message):
    (tmp_path / "x.json").write_text(content)
    with pytest.raises(ValueError, match=message):
        Comparison.load(tmp_path / "x.json")


def test_a_report_with_a_row_of_nothing_but_crashes(tmp_path):
    compare(scripted(lambda _, lr: 1 / lr), grid={"lr": [0, 1]}).to_html(tmp_path / "report.html")
    assert "ZeroDivisionError" in (tmp_path / "report.html").read_text(encoding="utf-8")


@pytest.mark.parametrize("method", ["to_html", "to_csv", "to_json"])
def test_a_full_disk_leaves_the_old_file(result, tmp_path, method):
    resource = pytest.importorskip("resource")
    path, limits = tmp_path / "report", resource.getrlimit(resource.RLIMIT_FSIZE)
    getattr(result, method)(path)
    before = path.read_bytes()
    resource.setrlimit(resource.RLIMIT_FSIZE, (50, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            getattr(result, method)(path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (list(tmp_path.iterdir()), path.read_bytes()) == ([path], before)


def test_a_gain_in_accuracy_cannot_hide_a_worse_nll(tmp_path):
    def report(seed, bold=0):
        noise = torch.randn(4).mul(0.01 + 0.01 * bold).tolist()
        names = ("accuracy", "nll", "sharpness", "spread")
        return {name: bold + jitter for name, jitter in zip(names, noise, strict=True)}

    arms = {"bold": Arm(partial(RetroWrapper, kappa=4), {"bold": 1})}
    options = {"metric": "accuracy", "goal": "max", "goals": {"sharpness": "max"}}
    result = compare(scripted(report), arms=arms, seeds=5, **options)
    assert {name: rows[1].verdict for name, rows in result.other_rows.items()} == {
        "nll": "worse",
        "sharpness": "better",
        "spread": "higher",
    }
    sentence = "Against plain on accuracy, over 5 seeds: bold did better, but worse on nll."
    assert str(result).splitlines()[0] == result.conclusion == sentence
    assert "nll (lower is better): worse for bold." in str(result)

    result.to_html(tmp_path / "report.html", title="T")
    texts = [text for text in Page((tmp_path / "report.html").read_text()).texts if text.strip()]
    assert texts[2:4] == ["T", sentence]
    assert "spread (no goal given)" in texts
    assert all(
        s in texts[texts.index("Settings") :][-2] for s in ("kappa=4", "period=50", "bold=1")
    )


def test_the_conclusion_says_which_of_the_winners_did_worse():
    def report(seed, gain=0, cost=0):
        jitter = torch.randn(()).item() * 0.01
        return {"score": -gain * (1 + jitter), "ece": cost * (1 + jitter), "nll": gain + jitter}

    arms = {"a": Arm(arguments={"gain": 1}), "b": Arm(arguments={"gain": 2, "cost": 1})}
    assert compare(scripted(report), arms=arms, seeds=9).conclusion.endswith(
        ": a and b did better, but worse on nll and b did worse on ece."
    )


def test_a_metric_that_only_some_arms_report_is_not_judged():
    train = scripted(lambda seed, more=(): dict.fromkeys(["score", *more], seed))
    assert compare(train, arms={"a": Arm(arguments={"more": ["loss"]})}).other_rows == {}


def test_the_types_that_users_are_handed_are_exported(result):
    assert (type(result.rows[0]), type(result.runs[0])) == (retroopt.Row, retroopt.Run)
    assert {row.verdict for row in result.rows} <= set(get_args(retroopt.Verdict))


def test_another_metric():
    result = compare(scripted(lambda seed: {"score": 0, "accuracy": seed}))
    assert result.on("accuracy", "max").row("plain").mean == 0.5
    with pytest.raises(ValueError, match="'accuracy', 'score'"):
        result.on("loss", "min")
