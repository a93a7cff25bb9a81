import pytest
import torch

from benchmarks.data import images
from benchmarks.publish import smoothness as publish
from benchmarks.smoothness import __main__ as command
from benchmarks.smoothness import retrieval, scores, training
from benchmarks.smoothness.losses import DEFAULT_ALPHA, LOSSES, RANDOM_WALK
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


def test_multi_similarity_is_a_mean_over_the_whole_batch():
    # The last two lie together and far from the rest, so they have no mined pair.
    points, labels = on_the_circle([0.0, 40.0, 20.0, 60.0, 210.0, 210.0], [0, 0, 1, 1, 2, 2])
    loss = LOSSES["multi-similarity"](0.5)
    assert loss(points, labels) > 0
    torch.testing.assert_close(6 * loss(points, labels), 4 * loss(points[:4], labels[:4]))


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


@pytest.fixture
def run_briefly(tmp_path, monkeypatch):
    grids = {loss: {"lr": [0.01, 0.02], "shape": [1]} for loss in command.TUNE}
    monkeypatch.setattr(command, "TUNE", grids)
    smaller = [
        "--quick",
        "--out",
        str(tmp_path),
        "--seeds",
        "2",
        "--losses",
        RANDOM_WALK,
        "--parts",
    ]
    return lambda *options: command.main([*smaller, *options])


def test_a_longer_run_reuses_the_tuning_and_adds_a_row(run_briefly, tmp_path, monkeypatch):
    monkeypatch.setattr(publish, "RESULTS", tmp_path)
    run_briefly("--epochs", "2")
    run_briefly("--epochs", "30", "--tuned-at", "2")
    [tuning], [short, long] = publish._lengths("tuning"), publish._lengths("losses")
    assert (tuning.epochs, short.epochs, long.epochs) == (2, 2, 30)
    # A quick run takes three steps at any length, so equal settings give equal weights.
    assert [run.end for run in long.result.runs] == [run.end for run in short.result.runs]
    assert len(publish._length_table().splitlines()) == 4


def test_reusing_a_tuning_that_has_not_run_is_refused(run_briefly):
    with pytest.raises(SystemExit, match="run --epochs 2 first"):
        run_briefly("--epochs", "30", "--tuned-at", "2")


@pytest.mark.parametrize("bfloat16", [False, True])
def test_the_loss_gets_float32_in_either_precision(bfloat16, monkeypatch):
    seen = []

    def criterion(output, labels):
        seen.append((output.dtype, torch.equal(output, output.bfloat16().float())))
        return output.sum()

    monkeypatch.setitem(training.LOSSES, RANDOM_WALK, lambda _: criterion)
    data = images.generated((3, 8, 8), samples=60)
    experiment = training.Experiment(data, 3, "cpu", {}, bfloat16)
    experiment.trained(0, training.unwrapped, loss=RANDOM_WALK, lr=0.01)
    assert set(seen) == {(torch.float32, bfloat16)}
