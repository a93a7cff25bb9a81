"""The past pass under ``torch.compile``.

The past weights are inputs of the compiled graph, not constants, so a new snapshot or a loaded
checkpoint compiles nothing.
"""

import inspect
import itertools
import warnings
from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn

from retroopt import _torch_internals as internals
from retroopt._replay.replay import ForwardClosure

FEWEST_OPERATORS = 10
"""A shorter pass has too little to fuse to pay for entering compiled code. A recurrent layer, which
torch leaves uncompiled, is one operator."""

_serial = itertools.count()


def compiled_call() -> Callable[[ForwardClosure, nn.Module], Any]:
    """``closure(net)``, compiled. Where compiling fails, it warns once and runs as written."""
    # torch caches, and limits recompiling, by code object. Each wrapper gets its own.
    code = _call.__code__.replace(co_name=f"past_pass_{next(_serial)}")
    return torch.compile(FunctionType(code, globals()), backend=_backend)


def _call(closure: ForwardClosure, net: nn.Module) -> Any:
    return closure(net)


def _backend(graph: fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
    # The fused graph is channels-last, which a model's own `.view` may refuse.
    for candidate in filter(None, (_with_fused_convolutions(graph), graph)):
        try:
            return internals.inductor(candidate, inputs)
        except Exception as error:
            if internals.restarts_compiling(error):
                raise
            failure = str(error)
    warnings.warn(f"compile=True failed, so the past pass runs uncompiled: {failure}", stacklevel=1)
    return graph.forward


def _with_fused_convolutions(original: fx.GraphModule) -> fx.GraphModule | None:
    graph = fx.Graph()
    graph.output(graph.graph_copy(original.graph, {}))
    convolutions = [n for n in graph.nodes if n.target is torch.conv2d and _suits_onednn(n)]
    if not convolutions:
        return None
    for node in convolutions:
        _rewrite_convolution(graph, node)
    output = graph.output_node()
    for node in output.all_input_nodes:  # What leaves the graph keeps its usual layout.
        value = node.meta.get("example_value")
        if isinstance(value, Tensor) and value.is_contiguous():
            with graph.inserting_before(output):
                output.replace_input_with(node, graph.call_method("contiguous", (node,)))
    return fx.GraphModule(original, graph)


def _suits_onednn(node: fx.Node) -> bool:
    if len(node.args) != 7 or isinstance(node.args[4], str) or not torch.backends.mkldnn.enabled:
        return False
    tensors: list[Any] = [n.meta.get("example_value") for n in (node, *node.all_input_nodes)]
    return (
        torch.backends.mkldnn.is_available()
        and all(isinstance(t, Tensor) and t.is_cpu and t.dtype is torch.float32 for t in tensors)
        and all(isinstance(sizes, tuple) and len(sizes) == 2 for sizes in node.args[3:6])
        # With one channel or one pixel, Inductor and oneDNN disagree about the layout.
        and all(t.ndim == 4 and t.shape[1] > 1 and t.shape[2] > 1 for t in tensors[:2])
    )


def _rewrite_convolution(graph: fx.Graph, node: fx.Node) -> None:
    """Fold a BatchNorm into the convolution before it, and use oneDNN's fusable kernel.

    Inductor then merges the activation and the residual sum into that kernel. By itself it does
    all this only for weights that never change.
    """
    last, statistics = node, None
    if len(node.users) == 1 and (user := next(iter(node.users))).target is F.batch_norm:
        bound = inspect.signature(F.batch_norm).bind(*user.args, **user.kwargs)
        bound.apply_defaults()
        norm = bound.arguments
        if norm["input"] is node and norm["training"] is False and _nothing_written(node, user):
            names = ("running_mean", "running_var", "eps", "weight", "bias")
            last, statistics = user, tuple(norm[name] for name in names)
    with graph.inserting_before(last):
        replacement = graph.call_function(_convolution, (*node.args, statistics))
    replacement.meta = dict(last.meta)
    last.replace_all_uses_with(replacement)
    graph.erase_node(last)
    if last is not node:
        graph.erase_node(node)


def _nothing_written(first: fx.Node, last: fx.Node) -> bool:
    """The convolution moves down to the BatchNorm, so its input must not change on the way."""
    while (first := first.next) is not last:
        if first.op not in ("placeholder", "get_attr"):
            return False
    return True


def _convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: tuple[int, int],
    padding: tuple[int, int],
    dilation: tuple[int, int],
    groups: int,
    statistics: tuple[Tensor, Tensor, float, Tensor | None, Tensor | None] | None,
) -> Tensor:
    if statistics is not None:
        mean, variance, epsilon, gain, shift = statistics
        scale = (variance + epsilon).rsqrt() * (1 if gain is None else gain)
        weight = weight * scale[:, None, None, None]
        bias = ((0 if bias is None else bias) - mean) * scale + (0 if shift is None else shift)
    x, weight = (t.contiguous(memory_format=torch.channels_last) for t in (x, weight))
    return internals.fusable_convolution(x, weight, bias, padding, stride, dilation, groups)
