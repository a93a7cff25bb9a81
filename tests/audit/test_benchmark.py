import json

import pytest
import torch

from benchmarks.audit import __main__ as benchmark
from benchmarks.audit import tasks
from benchmarks.publish import audit as publish
from retroopt._studies.data import Split


def quick(part, folder):
    benchmark.main([part, "--quick", "--out", str(folder)])
    return json.loads((folder / "audit" / f"{part}.json").read_text())


def test_every_method_finds_the_errors_of_an_easy_task(tmp_path):
    pytest.importorskip("cleanlab")
    pytest.importorskip("aum")
    [[run]] = quick("development", tmp_path)["tasks"].values()
    best = {name: max(own["average_precision"].values()) for name, own in run["methods"].items()}
    assert list(best) == ["LabelAudit", "cleanlab", "aum"]
    assert min(best.values()) > 3 * run["wrong"] / run["samples"]


@pytest.mark.filterwarnings("ignore:The run was too short")
def test_the_suspects_and_the_cost(tmp_path):
    assert len(quick("suspects", tmp_path)["most_suspect"]) == 24
    assert (tmp_path / "fashion-mnist-suspects.png").exists()
    assert "| 32 x 10 |" in publish.cost(quick("cost", tmp_path))


def test_planted_errors():
    true = torch.arange(300) % 3
    train = Split(torch.tensor([[0.0], [1.0], [5.0]])[true], true)
    for errors, pairs in [("uniform", 6), ("similar", 3)]:
        labels = tasks.planted(train, errors, 0.2, seed=0)
        moves = torch.stack([true, labels], 1)[labels != true]
        assert (len(moves), len(moves.unique(dim=0))) == (60, pairs)
    assert moves.unique(dim=0).tolist() == [[0, 1], [1, 0], [2, 1]]


def test_half_of_the_tasks_are_held_out_and_tune_nothing():
    assert 2 * len(tasks.HELD_OUT & tasks.TASKS.keys()) == len(tasks.TASKS)
    runs = {
        "banking77-uniform-short": [{"a": 0.6, "b": 0.5}],
        "cifar-10-uniform-short": [{"a": 0.0, "b": 1.0}],
    }
    assert publish.tuned(runs, lambda run, _: run) == {"cleanlab": "a", "aum": "a"}
