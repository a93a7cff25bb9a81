"""Every example runs as printed, and the docs point at things that exist."""

import ast
import re
import runpy
from pathlib import Path

import pytest
from huggingface_hub import snapshot_download
from transformers import BertConfig, BertModel, BertTokenizer

import retroopt
import retroopt.transformers
from tests import helpers as h

DOCS = h.ROOT / "docs"
PAGES = [h.ROOT / "README.md", *sorted(DOCS.glob("*.md"))]
EXAMPLES = DOCS / "examples"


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


@pytest.fixture
def run_example(tmp_path, monkeypatch, capsys):
    """In this process, which has imported the trainers already."""

    def run(name, *arguments):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr("sys.argv", [name, *map(str, arguments)])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return capsys.readouterr().out

    return run


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["with_lightning.py", "with_fabric.py", "with_accelerate.py"])
def test_a_trainers_example_learns(name, run_example):
    assert number_after("accuracy", run_example(name)) > 0.85


@pytest.mark.filterwarnings("ignore")
def test_the_banking_example_on_a_tiny_encoder(run_example, tmp_path, monkeypatch):
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "card", "cash", "loan", "my"]
    BertTokenizer({word: number for number, word in enumerate(words)}).save_pretrained(tmp_path)
    sizes = {"num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    config = BertConfig(vocab_size=len(words), hidden_size=64, initializer_range=0.15, **sizes)
    BertModel(config).save_pretrained(tmp_path)
    rows = "".join(f"my {word},about_{word}\n" for word in words[5:8])
    for name, repeats in (("train", 120), ("test", 2)):
        (tmp_path / f"{name}.csv").write_text("text,category\n" + rows * repeats)
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False)
    printed = run_example("with_transformers.py", "--data", tmp_path, "--model", tmp_path)
    assert number_after("plain accuracy", printed) == 1
    assert number_after("class memory accuracy", printed) == 1
    assert re.search("my (card|cash|loan)", (tmp_path / "banking77-audit.html").read_text())


def test_lora_on_a_pretrained_model(run_example):
    try:
        snapshot_download("distilbert/distilgpt2", allow_patterns=["config.json"])
    except OSError:
        pytest.skip("needs huggingface.co")
    printed = run_example("with_lora.py")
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
    table = (DOCS / "setups.md").read_text().split("| set-up | works |")[1].split("\n\n")[0]
    rows = table.strip().splitlines()[1:]
    assert len(rows) > 20
    for row in rows:
        names = re.search("<!-- (.+) -->", row)[1].split(", ")
        assert all(f"def {name}(" in source for name in names), row


def anchors_of(page):
    """As a repository's browser makes them. The site's build checks its own."""
    headings = re.findall("^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]+))?\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        assert not anchor or anchor in anchors_of(target), f"{file}#{anchor}"


def test_the_reference_lists_every_public_name():
    listed = re.findall(r"^- \[`(\w+)`\]", (DOCS / "reference.md").read_text(), re.M)
    public = [*retroopt.__all__, *retroopt._OPTIONAL, *retroopt.transformers.__all__]
    assert sorted(listed) == sorted(public)


def test_the_faq_quotes_real_messages():
    trees = (ast.parse(file.read_text()) for file in (h.ROOT / "retroopt").rglob("*.py"))
    nodes = (node for tree in trees for node in ast.walk(tree))
    strings = "\n".join(str(node.value) for node in nodes if isinstance(node, ast.Constant))
    quoted = re.findall('^### "(.*)"$', (DOCS / "faq.md").read_text(), re.M)
    assert quoted
    assert [message for message in quoted if message not in strings] == []
