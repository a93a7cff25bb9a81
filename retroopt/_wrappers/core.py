"""The clock and the two ways to train, shared by both wrappers."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from retroopt import _checks
from retroopt._eager import never_compiled
from retroopt._past import sharding
from retroopt._past.memory import Memory
from retroopt._past.sandbox import ForwardClosure
from retroopt._past.snapshot import Snapshot
from retroopt._past.source import Request, Source
from retroopt._terms.evaluate import Term, evaluate, working_dtype
from retroopt._terms.task import Activation, Task, positions, read_task
from retroopt._wrappers import checkpoint, closures
from retroopt._wrappers.proxy import OptimizerProxy, with_step_hooks
from retroopt._wrappers.settings import Setting, checked, no_effect
from retroopt._wrappers.whole_step import whole_step

PastMode = Literal["eval", "train"]

_OPTIONS = frozenset({"activation", "reduction", "ignore_index"})


@dataclass(slots=True)
class _Progress:
    """All that changes in training. Lightning's proxy shares this, but not attribute writes."""

    steps: int = 0
    last_term: Tensor | None = None
    inputs_checked: bool = False
    asked_ever: bool = False
    asked_since_step: bool = False
    seen_inactive: bool = False
    repeating: bool = False  # Inside a closure's second or later evaluation for one step.


class PastWrapper(OptimizerProxy):
    """An optimizer that adds to the loss a term comparing the model with its past."""

    weight = Setting[float](adjustable=True)
    warmup = Setting[int]()
    activation = Setting[Activation | None]()
    memory = Setting[int | None]()
    past_mode = Setting[PastMode]()

    _method: str
    """The name of the term, in checkpoints."""
    _needs_target: bool

    def __init__(
        self,
        optimizer: Optimizer,
        model: nn.Module,
        settings: dict[str, Any],
        *,
        compile: bool,
        memory_device: torch.device | str | None,
        process_group: "dist.ProcessGroup | None",
    ) -> None:
        super().__init__(optimizer)
        _check_pair(optimizer, model)
        _checks.one_of("compile", compile, (False, True))
        self._model = model
        self._settings = checked(settings)
        self._progress = _Progress()
        self._source: Source
        if self.memory is None:
            for name, value in (("memory_device", memory_device), ("process_group", process_group)):
                if value is not None:
                    raise no_effect(name, value, with_memory=False)
            self._source = Snapshot(model, optimizer, self._settings, compile=compile)
        else:
            if compile:
                raise no_effect("compile", compile, with_memory=True)
            if self.past_mode != "eval":
                raise no_effect("past_mode", self.past_mode, with_memory=True)
            device = None if memory_device is None else torch.empty(0, device=memory_device).device
            self._source = Memory(self.memory, optimizer, self._settings, device, process_group)

    @property
    def steps(self) -> int:
        """The number of real optimizer steps so far."""
        return self._progress.steps

    @property
    def active(self) -> bool:
        """Whether the term is on at the coming step."""
        active = self._is_active()
        # `if opt.active:` around the term is a fair reason not to have asked for it yet.
        self._progress.seen_inactive |= not active
        return active

    @property
    def last_term(self) -> Tensor:
        """The latest weighted term, detached and on its device. It is zero while not active."""
        term = self._progress.last_term
        return torch.zeros(()) if term is None else term

    @never_compiled
    def loss(
        self,
        output: Tensor,
        target: Tensor | None,
        closure: ForwardClosure | None = None,
        *,
        index: Any = None,
        **options: Any,
    ) -> Tensor:
        """The weighted term, to add to the task loss. It is zero while the wrapper is not active.

        Args:
            output: The live model's raw output.
            target: As for the plain function of the term.
            closure: Takes the model and returns the same output. Needed for a snapshot.
            index: Each sample's position in the data set. Needed for a memory.
            **options: ``activation``, ``reduction`` and ``ignore_index`` of the plain function.
        """
        request, task = self._read(Request(output, closure, index), target, options)
        term = self._term(request, task)
        # A copy, because the caller may add to the term in place.
        self._progress.last_term = None if term is None else term.detach().clone()
        if term is None:
            term = _zero(output, task)
        self._note(request, term)
        return term

    @never_compiled
    def past(self, closure: ForwardClosure) -> Any:
        """The past model's output, of any structure, without gradient."""
        snapshot, progress = self._snapshot("past()"), self._progress
        if not progress.asked_ever:
            _checks.forward_closure(closure)
        snapshot.note(None, None, progress.steps + 1)
        result = snapshot.run(closure, progress.steps + 1)
        progress.asked_ever = progress.asked_since_step = True
        return result

    def snapshot(self) -> None:
        """Make the model as it stands now the past."""
        self._snapshot("snapshot()").take()

    @with_step_hooks
    @never_compiled
    def step(
        self,
        closure: Callable[..., Any] | None = None,
        *,
        target: Tensor | None = None,
        criterion: Callable[[Tensor, Tensor], Tensor] | None = None,
        index: Any = None,
        **options: Any,
    ) -> Any:
        """Update the weights and advance the clock.

        With ``target``, this is the whole step: ``closure`` takes the model and returns its output,
        and the gradient is that of ``criterion(output, target)`` plus the term. It returns the task
        loss. ``index`` and ``options`` are those of :meth:`loss`.

        Without ``target``, it is PyTorch's own ``step``: the term must already be in the loss.
        """
        if closure is not None:
            closures.refuse_under_grad_scaler()
        if target is not None:
            return whole_step(self, closure, target, criterion, index, options)
        if criterion is not None or index is not None or options:
            raise TypeError(
                "target is missing: step() takes criterion=, index= and the term's options only "
                "together with target=."
            )
        if closure is None and self._is_dry_run():
            return self.base.step()
        if closure is not None and not self._progress.asked_ever:
            closures.check_backward_closure(closure)
        return self._advance(closure)

    def zero_grad(self, set_to_none: bool | None = None) -> None:
        super().zero_grad(set_to_none)
        if not self._progress.repeating:
            self._source.abandon(only_backpropagated=True)

    def __repr__(self) -> str:
        shown = (
            name for name in self._settings if isinstance(getattr(type(self), name, 0), Setting)
        )
        settings = ", ".join(f"{name}={self._settings[name]!r}" for name in shown)
        return f"{type(self).__name__}({self.base!r}, {settings})"

    # What differs between the wrappers.

    def _build_term(self) -> Term:
        raise NotImplementedError

    def _uses_past(self) -> bool:
        return True

    def _review_settings(self) -> None:
        """Called after a setting has changed."""

    def _review_task(self, task: Task) -> None:
        """Called for every batch."""

    def _review_first_batch(self, output: Tensor) -> None:
        """Called before the first batch is used."""

    # Algorithm 1.

    def _is_active(self) -> bool:
        settings = self._settings
        return bool(self._progress.steps >= settings["warmup"] and settings["weight"] > 0)

    def _term(self, request: Request, task: Task) -> Tensor | None:
        """Lines 8 to 11: after the warm-up, compare with the past."""
        if not self._is_active():
            return None
        past, seen = request.output, None
        if self._uses_past():
            past, seen = self._source.recall(request, self._progress.steps + 1)
        return evaluate(self._build_term(), request.output, past, task, self.weight, seen)

    def _advance(self, closure: Callable[[], Any] | None, *, whole: bool = False) -> Any:
        """Lines 12 to 15: the past takes the weights from before the update."""
        progress, source = self._progress, self._source
        step = progress.steps + 1

        def differentiate() -> Any:
            with torch.enable_grad():
                loss = closure() if closure else None
            self._require_term()
            return loss

        def differentiate_and_hold() -> Any:
            loss = differentiate()
            if not progress.repeating:
                source.hold(step)  # Again, for lazy parameters that exist only now.
            progress.repeating = True
            return loss

        try:
            if closure is None or closures.calls_closure_once(self.base):
                loss = differentiate()
                source.advance(step)
                self.base.step()
            else:  # LBFGS and its like move the weights between evaluations that share one past.
                source.hold(step)
                if whole:
                    loss = closures.evaluate_and_step(self.base, differentiate_and_hold)
                else:
                    loss = self.base.step(differentiate_and_hold)
                source.advance(step)
        except BaseException:
            source.abandon()
            raise
        finally:
            progress.repeating = False
        progress.steps, progress.asked_since_step = step, False
        return loss

    def _read(
        self, request: Request, target: Tensor | None, options: dict[str, Any]
    ) -> tuple[Request, Task]:
        """Check one call. This runs in warm-up too, so that mistakes show at once."""
        first = not self._progress.inputs_checked
        if unknown := options.keys() - _OPTIONS:
            raise TypeError(
                f"Unknown options {sorted(unknown)}: the term takes {sorted(_OPTIONS)}. Set "
                "hyperparameters on the wrapper."
            )
        if options.get("activation") is None:
            options = options | {"activation": self.activation}
        task = read_task(
            request.output, target, **options, needs_target=self._needs_target, may_sync=first
        )
        self._review_task(task)
        if self.memory is not None and task.activation == "softmax" and request.output.ndim == 1:
            raise ValueError(
                f"memory= needs softmax outputs of shape (N, C), got {tuple(request.output.shape)}."
                " Keep the batch dimension, or use activation='sigmoid' for one logit a sample."
            )
        request = self._source.check(request, first=first)
        if first:
            self._review_first_batch(request.output)
        return request, task

    def _note(self, request: Request, term: Tensor | None) -> None:
        progress = self._progress
        if torch.is_grad_enabled():
            progress.inputs_checked = progress.asked_ever = progress.asked_since_step = True
            if not progress.repeating:
                self._source.note(request, term, progress.steps + 1)

    def _require_term(self) -> None:
        progress = self._progress
        if progress.asked_ever or (progress.seen_inactive and not self._is_active()):
            return
        argument = "lambda net: net(x)" if self.memory is None else "index=i"
        raise RuntimeError(
            f"{type(self).__name__} was stepped, but its term was never asked for, so training "
            "would be the plain optimizer's. Add it before backward():\n"
            f"    loss = loss + opt.loss(out, y, {argument})"
        )

    def _is_dry_run(self) -> bool:
        """torch.distributed.checkpoint steps at learning rate 0 to make an optimizer's state."""
        if self._progress.asked_since_step or any(g.get("lr") != 0 for g in self.param_groups):
            return False
        gradients = (p.grad for group in self.param_groups for p in group["params"])
        return not any(grad is not None and sharding.local(grad).any() for grad in gradients)

    def _nest(self) -> list["PastWrapper"]:
        """This wrapper, and those directly inside it."""
        return [self, *self.base._nest()] if isinstance(self.base, PastWrapper) else [self]

    def _snapshot(self, method: str) -> Snapshot:
        if not isinstance(self._source, Snapshot):
            raise RuntimeError(
                f"{method} needs a past model, and with memory= there is none. Leave memory= out."
            )
        return self._source

    def _save(self) -> dict[str, Any]:
        entry = {
            "method": self._method,
            "optimizer": closures.built_in_name(self.base),
            "steps": self.steps,
            "settings": dict(self._settings),
            "past": self._source.state_dict(),
        }
        return checkpoint.attach(self.base.state_dict(), entry)

    def _load(self, state: dict[str, Any]) -> None:
        with checkpoint.explained():
            base_state, entry = checkpoint.detach(state)
            steps, settings, past = 0, self._settings, None
            if entry is not None:
                steps, settings, past = checkpoint.read(
                    entry, self._method, self.base, self._settings
                )
            install_past = self._source.prepare_load(past)
            checkpoint.load_base(self.base, base_state)
        self._settings.update(settings)
        install_past()
        self._progress.steps, self._progress.asked_since_step = steps, False


def _check_pair(optimizer: Optimizer, model: nn.Module) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}.")
    own = {id(parameter) for parameter in model.parameters()}
    if not any(id(p) in own for group in optimizer.param_groups for p in group["params"]):
        raise ValueError(
            "optimizer shares no parameter with model, so the model would never leave its past. "
            "Build the optimizer from this model's parameters, after any sharding or copying."
        )
    if checkpoint.KEY in optimizer.param_groups[0]:
        raise ValueError(
            "optimizer has loaded a wrapper's checkpoint, whose past would be lost. Wrap a new "
            "optimizer first, and then call the wrapper's load_state_dict()."
        )


def _zero(output: Tensor, task: Task) -> Tensor:
    """The term while it is off. It is not tied to the model, so it cannot change a gradient."""
    shape = positions(output, task.activation) if task.reduction == "none" else ()
    leaf = torch.zeros(shape, dtype=working_dtype(output), device=output.device, requires_grad=True)
    return leaf.clone()  # A leaf would refuse +=.
