"""The two models of the built-in studies."""

from torch import nn


def mlp(features: int = 64, classes: int = 10) -> nn.Sequential:
    return nn.Sequential(nn.Linear(features, 128), nn.ReLU(), nn.Linear(128, classes))


def lenet(classes: int = 10, *, features: int = 400, batch_norm: bool = False) -> nn.Sequential:
    """LeNet-5 with ReLU and max pooling. The default ``features`` is for 28 x 28 images."""

    def stage(inputs: int, outputs: int, padding: int) -> list[nn.Module]:
        norm = [nn.BatchNorm2d(outputs)] if batch_norm else []
        return [nn.Conv2d(inputs, outputs, 5, padding=padding), *norm, nn.ReLU(), nn.MaxPool2d(2)]

    return nn.Sequential(
        *stage(1, 6, padding=2),
        *stage(6, 16, padding=0),
        nn.Flatten(),
        nn.Linear(features, 120),
        nn.ReLU(),
        nn.Linear(120, 84),
        nn.ReLU(),
        nn.Linear(84, classes),
    )
