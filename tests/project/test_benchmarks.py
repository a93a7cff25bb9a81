import json
from dataclasses import replace

import pytest
import torch

from benchmarks.models.dialogue_rnn import DialogueRNN
from benchmarks.paper import __main__ as paper
from benchmarks.paper.arms import Schedule, paper_arms
from benchmarks.paper.generation import inception_score
from benchmarks.paper.workload import at_best_validation
from benchmarks.smoothness import __main__ as smoothness
from benchmarks.smoothness.corruptions import NAMES, mean_corruption_error
from benchmarks.speed import __main__ as speed
from benchmarks.speed import arms, timing
from retroopt import Comparison, distillation_loss, retrospective_loss

pytestmark = pytest.mark.filterwarnings("ignore")

# One of each model and method, through the command. Each takes a step in tests/devices.
THROUGH_THE_COMMAND = [
    *("fashion-mnist-lenet", "spoken-digits-lenet", "lenet-screen", "ablation-optimizer"),
    *("cora-gcn", "citeseer-arma", "omniglot-protonet-conv4", "omniglot-baseline++-conv4"),
    *(f"fashion-mnist-{kind}-narrow" for kind in ("dcgan", "lsgan", "acgan")),
    *("meld-dialogue-rnn", "emobank-mlp", "lenet-without-momentum", "cora-variants"),
    *("cora-gcn-tuned", "news-200-risks"),
]


@pytest.mark.parametrize("name", THROUGH_THE_COMMAND)
def test_every_arm_of_a_quick_run_finishes(name, tmp_path):
    paper.main([name, "--quick", "--out", str(tmp_path)])
    result = Comparison.load(tmp_path / f"{name}.json")
    assert [run.error for run in result.runs if run.status != "finished"] == []


def test_every_arm_that_can_be_named_finishes(tmp_path):
    names = list(paper_arms(Schedule(2), 3))
    paper.main(["cora-gcn", "--quick", "--out", str(tmp_path), "--arms", *names])
    result = Comparison.load(tmp_path / "cora-gcn.json")
    assert [(run.arm, run.status) for run in result.runs] == [
        (n, "finished") for n in ("plain", *names)
    ]
    assert result.planned == "paper, mean"


@pytest.mark.parametrize(
    ("name", "arms"),
    [
        ("fashion-mnist-lenet", {"plain", "paper-mean", "paper-clamped"}),
        ("fashion-mnist-acgan-narrow", {"plain", "paper-sum"}),
    ],
)
def test_pictures_are_named_after_their_arms(name, arms, tmp_path):
    paper.main([name, "--quick", "--pictures", "--out", str(tmp_path)])
    assert {file.name for file in (tmp_path / name).iterdir()} == {f"{arm}.png" for arm in arms}


def test_workloads_make_an_identical_run_once(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = ["fashion-mnist-lenet", "lenet-l2", "lenet-momentum-0.9"]
    for name in names:
        workload = paper.WORKLOADS[name]
        monkeypatch.setitem(
            paper.WORKLOADS, name, replace(workload, load=lambda _: workload.generate())
        )
    paper.main([*names, "--steps", "2", "--seeds", "1", "--jobs", "1", "--out", "out"])
    first, l2, momentum = (Comparison.load(f"out/{name}.json").runs for name in names)
    assert first[0] == l2[0]  # Even in its wall time.
    assert len({run.end for run in first + l2 + momentum}) == 5


def test_a_run_can_be_limited_to_some_arms(tmp_path):
    command = ["emobank-mlp", "--quick", "--out", str(tmp_path), "--arms"]
    paper.main([*command, "paper, control", "paper, sum"])
    result = Comparison.load(tmp_path / "emobank-mlp.json")
    assert [row.arm for row in result.rows] == ["plain", "paper, sum", "paper, control"]
    assert result.row("paper, sum").settings["norm"] == "l1"  # Not regression's default.
    with pytest.raises(ValueError, match=r"no arm 'paper'\. Choose from .*'paper, sum'"):
        paper.main([*command, "paper"])


def test_the_smoothness_benchmark(tmp_path):
    pytest.importorskip("cv2", exc_type=ImportError)
    smoothness.main(["--quick", "--out", str(tmp_path)])
    result = Comparison.load(tmp_path / "smoothness-fashion-mnist-losses.json")
    assert all(f"10-nn/{name}" in result.runs[1].history[0] for name in NAMES)


def test_the_speed_benchmark(tmp_path):
    parts = ["mlp", "logits", "smoothness", "long-run", "compare"]
    speed.main([*parts, "--quick", "--out", str(tmp_path)])
    assert list(json.loads((tmp_path / "speed-cpu.json").read_text())) == ["hardware", *parts]


def test_the_loops_by_hand_compute_our_terms():
    batch = *torch.randn(2, 6, 4), torch.randint(4, (6,))
    torch.testing.assert_close(arms.retrospective_by_hand(*batch), 0.1 * retrospective_loss(*batch))
    torch.testing.assert_close(
        arms.distillation_by_hand(*batch), distillation_loss(*batch, tolerance=0.1)
    )


def test_peak_bytes():
    def work():
        return [torch.empty(1000).numel(), torch.empty(500), torch.empty(250)]

    assert timing.peak_bytes(work, torch.device("cpu")) == 4000


def test_test_scores_are_taken_at_the_best_validation():
    reports = [{"validation_error": v, "test_error": t} for v, t in ((5, 6), (3, 7), (4, 1))]
    assert [r["test_error"] for r in at_best_validation(reports, "error", "min")] == [6, 7, 7]


def test_inception_score_counts_the_classes_drawn_with_confidence():
    assert inception_score(100 * torch.eye(10)[:4]) == pytest.approx(4)
    assert inception_score(torch.zeros(4, 10)) == pytest.approx(1)


def test_corruption_errors():
    ours, baseline = (dict.fromkeys(NAMES, e) | {"clean": c} for e, c in ((30, 20), (50, 10)))
    assert mean_corruption_error(ours, baseline, relative=False) == pytest.approx(60)
    assert mean_corruption_error(ours, baseline, relative=True) == pytest.approx(25)


def test_padding_does_not_reach_a_dialogue():
    model, dialogues = DialogueRNN(3, 2).eval(), torch.randn(2, 4, 4)
    dialogues[..., 0] = torch.tensor([[0, 1, -1, -1], [0, 1, 2, 0]])
    torch.testing.assert_close(model(dialogues)[:1, :, :2], model(dialogues[:1, :2]))
