"""Measure how the task loss is scaled, so that the term can be scaled alike.

No signature tells. Some models accept ``num_items_in_batch`` and ignore it. Label smoothing divides
by it in one release and not in another. Some causal language models shift their labels and others
do not. A user's loss may do anything. So one batch is run a few times, with one change each time.
"""

from collections.abc import Mapping
from copy import copy
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import Trainer

from retroopt._replay import randomness
from retroopt._terms.task import IGNORE_INDEX, Reduction
from retroopt._trainer import heads
from retroopt._trainer.patching import replaced


class Scale(NamedTuple):
    """The task loss is ``factor`` times a mean or a sum, and may be divided by the step's items."""

    reduction: Reduction = "mean"
    divides_by_items: bool = False
    factor: float = 1.0
    shifts: bool = False

    def applied(self, term: Tensor, items: Any) -> Tensor:
        if self.divides_by_items:
            term = term / torch.as_tensor(items, device=term.device).clamp(min=1)
        return term if self.factor == 1 else term * self.factor


def has_own_loss(trainer: Trainer) -> bool:
    overridden = getattr(trainer.compute_loss, "__func__", None) is not Trainer.compute_loss
    return overridden or trainer.compute_loss_func is not None


def measure(trainer: Trainer, inputs: Mapping[str, Any], items: Any) -> Scale | None:
    """None if no process has a loss to measure, as when every label is masked."""
    modes = {module: module.training for module in trainer.model.modules()}
    try:
        trainer.model.eval()
        findings = _findings(trainer, inputs, items)
    finally:
        trainer.model.train()
        for module, mode in modes.items():
            module.training = mode
        torch.clear_autocast_cache()  # It holds weights that were cast without gradient.
    agreed = trainer.accelerator.gather(findings[None]).nanmedian(0).values
    if agreed.isnan().any():
        return None
    divides, sums, shifts, factor = agreed.tolist()
    if divides and trainer.args.n_gpu > 1:
        raise ValueError(
            "This loss is divided by num_items_in_batch, which DataParallel applies on each GPU in "
            "a way that the term cannot follow. Start one process for each GPU with torchrun."
        )
    accumulation = trainer.args.gradient_accumulation_steps
    factor = max(round(factor * accumulation), 1) / accumulation  # Free of rounding errors.
    return Scale("sum" if divides or sums else "mean", bool(divides), factor, bool(shifts))


def _findings(trainer: Trainer, inputs: Mapping[str, Any], items: Any) -> Tensor:
    """Whether the loss divides by the items, sums and shifts, and its factor. NaN if unknown."""
    args = trainer.args
    streams = {randomness.TORCH_CPU, randomness.PYTHON, randomness.NUMPY}
    streams.add(randomness.of_device(args.device))
    one = None if items is None else items * 0 + 1

    def loss(changes: Mapping[str, Any] = {}, items: Any = one) -> Tensor:
        batch: Any = copy(inputs)
        batch.update(changes)
        with torch.no_grad(), randomness.forked(streams, None):
            value = trainer.compute_loss(trainer.model, batch, num_items_in_batch=items)
        return torch.as_tensor(value).float().mean().abs()

    usual = loss()
    divides = one is not None and bool(usual > 2 * loss(items=one * 1000))
    sums = has_own_loss(trainer) and not divides and bool(loss(_doubled(inputs)) > 1.5 * usual)

    shifts = False
    if heads.is_decoder_only(trainer.model) and isinstance(labels := inputs.get("labels"), Tensor):
        # A loss that shifts never reads the first label.
        none, first = (torch.full_like(labels, IGNORE_INDEX) for _ in range(2))
        first[:, 0] = 0
        shifts = loss({"labels": none}).allclose(loss({"labels": first}), 1e-2, equal_nan=True)

    alone = usual
    if args.gradient_accumulation_steps * args.world_size > 1 or args.n_gpu > 1:
        with (
            replaced(args, average_tokens_across_devices=False, gradient_accumulation_steps=1),
            replaced(trainer, current_gradient_accumulation_steps=1),
        ):
            alone = loss()
    found = torch.tensor([divides, sums, shifts, float(usual / alone)], device=args.device)
    return found.where(found.isfinite().all(), torch.nan)


def _doubled(inputs: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: value * 2 if isinstance(value, list) else torch.cat([value, value])
        for name, value in inputs.items()
        if isinstance(value, list) or (isinstance(value, Tensor) and value.ndim)
    }
