"""The wrapper for distillation from the model's own past."""

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

from retroopt._sources.snapshot import PastMode
from retroopt._terms.distillation import Distillation
from retroopt._terms.task import Activation
from retroopt._wrappers.presets import Preset, source_for

DECAY_A_VISIT = 0.5


class DistillWrapper(Preset):
    """Train any optimizer with a pull toward the model's own past.

    The term is :func:`distillation_loss`. The teacher is a moving average of the weights, as in
    mean teacher, or with ``memory`` of each sample's outputs, as in temporal ensembling. The pull
    fades where the past is far from the present.

    Args:
        optimizer: The optimizer to wrap.
        model: The module that it trains.
        weight: Multiplies the term.
        temperature: Softens both distributions.
        tolerance: The divergence beyond which the pull fades. With None it never does.
        agreement: Set it to 3 if many labels are wrong.
        decay: How much of the average survives an update. By default 0.5 a visit for the memory.
            For the weights it grows to 0.999, so that the past lags by a tenth of the steps so far.
        warmup: Steps before the term comes on.
        activation: ``"softmax"``, ``"sigmoid"`` or ``"identity"``. Class indices imply softmax.
        memory: ``len(dataset)``, to average each sample's outputs and run no past model.
        past_mode: Run the past model in ``"eval"`` or ``"train"`` mode.
        compile: Compile the past model's forward pass.
        memory_device: Where the memory lives. By default, with the outputs.
        process_group: The ranks that share the memory. By default, all.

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
        weight: float = 1.0,
        temperature: float = 3.0,
        tolerance: float | None = 0.1,
        agreement: float = 0.0,
        decay: float | None = None,
        warmup: int = 0,
        activation: Activation | None = None,
        memory: int | None = None,
        past_mode: PastMode = "eval",
        compile: bool = False,
        memory_device: torch.device | str | None = None,
        process_group: "dist.ProcessGroup | None" = None,
    ) -> None:
        if decay is None and memory is not None:
            decay = DECAY_A_VISIT
        settings = {"temperature": temperature, "tolerance": tolerance, "agreement": agreement}
        term = Distillation(weight=weight, activation=activation, **settings)
        source = source_for(memory, 1, decay, past_mode, compile, memory_device, process_group)
        super().__init__(optimizer, model, term, source, warmup)
