"""The past as a saved copy of the weights, or as their moving average."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from retroopt import _checks
from retroopt._replay.layout import Layout
from retroopt._replay.rehearsal import PastModel
from retroopt._replay.replay import ForwardClosure
from retroopt._settings import Setting
from retroopt._sources import lending
from retroopt._sources.source import Request, Source
from retroopt._sources.weights import SavedWeights

PastMode = Literal["eval", "train"]

_LONGEST_DECAY = 0.999


class Snapshot(Source):
    """Every ``period`` steps, ``past = decay * past + (1 - decay) * now``; buffers are copied.

    With a decay of None, the average's mean age is a tenth of the steps so far, up to 1,000.
    """

    runs_model = True
    period = Setting(_checks.count_or_none)
    decay = Setting(_checks.fraction_or_none)
    past_mode = Setting[PastMode](partial(_checks.one_of, choices=("eval", "train")))

    _weights: SavedWeights

    def __init__(self, *, compile: bool = False, **settings: Any) -> None:
        super().__init__(**settings)
        self._compile = _checks.one_of("compile", compile, (False, True))
        self._taken = False  # Until then the past is the present, so loaded weights count.
        self._held: dict[str, Tensor] = {}
        self._passes = 0  # In this step.
        self._past_model = PastModel()

    def bind(self, model: nn.Module, optimizer: Optimizer) -> None:
        self._optimizer = optimizer
        if "_weights" not in vars(self):
            self._weights = SavedWeights(model, averaged=self.decay != 0)
        self._weights.model = model
        if self._follow().sharded and self._compile:
            raise ValueError(
                "compile=True cannot capture a model under fully_shard. Leave it out, and compile "
                "the model's blocks before sharding them."
            )

    def check(self, request: Request, *, first: bool) -> Request:
        if first or not callable(request.closure):
            _checks.forward_closure(request.closure)
        return request

    def recall(self, request: Request) -> tuple[Tensor, None]:
        assert request.closure is not None
        logits = request.task.activation != "identity" and not request.task.probabilities
        return self._run(request.closure, request.step, logits=logits, for_user=False), None

    def run(self, closure: ForwardClosure, step: int) -> Any:
        _checks.forward_closure(closure)
        self._hold_others(step)
        return self._run(closure, step, logits=False, for_user=True)

    def note(self, request: Request, term: Tensor) -> None:
        self._hold_others(request.step)

    def hold(self, step: int) -> None:
        self._hold(step, lambda name, _: name not in self._held)

    def advance(self, step: int) -> None:
        if not self._taken:
            self._copy()
        elif self._is_due(step):
            self._follow()
            decay = min(step / (step + 9), _LONGEST_DECAY) if self.decay is None else self.decay
            self._weights.refresh(decay, self._held)
        else:
            self._notice_unfreezing()
        if step < 3 or step % 100 == 0:
            self._weights.notice_moves()
        self._taken, self._held, self._passes = True, {}, 0

    def abandon(self) -> None:
        self._held, self._passes = {}, 0

    def take(self) -> None:
        self._past_model.eval_state.refuse_changed_weights()
        self._held = {}
        if self._weights.layout.merged():  # Copied, the frozen weights would add them in twice.
            self._weights.tensors, self._taken = {}, False
        self._copy()
        self._taken = True

    def lend(self) -> AbstractContextManager[None]:
        eval_state = self._past_model.eval_state
        self._past_model.follow(self._weights.layout)  # A copy of the wrapper has not yet.
        eval_state.refuse_changed_weights()
        return lending.lent(self._for_export(), self._weights.tensors, eval_state)

    def state_dict(self) -> dict[str, Any]:
        # torch.distributed.checkpoint loads into the state of a new wrapper, so that needs tensors
        # too. It skips those that a new wrapper lacks, which the list of names brings to light.
        self._for_export()
        tensors, frozen = self._weights.split()
        return {"taken": self._taken, "names": tuple(tensors), "tensors": tensors, "frozen": frozen}

    def prepare_load(self, state: Mapping[str, Any] | None) -> Callable[[], None]:
        taken, tensors = state is not None and bool(state["taken"]), self._weights.read(state)

        def install() -> None:
            self._weights.averaged, self._taken = self.decay != 0, taken
            self._weights.tensors = {name: past.detach().clone() for name, past in tensors.items()}
            self._weights.just_loaded = True
            self.abandon()

        return install

    def _run(self, closure: ForwardClosure, step: int, *, logits: bool, for_user: bool) -> Any:
        layout = self._follow() if self._taken else self._copy()
        tensors = self._weights.tensors
        if self._weights.averaged:  # A half-precision model's average is kept in float32.
            tensors = tensors | {
                name: tensors[name].to(live.dtype)
                for name, live in layout.parameters.items()
                if name in tensors and tensors[name].dtype is not live.dtype
            }
        self._passes += torch.is_grad_enabled()  # Validation must not change what training draws.
        return self._past_model.run(
            closure,
            tensors,
            (step, self._passes),
            train=self.past_mode == "train",
            is_present=not self._taken,
            wants_logits=logits,
            hooks_may_write=for_user,
            # At the first step the past is the present, and under L1 even rounding gives a push.
            compile=self._compile and self._taken,
        )

    def _for_export(self) -> Layout:
        layout = self._follow() if self._taken else self._copy()
        self._weights.notice_infinities()
        return layout

    def _is_due(self, step: int) -> bool:
        return not self._taken or (self.period is not None and step % self.period == 0)

    def _hold_others(self, step: int) -> None:
        """Another optimizer may update its share of the model before this one steps."""
        own = {id(p) for group in self._optimizer.param_groups for p in group["params"]}
        self._notice_unfreezing()
        if not own >= self._weights.layout.trainable_ids:
            self._hold(step, lambda _, parameter: id(parameter) not in own)

    def _hold(self, step: int, wanted: Callable[[str, Tensor], bool]) -> None:
        self._notice_unfreezing()
        if self._is_due(step):
            for name, parameter in self._follow().parameters.items():
                if parameter.requires_grad and wanted(name, parameter):
                    self._held[name] = parameter.detach().clone()

    def _notice_unfreezing(self) -> None:
        """Save a newly trainable parameter before its first update, even if no past pass ran."""
        frozen = self._weights.layout.frozen.values()
        if self._weights.just_loaded or any(p.requires_grad for p in frozen):
            self._follow()

    def _copy(self) -> Layout:
        layout = self._follow()
        if not self._taken:
            self._weights.tensors = {}  # Let go first, so that there are never two copies.
            self._weights.fit({})
        if self._taken or self._held:
            self._weights.refresh(0.0, self._held)
        return layout

    def _follow(self) -> Layout:
        layout = self._weights.follow()
        self._past_model.follow(layout)
        return layout
