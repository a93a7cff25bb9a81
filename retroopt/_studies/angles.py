"""Where the term's gradient points, beside the task's gradient and the momentum buffer."""

import itertools
import math
from collections import defaultdict
from statistics import fmean

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from retroopt._wrappers.core import PastWrapper

ANGLES = ["angle_term_task", "angle_term_momentum", "angle_task_momentum"]


class AngleLog:
    """Angles in degrees, measured on the coming batch and averaged between reports."""

    # Shares no factor with the usual periods, so that every age of the snapshot is sampled.
    EVERY = 13

    def __init__(self) -> None:
        self._angles: dict[str, list[float]] = defaultdict(list)

    def measure(self, model: nn.Module, opt: PastWrapper, x: Tensor, y: Tensor) -> None:
        weights, output = list(model.parameters()), model(x)
        directions = {}
        if opt.active:
            term = opt.loss(output, y, lambda net: net(x))
            directions["term"] = torch.autograd.grad(term, weights, retain_graph=True)
        directions["task"] = torch.autograd.grad(F.cross_entropy(output, y), weights)
        if opt.state.get(weights[0], {}).get("momentum_buffer") is not None:
            directions["momentum"] = tuple(opt.state[w]["momentum_buffer"] for w in weights)

        joined = nn.utils.parameters_to_vector
        vectors = {k: joined(v).cpu().double() for k, v in directions.items()}  # MPS lacks float64.
        for (first, a), (second, b) in itertools.combinations(vectors.items(), 2):
            cosine = (a @ b / (a.norm() * b.norm())).clamp(-1, 1).item()
            if math.isfinite(cosine):
                self._angles[f"angle_{first}_{second}"].append(math.degrees(math.acos(cosine)))

    def report(self) -> dict[str, float]:
        angles, self._angles = self._angles, defaultdict(list)
        return {name: fmean(values) for name, values in angles.items()}
