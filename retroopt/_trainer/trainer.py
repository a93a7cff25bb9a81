"""Join a wrapper, an audit and the averaged weights to the Trainer's loop."""

import warnings
from collections.abc import Callable, Mapping, MutableMapping
from copy import copy
from functools import reduce
from operator import add
from pathlib import Path
from typing import Any

import torch
from accelerate.optimizer import AcceleratedOptimizer
from torch import Tensor, nn
from torch.optim import Optimizer
from transformers import Trainer
from transformers.trainer import OPTIMIZER_NAME

from retroopt import _checks
from retroopt._audit.audit import LabelAudit
from retroopt._replay.layout import Layout, unwrap
from retroopt._sources import lending
from retroopt._terms.task import IGNORE_INDEX
from retroopt._trainer import calls, heads, indexing, saved_state, scaling
from retroopt._trainer.averaging import Averaging, average_in
from retroopt._trainer.heads import Head
from retroopt._trainer.patching import replaced
from retroopt._trainer.refusals import refuse_unsupported
from retroopt._trainer.term_log import TermLog
from retroopt._wrappers.checkpoint import refuse_entry
from retroopt._wrappers.clock import innermost
from retroopt._wrappers.core import PastWrapper
from retroopt._wrappers.rivals import WeightAverage


class LookBackMixin(Trainer):  # type: ignore[misc]
    """What :class:`LookBackTrainer` adds, for any subclass of ``Trainer``. List it first.

    Example:
        >>> from transformers import Seq2SeqTrainer
        >>> class LookBackSeq2SeqTrainer(LookBackMixin, Seq2SeqTrainer):
        ...     pass
    """

    def __init__(
        self,
        *args: Any,
        wrap: Callable[[Optimizer, nn.Module], Optimizer] | None = None,
        audit: bool | LabelAudit = False,
        averaged: bool = False,
        **kwargs: Any,
    ) -> None:
        if wrap is not None and not callable(wrap):
            raise TypeError(
                "wrap must be a function of (optimizer, model), such as DistillWrapper or "
                f"partial(DistillWrapper, memory='classes'), got {type(wrap).__name__}."
            )
        if not isinstance(audit, bool | LabelAudit):
            raise TypeError(f"audit must be True, False or a LabelAudit, got {audit!r:.60}.")
        self.wrapper: PastWrapper | None = None
        self.audit = audit if isinstance(audit, LabelAudit) else None
        self._wrap, self._makes_audit = wrap, audit is True
        self._averaged = _checks.one_of("averaged", averaged, (False, True))
        self._averaging = Averaging()
        self._outermost: Optimizer | None = None
        self._scale: scaling.Scale | None = None
        self._term_log = TermLog()
        super().__init__(*args, **kwargs)
        is_given = isinstance(self.optimizer, PastWrapper)
        if wrap is not None and is_given:
            raise ValueError("The optimizer in optimizers= is wrapped already. Leave wrap= out.")
        if wrap is not None or averaged or is_given:
            refuse_unsupported(self)
        if averaged:  # First, so that the other callbacks see the final weights.
            self.callback_handler.callbacks.insert(0, self._averaging)

    def read_head(self, outputs: Any, inputs: Mapping[str, Any]) -> Head:
        """The predictions in a model's ``outputs``, with their targets. Override it for a new head.

        It is called for the past model's outputs too. ``inputs`` is the batch, with its labels.
        """
        shifts = self._scale is not None and self._scale.shifts
        head = heads.read(self.model, outputs, inputs, shifts=shifts)
        # The model takes one logit for a regression. The user's own loss may not.
        guessed = head.activation == "identity" and head.output.shape[-1] == 1
        return head._replace(activation=None) if guessed and scaling.has_own_loss(self) else head

    # Setting up.

    def train(self, *args: Any, **kwargs: Any) -> Any:
        self._scale, self._term_log = None, TermLog()
        if self._makes_audit:
            self.audit = self._new_audit()
        # On the instance, so that it goes around any subclass's method, and only in training.
        make_loader = self.get_train_dataloader
        with replaced(self, get_train_dataloader=lambda: indexing.add_indices(make_loader())):
            return super().train(*args, **kwargs)

    def create_optimizer(self, *args: Any, **kwargs: Any) -> Any:
        super().create_optimizer(*args, **kwargs)
        if not self._is_wrapped():
            optimizer = self._bare_optimizer()
            if self._wrap is not None:
                optimizer = self._wrap(optimizer, self.model)
                if not isinstance(optimizer, PastWrapper):
                    raise TypeError(
                        f"wrap returned {type(optimizer).__name__}. It must return one of "
                        "retroopt's wrappers, with any other wrapper inside it."
                    )
            self.wrapper = optimizer if isinstance(optimizer, PastWrapper) else None
            if self._averaged and average_in(optimizer) is None:
                optimizer = WeightAverage(optimizer, self.model)
            if not isinstance(optimizer, PastWrapper) and (plain := innermost(optimizer)):
                plain.register_load_state_dict_pre_hook(refuse_entry)  # It would save it again.
            self.optimizer = self._outermost = optimizer
        return self.optimizer

    def _bare_optimizer(self) -> Any:
        optimizer = self.optimizer
        while isinstance(optimizer, AcceleratedOptimizer):
            optimizer = optimizer.optimizer
        return optimizer

    def _is_wrapped(self) -> bool:
        return self._bare_optimizer() is self._outermost

    def _new_audit(self) -> LabelAudit:
        if not hasattr(self.train_dataset, "__len__"):
            indexing.required(None, "audit=True")
        config = getattr(self.model, "config", None)
        names = [name for _, name in sorted((getattr(config, "id2label", None) or {}).items())]
        named = names and names != [f"LABEL_{number}" for number in range(len(names))]
        return LabelAudit(len(self.train_dataset), class_names=names if named else None)

    # A step.

    def training_step(self, model: nn.Module, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        if not self._is_wrapped() and (self._wrap is not None or self._averaged):
            raise TypeError(
                f"{type(self).__name__} made an optimizer that was not wrapped. Override "
                "create_optimizer() in a subclass of Trainer, and list LookBackMixin before that."
            )
        index = inputs.pop(indexing.INDEX, None) if isinstance(inputs, MutableMapping) else None
        if self.audit is None and not self._wrappers_with_terms():
            return super().training_step(model, inputs, *args, **kwargs)
        task_loss, computed = self.compute_loss, []

        def with_term(
            model: nn.Module, inputs: Any, return_outputs: bool = False, **options: Any
        ) -> Any:
            with replaced(self, compute_loss=task_loss):
                loss, outputs, term = self._run(model, inputs, index, options)
            if term is not None:
                computed.append((loss.detach().mean(), term.detach()))
                loss = loss + (term - term.detach())  # The gradient of both, the task's value.
            return (loss, outputs) if return_outputs else loss

        with replaced(self, compute_loss=with_term):
            returned = super().training_step(model, inputs, *args, **kwargs)
        for loss, term in computed:  # The Trainer may have divided both by the accumulation.
            self._term_log.add(term * (returned / loss).nan_to_num(1.0, 1.0, 1.0))
        self._term_log.steps += self.accelerator.sync_gradients
        return returned

    def _wrappers_with_terms(self) -> list[PastWrapper]:
        nest = [] if self.wrapper is None else self.wrapper._nest()
        return [wrapper for wrapper in nest if wrapper._reads_batches]

    def _run(
        self, model: nn.Module, inputs: Any, index: Tensor | None, options: dict[str, Any]
    ) -> tuple[Tensor, Any, Tensor | None]:
        """The task loss, the model's outputs, and the term on the task loss's scale."""
        wrappers, items = self._wrappers_with_terms(), options.get("num_items_in_batch")
        if wrappers and self._scale is None:
            self._scale = scaling.measure(self, inputs, items)
        features = copy(inputs)  # compute_loss takes out of it what the model must not get.
        with calls.recorded(model, enabled=scaling.has_own_loss(self)) as call_behind:
            result = self.compute_loss(model, features, return_outputs=True, **options)
        if isinstance(result, Tensor):
            raise TypeError("compute_loss() must return (loss, outputs) if return_outputs is True.")
        loss, outputs = result
        head = self.read_head(outputs, inputs)
        if not isinstance(head, Head):
            raise TypeError(f"read_head() must return a Head, got {type(head).__name__}.")
        if self.audit is not None:
            _check_auditable(head, index := indexing.required(index, "audit="))
            self.audit.update(head.output, head.target, index)
        if not wrappers:
            return loss, outputs, None
        call = call_behind(outputs) or calls.Call((), features)
        if heads.is_decoder_only(self.model):
            call.kwargs.pop("labels", None)  # The past's own loss would be wasted work.

        def forward(net: nn.Module) -> Tensor:
            return self.read_head(net(*call.args, **call.kwargs), inputs).output

        scale = self._scale or scaling.Scale()
        counting = self._masking(outputs, inputs, items) | {"reduction": scale.reduction}
        term = reduce(add, (_term(wrapper, head, forward, index, counting) for wrapper in wrappers))
        return loss, outputs, scale.applied(term, items).to(loss.device)

    def _masking(self, outputs: Any, inputs: Mapping[str, Any], items: Any) -> dict[str, Any]:
        """How the wrapper learns which positions count. Told nothing, it reads the gradients."""
        if (function := self.compute_loss_func) is not None:
            labels = inputs.get("labels")
            return {"criterion": lambda *_: function(outputs, labels, num_items_in_batch=items)}
        return {} if scaling.has_own_loss(self) else {"ignore_index": IGNORE_INDEX}

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        if logs.keys() >= {"loss", "learning_rate"}:  # The entry that every process logs.
            logs.update(self._term_log.entry(self.accelerator.gather))
            self._term_log = TermLog()
        super().log(logs, *args, **kwargs)

    # Evaluation and checkpoints.

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        with self._averaging.shown():
            return super().evaluation_loop(*args, **kwargs)

    def save_model(self, *args: Any, **kwargs: Any) -> None:
        with self._averaging.shown():
            super().save_model(*args, **kwargs)

    def _save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        with saved_state.under_own_names(unwrap(self.model)):
            super()._save_checkpoint(*args, **kwargs)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        super()._save_optimizer_and_scheduler(output_dir)
        audit = None if self.audit is None else self.audit.state_dict()  # On every process.
        if self.args.should_save:
            live_weights = self._averaging.hidden_weights(self.model)
            saved_state.write(output_dir, saved_state.SavedState(audit, live_weights))

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        try:
            super()._load_optimizer_and_scheduler(checkpoint)
        except ValueError as error:
            error.add_note("If the saved run had another wrap= or averaged=, use those again.")
            raise
        if checkpoint is None:
            return
        saved = saved_state.read(checkpoint)
        if saved.live_weights:
            lending.install(Layout(self.model), saved.live_weights)
        if self.audit is not None and saved.audit is not None:
            self.audit.load_state_dict(saved.audit)
        lost = {
            "the audit": self.audit is not None and saved.audit is None,
            "the past": isinstance(self._outermost, PastWrapper)
            and not Path(checkpoint, OPTIMIZER_NAME).exists(),
        }
        for name in filter(lost.__getitem__, lost):
            warnings.warn(f"{checkpoint} does not hold {name}, which starts afresh.", stacklevel=2)


class LookBackTrainer(LookBackMixin):
    """``transformers.Trainer``, with a wrapper around its optimizer and the term in its loss.

    Args:
        wrap: Called as ``wrap(optimizer, model)`` on the optimizer that the Trainer builds, such as
            ``partial(DistillWrapper, memory="classes")``.
        audit: True for a new :class:`LabelAudit` in each ``train()``, or one of your own.
        averaged: Evaluate and save a moving average of the weights, and end training with it.

    Attributes:
        wrapper: What ``wrap`` returned, once training has begun.
        audit: The audit, once training has begun.
    """


def _term(
    wrapper: PastWrapper,
    head: Head,
    forward: Callable[[nn.Module], Tensor],
    index: Tensor | None,
    options: dict[str, Any],
) -> Tensor:
    if isinstance(wrapper.memory, int):
        user = f"memory={wrapper.memory}"
        if len(head.output) != len(indexing.required(index, user)):
            raise ValueError(
                f"{user} keeps one prediction for each sample, and this head makes several. Use "
                "memory='classes' for token classification, or leave memory= out."
            )
    activation = wrapper.activation or head.activation
    return wrapper.loss(
        head.output, head.target, forward, index=index, activation=activation, **options
    )


def _check_auditable(head: Head, index: Tensor) -> None:
    if head.target.shape != index.shape or torch.is_floating_point(head.target):
        raise ValueError(
            f"audit= needs one class number for each sample, but a batch of {len(index)} has "
            f"{head.target.dtype} targets of shape {tuple(head.target.shape)}. Leave it out."
        )
