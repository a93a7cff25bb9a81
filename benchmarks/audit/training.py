"""The one recipe that every method's runs follow."""

import math
from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from retroopt._studies.data import Split

BATCH = 128
Watch = Callable[[Tensor, Tensor, Tensor], object]
"""Takes each batch's output, labels and indices."""


def network(inputs: Tensor, classes: int) -> nn.Module:
    if inputs.ndim == 2:
        return nn.Sequential(nn.Linear(inputs.shape[1], 192), nn.ReLU(), nn.Linear(192, classes))
    return nn.Sequential(
        *(nn.Conv2d(1, 16, 4, 4), nn.ReLU(), nn.Conv2d(16, 16, 3), nn.ReLU(), nn.Flatten()),
        *(nn.Linear(400, 128), nn.ReLU(), nn.Linear(128, classes)),
    ).to(memory_format=torch.channels_last)


def epochs_of(
    train: Split, classes: int, epochs: int, seed: int, watch: Watch | None = None
) -> Iterator[nn.Module]:
    """Train with Adam and cosine decay, and yield the model after each epoch."""
    torch.manual_seed(seed)
    model, size = network(train.inputs, classes), len(train.labels)
    optimizer = torch.optim.Adam(model.parameters(), 3e-3, fused=True)
    steps = epochs * math.ceil(size / BATCH)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    inputs = _centred(train.inputs)
    for _ in range(epochs):
        for index in torch.randperm(size).split(BATCH):
            output, labels = model(inputs.index_select(0, index)), train.labels[index]
            if watch:
                watch(output.detach(), labels, index)
            optimizer.zero_grad()
            F.cross_entropy(output, labels).backward()
            optimizer.step()
            schedule.step()
        yield model


def trained(
    train: Split, classes: int, epochs: int, seed: int, watch: Watch | None = None
) -> nn.Module:
    return list(epochs_of(train, classes, epochs, seed, watch))[-1]


@torch.no_grad()
def outputs(model: nn.Module, split: Split) -> Tensor:
    return torch.cat([model(batch) for batch in _centred(split.inputs).split(500)])


def error_percent(model: nn.Module, test: Split) -> float:
    return 100 * (outputs(model, test).argmax(1) != test.labels).double().mean().item()


def _centred(inputs: Tensor) -> Tensor:
    return inputs / 80 - 1 if inputs.dtype is torch.uint8 else inputs
