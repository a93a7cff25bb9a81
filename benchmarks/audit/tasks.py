"""The tasks: a data set, the errors in its labels, and the length of the run."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from retroopt._studies.data import Split

# The shares differ, so that no threshold can do well by assuming one.
_PLANTED = {
    "fashion-mnist": {"uniform": 0.2, "similar": 0.1},
    "cifar-10": {"uniform": 0.3, "similar": 0.15},
    "banking77": {"uniform": 0.05, "similar": 0.2},
}
EPOCHS = {"short": 5, "long": 40}


class Task(NamedTuple):
    data: str
    errors: str
    length: str

    @property
    def name(self) -> str:
        return "-".join(self)

    def labels(self, train: Split, published: Tensor, seed: int) -> Tensor:
        """The labels to train on. ``train`` holds the true ones."""
        if self.errors in ("clean", "crowd"):
            return train.labels if self.errors == "clean" else published
        return planted(train, self.errors, _PLANTED[self.data][self.errors], seed)


_ERRORS = dict.fromkeys(_PLANTED, ("uniform", "similar", "clean"))
TASKS = {
    task.name: task
    for data, kinds in ({"noisy-ag-news": ("crowd", "clean")} | _ERRORS).items()
    for task in (Task(data, errors, length) for errors in kinds for length in EPOCHS)
}

# Named before any run. No method's setting may be chosen on these.
HELD_OUT = {
    *(name for name, task in TASKS.items() if task.data == "cifar-10"),
    "fashion-mnist-uniform-short",
    "banking77-similar-long",
    "banking77-clean-long",
    "noisy-ag-news-crowd-long",
    "noisy-ag-news-clean-short",
}


def planted(train: Split, errors: str, share: float, seed: int) -> Tensor:
    """Move a share of the labels to any other class, or to the class with the nearest mean."""
    generator, true = torch.Generator().manual_seed(seed), train.labels
    classes = int(true.max()) + 1
    chosen = torch.randperm(len(true), generator=generator) < share * len(true)
    if errors == "uniform":
        wrong = (true + torch.randint(1, classes, true.shape, generator=generator)) % classes
    else:
        members = F.normalize(F.one_hot(true).float(), p=1, dim=0)
        means = members.T @ train.inputs.flatten(1).float()
        wrong = torch.cdist(means, means).fill_diagonal_(torch.inf).argmin(1)[true]
    return wrong.where(chosen, true)
