"""What the trainer changes in a checkpoint. A wrapper's state is in the optimizer's file."""

from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from retroopt._signatures import signature
from retroopt._trainer.patching import replaced

FILE_NAME = "retroopt.pt"
FORMAT_VERSION = 1


class SavedState(NamedTuple):
    audit: dict[str, Any] | None
    live_weights: dict[str, Tensor]
    """What training goes on from, where the checkpoint's model holds averaged weights."""


def under_own_names(model: nn.Module) -> AbstractContextManager[None]:
    """Transformers saves ViT and others under older names, which its Trainer cannot load.

    A resume, or loading the best model, would leave those layers as they were.
    """
    save = getattr(model, "save_pretrained", None)
    if save is None or "save_original_format" not in signature(save).parameters:
        return nullcontext()
    return replaced(model, save_pretrained=partial(save, save_original_format=False))


def write(folder: str, state: SavedState) -> None:
    if state.audit is not None or state.live_weights:
        torch.save({"format": FORMAT_VERSION, **state._asdict()}, Path(folder, FILE_NAME))


def read(folder: str) -> SavedState:
    if not (path := Path(folder, FILE_NAME)).exists():
        return SavedState(None, {})
    saved = torch.load(path, map_location="cpu", weights_only=True)
    if saved["format"] != FORMAT_VERSION:
        raise ValueError(
            f"{path} has format {saved['format']!r} and this release reads format "
            f"{FORMAT_VERSION}. Upgrade retroopt."
        )
    return SavedState(saved["audit"], saved["live_weights"])
