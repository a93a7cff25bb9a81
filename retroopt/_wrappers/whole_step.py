"""``step(closure, target=, criterion=)``: the own-loop form, written out for the user."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from retroopt import _checks
from retroopt._past.sandbox import ForwardClosure
from retroopt._past.source import Request

if TYPE_CHECKING:
    from retroopt._wrappers.core import PastWrapper

Criterion = Callable[[Tensor, Tensor], Tensor]


def whole_step(
    outer: "PastWrapper",
    closure: ForwardClosure | None,
    target: Tensor,
    criterion: Criterion | None,
    index: Any,
    options: dict[str, Any],
) -> Tensor:
    """Lines 3 to 10 of Algorithm 1, with the terms of all directly nested wrappers."""
    first = not outer._progress.inputs_checked
    if first or not callable(closure):
        _checks.forward_closure(closure)
    assert closure is not None
    if not callable(criterion):
        raise TypeError(
            f"criterion must be the task loss, such as F.cross_entropy, got {criterion!r}."
        )
    if options.get("reduction") == "none":
        raise ValueError("reduction='none' leaves step() no scalar. Use opt.loss() instead.")
    if (ignored := _ignore_index(criterion)) is not None:
        options = {"ignore_index": ignored} | options
    wrappers = outer._nest()
    # The indices are for the wrappers with a memory. If none has one, they all object.
    indexed = [wrapper for wrapper in wrappers if wrapper.memory is not None] or wrappers
    task_losses = []

    def differentiate() -> Tensor:
        output = closure(outer._model)
        calls = [
            w._read(Request(output, closure, index if w in indexed else None), target, options)
            for w in wrappers
        ]
        total = task_loss = criterion(output, target)
        if task_loss.numel() != 1:
            raise ValueError(
                f"criterion must return one number, got shape {tuple(task_loss.shape)}. Use its "
                "reduction='mean'."
            )
        for wrapper, (request, task) in zip(wrappers, calls, strict=True):
            term = wrapper._term(request, task)
            wrapper._progress.last_term = None if term is None else term.detach()
            wrapper._note(request, None)
            if term is not None:
                total = total + term
        outer.zero_grad()
        total.backward()
        task_losses.append(task_loss.detach())
        return total

    for wrapper in wrappers:
        wrapper._source.abandon()
    if first:
        with _buffers_restored_on_error(outer._model):
            outer._advance(differentiate, whole=True)
    else:
        outer._advance(differentiate, whole=True)
    return task_losses[0]


def _ignore_index(criterion: Criterion) -> int | None:
    """That of a loss module, or of a ``functools.partial``."""
    keywords = getattr(criterion, "keywords", None)
    return keywords.get("ignore_index") if keywords else getattr(criterion, "ignore_index", None)


@contextmanager
def _buffers_restored_on_error(model: nn.Module) -> Iterator[None]:
    """Shapes can only be checked after a forward pass, which has moved BatchNorm's statistics."""
    saved = [(buffer, buffer.clone()) for buffer in model.buffers() if not is_lazy(buffer)]
    try:
        yield
    except Exception:
        for buffer, value in saved:
            buffer.data.copy_(value)
        raise
