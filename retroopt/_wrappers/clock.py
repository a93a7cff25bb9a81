"""Count the real steps of an optimizer: those that reach the innermost one and update weights."""

import itertools
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from retroopt import _checks
from retroopt._settings import Configurable, Setting
from retroopt._torch_internals import OPTIMIZER_HOOKS, version

_STEPPING: list["Clock"] = []
_SERIAL = itertools.count()
_SPENT = WeakIdKeyDictionary()  # A gradient of each whole step, with its version.


class Clock(Configurable):
    warmup = Setting(_checks.count)

    def __init__(self, warmup: int) -> None:
        super().__init__(warmup=warmup)
        self.steps = 0
        self.asked_for: int | None = None
        """The step for which the term was last asked. None before the first batch."""
        self.evaluations = 0
        """How often an optimizer has run its closure in this step."""
        self.serial = -1
        self.reached = False
        """Whether the latest ``step()`` has reached the weights."""

    @property
    def term_is_waiting(self) -> bool:
        return self.asked_for == self.steps + 1

    def restart_at(self, steps: int) -> None:
        self.steps, self.asked_for = steps, self.asked_for and 0

    def watch(self, optimizer: Optimizer) -> None:
        """Listen for steps while this clock lives. ``optimizer`` does not keep it alive."""
        self.serial = next(_SERIAL)
        hook = optimizer.register_step_pre_hook(partial(_on_step, weakref.ref(self)))
        weakref.finalize(self, hook.remove)

    @contextmanager
    def stepping(self, on_error: Callable[[], object]) -> Iterator[None]:
        self.reached = False
        _STEPPING.append(self)
        try:
            yield
        except BaseException:
            on_error()
            raise
        finally:
            _STEPPING.remove(self)
            self.evaluations = 0


def evaluates_again() -> bool:
    """Whether an optimizer has run its closure already in this step, under any nested wrapper."""
    return any(clock.evaluations for clock in _STEPPING)


def layers(optimizer: Optimizer) -> list[Optimizer]:
    """``optimizer`` and those inside it, as Fabric, Opacus, SAM and Lookahead hold one."""
    held = {id(x): x for x in vars(optimizer).values() if isinstance(x, Optimizer)}
    inner = [x for x in held.values() if x is not optimizer and _ids(x) == _ids(optimizer)]
    # It may hold several layers of one chain, as our wrappers do.
    chain = max(map(layers, inner), key=len, default=[])
    return [optimizer, *chain] if set(map(id, inner)) <= set(map(id, chain)) else [optimizer]


def innermost(optimizer: Optimizer) -> Optimizer | None:
    """The last layer that has hooks. One that never called ``Optimizer.__init__`` has none."""
    hooked = (x for x in reversed(layers(optimizer)) if OPTIMIZER_HOOKS["step", "pre"] in vars(x))
    return next(hooked, None)


def mark_as_spent(optimizer: Optimizer) -> None:
    """So that a leftover ``step()`` of the inner optimizer cannot apply the gradients again."""
    if (gradient := _a_gradient(optimizer)) is not None:
        _SPENT[gradient] = version(gradient)


def _is_spent(optimizer: Optimizer) -> bool:
    gradient = _a_gradient(optimizer)
    return gradient is not None and _SPENT.get(gradient) == version(gradient)


def _a_gradient(optimizer: Optimizer) -> Tensor | None:
    gradients = (p.grad for group in optimizer.param_groups for p in group["params"])
    return next((gradient for gradient in gradients if gradient is not None), None)


def _ids(optimizer: Optimizer) -> set[int]:
    return {id(p) for group in optimizer.param_groups for p in group["params"]}


def _on_step(reference: "weakref.ref[Clock]", optimizer: Optimizer, *_: Any) -> None:
    if (clock := reference()) is None:
        return
    if clock in _STEPPING:
        # A fused optimizer is told of an overflow, and skips the update inside its kernel.
        clock.reached = not getattr(optimizer, "found_inf", False)
    elif any(other.serial > clock.serial for other in _STEPPING):
        return  # A newer wrapper has taken over.
    elif clock.term_is_waiting or (
        not _STEPPING and (clock.asked_for is None or _is_spent(optimizer))
    ):
        raise RuntimeError(
            f"This {type(optimizer).__name__} was stepped behind the back of its wrapper, whose "
            "past would never move. Once it is wrapped, use the wrapper everywhere: "
            "optimizer = RetroWrapper(optimizer, model). For plain steps at first, pass warmup=."
        )
