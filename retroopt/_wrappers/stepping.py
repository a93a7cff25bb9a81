"""What can be known about a call of ``step``, and about how an optimizer will treat a closure."""

import inspect
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch.optim import Optimizer

from retroopt import _torch_internals as internals
from retroopt._checks import accepts
from retroopt._replay import sharding


def calls_once(optimizer: Optimizer, closure: Callable[[], Any] | None) -> bool:
    """True where ``step(closure)`` is known to mean ``closure()`` and then ``step()``."""
    built_in = type(optimizer).step.__module__.startswith("torch.optim.")
    return closure is None or (built_in and not isinstance(optimizer, torch.optim.LBFGS))


def step_any(optimizer: Optimizer, evaluate: Callable[[], Any], given: bool, whole: bool) -> Any:
    """Step an optimizer of unknown habits, with a closure if one was ``given``.

    LBFGS calls its closure first. SAM needs gradients beforehand, and calls its closure after it
    has moved the weights. Many take none, or ignore it. So in the ``whole`` step the gradients are
    there from the start, and the closure is run again only once they or the weights have changed.
    """

    def versions() -> list[object]:
        weights = (p for group in optimizer.param_groups for p in group["params"])
        return [t if t is None else internals.version(t) for p in weights for t in (p, p.grad)]

    if given and not whole:
        return optimizer.step(evaluate)
    loss = evaluate()
    # The class's step, because a scheduler's patch on the instance hides the signature.
    if given and accepts(type(optimizer).step, optimizer, evaluate):
        unused = [versions()]
        optimizer.step(lambda: loss if unused and unused.pop() == versions() else evaluate())
    else:
        optimizer.step()
    return loss


def check_scalar(task_loss: torch.Tensor, options: dict[str, Any]) -> None:
    if task_loss.numel() != 1 or options.get("reduction") == "none":
        raise ValueError(
            "reduction='none' leaves step() no scalar: criterion and the term must each give one "
            "number. Use a mean or a sum, or opt.loss() in a loop of your own."
        )


def is_dry_run(optimizer: Optimizer) -> bool:
    """torch.distributed.checkpoint steps at learning rate 0 to make an optimizer's state."""
    if any(group.get("lr") != 0 for group in optimizer.param_groups):
        return False
    return not sharding.has_gradient(optimizer)


def check_backward_closure(closure: Callable[..., object]) -> None:
    if not callable(closure) or not accepts(closure):
        raise TypeError(
            "Without target=, closure takes no argument and calls backward(). For the whole step "
            "write opt.step(lambda net: net(x), target=y, criterion=F.cross_entropy)."
        )


def refuse_capture() -> None:
    if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
        raise RuntimeError(
            "A wrapper cannot be captured in a CUDA graph: on replay its clock and its past would "
            "stand still. Capture the model alone, as torch.cuda.make_graphed_callables does."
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
        if frame.f_code is internals.SCALER_STEP:
            raise RuntimeError(
                "A closure cannot go through GradScaler.step(). Add opt.loss(...) to the loss, "
                "then call scaler.scale(loss).backward() and scaler.step(opt)."
            )
        frame = frame.f_back
