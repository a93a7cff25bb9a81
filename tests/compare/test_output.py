import base64
import codecs
import csv
import re
from html.parser import HTMLParser
from pathlib import Path
from xml.etree import ElementTree

import pytest

from retroopt import Comparison, RetroWrapper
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


def test_a_report_of_nothing_but_crashes(tmp_path):
    compare(scripted(lambda _, lr: 1 / 0), grid={"lr": [1]}).to_html(tmp_path / "report.html")
    assert "ZeroDivisionError" in (tmp_path / "report.html").read_text(encoding="utf-8")


def test_another_metric():
    result = compare(scripted(lambda seed: {"score": 0, "accuracy": seed}))
    assert result.on("accuracy", "max").row("plain").mean == 0.5
    with pytest.raises(ValueError, match="'accuracy', 'score'"):
        result.on("loss", "min")
