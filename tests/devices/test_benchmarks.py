"""Each benchmark takes a step away from the CPU."""

import math

import pytest
import torch

from benchmarks.contest import training as contest
from benchmarks.contest.arms import entrants
from benchmarks.contest.tasks import TASKS
from benchmarks.data import images
from benchmarks.paper.catalogue import WORKLOADS
from benchmarks.smoothness.losses import LOSSES
from benchmarks.smoothness.training import Experiment, unwrapped
from benchmarks.speed import arms, steps, workloads
from retroopt import DEFAULT_ARMS
from tests.devices.pretend import DEVICE

pytestmark = [pytest.mark.usefixtures("counts"), pytest.mark.filterwarnings("ignore")]


def weights_of(model):
    return torch.cat([parameter.detach().flatten() for parameter in model.parameters()])


@pytest.mark.parametrize("name", WORKLOADS)
def test_the_papers(name):
    workload = WORKLOADS[name]
    data = workload.generate()
    assert workload.schedule(data).period >= 1
    arm, wrapped = "plain" if name.startswith("lenet-baselines") else "control", []

    def wrap(optimizer, model, **options):
        opt = DEFAULT_ARMS[arm](optimizer, model, **options)
        wrapped.append((opt, model, weights_of(model)))
        return opt

    [report] = workload.train(data, 1, 0, wrap, device="meta")
    [(opt, model, before)] = wrapped
    after = weights_of(model)
    assert (opt.steps, after.device) == (1, DEVICE)
    assert (opt.last_term.item() > 0) == (arm == "control")
    assert after.isfinite().all()
    assert not torch.equal(after, before)
    assert math.isfinite(report[workload.metric])


FIRST_TASKS = {arm: name for name in reversed(TASKS) for arm in entrants(TASKS[name])}


@pytest.mark.parametrize("name", TASKS)
def test_the_contests(name):
    """Every task with a method of ours, and every method on one task."""
    task = TASKS[name]
    problem, methods = task.problem(None), entrants(task)
    for arm in {list(methods)[1], *(arm for arm in methods if FIRST_TASKS[arm] == name)}:
        method, strengths = methods[arm].method, methods[arm].strengths
        settings = {"lr": 0.01, "schedule": "cosine", "weight_decay": 0.01, "device": "meta"}
        run = contest.steps(
            task, problem, 0, method, strength=max(strengths, default=0), **settings
        )
        assert weights_of(next(run).trained()).isfinite().all()


@pytest.mark.parametrize("loss", LOSSES)
def test_the_smoothness_benchmarks(loss):
    data = images.generated((3, 8, 8) if loss == "random-walk" else (1, 28, 28), samples=30)
    scores = Experiment(data, 1, "meta", {})(0, unwrapped, loss=loss, lr=0.01, shape=0.5)
    assert math.isfinite(scores["test_error"] + scores["spread"])


@pytest.mark.parametrize("name", sorted(workloads.WORKLOADS.keys() - workloads.FOR_GPU))
def test_the_speed_benchmarks(name):
    bench = steps.bench_for(name, DEVICE)
    before = weights_of(bench.model)
    bench.optimizer.defaults["lr"] = 0.01
    for arm in arms.QUICK_TO_BUILD if name == "mlp" else ["retro step()"]:
        arms.ARMS[arm](bench).step()
    assert not torch.equal(weights_of(bench.model), before)
