"""The wrapper for distillation from the model's own past."""

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

from retroopt._terms.distillation import check_agreement, distillation
from retroopt._terms.evaluate import Term
from retroopt._terms.task import Activation, Task
from retroopt._wrappers.core import PastMode, PastWrapper
from retroopt._wrappers.settings import Setting

DECAY_A_VISIT = 0.5


class DistillWrapper(PastWrapper):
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
        >>> import torch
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

    temperature = Setting[float](adjustable=True)
    tolerance = Setting[float | None](adjustable=True)
    agreement = Setting[float](adjustable=True)
    decay = Setting[float | None]()

    _method = "distillation"
    _needs_target = False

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
        settings = {
            "weight": weight,
            "temperature": temperature,
            "tolerance": tolerance,
            "agreement": agreement,
            "period": 1,
            "decay": decay,
            "warmup": warmup,
            "activation": activation,
            "memory": memory,
            "past_mode": past_mode,
        }
        super().__init__(
            optimizer,
            model,
            settings,
            compile=compile,
            memory_device=memory_device,
            process_group=process_group,
        )

    def _build_term(self) -> Term:
        return distillation(self.temperature, self.tolerance, self.agreement)

    def _review_task(self, task: Task) -> None:
        check_agreement(self.agreement, task.activation)
