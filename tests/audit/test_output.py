import base64
import csv
import io
import random
import re

import numpy as np
import pytest
import torch
from PIL import Image

from retroopt import LabelAudit
from tests import helpers as h
from tests.audit.runs import LABELS, SAMPLES, TRUE, WRONG, batches, fed

NAMES = ["<b>cat</b>", "=1+1", 'dog, "big"', "猫\x1b[2J", "bird"]


@pytest.fixture(scope="module")
def result():
    return fed(batches(), LabelAudit(SAMPLES + 1, class_names=NAMES)).compute()


def page(result, folder, *arguments, **options):
    result.to_html(folder / "page.html", *arguments, **options)
    return (folder / "page.html").read_text(encoding="utf-8")


def test_the_summary(result):
    lines = str(result).splitlines()
    assert lines[0] == "28 of 300 labels are flagged. An estimated 9.3% are wrong."
    assert lines[4].split()[0] == str(int(result.score.argmax()))
    assert "\x1b" not in str(result)


def test_the_csv_has_every_sample_and_no_formula(result, tmp_path):
    result.to_csv(tmp_path / "new" / "audit.csv")
    with (tmp_path / "new" / "audit.csv").open(encoding="utf-8-sig", newline="") as file:
        *rows, unseen = csv.DictReader(file)
    written = [name.replace("=", "'=") for name in NAMES]
    assert [row["label"] for row in rows] == [written[label] for label in LABELS]
    assert [row["suggested"] for row in rows] == [written[label] for label in TRUE]
    assert [row["flagged"] == "1" for row in rows] == WRONG.tolist()
    scores = [float(row["score"]) for row in rows]
    assert scores == pytest.approx(result.score[:-1].tolist(), abs=1e-4)
    assert list(unseen.values()) == ["300", "", "", "", "", "0", "0", "0"]


def test_the_page_shows_the_top_texts_as_text(result, tmp_path):
    html = page(result, tmp_path, lambda i: f"<script>{i}</script>", count=30, title="<i>")
    shown = re.findall(r"&lt;script&gt;(\d+)", html)
    assert list(map(int, shown)) == result.most_suspect(30).tolist()
    assert html.count("not flagged") == 2
    assert not re.search("<script|<b>|<i>|http", html)


def test_text_that_utf_8_cannot_hold_is_escaped(tmp_path):
    result = fed(batches(), class_names=["caf\udce9", *"bcde"]).compute()
    result.to_csv(tmp_path / "audit.csv")
    assert rb"caf\udce9" in (tmp_path / "audit.csv").read_bytes()
    assert r"cut \ud83d" in page(result, tmp_path, lambda _: "cut \ud83d")


def test_a_page_without_samples_has_their_table(result, tmp_path):
    assert f"<td>{int(result.score.argmax())}</td>" in page(result, tmp_path)


GREY = np.arange(0, 256, 5, dtype=np.uint8)[:, None].repeat(6, 1)
COLOUR = torch.tensor(GREY).expand(3, -1, -1)


@pytest.mark.parametrize(
    "image",
    [
        *(GREY, GREY[..., None] / 255, GREY[::-1][::-1], GREY.astype(np.int64)),
        *(COLOUR, COLOUR.movedim(0, 2), (COLOUR / 64 - 2).requires_grad_(), COLOUR[:1] / 255),
        *(Image.fromarray(GREY).convert("P"), Image.fromarray(GREY.astype(np.uint16) * 257)),
    ],
    ids=lambda image: type(image).__name__,
)
def test_each_form_of_an_image_gives_the_same_picture(image, result, tmp_path):
    [png] = re.findall('base64,(.*?)"', page(result, tmp_path, lambda _: image, count=1))
    assert np.array_equal(Image.open(io.BytesIO(base64.b64decode(png))).convert("L"), GREY)


@pytest.mark.parametrize("show", [lambda _: (COLOUR, 3), lambda _: torch.ones(9), ["text"]])
def test_what_cannot_be_shown_is_refused_and_the_old_page_stays(show, result, tmp_path):
    before = page(result, tmp_path)
    with pytest.raises(TypeError, match=r"show=lambda i: dataset\[i\]\[0\]"):
        page(result, tmp_path, show)
    assert (tmp_path / "page.html").read_text(encoding="utf-8") == before


def test_showing_augmented_samples_leaves_the_random_streams(result, tmp_path):
    def draw(_):
        return str((torch.rand(1), random.random(), np.random.rand()))

    html = page(result, tmp_path, draw, count=1)
    assert draw(0) in html


def test_the_output_needs_only_torch_and_numpy(tmp_path):
    program = f"""
import sys
sys.modules.update(dict.fromkeys(["scipy", "matplotlib", "sklearn", "PIL"]))
from tests.audit.runs import batches, fed
result = fed(batches()).compute()
print(result)
result.to_csv({str(tmp_path / "audit.csv")!r})
result.to_html({str(tmp_path / "audit.html")!r}, str)
result.to_html({str(tmp_path / "audit.html")!r}, lambda _: result.score[None])
"""
    done = h.python("-c", program, check=False)
    assert done.stdout.startswith("28 of 300")
    assert "<blockquote>" in (tmp_path / "audit.html").read_text(encoding="utf-8")
    assert "Install retroopt with its 'images' extra" in done.stderr
