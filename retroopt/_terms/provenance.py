"""Refuse outputs that have the right shape and are not what a term takes them for."""

from typing import Any

from torch import Tensor

from retroopt import _torch_internals as internals

_KEEP_VALUES = {"View", "UnsafeView", "ReshapeAlias", "Squeeze", "Unsqueeze", "Clone", "ToCopy"}
_KEEP_VALUES |= {"Alias", "Select", "Slice", "Index", "Split", "SplitWithSizes"}


def refuse_probabilities(output: Tensor) -> None:
    if (name := _producer(output, _KEEP_VALUES | {"Permute", "Transpose"})[0]) == "Sigmoid":
        remedy = "Pass the logits, or give the wrapper criterion=nn.BCELoss()"
    elif name == "Softmax":
        remedy = "Pass the logits, or output.log()"
    else:
        return
    raise ValueError(
        f"output has been through a {name.lower()}, and the term would apply another. {remedy}."
    )


def refuse_classes_last(output: Tensor, target: Tensor | None, *, first: bool) -> None:
    """For a softmax over three or more dimensions, whose target may fit either reading."""
    square = output.shape[1] == output.shape[-1]
    if output.stride(1) == 1 or not (square or target is None or target.shape == output.shape):
        return
    name, node = _producer(output, _KEEP_VALUES)
    from_linear = name in ("Addmm", "Mm") and internals.result_shape(node)[-1] == output.shape[-1]
    if from_linear or (first and square and not name.startswith(("Convolution", "Upsample"))):
        raise ValueError(
            f"output has shape {tuple(output.shape)}, and its classes may come last, where the "
            "term takes dimension 1. Flatten it to (positions, classes): output.flatten(0, -2), or "
            "output.movedim(1, -1).flatten(0, -2) if they are in dimension 1."
        )


def _producer(output: Tensor, skipped: set[str]) -> tuple[str, Any]:
    """The last operation, other than the ``skipped``, that autograd has recorded."""
    node: Any = output.grad_fn
    while node is not None:
        if (name := node.name().partition("Backward")[0]) not in skipped:
            return name, node
        node = node.next_functions[0][0]
    return "", None
