"""The wrapper for the retrospective loss."""

import warnings
from pathlib import Path
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from retroopt._sources.snapshot import PastMode
from retroopt._sources.source import Request
from retroopt._terms.retrospective import Norm, Retrospective
from retroopt._terms.task import Activation
from retroopt._wrappers.presets import Preset, no_effect, source_for

SAFE_PERIOD = 50
_NOT_THE_USERS = tuple(str(Path(file).parent) for file in (__file__, torch.__file__))


class ShortPeriodWarning(UserWarning):
    """The past is so recent that pushing away from it can destroy training.

    It comes with a period under 50 steps, or with a sample memory if an epoch is that short. A
    period of 1 or 2 is spared if the model has an ``nn.Dropout`` of 0.5 or more, ``kappa <= 4`` and
    ``weight <= 0.2``. There is no warning while ``kappa`` or ``weight`` is 0.
    """


class RetroWrapper(Preset):
    """Train any optimizer with the retrospective loss (Jandial et al., KDD 2020).

    The term, :func:`retrospective_loss`, pushes the output toward the target and away from the
    output of an earlier copy of the weights, the *snapshot*.

    You can read each option as an attribute, except ``compile``, ``memory_device`` and
    ``process_group``. You can set ``weight`` and ``kappa`` between steps. An option that would have
    no effect, such as ``compile`` with a memory, is an error.

    Args:
        optimizer: The optimizer to wrap. It is then ``opt.base``, and the wrapper passes on its
            public attributes and methods.
        model: The module that it trains.
        kappa: The strength of the push away from the past. At 0 the past model is not run.
        norm: ``"l1"``, or ``"l2"`` for the squared distance. By default the paper's L1 under
            softmax, and the squared distance elsewhere, where L1 would move the predicted mean.
        weight: Multiplies the term. 1 is the paper's Eq. 1, which often harms a classifier. At 0
            the past model is not run.
        period: Steps between snapshots, by default 50. None leaves them to :meth:`snapshot`. A
            shorter period can give a :class:`ShortPeriodWarning`.
        warmup: Steps before the term comes on. Until then, training is bit for bit that of the
            wrapped optimizer.
        activation: What the output stands for: ``"softmax"`` for one class out of many,
            ``"sigmoid"`` for binary or multi-label logits, or ``"identity"`` for regression. Class
            indices imply softmax; other targets need it stated.
        memory: ``len(dataset)``, to use each sample's last output in place of a past model.
        past_mode: The mode of the past model. ``"train"`` is for models whose eval output differs
            in kind, such as a generator with BatchNorm. Layers that you keep in eval mode stay so.
        compile: Compile the past model's forward pass. If that fails, it warns and runs uncompiled.
        memory_device: Where a sample memory lives. By default with the outputs; ``"cpu"`` if it is
            too large for the GPU.
        process_group: The ranks that share a memory. By default, all.

    Example:
        >>> import torch.nn.functional as F
        >>> model = torch.nn.Linear(4, 3)
        >>> x, y = torch.randn(8, 4), torch.randint(3, (8,))
        >>> opt = RetroWrapper(torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.5), model)
        >>> before = opt.step(lambda net: net(x), target=y, criterion=F.cross_entropy)
        >>> bool(F.cross_entropy(model(x), y) < before)
        True
    """

    kappa: float
    norm: Norm | None
    memory: int | None

    def __init__(
        self,
        optimizer: Optimizer,
        model: nn.Module,
        *,
        kappa: float = 2.0,
        norm: Norm | None = None,
        weight: float = 0.1,
        period: int | None = SAFE_PERIOD,
        warmup: int = 0,
        activation: Activation | None = None,
        memory: int | None = None,
        past_mode: PastMode = "eval",
        compile: bool = False,
        memory_device: torch.device | str | None = None,
        process_group: "dist.ProcessGroup | None" = None,
    ) -> None:
        if isinstance(memory, str):
            raise ValueError(
                f"RetroWrapper needs each sample's own past, which memory={memory!r} does not "
                "keep. Use memory=len(dataset), or the snapshot, or DistillWrapper."
            )
        if memory is not None and period not in (SAFE_PERIOD, None):
            raise no_effect("period", period, with_memory=True)
        term = Retrospective(weight=weight, activation=activation, kappa=kappa, norm=norm)
        source = source_for(memory, period, 0.0, past_mode, compile, memory_device, process_group)
        super().__init__(optimizer, model, term, source, warmup)
        self._check_period()

    @property
    def period(self) -> int | None:
        return cast(int | None, self._source.settings.get("period", SAFE_PERIOD))

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name in ("kappa", "weight"):
            self._check_period()

    def _read(self, output: Any, *arguments: Any) -> tuple[Request, Tensor]:
        read = super()._read(output, *arguments)
        if self._clock.asked_for is None and self.memory is not None:
            steps = -(-self.memory // max(len(output), 1))
            cause = f"memory={self.memory} with batches of {len(output)}"
            self._warn_if_recent(steps, cause, "the snapshot, DistillWrapper")
        return read

    def _check_period(self) -> None:
        dropouts = (m.p for m in self._model.modules() if isinstance(m, nn.Dropout))
        # Dropout damps the feedback. This is the region in which we measured no real harm.
        damped = self.kappa <= 4 and self.weight <= 0.2 and any(p >= 0.5 for p in dropouts)
        if self.period is not None and not (self.period <= 2 and damped):
            self._warn_if_recent(self.period, f"period={self.period}", "a longer period")

    def _warn_if_recent(self, steps: int, cause: str, remedy: str) -> None:
        if steps < SAFE_PERIOD and self.kappa > 0 and self.weight > 0:
            warnings.warn(
                f"{cause} renews the past every {steps} steps. With kappa > 0, a period under "
                f"{SAFE_PERIOD} can cost many points of accuracy, unless it is 1 or 2 and the "
                f"model has dropout of 0.5 or more. Use {remedy} or kappa=0, or check with "
                "retroopt.compare.",
                ShortPeriodWarning,
                skip_file_prefixes=_NOT_THE_USERS,
            )
