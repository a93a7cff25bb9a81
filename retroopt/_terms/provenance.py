"""What autograd's record says of an output: one of the right shape may still be the wrong thing."""

from typing import Any

from torch import Tensor, nn

from retroopt import _torch_internals as internals

_KEEP_ORDER = {"View", "UnsafeView", "ReshapeAlias", "Squeeze", "Unsqueeze", "Clone", "ToCopy"}
_KEEP_ORDER |= {"Alias", "Select", "Slice"}
REARRANGE = _KEEP_ORDER | {"Permute", "Transpose", "T"}
_KEEP_VALUES = _KEEP_ORDER | {"Index", "Split", "SplitWithSizes"}
_KEEP_RANGE = _KEEP_VALUES | REARRANGE | {"Clamp"}


def name_of(node: Any) -> str:
    return str(node.name().partition("Backward")[0])


def refuse_probabilities(output: Tensor) -> None:
    if (name := _producer(output.grad_fn, _KEEP_RANGE)[0]) == "Sigmoid":
        remedy = "Pass the logits, or give step() or loss() criterion=nn.BCELoss()"
    elif name == "Softmax":
        remedy = "Pass the logits, or output.log()"
    else:
        return
    raise ValueError(
        f"output has been through a {name.lower()}, and the term would apply another. {remedy}."
    )


def refuse_classes_last(output: Tensor, target: Tensor | None) -> None:
    """For a softmax over three or more dimensions, whose target may fit either reading."""
    square = output.shape[1] == output.shape[-1]
    if output.stride(1) == 1 or not (square or target is None or target.shape == output.shape):
        return
    name, node = _producer(output.grad_fn, _KEEP_VALUES)
    if name in ("Addmm", "Mm") and internals.result_shape(node)[-1] == output.shape[-1]:
        raise ValueError(
            f"output has shape {tuple(output.shape)}, and its classes may come last, where the "
            "term takes dimension 1. Flatten it to (positions, classes): output.flatten(0, -2), or "
            "output.movedim(1, -1).flatten(0, -2) if they are in dimension 1."
        )


def last_layer(output: Tensor) -> tuple[Tensor, int] | None:
    """The first parameter of the layer that made ``output``, and the column where it starts."""
    name, node = _producer(output.grad_fn, _KEEP_VALUES)
    if name not in ("Addmm", "Mm", "Convolution"):
        return None
    operands = (_producer(edge[0], {"ToCopy", "T"})[1] for edge in node.next_functions)
    leaves = (getattr(operand, "variable", None) for operand in operands)
    weight = next((leaf for leaf in leaves if isinstance(leaf, nn.Parameter)), None)
    if weight is None:
        return None
    columns = 1 if name == "Convolution" else max(internals.result_shape(node)[-1], 1)
    return weight, int(output.storage_offset()) % columns


def _producer(node: Any, skipped: set[str]) -> tuple[str, Any]:
    """The last operation up to ``node``, other than the ``skipped``."""
    while node is not None:
        if (name := name_of(node)) not in skipped:
            return name, node
        node = node.next_functions[0][0]
    return "", None
