"""Read the past weights from a checkpoint, with no optimizer."""

from typing import Any

from torch import nn

from retroopt._sources import lending
from retroopt._sources.weights import SavedWeights
from retroopt._wrappers import checkpoint


def load_past_weights(model: nn.Module, optimizer_state: dict[str, Any]) -> None:
    """Copy the past weights of a wrapper's saved ``state_dict()`` into ``model``.

    Load the model's own saved state first: a snapshot leaves out the frozen weights. Of nested
    wrappers, the outermost with a snapshot is read.

    Example:
        >>> import torch
        >>> from retroopt import DistillWrapper
        >>> model = nn.Linear(4, 3)
        >>> opt = DistillWrapper(torch.optim.SGD(model.parameters(), lr=0.1), model, weight=0)
        >>> model(torch.ones(4)).sum().backward()
        >>> opt.step()
        >>> average = opt.past_state_dict()
        >>> load_past_weights(model, opt.state_dict())
        >>> torch.equal(model.weight, average["weight"])
        True
    """
    weights = SavedWeights(model, averaged=False)
    with checkpoint.explained():
        state, entry = checkpoint.detach(optimizer_state)
        while entry is not None and "tensors" not in entry["past"]:
            state, entry = checkpoint.detach(state)
        if entry is None:
            raise ValueError("it holds no snapshot, as that of a plain optimizer or a memory")
        tensors = weights.read(entry["past"])
    lending.install(weights.layout, tensors)
