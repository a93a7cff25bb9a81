"""Where the term helps: a map of its settings on Cora, then tasks that played no part in it."""

from dataclasses import replace
from functools import partial
from typing import Any

from benchmarks.models.graph_networks import Appnp, Gat, Sage
from benchmarks.paper import few_labels, graphs
from benchmarks.paper.arms import Clamped, Present
from retroopt import RetroWrapper, Wrap

DROPOUTS, PERIODS = (0.0, 0.2, 0.5, 0.8), (1, 2, 10, 50)


def _term(wrapper: type[RetroWrapper] = RetroWrapper, **changes: Any) -> Wrap:
    """The paper's term on Cora, with some changes."""
    paper: dict[str, Any] = {"kappa": 4, "period": 2, "norm": "l1", "weight": 1 / 7}
    return partial(wrapper, **paper | changes)


_VARIANTS = {
    "period 2": _term(),
    **{f"kappa {kappa}": _term(kappa=kappa) for kappa in (1, 2, 8)},
    "a third of the weight": _term(weight=1 / 21),
    "weight 1": _term(weight=1.0),
    "clamped at zero": _term(Clamped),
    "past in train mode": _term(past_mode="train"),
    "present in train mode": _term(Present, period=None, past_mode="train"),
}
# Advice is chosen from the map, so it is scored on nodes that no verdict uses.
_MAP = replace(
    graphs.WORKLOADS["cora-gcn"],
    metric="spare_accuracy",
    seeds=24,
    first_seed=20_000,
    arms=lambda _: {f"period {period}": _term(period=period) for period in PERIODS},
    grid={"dropout": DROPOUTS},
)

# What the map suggested, fixed before any of the tasks below was run.
ADVICE = "period 1"
_ADVISED = {ADVICE: partial(RetroWrapper, period=1)}
_RISKED = _ADVISED | {"period 10": partial(RetroWrapper, period=10)}
HELD_OUT = {
    **{
        f"citeseer-{name}": graphs.node_workload("citeseer", network, graphs.GCN_SETTINGS, seeds)
        for name, network, seeds in (("sage", Sage, 40), ("appnp", Appnp, 40), ("gat", Gat, 20))
    },
    **{name: replace(task, seeds=40) for name, task in few_labels.TASKS.items()},
}

WORKLOADS = {
    "cora-map": _MAP,
    "cora-variants": replace(
        _MAP, arms=lambda _: _VARIANTS, grid={"dropout": [0.5]}, shares="cora-map"
    ),
    "cora-gcn-tuned": replace(
        graphs.WORKLOADS["cora-gcn"],
        seeds=30,
        first_seed=40_000,
        arms=lambda _: _ADVISED,
        tune={"lr": [0.01, 0.02, 0.05], "weight_decay": [2.5e-4, 5e-4, 1e-3]},
    ),
    **{name: replace(task, arms=lambda _: _ADVISED) for name, task in HELD_OUT.items()},
    # Harm of several points shows in a few seeds.
    **{
        f"{name}-risks": replace(
            task, seeds=6, arms=lambda _: _RISKED, grid={"dropout": [0.0, 0.5]}
        )
        for name, task in HELD_OUT.items()
        if name not in ("citeseer-appnp", "citeseer-gat")
    },
}
