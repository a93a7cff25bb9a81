"""What can be known about a closure, and about how an optimizer will call it."""

import inspect
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch

from retroopt._checks import accepts


def built_in_name(optimizer: torch.optim.Optimizer) -> str | None:
    kind = type(optimizer)
    return kind.__name__ if kind.__module__.startswith("torch.optim.") else None


def evaluate_and_step(optimizer: torch.optim.Optimizer, closure: Callable[[], Any]) -> Any:
    """Step an optimizer of unknown habits.

    LBFGS calls its closure first. SAM needs gradients beforehand, and calls its closure after it
    has moved the weights. Many take none, or ignore it. So the gradients are there from the start,
    and the closure is run again only once they or the weights have changed.
    """

    def versions() -> list[object]:
        weights = (p for group in optimizer.param_groups for p in group["params"])
        return [(p._version, None if p.grad is None else p.grad._version) for p in weights]

    loss = closure()
    unused: list[list[object]] = [versions()]

    def reevaluate() -> Any:
        return loss if unused and unused.pop() == versions() else closure()

    # The class's step, because a scheduler's patch on the instance hides the signature.
    if accepts(type(optimizer).step, optimizer, closure):
        optimizer.step(reevaluate)
    else:
        optimizer.step()
    return loss


def calls_closure_once(optimizer: torch.optim.Optimizer) -> bool:
    """True where ``step(closure)`` is known to mean ``closure()`` and then ``step()``."""
    built_in = type(optimizer).step.__module__.startswith("torch.optim.")
    return built_in and not isinstance(optimizer, torch.optim.LBFGS)


def check_backward_closure(closure: Callable[..., object]) -> None:
    if not callable(closure) or not accepts(closure):
        raise TypeError(
            "Without target=, closure takes no argument and calls backward(). For the whole step "
            "write opt.step(lambda net: net(x), target=y, criterion=F.cross_entropy)."
        )


def refuse_under_grad_scaler() -> None:
    """``GradScaler`` refuses a closure by keyword, but lets a positional one through.

    It has unscaled the gradients by then, so the closure's would be applied at full scale. The call
    stack is the only sign of this that reaches an optimizer.
    """
    frame: FrameType | None = inspect.currentframe()
    for _ in range(8):
        if frame is None:
            return
        if frame.f_code is torch.amp.GradScaler._maybe_opt_step.__code__:
            raise RuntimeError(
                "A closure cannot go through GradScaler.step(). Add opt.loss(...) to the loss, "
                "then call scaler.scale(loss).backward() and scaler.step(opt)."
            )
        frame = frame.f_back
