"""The figures that Jandial et al. (2020) report, each with the workload that tests it."""

from typing import Any, NamedTuple


class Claim(NamedTuple):
    source: str
    setting: str
    reported: tuple[float, float] | None
    """Without the term, and with it. None where the paper only draws a better curve."""
    workload: str | None
    arm: str | None = None
    """The one arm that tests it. By default, the workload's planned arm."""
    grid: dict[str, Any] = {}  # noqa: RUF012

    @property
    def gain(self) -> float | None:
        return self.reported and abs(self.reported[1] - self.reported[0])


def _table(number: int, metric: str, rows: dict[str, tuple[float, float]]) -> list[Claim]:
    return [
        Claim(f"Table {number}", f"{name}, {metric}", pair, name) for name, pair in rows.items()
    ]


def _curve(number: int, study: str, value: object, arm: str, **grid: Any) -> Claim:
    name = f"ablation-{study}"
    return Claim(f"Figure {number}", f"{name}, {value}, error", None, name, arm, grid)


_IMAGES = {
    "fashion-mnist-lenet": (10.8, 9.4),
    "fashion-mnist-resnet-20": (7.6, 6.8),
    "svhn-vgg-11": (5.54, 4.70),
    "svhn-resnet-18": (4.42, 4.06),
    "cifar-10-resnet-44": (6.98, 6.55),
    "cifar-10-resnet-56": (6.86, 6.52),
    "cifar-10-resnet-110": (6.55, 6.29),
    "tiny-imagenet-resnet-18": (45.17, 43.14),
    "tiny-imagenet-resnet-50": (35.13, 34.69),
}
_FEW_SHOT = {
    "cub-protonet-conv4": (75.26, 78.64),
    "cub-protonet-conv6": (80.71, 81.78),
    "cub-protonet-resnet-34": (88.75, 89.99),
    "cub-baseline++-conv4": (79.03, 79.95),
    "cub-baseline++-conv6": (81.05, 81.35),
    "cub-baseline++-resnet-34": (82.23, 83.11),
}
_SPEECH = {"speech-commands-lenet": (10.26, 9.86), "speech-commands-vgg-11": (5.03, 4.16)}
_GRAPHS = {
    "cora-gcn": (80.85, 81.23),
    "cora-gcn-again": (80.85, 81.23),
    "cora-arma": (78.53, 79.45),
    "citeseer-gcn": (70.65, 71.25),
    "citeseer-arma": (63.63, 64.22),
}
# Tables 6 to 8 repeat some rows of Table 1 and of each other, which stand here once.
_MOMENTUM = {"lenet-momentum-0.7": (9.51, 8.94), "lenet-momentum-0.9": (10.05, 9.06)}
_WARM_UP = {
    "lenet-warmup-10000": (10.05, 9.3),
    "lenet-warmup-15000": (10.05, 9.33),
    "lenet-warmup-20000": (10.05, 9.06),
}
_NORM = {"lenet-l2": (10.8, 9.7), "fashion-mnist-resnet-20-l2": (7.6, 7.3)}

SUBJECTS = {
    "Table 1": "image classification",
    "Table 2": "few-shot classification",
    "Table 3": "emotion in dialogue, on licence-restricted data",
    "Table 4": "speech commands",
    "Table 5": "graphs",
    "Table 6": "momentum",
    "Table 7": "warm-up",
    "Table 8": "the squared distance",
    "Figure 5": "GANs",
    "Figure 7": "batch size",
    "Figure 8": "Adam",
    "Figure 9": "the period",
    "Figure 10": "the term in place of momentum",
}

CLAIMS = [
    *_table(1, "error", _IMAGES),
    *_table(2, "accuracy", _FEW_SHOT),
    Claim("Table 3", "IEMOCAP, F1", (62.60, 64.40), None),
    Claim("Table 3", "AVEC, MSE", (0.1798, 0.1772), None),
    *_table(4, "error", _SPEECH),
    *_table(5, "accuracy", _GRAPHS),
    *_table(6, "error", _MOMENTUM),
    *_table(7, "error", _WARM_UP),
    *_table(8, "error", _NORM),
    *(
        Claim("Figure 5", f"{data}-{kind}, Inception score", None, f"{data}-{kind}")
        for data in ("fashion-mnist", "cifar-10")
        for kind in ("dcgan", "lsgan", "acgan")
    ),
    *(_curve(7, "batch-size", size, "retrospective", batch_size=size) for size in (64, 128)),
    _curve(8, "optimizer", "Adam", "retrospective", preset="adam"),
    *(_curve(9, "period", period, f"period {period}") for period in (150, 200, 250)),
    Claim(
        "Figure 10", "lenet-without-momentum, error", None, "lenet-without-momentum", "term alone"
    ),
]
