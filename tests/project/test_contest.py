import json
import math

import pytest
import torch
import torch.nn.functional as F

from benchmarks.contest import __main__ as contest
from benchmarks.contest import methods, problems, scores, training, tuning
from benchmarks.contest.arms import entrants
from benchmarks.contest.tasks import TASKS
from benchmarks.contest.training import train
from benchmarks.publish.contest import mean_cut
from retroopt import Comparison
from retroopt._compare.run import Run
from tests import helpers as h

pytestmark = pytest.mark.filterwarnings("ignore")

SETTINGS = {"lr": 0.01, "schedule": "cosine", "weight_decay": 0.0, "length": 0.02}


def test_the_command_tunes_reports_and_times_every_arm(tmp_path):
    name = "fashion-tenth-40-wrong"
    for more in ([], ["--time"]):
        contest.main([name, "--quick", "--out", str(tmp_path), *more])
    result = Comparison.load(tmp_path / "contest" / f"{name}.json")
    costs = json.loads((tmp_path / "contest" / f"{name}-costs.json").read_text())
    assert list(costs) == [row.arm for row in result.rows[:-2]] == list(entrants(TASKS[name]))
    assert all(row.failed == 0 and "lr" in row.tuned for row in result.rows)


@pytest.mark.parametrize("name", TASKS)
def test_every_arm_of_every_task_trains(name):
    task = TASKS[name]
    problem = task.problem(None)
    for method, strengths in entrants(task).values():
        found = train(task, problem, "test", 0, method, strength=max((0, *strengths)), **SETTINGS)
        assert all(map(math.isfinite, found.values()))


def test_every_arm_has_five_trials_and_keeps_the_best():
    task, start = TASKS["meld"], {"lr": 0.1, "schedule": "cosine", "weight_decay": 0.1}
    for entrant in entrants(task).values():
        trials = set()

        def distance(seed, wrap, **settings):
            model = h.make_model()
            wrap(h.sgd(model.parameters()), model, setting=methods.Setting("softmax", 9, 9, 0.5))
            trials.add(str(settings))
            return {"validation_error": abs(settings["lr"] - 0.3)}

        search = tuning.Search(task, distance, {"directory": None, "progress": False})
        assert search.refined(entrant, start)["lr"] == 0.3
        assert len(trials) == 5


def test_exactly_the_stated_share_of_training_labels_is_wrong():
    clean = TASKS["digits"].problem(None)
    noisy = problems.with_wrong_labels(clean, 0.4)
    wrong = [int((a.labels != b.labels).sum()) for a, b in zip(clean.data, noisy.data, strict=True)]
    assert wrong == [400, 0, 0]


def test_early_learning_follows_its_formula():
    model, (_, x, y), index = h.make_model(), h.make_batches(1)[0], torch.arange(8)
    setting = methods.Setting("softmax", 8, 2, 3.0)
    method = methods.EarlyLearning(h.sgd(model.parameters()), model, setting)
    p = model(x).softmax(1)
    for mass in (0.3, 0.51):
        expected = F.cross_entropy(model(x), y) + 3 * (1 - mass * (p * p).sum(1)).log().mean()
        torch.testing.assert_close(method.loss(x, y, index), expected)


def test_online_smoothing_follows_its_formula():
    model, (_, x, _), index = h.make_model(), h.make_batches(1)[0], torch.arange(8)
    setting = methods.Setting("softmax", 8, 2, 0.4)
    method, p = (
        methods.OnlineSmoothing(h.sgd(model.parameters()), model, setting),
        model(x).softmax(1),
    )
    y = p.argmax(1)
    means = torch.stack([p[y == label].mean(0) for label in y])
    for soft in (torch.full_like(p, 1 / 3), means):
        expected = 0.6 * F.cross_entropy(model(x), y) + 0.4 * F.cross_entropy(model(x), soft)
        torch.testing.assert_close(method.loss(x, y, index), expected)


def test_a_run_is_tested_at_its_best_validation_report(monkeypatch):
    task, validation_errors = TASKS["noisy-news"], iter([9, 4, 2, 3, 8])
    problem, tested = task.problem(None), []

    def scripted(output, labels, activation):
        if labels is problem.data.validation.labels:
            return {"error": next(validation_errors)}
        tested.append(len(tested))
        return {"error": 10 * len(tested)}

    monkeypatch.setattr(training, "scores", scripted)
    settings = SETTINGS | {"length": 1}
    assert train(task, problem, "test", 0, methods.Plain, **settings) == {"test_error": 30}


def test_scores_of_a_binary_task():
    logits, labels = torch.tensor([[0.9], [0.9], [0.3], [0.3]]).logit(), torch.tensor([1, 0, 0, 0])
    assert scores.scores(logits, labels[:, None].float(), "sigmoid") == pytest.approx(
        {
            "error": 100 / 3,
            "nll": -math.log(0.9 * 0.1 * 0.7 * 0.7) / 4,
            "calibration_error": (40 + 30) / 2,
        }
    )


def test_the_mean_cut_counts_a_task_without_the_arm_as_none():
    def result(**errors):
        runs = [
            Run(arm, seed, {}, {}, "finished", [{"error": error}], [1.0], 1.0)
            for arm, values in errors.items()
            for seed, error in enumerate(values)
        ]
        return Comparison(runs, "error", "min")

    tasks = result(plain=[9, 10, 11], ours=[8, 8, 8]), result(plain=[5, 5], other=[4, 6])
    cut, interval = mean_cut(tasks, "ours")
    half_width = 4.3027 * 10 / 3**0.5 / 2
    assert (cut, *interval) == pytest.approx((10, 10 - half_width, 10 + half_width), abs=1e-3)
