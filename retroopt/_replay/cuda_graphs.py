"""Keep CUDA graphs out of the past. They read the live weights, and overwrite live results."""

import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import nn

from retroopt import _torch_internals as internals


@contextmanager
def bypassed(modules: Iterable[nn.Module]) -> Iterator[None]:
    """Modules that went through ``make_graphed_callables`` run as they are written."""
    patched = {module: vars(module)["forward"] for module in modules if "forward" in vars(module)}
    graphed = {m: forward for m, forward in patched.items() if internals.is_graphed(forward)}
    for module, forward in graphed.items():
        vars(module)["forward"] = internals.ungraphed(forward, module)
    try:
        yield
    finally:
        for module, forward in graphed.items():
            vars(module)["forward"] = forward


@contextmanager
def refused() -> Iterator[None]:
    """Any other graph, in this thread. A replay passes no hook of torch's, hence the patch."""
    replay, threads = torch.cuda.CUDAGraph.replay, {threading.get_ident()}

    def guarded(graph: torch.cuda.CUDAGraph) -> None:
        if threading.get_ident() in threads:
            raise ValueError(
                "closure replays a CUDA graph, which would use the present weights. Give modules, "
                "not functions, to torch.cuda.make_graphed_callables, or replay the graph outside "
                "the closure, or use memory=."
            )
        replay(graph)

    torch.cuda.CUDAGraph.replay = guarded  # type: ignore[method-assign,assignment]
    try:
        yield
    finally:
        threads.clear()  # Another thread's pass may still hold this guard, and put it back.
        torch.cuda.CUDAGraph.replay = replay  # type: ignore[method-assign]
