"""Lightning Fabric: wrap first. The optimizer from setup() has the wrapper's methods."""

import torch
import torch.nn.functional as F
from lightning.fabric import Fabric
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from retroopt import DistillWrapper, WithIndex


def train_epoch(fabric, model, optimizer, loader, accumulate=2):
    for number, (index, (x, y)) in enumerate(loader, 1):
        steps = number % accumulate == 0 or number == len(loader)
        with fabric.no_backward_sync(model, enabled=not steps):
            out = model(x)
            term = optimizer.loss(out, y, lambda net: net(x), index=index, ignore_index=-100)
            fabric.backward((F.cross_entropy(out, y) + term) / accumulate)
        if steps:
            optimizer.step()
            optimizer.zero_grad()


def export_average(fabric, model, optimizer, path):
    with optimizer.past_weights():
        fabric.save(path, {"model": model})


if __name__ == "__main__":
    fabric = Fabric()
    fabric.launch()
    x, model = torch.randn(512, 4), nn.Linear(4, 4)
    loader = DataLoader(WithIndex(TensorDataset(x, x.argmax(1))), batch_size=16, shuffle=True)
    wrapper = DistillWrapper(torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.5), model)
    model, optimizer = fabric.setup(model, wrapper)
    loader = fabric.setup_dataloaders(loader)
    for _ in range(6):
        train_epoch(fabric, model, optimizer, loader)
    export_average(fabric, model, optimizer, "averaged.pt")
    x = fabric.to_device(x)
    with optimizer.past_weights(), torch.no_grad():
        fabric.print(f"accuracy: {(model(x).argmax(1) == x.argmax(1)).float().mean():.2f}")
