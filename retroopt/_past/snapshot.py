"""The past as a saved copy of the weights, or as their moving average."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from retroopt import _checks
from retroopt._past import sharding
from retroopt._past.layout import Layout
from retroopt._past.sandbox import Call, ForwardClosure, Sandbox
from retroopt._past.source import Request, Source
from retroopt._terms.evaluate import working_dtype

_LONGEST_DECAY = 0.999


class Snapshot(Source):
    """Every ``period`` steps, ``past = decay * past + (1 - decay) * now``; buffers are copied.

    With a decay of None, the average's mean age is a tenth of the steps so far, up to 1,000.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        settings: Mapping[str, Any],
        *,
        compile: bool,
    ) -> None:
        self._model, self._optimizer, self._settings = model, optimizer, settings
        self._saved: dict[str, Tensor] = {}
        self._taken = False  # Until then the past is the present, so loaded weights count.
        self._held: dict[str, Tensor] = {}
        self._passes = 0  # In this step.
        self._layout: Layout | None = None
        self._sandbox: Sandbox | None = None
        self._compile = compile
        self._compiled: Call | None = None
        if Layout(model).sharded and compile:
            raise ValueError(
                "compile=True cannot capture a model under fully_shard. Leave it out, and compile "
                "the model's blocks before sharding them."
            )

    def check(self, request: Request, *, first: bool) -> Request:
        if request.index is not None:
            raise ValueError(
                "index has no effect with a snapshot. Leave it out, or build the wrapper with "
                "memory=len(dataset)."
            )
        if first or not callable(request.closure):
            _checks.forward_closure(request.closure)
            Layout(self._model)  # It may have been sharded since, in a way that is refused.
        return request

    def recall(self, request: Request, step: int) -> tuple[Tensor, None]:
        assert request.closure is not None
        return self.run(request.closure, step), None

    def run(self, closure: ForwardClosure, step: int) -> Any:
        layout = self._follow() if self._taken else self._copy()
        assert self._sandbox is not None
        tensors = self._saved
        if self._settings["decay"] != 0:  # A half-precision model's average is kept in float32.
            tensors = tensors | {
                name: tensors[name].to(live.dtype)
                for name, live in layout.parameters.items()
                if name in tensors and tensors[name].dtype is not live.dtype
            }
        if torch.is_grad_enabled():  # Validation must not change what training draws.
            self._passes += 1
        train, salt = self._settings["past_mode"] == "train", (step, self._passes)
        if not layout.sharded:
            return self._sandbox.run(closure, tensors, train=train, salt=salt, call=self._call())
        shards = [(layout.parameters[n], t) for n, t in tensors.items() if sharding.is_sharded(t)]
        whole = {
            name: tensor for name, tensor in tensors.items() if not sharding.is_sharded(tensor)
        }
        with sharding.shards_swapped(layout.sharded, shards):
            return self._sandbox.run(closure, whole, train=train, salt=salt)

    def take(self) -> None:
        self._held = {}
        self._copy()
        self._taken = True

    def note(self, request: Request | None, term: Tensor | None, step: int) -> None:
        # Another optimizer may update its share of the model before this one steps.
        layout = self._notice_unfreezing()
        if self._is_due(step):
            own = {id(p) for group in self._optimizer.param_groups for p in group["params"]}
            if not own.issuperset(layout.trainable_ids):
                self._held |= self._clones(lambda _, parameter: id(parameter) not in own)

    def hold(self, step: int) -> None:
        self._notice_unfreezing()
        if self._is_due(step):
            self._held |= self._clones(lambda name, _: name not in self._held)

    def advance(self, step: int) -> None:
        if not self._taken:
            self._copy()
            self._taken = True
        elif self._is_due(step):
            decay = self._settings["decay"]
            self._refresh(min(step / (step + 9), _LONGEST_DECAY) if decay is None else decay)
        else:
            self._notice_unfreezing()
        self.abandon()

    def abandon(self, *, only_backpropagated: bool = False) -> None:
        if not only_backpropagated:
            self._held, self._passes = {}, 0

    def state_dict(self) -> dict[str, Any]:
        # torch.distributed.checkpoint loads into the state of a new wrapper, so that needs tensors
        # too. It skips those that a new wrapper lacks, which the list of names brings to light.
        self._follow() if self._taken else self._copy()
        return {"taken": self._taken, "names": tuple(self._saved), "tensors": dict(self._saved)}

    def prepare_load(self, state: Mapping[str, Any] | None) -> Callable[[], None]:
        taken = state is not None and bool(state["taken"])
        tensors: Mapping[str, Tensor] = {}
        if state is not None and taken:
            tensors = state["tensors"]
            _check_fit(tensors, state["names"], Layout(self._model))

        def install() -> None:
            self._saved = {name: tensor.detach().clone() for name, tensor in tensors.items()}
            self._taken, self._layout = taken, None
            self.abandon()

        return install

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_layout": None, "_sandbox": None, "_compiled": None}

    def _call(self) -> Call | None:
        # At the first step the past is the present, and under L1 even rounding would give a push.
        if not (self._compile and self._taken):
            return None
        if self._compiled is None:
            from retroopt._past.compiled import CompiledCall

            self._compiled = CompiledCall()
        return self._compiled

    def _is_due(self, step: int) -> bool:
        period = self._settings["period"]
        return not self._taken or (period is not None and step % period == 0)

    def _clones(self, wanted: Callable[[str, Tensor], bool]) -> dict[str, Tensor]:
        return {
            name: parameter.detach().clone()
            for name, parameter in self._follow().parameters.items()
            if parameter.requires_grad and wanted(name, parameter)
        }

    def _notice_unfreezing(self) -> Layout:
        """Save a newly trainable parameter before its first update, even if no past pass ran."""
        if self._layout is None or any(p.requires_grad for p in self._layout.frozen):
            return self._follow()
        return self._layout

    def _copy(self) -> Layout:
        if not self._taken:
            self._saved = {}
            layout = self._follow(refit=True)
            if not self._held:
                return layout
        return self._refresh(decay=0.0)

    def _refresh(self, decay: float) -> Layout:
        layout = self._follow()
        saved, averaged, copied = self._saved, layout.parameters | self._held, layout.buffers()
        if not decay:
            averaged, copied = {}, averaged | copied
        with torch.no_grad():
            for source in (averaged, copied):
                past = [saved[name] for name in source if name in saved]
                now = [tensor for name, tensor in source.items() if name in saved]
                if layout.sharded:
                    past, now = list(map(sharding.local, past)), list(map(sharding.local, now))
                if past and source is copied:
                    torch._foreach_copy_(past, now)
                elif past:
                    pairs = zip(past, now, strict=True)
                    now = [n if n.dtype is p.dtype else n.to(p.dtype) for p, n in pairs]
                    torch._foreach_lerp_(past, now, 1 - decay)
        return layout

    def _follow(self, *, refit: bool = False) -> Layout:
        """Bring the saved tensors into line with a model that may have changed."""
        layout = self._layout
        if layout is None or not layout.is_current():
            layout = self._layout = Layout(self._model)
            if self._sandbox is None or not self._sandbox.serves(layout):
                self._sandbox = Sandbox(layout)
            self._sandbox.layout = layout
        elif not refit:
            return layout
        saved = {}
        with torch.inference_mode(False), torch.no_grad():
            for name, live in (layout.parameters | layout.buffers()).items():
                is_parameter = name in layout.parameters
                if is_parameter and not live.requires_grad and name not in self._saved:
                    continue
                averaged = is_parameter and self._settings["decay"] != 0
                dtype = working_dtype(live) if averaged and live.is_floating_point() else live.dtype
                saved[name] = _fitted(self._saved.get(name), live.detach(), dtype)
        self._saved = saved
        return layout


def _fitted(past: Tensor | None, live: Tensor, dtype: torch.dtype) -> Tensor:
    """``past`` on the live tensor's device and in its shape. What is new has no past but now."""
    if past is not None and past.shape == live.shape:
        return past.to(live.device, dtype)
    fitted = live.to(dtype, copy=True)
    if past is not None and past.ndim == live.ndim:
        common = tuple(slice(min(a, b)) for a, b in zip(past.shape, live.shape, strict=True))
        fitted[common] = past[common]
    return fitted


def _check_fit(tensors: Mapping[str, Tensor], names: tuple[str, ...], layout: Layout) -> None:
    live = layout.parameters | layout.buffers()
    if lost := sorted(set(names) ^ set(tensors)):
        raise ValueError(f"its snapshot is incomplete at {lost}")
    if unknown := sorted(set(tensors) - layout.names):
        raise ValueError(f"its snapshot holds {unknown}, which this model lacks")
    for name in tensors.keys() & live.keys():
        saved, own = tensors[name], live[name]
        if saved.shape != own.shape:
            raise ValueError(
                f"its snapshot has {name!r} in shape {tuple(saved.shape)}, and this model in "
                f"{tuple(own.shape)}"
            )
        if sharding.is_sharded(saved) != sharding.is_sharded(own):
            raise ValueError(
                f"{name!r} is sharded in only one of its snapshot and this model; go through "
                "torch.distributed.checkpoint to change the sharding"
            )
