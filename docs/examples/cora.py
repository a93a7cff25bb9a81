"""Measure the retrospective loss's gain for a GCN on Cora, in a few minutes on two cores.

In a clone, with the benchmarks extra:

    python -m docs.examples.cora [--data-dir data] [--seeds 200]

The gain is about a quarter of the spread between seeds, so it takes this many to show.
"""

import argparse
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F

from benchmarks.data.graphs import planetoid
from benchmarks.models.graph_networks import Gcn, Graph
from retroopt import RetroWrapper, compare

# The paper's settings. A weight of 1/7 averages its L1 norm over Cora's seven classes.
PAPER = partial(RetroWrapper, kappa=4, period=2, weight=1 / 7)


def train(cora, seed, wrap):
    graph, known = Graph.of(cora), cora.train_mask
    model = Gcn(cora.num_features, classes=7, dropout=0.5)  # Without dropout, this period harms.
    opt = wrap(torch.optim.Adam(model.parameters(), 0.01, weight_decay=5e-4, fused=True), model)
    for _ in range(100):
        model.train()
        opt.step(lambda net: net(graph)[known], target=cora.y[known], criterion=F.cross_entropy)
        with torch.no_grad():
            right = 100.0 * (model.eval()(graph).argmax(1) == cora.y)
        yield {"validation": right[cora.val_mask].mean(), "test": right[cora.test_mask].mean()}


def measure(cora, seeds, **options):
    arms = {"retrospective": PAPER}
    return compare(
        partial(train, cora),
        metric="test",
        goal="max",
        validation="validation",
        arms=arms,
        seeds=seeds,
        directory=None,
        **options,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data-dir", type=Path, default=Path("data"), help="filled if empty")
    parser.add_argument("--seeds", type=int, default=200)
    parser.add_argument("--jobs", type=int, default=2)
    options = parser.parse_args()
    seeds = range(30_000, 30_000 + options.seeds)  # Those of cora-gcn-again in docs/results.md.
    print(measure(planetoid("cora", options.data_dir), seeds, n_jobs=options.jobs))
