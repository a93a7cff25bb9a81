"""Semi-supervised node classification (Table 5), as in torch-geometric's examples."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.data import graphs
from benchmarks.models.graph_networks import Arma, Gcn, Graph
from benchmarks.paper.arms import Schedule
from benchmarks.paper.workload import Reports, Workload, at_best_validation
from retroopt import Wrap

CLASSES = {"cora": 7, "citeseer": 6}
GCN_SETTINGS = Schedule(100, period=2, kappa=4)
ARMA_SETTINGS = Schedule(100, period=1, kappa=3)
WITHOUT_A_PAST = ("paper, control", "paper, present")


class Nodes(NamedTuple):
    graph: Graph
    labels: Tensor
    parts: dict[str, Tensor]
    """The indices of each part. "spare" has the labelled nodes that the usual split leaves out."""

    @classmethod
    def of(cls, data: graphs.Citations) -> Self:
        masks = {"train": data.train_mask, "validation": data.val_mask, "test": data.test_mask}
        # Citeseer is padded with a few nodes that have neither features nor a label.
        masks["spare"] = ~(data.train_mask | data.val_mask | data.test_mask) & data.x.any(1)
        return cls(Graph.of(data), data.y, {k: mask.nonzero()[:, 0] for k, mask in masks.items()})

    def to(self, device: str) -> Self:
        graph = Graph(*(part.to(device) for part in self.graph))  # type: ignore[arg-type]
        parts = {name: index.to(device) for name, index in self.parts.items()}
        return type(self)(graph, self.labels.to(device), parts)


def _train(
    network: Callable[..., nn.Module],
    nodes: Nodes,
    steps: int,
    seed: int,
    wrap: Wrap,
    device: str,
    label_smoothing: float = 0.0,
    lr: float = 0.01,
    weight_decay: float = 5e-4,
    **sizes: float,
) -> Reports:
    graph, labels, parts = nodes.to(device)
    train = parts.pop("train")
    model = network(graph.features.width, int(labels.max()) + 1, **sizes).to(device)
    adam = torch.optim.Adam(model.parameters(), lr, weight_decay=weight_decay, fused=True)
    opt, criterion = wrap(adam, model), partial(F.cross_entropy, label_smoothing=label_smoothing)

    def epochs() -> Reports:
        for _ in range(steps):
            model.train()
            opt.step(lambda net: net(graph)[train], target=labels[train], criterion=criterion)
            with torch.no_grad():
                right = 100.0 * (model.eval()(graph).argmax(1) == labels)
            yield {f"{k}_accuracy": round(right[i].mean().item(), 2) for k, i in parts.items()}

    *_, last = at_best_validation(epochs(), "accuracy", "max")
    yield last


def node_workload(
    name: str, network: Callable[..., nn.Module], settings: Schedule, seeds: int, **more: Any
) -> Workload:
    return Workload(
        lambda folder: Nodes.of(graphs.planetoid(name, folder)),
        lambda: Nodes.of(graphs.generated()),
        lambda _: settings,
        partial(_train, network),
        CLASSES[name],
        "test_accuracy",
        "max",
        seeds,
        **more,
    )


# Each first run has the seeds that power.seeds_for gives on its pilot.
WORKLOADS = {
    "cora-gcn": node_workload("cora", Gcn, GCN_SETTINGS, seeds=65, beside=WITHOUT_A_PAST),
    # Added when that run came out undecided. Its size too was fixed before it ran.
    "cora-gcn-again": node_workload(
        "cora", Gcn, GCN_SETTINGS, seeds=200, first_seed=30_000, beside=("paper, present",)
    ),
    "cora-arma": node_workload("cora", Arma, ARMA_SETTINGS, seeds=22),
    "citeseer-gcn": node_workload("citeseer", Gcn, GCN_SETTINGS, seeds=54, beside=WITHOUT_A_PAST),
    "citeseer-arma": node_workload("citeseer", Arma, ARMA_SETTINGS, seeds=94),
}
