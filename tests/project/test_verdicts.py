"""The rules by which the paper's claims are judged."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy import stats

from benchmarks.data import graphs
from benchmarks.paper.arms import Clamped, Present
from benchmarks.paper.catalogue import WORKLOADS
from benchmarks.paper.graphs import Nodes
from benchmarks.paper.power import seeds_for
from benchmarks.publish.claims import CLAIMS
from benchmarks.publish.gains import PILOTS, Gain, gain_cell, load
from benchmarks.publish.verdicts import is_as_planned, verdict
from docs.examples import cora
from retroopt import RetroWrapper, retrospective_loss


def row_with(gain, goal="max", **changes):
    """Its interval is the gain, plus or minus 0.33."""
    sign = 1 if goal == "max" else -1
    differences = [sign * (gain + noise) for noise in (-1, 1) * 20]
    row = replace(load("cora-gcn").rows[1], goal=goal, seeds=40, differences=differences)
    return replace(row, **changes)


@pytest.mark.parametrize("goal", ["min", "max"])
@pytest.mark.parametrize(
    ("ours", "claimed", "expected"),
    [
        (0.4, 0.5, "reproduced"),
        (0.25, 0.5, "undecided"),
        (0.1, 0.5, "not reproduced"),
        (-0.4, 0.5, "not reproduced"),
        (-0.1, None, "undecided"),
        (-0.4, None, "not reproduced"),
    ],
)
def test_the_three_verdicts(ours, claimed, expected, goal):
    assert verdict(row_with(ours, goal), claimed) == expected


def test_the_runs_that_survive_do_not_speak_for_one_that_failed():
    row = row_with(5, seeds=41, verdict="cannot tell with this many seeds")
    assert verdict(row, 0.5) == "undecided"


def test_a_baseline_has_no_gain_and_no_failed_pairs():
    assert gain_cell(load("cora-gcn").row("plain")) == "-"
    assert gain_cell(row_with(5, seeds=41)) == "1 of 41 pairs failed"


def test_a_rows_interval_is_the_one_that_compare_gives_a_planned_arm():
    row = load("cora-gcn").row("paper, mean")
    assert Gain.of(row)[1:] == pytest.approx(row.interval)


def test_only_the_planned_run_gets_a_verdict():
    result, workload = load("cora-gcn"), WORKLOADS["cora-gcn"]
    assert is_as_planned(result, workload)
    assert not is_as_planned(load("cora-gcn", PILOTS), workload)
    assert not is_as_planned(result, replace(workload, seeds=workload.seeds + 1))
    shortened = replace(result, environment=result.environment | {"steps": "50"})
    assert not is_as_planned(shortened, workload)


def test_the_seeds_find_a_gain_four_times_in_five():
    random = np.random.default_rng(0)
    seeds = seeds_for(0.5, random.normal(size=20_000).tolist())
    tests = stats.ttest_1samp(random.normal(0.5, size=(seeds, 4000)), 0)
    assert (tests.pvalue < 0.05).mean() == pytest.approx(0.81, abs=0.025)


def test_each_row_with_a_pilot_has_the_seeds_that_it_asks_for():
    planned, asked = {}, {}
    for claim in (claim for claim in CLAIMS if claim.gain and claim.workload):
        is_lenet = claim.workload.startswith(("lenet", "fashion-mnist-lenet"))
        name = "fashion-mnist-lenet" if is_lenet else claim.workload
        if (PILOTS / f"{name}.json").exists():
            row = load(name, PILOTS).row("paper, mean")
            planned[claim.workload] = WORKLOADS[claim.workload].seeds
            asked[claim.workload] = seeds_for(claim.gain, row.differences)
    assert len(planned) == 11
    assert planned == asked


def term_after_a_move(wrapper, **options):
    """The weights go from favouring class 1 to favouring the target, class 0."""
    model, x = torch.nn.Linear(1, 2, bias=False), torch.ones(1, 1)
    model.weight.data = torch.tensor([[0.0], [3.0]])
    opt = wrapper(torch.optim.SGD(model.parameters()), model, weight=1.0, period=None, **options)
    opt.snapshot()
    model.weight.data.neg_()
    return opt.loss(model(x), torch.tensor([0]), lambda net: net(x)).item()


def test_the_variants_of_the_term():
    now, target = torch.tensor([[0.0, -3.0]]), torch.tensor([0])
    assert term_after_a_move(RetroWrapper) < 0
    assert term_after_a_move(Clamped) == 0
    assert term_after_a_move(Present) == pytest.approx(retrospective_loss(now, now, target).item())


def test_the_cora_example_trains_as_the_workload_does():
    graph, workload, seeds = graphs.generated(), WORKLOADS["cora-gcn"], range(1)
    graph.y[0] = 6  # The example is written for seven classes.
    example = cora.measure(graph, seeds, progress=False)
    published = workload.run(
        Nodes.of(graph), None, "cpu", None, ["paper, mean"], seeds, directory=None, progress=False
    )
    assert [run.end for run in example.runs] == [run.end for run in published.runs]
    assert example.runs[0].end != example.runs[1].end
