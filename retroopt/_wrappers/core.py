"""A wrapper: a clock that joins one term to one source of the past."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, NoReturn

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from retroopt import _checks
from retroopt._replay.owners import LiveModel, with_precision
from retroopt._replay.replay import ForwardClosure
from retroopt._sources import lending
from retroopt._sources.source import Request, Source
from retroopt._terms.criterion import Criterion, TaskLoss
from retroopt._terms.masking import Masking
from retroopt._terms.task import Activation
from retroopt._terms.term import Term, zero
from retroopt._torch_internals import never_compiled
from retroopt._wrappers import checkpoint, stepping
from retroopt._wrappers.clock import Clock, evaluates_again, innermost, mark_as_spent
from retroopt._wrappers.proxy import OptimizerProxy, with_step_hooks

_OPTIONS = frozenset({"activation", "reduction", "ignore_index"})
_SAVED_INSIDE = (
    "A checkpoint made inside past_weights() would resume from the past weights. Save it outside "
    "the block; in Lightning, use the on_validation_epoch_start and _end hooks. To export the "
    "past, save the model alone."
)


@dataclass
class _Progress:
    last_term: Tensor | None = None
    past_is_bound: bool = False


class PastWrapper(OptimizerProxy):
    """An optimizer that adds to the loss a term comparing the model with its past.

    The settings of the term, the source and the clock are its attributes. What changes in training
    lives in objects of its own, because Lightning's proxy shares those but not attribute writes.
    """

    weight: float
    warmup: int
    activation: Activation | None
    memory: int | Literal["classes"] | None

    def __init__(
        self, optimizer: Optimizer, model: nn.Module, term: Term, source: Source, warmup: int = 0
    ) -> None:
        super().__init__(optimizer)
        _check_pair(optimizer, model)
        self._model, self._term, self._source, self._clock = model, term, source, Clock(warmup)
        self._parts, self._progress = (term, source, self._clock), _Progress()
        self._masking = Masking(only_padding=not (term.needs_target or source.reads_target))
        source.bind(model, optimizer)
        self._listen()

    # Algorithm 1.

    @never_compiled
    def loss(
        self,
        output: Tensor,
        target: Tensor | None,
        closure: ForwardClosure | None = None,
        *,
        index: Any = None,
        criterion: Criterion | TaskLoss | None = None,
        head: int = 0,
        **options: Any,
    ) -> Tensor:
        """The weighted term, to add to the task loss. It is zero while the wrapper is not active.

        Args:
            output: The live model's raw output, such as logits.
            target: Class indices, or values of the output's shape.
            closure: Takes the model and returns the same output, as in ``lambda net: net(x)``. A
                snapshot needs it, and a memory ignores it.
            index: Each sample's position in the data set. A sample memory needs it, and the other
                sources ignore it.
            criterion: The task loss, so that the term follows its class weights, ``ignore_index``
                and ``reduction``. It is called once more, without gradient, and is not added.
            head: For a model with several outputs, which this is. A memory has a table for each.
            **options: ``activation``, ``reduction`` and ``ignore_index``, as for
                :func:`retrospective_loss`.
        """
        stepping.refuse_capture()
        request, watched = self._read(output, target, (closure, index, head), criterion, options)
        if self.active:  # Lines 8 to 11: after the warm-up, compare with the past.
            recalls = self._term.needs_past() or not self._source.runs_model
            past, trust = self._source.recall(request) if recalls else (output, None)
            term = self._term.evaluate(watched, past, request.task, trust)
        else:
            term = zero(output, request.task)
        if request.trains:
            self._source.note(request, term)
            self._clock.asked_for = request.step
        self._progress.last_term = term.detach().clone()  # The caller may add to it in place.
        return term

    def _update(self, closure: Callable[[], Any] | None, *, whole: bool = False) -> Any:
        """Lines 12 to 15: the past takes the weights from before the update."""
        clock, source, step = self._clock, self._source, self._clock.steps + 1
        with clock.stepping(on_error=source.abandon):
            if self._innermost is self.base and stepping.calls_once(self.base, closure):
                loss = self._evaluate(closure)
                source.advance(step)
                self.base.step()
            else:  # It may skip the update, or move the weights between evaluations, as LBFGS does.
                source.hold(step)
                evaluate = partial(self._evaluate, closure, hold=True)
                loss = stepping.step_any(self.base, evaluate, closure is not None, whole=whole)
                if self._innermost is not None and not clock.reached:
                    return loss
                source.advance(step)
        clock.steps = step
        return loss

    def _whole_step(
        self, closure: Any, target: Tensor, criterion: Any, index: Any, options: dict[str, Any]
    ) -> Tensor:
        """Lines 3 to 10, with the terms of all directly nested wrappers."""
        wrappers = [
            wrapper for wrapper in self._nest() if wrapper is self or wrapper._reads_batches
        ]
        task_losses = []

        def differentiate() -> Tensor:
            output = _checks.float_tensor("output", closure(self._live_model()))
            task_loss = TaskLoss(criterion, output, target)
            try:
                total = task_loss.run()
            except (IndexError, RuntimeError, ValueError):
                self._term.read(output, target, **task_loss.options | options)  # A clearer error.
                raise
            stepping.check_scalar(total, options)
            task_losses.append(total.detach())
            for wrapper in wrappers:
                arguments = {"index": index, "criterion": task_loss, **options}
                total = total + wrapper.loss(output, target, closure, **arguments)
            self.zero_grad()
            total.backward()
            return total

        first = self._clock.asked_for is None
        if first or not callable(closure):
            _checks.forward_closure(closure)
        for wrapper in wrappers:
            wrapper._source.abandon()
        with _buffers_restored_on_error(self._model) if first else nullcontext():
            self._update(differentiate, whole=True)
        mark_as_spent(self)
        return task_losses[0]

    # The rest of the interface.

    @with_step_hooks
    @never_compiled
    def step(
        self,
        closure: Callable[..., Any] | None = None,
        *,
        target: Tensor | None = None,
        criterion: Criterion | None = None,
        index: Any = None,
        **options: Any,
    ) -> Any:
        """Update the weights and advance the clock.

        Without ``target``, it is PyTorch's own ``step``. The term must already be in the loss, and
        it is an error if the term is on and was never asked for.

        With ``target``, it is the whole step. It clears the gradients, runs ``closure(model)``,
        backpropagates ``criterion(output, target)`` plus the term, updates the weights and returns
        the task loss. ``index`` and ``options`` are those of :meth:`loss`.
        """
        stepping.refuse_capture()
        if closure is not None:
            stepping.refuse_under_grad_scaler()
        if target is not None:
            return self._whole_step(closure, target, criterion, index, options)
        if criterion is not None or index is not None or options:
            raise TypeError(
                "target is missing: step() takes criterion=, index= and the term's options only "
                "together with target=."
            )
        if closure is None and not self._clock.term_is_waiting and stepping.is_dry_run(self):
            with self._clock.stepping(on_error=self._source.abandon):
                return self.base.step()
        if closure is not None and self._clock.asked_for is None:
            stepping.check_backward_closure(closure)
        return self._update(closure)

    @never_compiled
    def past(self, closure: ForwardClosure) -> Any:
        """The past model's output, of any structure, without gradient."""
        stepping.refuse_capture()
        self._bind_past()
        result = self._source.run(closure, self.steps + 1)
        if torch.is_grad_enabled() or self._clock.asked_for is None:
            self._clock.asked_for = self.steps + 1
        return result

    def snapshot(self) -> None:
        """Make the model as it stands now the past."""
        self._source.take()

    @contextmanager
    def past_weights(self) -> Iterator[None]:
        """A ``with`` block in which the live model holds the past weights, to evaluate or export.

        On the way out, also after an exception, the model gets back its weights, buffers and modes.
        """
        no_step = self.register_step_pre_hook(partial(_refuse, lending.STEP_INSIDE))
        no_saving = self.register_state_dict_pre_hook(partial(_refuse, _SAVED_INSIDE))
        with no_step, no_saving, self._source.lend():
            yield

    def past_state_dict(self) -> dict[str, Any]:
        """The model's whole ``state_dict()`` with the past weights, as an independent copy."""
        with self._source.lend():
            return deepcopy(self._model.state_dict())

    @property
    def steps(self) -> int:
        """The number of real optimizer steps so far."""
        return self._clock.steps

    @property
    def active(self) -> bool:
        """Whether the term is on at the coming step."""
        return self._clock.steps >= self._clock.warmup and self._term.weight > 0

    @property
    def last_term(self) -> Tensor:
        """The latest weighted term, detached and on its device. It is zero while not active."""
        term = self._progress.last_term
        return torch.zeros(()) if term is None else term

    def __repr__(self) -> str:
        settings = ", ".join(f"{name}={value!r}" for name, value in self._settings().items())
        return f"{type(self).__name__}({self.base!r}, {settings})"

    def __getstate__(self) -> dict[str, Any]:
        fresh = {"_progress": _Progress(self._progress.last_term), "_live_model": None}
        return super().__getstate__() | fresh

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._listen()

    def _read(
        self, output: Any, target: Any, keys: tuple[Any, Any, Any], criterion: Any, options: Any
    ) -> tuple[Request, Tensor]:
        """Check one call, in warm-up too, so that mistakes show at once."""
        if unknown := options.keys() - _OPTIONS:
            raise TypeError(
                f"Unknown options {sorted(unknown)}: the term takes {sorted(_OPTIONS)}. Set "
                "hyperparameters on the wrapper."
            )
        clock, first = self._clock, self._clock.asked_for is None
        masks_are_known = "ignore_index" in options
        if criterion is not None:
            if not isinstance(criterion, TaskLoss):
                criterion = TaskLoss(criterion, _checks.float_tensor("output", output), target)
                criterion.rehearse()
            options = criterion.options | options
            masks_are_known |= criterion.is_known
        task = self._term.read(output, target, **options, task_loss=criterion, first=first)
        trains = torch.is_grad_enabled() and not evaluates_again()
        self._bind_past()
        closure, index, head = keys
        head = _checks.count("head", head) if head or first else 0
        request = Request(output, task, closure, index, head, clock.steps + 1, trains, [])
        request = self._source.check(request, first=first)
        if masks_are_known or not self.active:
            return request, output
        return request, self._masking.watched(output, task, request.on_masked)

    def _evaluate(self, closure: Callable[[], Any] | None, *, hold: bool = False) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        if self._clock.asked_for is None and self.active:
            raise RuntimeError(
                f"{type(self).__name__} was stepped, but its term was never asked for, so training "
                "would be the plain optimizer's. Add it before backward():\n"
                "    loss = loss + opt.loss(out, y, lambda net: net(x), index=i)"
            )
        if hold and closure and not self._clock.evaluations:
            self._source.hold(self.steps + 1)  # Again, for lazy parameters that exist only now.
        self._clock.evaluations += closure is not None
        return loss

    def _bind_past(self) -> None:
        if not self._progress.past_is_bound:
            self._source.bind(with_precision(self._model), self.base)
            self._progress.past_is_bound = True

    @property
    def _reads_batches(self) -> bool:
        """Without a term, a memory still does, and an average does not."""
        return self.weight > 0 or self.memory is not None

    def _nest(self) -> list["PastWrapper"]:
        return [self, *self.base._nest()] if isinstance(self.base, PastWrapper) else [self]

    def _listen(self) -> None:
        self._innermost, self._live_model = innermost(self.base), LiveModel(self._model)
        if self._innermost is not None:
            self._clock.watch(self._innermost)
            self._innermost.register_load_state_dict_pre_hook(checkpoint.refuse_entry)

    def _owner_of(self, name: str) -> object:
        owner = next((part for part in self._parts if name in part.rules), None)
        return super()._owner_of(name) if owner is None else owner

    def _settings(self) -> dict[str, Any]:
        return {name: value for part in self._parts for name, value in part.settings.items()}

    def _save(self) -> dict[str, Any]:
        entry = {
            "method": self._term.name,
            "optimizer": checkpoint.built_in_name(self.base),
            "steps": self.steps,
            "settings": self._settings(),
            "past": self._source.state_dict(),
        }
        return checkpoint.attach(self.base.state_dict(), entry)

    def _load(self, state: dict[str, Any]) -> None:
        with checkpoint.explained():
            base_state, entry = checkpoint.detach(state)
            steps, saved, past = 0, self._settings(), None
            if entry is not None:
                checkpoint.check_kind(entry, self._term.name, self.memory, self.base)
                steps, saved = _checks.count("steps", entry["steps"]), entry["settings"]
                past = entry["past"]
            settings = [part.checked(saved) for part in self._parts]
            install_past = self._source.prepare_load(past)
            checkpoint.load_base(self.base, base_state)
        for part, own in zip(self._parts, settings, strict=True):
            part.settings = own
        install_past()
        self._clock.restart_at(steps)


def _refuse(message: str, *_: object) -> NoReturn:
    raise RuntimeError(message)


def _check_pair(optimizer: Optimizer, model: nn.Module) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}.")
    own = {id(parameter) for parameter in model.parameters()}
    if not any(id(p) in own for group in optimizer.param_groups for p in group["params"]):
        raise ValueError(
            "optimizer shares no parameter with model, so the model would never leave its past. "
            "Build the optimizer from this model's parameters, after any sharding or copying."
        )
    checkpoint.refuse_entry(optimizer, {"param_groups": optimizer.param_groups})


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
