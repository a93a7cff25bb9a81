"""Keep CUDA graphs out of the past pass. They read the live weights, and overwrite live results."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, wraps

import torch

_thread = threading.local()


@contextmanager
def refused() -> Iterator[None]:
    """In this thread, ``CUDAGraph.replay`` raises."""
    if torch.cuda.is_initialized():
        _guard(torch.cuda.CUDAGraph)
    before, _thread.refuses = getattr(_thread, "refuses", False), True
    try:
        yield
    finally:
        _thread.refuses = before


@cache
def _guard(kind: type[torch.cuda.CUDAGraph]) -> None:
    """A replay passes no hook of torch's, so the method itself is wrapped, once."""
    replay = kind.replay

    @wraps(replay)
    def guarded(self: torch.cuda.CUDAGraph) -> None:
        if getattr(_thread, "refuses", False):
            raise ValueError(
                "closure replays a CUDA graph, which would use the present weights. Call "
                "torch.cuda.make_graphed_callables on the model or its modules, after any other "
                "change to their forward. Or replay the graph outside the closure, or use memory=."
            )
        replay(self)

    kind.replay = guarded  # type: ignore[method-assign]
