"""A stack gives each seed the run that it would have had alone."""

from dataclasses import replace
from functools import partial

import pytest
import torch

from benchmarks.data import images
from benchmarks.models.lenets import lenet
from benchmarks.models.resnet import cifar_resnet
from benchmarks.models.stack import Stack
from benchmarks.paper import __main__ as command
from benchmarks.paper import stacked_training
from benchmarks.paper.arms import Clamped, Schedule, paper_arms
from benchmarks.paper.catalogue import WORKLOADS
from benchmarks.paper.lenet import READINGS
from retroopt import DEFAULT_ARMS, Comparison, retrospective_loss
from retroopt._studies.data import Split, Splits
from retroopt._studies.training import Recipe, fit

SEEDS, STEPS = (3, 4, 5), 7
GPU = pytest.param(
    "cuda", True, marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
)
DATA = Splits(*(Split(x.double() / 255, y) for x, y in images.generated((1, 28, 28))))
RECIPES = {"lenet": READINGS["dampening"], "resnet": Recipe(partial(cifar_resnet, 8, 1), 0)}


def arm(name, **schedule):
    if name == "plain":
        return DEFAULT_ARMS[name]
    return paper_arms(Schedule(STEPS, period=3, **schedule), 10)[name].wrap


def in_double(recipe, **changes):
    return replace(recipe, model=lambda: recipe.model().double(), batch_size=4, **changes)


def flat(tensors, members=1):
    return torch.cat([t.reshape(members, -1).cpu() for t in tensors if t.ndim], 1)


def alone(recipe, seed, wrap):
    torch.manual_seed(seed)
    model = recipe.model()
    [report] = fit(model, DATA, replace(recipe, steps=STEPS, reports=1), seed, wrap)
    return flat(model.state_dict().values())[0], report


@pytest.mark.parametrize(("device", "for_gpu"), [("cpu", False), ("cpu", True), GPU])
@pytest.mark.parametrize(
    ("network", "wrap"),
    [
        ("lenet", arm("plain")),
        ("lenet", arm("paper, mean", warmup_share=0.3)),
        ("lenet", arm("paper, mean", norm="l2")),
        ("lenet", arm("paper, clamped")),
        ("resnet", arm("paper, mean")),
    ],
)
def test_each_member_trains_as_it_would_alone(network, wrap, device, for_gpu, monkeypatch):
    def kept(members, **_):
        built.append(Stack(members, for_gpu))
        return built[0]

    built = []
    monkeypatch.setattr(stacked_training, "Stack", kept)
    monkeypatch.setattr(stacked_training, "_STEPS_IN_A_TRANSFER", 3)
    recipe = in_double(RECIPES[network])
    outcomes = stacked_training.train(recipe, DATA, STEPS, SEEDS, wrap, device=device)
    weights = flat(built[0].state_dict().values(), len(SEEDS))
    for seed, own, outcome in zip(SEEDS, weights, outcomes, strict=True):
        expected, report = alone(recipe, seed, wrap)
        torch.testing.assert_close(own, expected, atol=1e-8, rtol=0)
        assert {name: outcome["history"][-1][name] for name in report} == pytest.approx(report)


def test_the_clamp_judges_each_members_batch():
    """The first member has moved from the wrong class to the target, and the second has not."""
    model, target = torch.nn.Linear(1, 1), torch.zeros(2, 2, dtype=torch.long)
    past = torch.tensor([[[0.0, 0.0], [3.0, -1.0]], [[0.0, 0.0], [-1.0, -1.0]]])
    now = torch.tensor([[[0.0, 0.0], [-3.0, -1.0]], [[0.0, 0.0], [-1.0, -1.0]]])
    opt = Clamped(torch.optim.SGD(model.parameters()), model, kappa=4.0, weight=1.0)
    term = opt.loss(now, target, lambda net: past + 0 * net.bias, reduction="none")
    whole = retrospective_loss(now, past, target, kappa=4.0, reduction="none")
    assert whole[0, 0] < -whole[0, 1] < 0 < whole[1].min()
    torch.testing.assert_close(term, whole * torch.tensor([[0], [1]]))


def test_a_member_that_diverges_takes_no_other_with_it():
    def model():
        network = lenet().double()
        if torch.initial_seed() == SEEDS[1]:
            network[0].bias.data.fill_(torch.nan)
        return network

    recipe = Recipe(model, 0, batch_size=4)
    outcomes = stacked_training.train(recipe, DATA, STEPS, SEEDS, arm("paper, mean"))
    assert [outcome["status"] for outcome in outcomes] == ["finished", "diverged", "finished"]


@pytest.mark.parametrize(
    "arguments",
    [
        ["cora-gcn"],
        ["lenet-baselines-dropout"],
        ["lenet-baselines-softmax-twice"],
        ["cifar-10-resnet-44"],
        ["lenet-l2", "--arms", "distillation"],
    ],
)
def test_what_would_differ_from_single_runs_is_refused(arguments, tmp_path):
    with pytest.raises(ValueError, match="without --stack"):
        command.main([*arguments, "--stack", "--quick", "--out", str(tmp_path)])


def test_the_command_trains_a_shared_arm_once_and_resumes(tmp_path, monkeypatch):
    trained, names = [], ["lenet-momentum-0.9", "lenet-warmup-20000"]

    def counted(train, data, steps, seeds, *rest, **options):
        trained.append(seeds)
        return train(data, steps, seeds, *rest, **options)

    for name, seeds in zip(names, (2, 3), strict=True):
        known = WORKLOADS[name]
        changes = {"load": lambda _: known.generate(), "stacked": partial(counted, known.stacked)}
        monkeypatch.setitem(WORKLOADS, name, replace(known, seeds=seeds, **changes))
    monkeypatch.chdir(tmp_path)
    options = ["--steps", "7", "--first-seed", "0", "--jobs", "1"]
    command.main([*names, *options, "--stack", "--out", "stacked"])
    assert trained == [[0, 1, 2], [0, 1], [0, 1, 2]]
    command.main([names[0], *options, "--stack", "--out", "stacked", "--seeds", "3"])
    assert trained[3:] == [[2]]

    command.main([names[1], *options, "--out", "single"])
    stacked, single = (Comparison.load(f"{out}/{names[1]}.json") for out in ("stacked", "single"))
    assert stacked.planned == single.planned
    for ours, theirs in zip(stacked.runs, single.runs, strict=True):
        assert (ours.arm, ours.seed, ours.settings) == (theirs.arm, theirs.seed, theirs.settings)
        assert ours.history == theirs.history
