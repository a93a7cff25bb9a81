"""Semi-supervised node classification (Table 5), as in torch-geometric's examples."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch_geometric.data import Data
from torch_geometric.nn import GCN, ARMAConv

from benchmarks.data import graphs
from benchmarks.paper.workload import Reports, Schedule, Workload, at_best_validation
from retroopt._compare.arms import Wrap


@dataclass(frozen=True)
class _SparseFeatures:
    """The part of a tensor's interface that ``ARMAConv`` uses on its input.

    Almost all features are zero, and dropout on the dense matrix takes nine tenths of an epoch.
    """

    matrix: Tensor

    @property
    def dtype(self) -> torch.dtype:
        return self.matrix.dtype

    def size(self, dim: int) -> int:
        return self.matrix.size(dim)

    def unsqueeze(self, dim: int) -> "_SparseFeatures":
        return self

    def __matmul__(self, stacks: Tensor) -> Tensor:
        product = self.matrix @ stacks.transpose(0, 1).flatten(1)
        return product.view(len(product), len(stacks), -1).transpose(0, 1)

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Tensor], types: Any, args: Any, kwargs: Any
    ) -> Any:
        if function is not F.dropout:
            return NotImplemented
        matrix = args[0].matrix.clone()
        matrix.values().copy_(F.dropout(matrix.values(), **kwargs))
        return cls(matrix)


class _Arma(nn.Module):
    def __init__(self, features: int, classes: int) -> None:
        super().__init__()
        layer = partial(ARMAConv, num_stacks=3, num_layers=2, shared_weights=True, dropout=0.25)
        self.first, self.second = layer(features, 16), layer(16, classes, act=None)

    def forward(self, x: Tensor, edges: Tensor) -> Tensor:
        hidden = self.first(F.dropout(x, training=self.training), edges).relu()
        logits: Tensor = self.second(F.dropout(hidden, training=self.training), edges)
        return logits


def _train(
    network: str,
    graph: Data,
    steps: int,
    seed: int,
    wrap: Wrap,
    device: str,
    label_smoothing: float = 0.0,
) -> Reports:
    graph = graph.clone().to(device)
    x, edges, classes = graph.x, graph.edge_index, int(graph.y.max()) + 1
    if network == "gcn":
        model, x = GCN(x.shape[1], 16, 2, classes, dropout=0.5, cached=True), x.to_sparse()
    else:
        model, x = _Arma(x.shape[1], classes), _SparseFeatures(x.to_sparse_csr())
    opt = wrap(torch.optim.Adam(model.to(device).parameters(), 0.01, weight_decay=5e-4), model)
    criterion = partial(F.cross_entropy, label_smoothing=label_smoothing)

    def epochs() -> Reports:
        for _ in range(steps):
            model.train()
            target = graph.y[graph.train_mask]
            opt.step(
                lambda net: net(x, edges)[graph.train_mask], target=target, criterion=criterion
            )
            with torch.no_grad():
                right = 100.0 * (model.eval()(x, edges).argmax(1) == graph.y)
            masks = {"validation_accuracy": graph.val_mask, "test_accuracy": graph.test_mask}
            yield {name: round(right[mask].mean().item(), 2) for name, mask in masks.items()}

    for step, report in enumerate(at_best_validation(epochs(), "accuracy", "max"), 1):
        if step % 10 == 0 or step == steps:
            yield report


WORKLOADS = {
    f"{name}-{network}": Workload(
        partial(graphs.planetoid, name),
        graphs.generated,
        lambda _, schedule=schedule: schedule,  # type: ignore[misc]
        partial(_train, network),
        classes,
        "test_accuracy",
        "max",
        seeds=20,
    )
    for name, classes in (("cora", 7), ("citeseer", 6))
    for network, schedule in (
        ("gcn", Schedule(100, period=2, kappa=4)),
        ("arma", Schedule(100, period=1, kappa=3)),
    )
}
