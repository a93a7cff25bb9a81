"""The 15 corruptions of Hendrycks and Dietterich (2019), and the two scores built on them."""

from collections.abc import Mapping
from statistics import fmean

import numpy as np
import torch
import torch.nn.functional as F

from retroopt._studies.data import Split

NAMES = (
    *("gaussian_noise", "shot_noise", "impulse_noise"),
    *("defocus_blur", "glass_blur", "motion_blur", "zoom_blur"),
    *("snow", "frost", "fog", "brightness"),
    *("contrast", "elastic_transform", "pixelate", "jpeg_compression"),
)
_SEEDED_APART = ("impulse_noise", "glass_blur")  # The others draw from NumPy's global generator.


def corrupted(clean: Split, name: str) -> list[Split]:
    """One corruption at its five severities."""
    from imagecorruptions import corrupt  # It brings in OpenCV and Numba.

    margin = max(0, (32 - clean.inputs.shape[-1]) // 2)  # The library needs 32 pixels a side.
    images = F.pad(clean.inputs, (margin,) * 4).expand(-1, 3, -1, -1).permute(0, 2, 3, 1).numpy()
    np.random.seed(0)
    splits = []
    for severity in range(1, 6):
        arrays = [
            corrupt(image.copy(), severity, name, **({"seed": i} if name in _SEEDED_APART else {}))
            for i, image in enumerate(images)
        ]
        inputs = F.pad(torch.tensor(np.stack(arrays)).permute(0, 3, 1, 2), (-margin,) * 4)
        if clean.inputs.shape[1] == 1:
            inputs = inputs.float().mean(1, keepdim=True).round().byte()
        splits.append(Split(inputs.contiguous(), clean.labels))
    return splits


def mean_corruption_error(
    errors: Mapping[str, float], baseline: Mapping[str, float], *, relative: bool
) -> float:
    """100 is level with the baseline. ``relative`` first takes off each model's clean error."""
    own, theirs = (errors["clean"], baseline["clean"]) if relative else (0.0, 0.0)
    return 100 * fmean((errors[name] - own) / (baseline[name] - theirs) for name in NAMES)
