"""The figures that Jandial et al. (2020) report, each with the workload that tests it."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple


class Claim(NamedTuple):
    source: str
    setting: str
    reported: str
    """Without the term, and with it."""
    workload: str | None
    stand_in: str | None = None
    arm: Callable[[int], str] | None = None
    """Names the one arm that tests it, given the steps. By default, any arm with the term does."""
    grid: dict[str, Any] = {}  # noqa: RUF012


_IMAGES = {
    "fashion-mnist-lenet": "10.8 → 9.4",
    "fashion-mnist-resnet-20": "7.6 → 6.8",
    "svhn-vgg-11": "5.54 → 4.70",
    "svhn-resnet-18": "4.42 → 4.06",
    "cifar-10-resnet-44": "6.98 → 6.55",
    "cifar-10-resnet-56": "6.86 → 6.52",
    "cifar-10-resnet-110": "6.55 → 6.29",
    "tiny-imagenet-resnet-18": "45.17 → 43.14",
    "tiny-imagenet-resnet-50": "35.13 → 34.69",
}
_FEW_SHOT = {
    "protonet-conv4": "75.26 → 78.64",
    "protonet-conv6": "80.71 → 81.78",
    "protonet-resnet-34": "88.75 → 89.99",
    "baseline++-conv4": "79.03 → 79.95",
    "baseline++-conv6": "81.05 → 81.35",
    "baseline++-resnet-34": "82.23 → 83.11",
}
_SPEECH = {"lenet": "10.26 → 9.86", "vgg-11": "5.03 → 4.16"}
_GRAPHS = {
    "cora-gcn": "80.85 → 81.23",
    "cora-arma": "78.53 → 79.45",
    "citeseer-gcn": "70.65 → 71.25",
    "citeseer-arma": "63.63 → 64.22",
}
_MOMENTUM = {0.5: "10.8 → 9.4", 0.7: "9.51 → 8.94", 0.9: "10.05 → 9.06"}
_WARM_UP = {
    0: "10.05 → 9.06",
    10_000: "10.05 → 9.3",
    15_000: "10.05 → 9.33",
    20_000: "10.05 → 9.06",
}
_NORMS = {
    ("lenet", "ablation-norm", "l1"): "10.8 → 9.4",
    ("lenet", "ablation-norm", "l2"): "10.8 → 9.7",
    ("resnet-20", "table-8-resnet-20", "l1"): "7.6 → 6.8",
    ("resnet-20", "table-8-resnet-20", "l2"): "7.6 → 7.3",
}


def _norm_arm(norm: str, steps: int) -> str:
    return f"norm {norm}"


def _warm_up_arm(warm_up: int, steps: int) -> str:
    """A shorter run warms up for the same share of its steps."""
    return f"warmup {steps * warm_up // 70_000}"


CLAIMS = [
    *(Claim("Table 1", f"{name}, error", figure, name) for name, figure in _IMAGES.items()),
    *(
        Claim("Table 2", f"cub-{name}, accuracy", figure, f"cub-{name}", f"omniglot-{name}")
        for name, figure in _FEW_SHOT.items()
    ),
    Claim("Table 3", "IEMOCAP, F1", "62.60 → 64.40", None, "meld-dialogue-rnn"),
    Claim("Table 3", "AVEC, MSE", "0.1798 → 0.1772", None, "emobank-mlp"),
    *(
        Claim(
            "Table 4",
            f"speech-commands-{name}, error",
            figure,
            f"speech-commands-{name}",
            f"spoken-digits-{name}",
        )
        for name, figure in _SPEECH.items()
    ),
    *(Claim("Table 5", f"{name}, accuracy", figure, name) for name, figure in _GRAPHS.items()),
    *(
        Claim(
            "Table 6", f"momentum {momentum}, error", figure, "table-6", grid={"momentum": momentum}
        )
        for momentum, figure in _MOMENTUM.items()
    ),
    *(
        Claim(
            "Table 7",
            f"warm-up {steps:,}, error",
            figure,
            "ablation-warmup",
            arm=partial(_warm_up_arm, steps),
        )
        for steps, figure in _WARM_UP.items()
    ),
    *(
        Claim("Table 8", f"{model}, {norm}, error", figure, workload, arm=partial(_norm_arm, norm))
        for (model, workload, norm), figure in _NORMS.items()
    ),
    *(
        Claim("Figure 5", f"{name}, Inception score", "higher", name, f"{name}-narrow")
        for data in ("fashion-mnist", "cifar-10")
        for name in (f"{data}-dcgan", f"{data}-lsgan", f"{data}-acgan")
    ),
]
