"""Every example runs as printed, and the docs point at things that exist."""

import re
from pathlib import Path

import pytest
from huggingface_hub import snapshot_download

from tests import helpers as h

PAGES = [h.ROOT / "README.md", *sorted((h.ROOT / "docs").glob("*.md"))]
EXAMPLES = h.ROOT / "docs" / "examples"


def code_of(page):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.S | re.M))


def number_after(label, text):
    return float(re.search(rf"{label}: ([\d.]+)", text)[1])


@pytest.mark.parametrize("page", [*filter(code_of, PAGES)], ids=lambda page: page.name)
def test_a_pages_examples_run(page, tmp_path, monkeypatch):
    torchrun = {"RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
    for name, value in torchrun.items():
        monkeypatch.setenv(name, value)
    (tmp_path / "page.py").write_text(code_of(page))
    assert "ShortPeriodWarning" not in h.python("page.py", cwd=tmp_path).stderr


@pytest.mark.parametrize("name", ["with_lightning.py", "with_accelerate.py"])
def test_a_trainers_example_learns(name, tmp_path):
    assert number_after("accuracy", h.python(EXAMPLES / name, cwd=tmp_path).stdout) > 0.85


def test_lora_on_a_pretrained_model(tmp_path):
    try:
        snapshot_download("distilbert/distilgpt2", allow_patterns=["config.json"])
    except OSError:
        pytest.skip("needs huggingface.co")
    printed = h.python(EXAMPLES / "with_transformers.py", cwd=tmp_path).stdout
    # Six layers, each with adapters of rank 8 on a 768 x 2304 projection.
    assert number_after("snapshot", printed) == 6 * 8 * (768 + 2304)
    before, after = map(float, re.search(r"loss: ([\d.]+) to ([\d.]+)", printed).groups())
    assert after < before / 2


@pytest.mark.skipif(
    not Path("/usr/share/datasets/fashion-mnist").exists(), reason="needs dataset-fashion-mnist"
)
def test_lenet_on_fashion_mnist():
    assert number_after("test error", h.python(EXAMPLES / "fashion_mnist.py").stdout) < 13


def test_each_row_of_the_compatibility_table_names_real_tests():
    source = "".join(file.read_text() for file in (h.ROOT / "tests").rglob("test_*.py"))
    table = (h.ROOT / "docs" / "setups.md").read_text().split("\n\n")[2].splitlines()[2:]
    assert len(table) > 20
    for row in table:
        names = re.findall(r"`(\w+)`", row.split("|")[-2])
        assert names
        assert all(f"def {name}(" in source for name in names), row


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\(([^)#:]+)[)#]", page.read_text())
    assert [link for link in links if not (page.parent / link).exists()] == []
