"""The figures in the docs are those of the committed results."""

import io
import re

import pytest

from benchmarks.options import DOCS, RESULTS
from benchmarks.publish import __main__ as publish
from benchmarks.publish.markdown import filled, span


def test_the_docs_show_the_committed_results():
    for path, text in publish.pages().items():
        assert path.read_text(encoding="utf-8") == text, "Run python -m benchmarks.publish."


def test_each_picture_is_drawn_from_a_result_and_shown():
    drawn = publish.figures()
    for figure in drawn.values():
        figure.savefig(io.BytesIO(), dpi=20)
    text = "".join(page.read_text(encoding="utf-8") for page in DOCS.glob("*.md"))
    shown = set(re.findall(r"\(figures/(.+?)\.png\)", text))
    assert shown == {file.stem for file in (DOCS / "figures").iterdir()}
    assert shown == {*drawn, "fashion-mnist-suspects"}  # Its benchmark draws it, with the data.


def test_results_and_pictures_have_plain_names():
    files = [*RESULTS.rglob("*"), *(DOCS / "figures").iterdir()]
    assert [file for file in files if not re.fullmatch(r"[\w.+-]+", file.name)] == []


def test_markers_hold_a_block_or_part_of_a_sentence():
    page = "<!-- a -->old<!-- /a -->\nIt gains <!-- b -->old<!-- /b --> points."
    assert filled(page, {"a": "table", "b": "2"}) == (
        "<!-- a -->\ntable\n<!-- /a -->\nIt gains <!-- b -->2<!-- /b --> points."
    )
    with pytest.raises(ValueError, match="exactly one place"):
        filled(page, {"c": ""})


def test_a_span_whose_ends_look_alike_is_one_figure():
    assert span([0.6, 0.18, 0.3], ".1f") == "0.2 to 0.6"
    assert span([6.1, 5.9], ".0f") == "6"
