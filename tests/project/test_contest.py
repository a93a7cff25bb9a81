import math
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from benchmarks.contest import __main__ as contest
from benchmarks.contest import methods, problems, training, tuning
from benchmarks.contest.arms import entrants
from benchmarks.contest.tasks import TASKS
from benchmarks.contest.training import train
from benchmarks.publish.contest import mean_cut
from retroopt import Comparison, DistillWrapper
from retroopt._compare.run import Run
from retroopt._studies.data import Split, Splits
from tests import helpers as h

pytestmark = pytest.mark.filterwarnings("ignore")

SETTINGS = {"lr": 0.01, "schedule": "cosine", "weight_decay": 0.0}


@pytest.mark.parametrize("only", [[], ["--arms", "class memory"]])
def test_the_command_tunes_and_reports_its_arms(only, tmp_path):
    name = "fashion-wrong-labels"
    contest.main([name, "--quick", "--out", str(tmp_path), *only])
    result = Comparison.load(tmp_path / "contest" / f"{name}.json")
    expected = ["plain", *only[1:]] if only else list(entrants(TASKS[name]))
    assert [row.arm for row in result.rows] == expected
    assert all(row.failed == 0 and "lr" in row.tuned for row in result.rows)


def test_arms_join_a_saved_result_as_if_all_had_run_together(tmp_path, monkeypatch):
    def run(folder, *options):
        contest.main(["meld", "--quick", "--out", str(tmp_path / folder), *options])
        rows = Comparison.load(tmp_path / folder / "contest/meld.json").rows
        return [(row.arm, row.tuned, row.mean, row.differences) for row in rows]

    together = run("together", "--seeds", "2", "--arms", "class memory", "label smoothing")
    run("apart", "--seeds", "2", "--arms", "label smoothing")
    monkeypatch.delattr(tuning.Search, "baseline")
    assert run("apart", "--arms", "class memory") == together
    assert run("apart", "--arms", "label smoothing") == together


@pytest.mark.parametrize("name", TASKS)
def test_every_arm_of_every_task_trains(name):
    task = replace(TASKS[name], epochs=2)
    problem = task.problem(None)
    for method, strengths, _ in entrants(task).values():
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
            return {"validation_error": abs(settings["lr"] - 0.3) + seed / 1e6}

        search = tuning.Search(task, distance, {"directory": None, "progress": False})
        assert search.refined(entrant, start)["lr"] == 0.3
        assert len(trials) == 5


def test_exactly_the_stated_share_of_training_labels_is_wrong():
    whole = Split(torch.zeros(1000, 1), torch.arange(1000) % 10)
    noisy = problems.wrong_labels(Splits(whole, whole, whole)).data
    assert [int((y != whole.labels[: len(y)]).sum()) for _, y in noisy] == [40, 0, 0]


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


def test_batch_means_are_a_class_memory_that_holds_only_this_batch():
    model, (_, x, _), index = h.make_model(), h.make_batches(1, 60)[0], torch.arange(60)
    y = model(x).argmax(1).where(index % 5 > 0, 0)
    setting = methods.Setting("softmax", 60, 2, 0)
    control = methods.BatchMeans(h.sgd(model.parameters()), model, setting)
    opt = DistillWrapper(torch.optim.SGD(model.parameters(), 0), model, memory="classes", decay=0)
    task_loss = opt.step(lambda net: net(x), target=y, criterion=F.cross_entropy)
    term = opt.loss(model(x), y)
    assert term > 0
    torch.testing.assert_close(control.loss(x, y, index) - task_loss, term, atol=0, rtol=1e-6)


def test_a_run_is_tested_at_its_best_validation_report(monkeypatch):
    task, validation_errors, outputs = TASKS["noisy-news"], iter([9, 4, 2, 3, 8]), []
    problem = task.problem(None)
    problem = problem._replace(data=problem.data._replace(test=problem.data.validation))

    def scripted(output, labels):
        outputs.append(output)
        return {"error": next(validation_errors, 0)}

    monkeypatch.setattr(training, "scores", scripted)
    train(task, problem, "test", 0, methods.Plain, **SETTINGS)
    assert [torch.equal(x, outputs[-1]) for x in outputs[:-1]] == [0, 0, 1, 0, 0]


def test_the_mean_cut_is_over_tasks_with_an_interval_over_seeds():
    def result(**errors):
        runs = [
            Run(arm, seed, {}, {}, "finished", [{"error": error}], [1.0], 1.0)
            for arm, values in errors.items()
            for seed, error in enumerate(values)
        ]
        return Comparison(runs, "error", "min")

    tasks = result(plain=[9, 10, 11], ours=[8, 8, 8]), result(plain=[5, 5], ours=[5, 5])
    half_width = 4.3027 * 10 / 3**0.5 / 2
    expected = 10, 10 - half_width, 10 + half_width
    assert mean_cut(tasks, "ours") == pytest.approx(expected, abs=1e-3)
