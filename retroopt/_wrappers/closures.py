"""What can be known about a closure, and about how an optimizer will call it."""

import inspect
from collections.abc import Callable
from types import FrameType

import torch

from retroopt._past.snapshot import accepts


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
