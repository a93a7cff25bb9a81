"""One update of a weight average, beside the libraries that users would otherwise take."""

from statistics import median
from typing import Any

import torch
from ema_pytorch import EMA  # type: ignore[import-untyped]
from timm.utils.model_ema import ModelEmaV3
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from benchmarks.speed import timing
from benchmarks.speed.workloads import WORKLOADS
from retroopt import DistillWrapper

DECAY = 0.99


class _Idle(torch.optim.SGD):
    """It updates nothing, so that a wrapper's step is the average's cost and no more."""

    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        pass


def measure(name: str, device: torch.device, budget: float) -> dict[str, Any]:
    model = WORKLOADS[name]().model.to(device)
    ours = DistillWrapper(_Idle(model.parameters()), model, weight=0, decay=DECAY)
    timms = ModelEmaV3(model, decay=DECAY)
    torchs = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(DECAY))
    emas = EMA(model, beta=DECAY, update_after_step=0, update_every=1, use_foreach=True)
    others = {
        "timm": lambda: timms.update(model),
        "ema-pytorch": emas.update,
        "AveragedModel": lambda: torchs.update_parameters(model),
    }
    times = timing.interleaved({"ours": ours.step, **others}, device, budget)
    ratios = {other: timing.paired_ratio(times["ours"], times[other]) for other in others}
    return {"seconds": median(times["ours"]), "to": ratios}
