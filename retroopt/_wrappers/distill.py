"""The wrapper for distillation from the model's own past."""

from typing import Literal

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

from retroopt._sources.snapshot import PastMode
from retroopt._terms.class_distillation import ClassDistillation
from retroopt._terms.distillation import Distillation
from retroopt._terms.task import Activation
from retroopt._wrappers.presets import Preset, source_for

Auto = Literal["auto"]

DECAY_A_VISIT = 0.5
RECIPE = {"weight": 1.0, "temperature": 3.0, "tolerance": 0.1}
CLASS_RECIPE = {"weight": 1.0, "temperature": 8.0, "tolerance": None}


class DistillWrapper(Preset):
    """Train any optimizer with a pull toward the model's own past.

    The term is :func:`distillation_loss`, and its teacher is a moving average of the past.
    ``memory`` chooses what is averaged.

    You can set ``weight``, ``temperature``, ``tolerance`` and ``agreement`` between steps. The
    options that are not listed here are those of :class:`RetroWrapper`.

    Args:
        memory: None averages the weights, and needs a closure and a second forward pass.
            ``"classes"`` averages the outputs of each class, and needs nothing more. Its term
            also asks for a margin, which keeps the probabilities sound.
            ``len(dataset)`` averages the outputs of each sample, and needs ``index=``.
        weight: Multiplies the term: by default 1. At 0, a snapshot is a plain weight average, to
            read with :meth:`past_weights`.
        temperature: Softens both distributions: by default 3, or 8 for the class memory.
        tolerance: The divergence beyond which the pull fades: by default 0.1. With None, which is
            the class memory's default, it never does.
        agreement: Set it to 3, with a sample memory, if many labels are wrong. It holds each output
            to the class that its past favours. It is an error under ``"identity"``.
        decay: Each update sets ``past = decay * past + (1 - decay) * now``. By default it is 0.5
            for a sample. For the weights and for a class it grows, so that the past lags by a share
            of the run.

    Example:
        >>> import torch.nn.functional as F
        >>> model = torch.nn.Linear(4, 3)
        >>> x, y, i = torch.randn(8, 4), torch.randint(3, (8,)), torch.arange(8)
        >>> opt = DistillWrapper(torch.optim.Adam(model.parameters(), lr=0.1), model, memory=8)
        >>> for epoch in range(2):
        ...     _ = opt.step(lambda net: net(x), target=y, criterion=F.cross_entropy, index=i)
        ...     print(bool(opt.last_term > 0))  # A sample has no past at its first visit.
        False
        True
    """

    temperature: float
    tolerance: float | None
    agreement: float
    decay: float | None

    def __init__(
        self,
        optimizer: Optimizer,
        model: nn.Module,
        *,
        weight: float | Auto = "auto",
        temperature: float | Auto = "auto",
        tolerance: float | Auto | None = "auto",
        agreement: float = 0.0,
        decay: float | None = None,
        warmup: int = 0,
        activation: Activation | None = None,
        memory: int | Literal["classes"] | None = None,
        past_mode: PastMode = "eval",
        compile: bool = False,
        memory_device: torch.device | str | None = None,
        process_group: "dist.ProcessGroup | None" = None,
    ) -> None:
        if decay is None and memory not in (None, "classes"):
            decay = DECAY_A_VISIT
        given = {"weight": weight, "temperature": temperature, "tolerance": tolerance}
        by_class = memory == "classes"
        kind, recipe = (ClassDistillation, CLASS_RECIPE) if by_class else (Distillation, RECIPE)
        settings = {name: recipe[name] if x == "auto" else x for name, x in given.items()}
        term = kind(agreement=agreement, activation=activation, **settings)
        source = source_for(memory, 1, decay, past_mode, compile, memory_device, process_group)
        super().__init__(optimizer, model, term, source, warmup)
