import pytest
import torch

from benchmarks.publish import smoothness as publish
from benchmarks.smoothness import __main__ as command
from benchmarks.smoothness import retrieval, scores
from benchmarks.smoothness.losses import DEFAULT_ALPHA, RANDOM_WALK
from benchmarks.speed import smoothness as speed
from benchmarks.speed.timing import peak_bytes
from retroopt import Comparison, graph_smoothness_loss
from retroopt._graph import batch_graph
from retroopt._studies.data import Split
from tests.graph.test_smoothness import value_and_gradient

each_form = pytest.mark.parametrize("laplacian", ["combinatorial", "random-walk"])


def on_the_circle(degrees, labels):
    angles = torch.tensor(degrees).deg2rad()
    return Split(torch.stack([angles.cos(), angles.sin()], 1), torch.tensor(labels))


def test_every_arm_of_a_quick_retrieval_run_finishes(tmp_path, monkeypatch):
    first = {loss: shapes[:1] for loss, shapes in retrieval.SHAPES.items()}
    monkeypatch.setattr(retrieval, "SHAPES", first | {RANDOM_WALK: [DEFAULT_ALPHA]})
    retrieval.main(["omniglot", "--quick", "--out", str(tmp_path), "--parts", *retrieval.PARTS])
    results = [Comparison.load(file) for file in (tmp_path / "retrieval").iterdir()]
    assert len(results) == 3
    assert {run.status for result in results for run in result.runs} == {"finished"}


def test_the_scores_by_hand():
    # Only the point at 30 degrees has a stranger as its nearest.
    found = scores.retrieval(on_the_circle([0.0, 10.0, 30.0, 100.0], [0, 0, 1, 1]))
    assert found == pytest.approx({"precision_at_1": 75, "map_at_r": 75})
    assert scores.spread(on_the_circle([0.0, 0.0, 90.0, 90.0], [0, 0, 1, 1])) == 0
    assert scores.spread(on_the_circle([0.0, 90.0] * 2, [0, 0, 1, 1])) == pytest.approx(100)
    # Four samples of the new class are shown. Of the other two, one lies in the old class.
    old, new = on_the_circle([0.0] * 10, [0] * 10), on_the_circle([90.0] * 5 + [1.0], [0] * 6)
    assert scores.new_class_error(old, new) == 50


@each_form
def test_the_timed_formula_is_our_loss(laplacian):
    batch = torch.randn(30, 4).double(), torch.arange(30) % 10
    ours = value_and_gradient(graph_smoothness_loss, *batch, laplacian=laplacian)
    torch.testing.assert_close(value_and_gradient(speed.ON_CDIST[laplacian], *batch), ours)


@each_form
def test_memory_does_not_grow_with_the_pairs(laplacian, monkeypatch):
    monkeypatch.setattr(batch_graph, "KEPT_ROWS", 0)
    batch = torch.randn(2048, 8), torch.arange(2048) % 10
    peak = peak_bytes(
        lambda: value_and_gradient(graph_smoothness_loss, *batch, laplacian=laplacian),
        torch.device("cpu"),
    )
    assert peak < 2048**2 * 4 / 2


def test_another_length_of_training_adds_rows_to_the_docs(tmp_path, monkeypatch):
    smaller = ["--epochs", "30", "--seeds", "2", "--losses", RANDOM_WALK, "--parts"]
    monkeypatch.setattr(publish, "RESULTS", tmp_path)
    monkeypatch.setattr(command, "TUNE", {k: {"lr": [0.01], "shape": [1]} for k in command.TUNE})
    command.main(["--quick", "--out", str(tmp_path), *smaller])
    rows = [line.split(" | ")[1:3] for line in publish._lengths().splitlines()[2:]]
    assert rows == [["30", "cross-entropy"], ["30", "combinatorial"], ["30", RANDOM_WALK]]
