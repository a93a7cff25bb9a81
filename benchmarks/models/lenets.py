"""LeNet-5, with the choices that the paper leaves open."""

from torch import Tensor, nn


class _Standardise(nn.Module):
    def forward(self, images: Tensor) -> Tensor:
        return (images - 0.286) / 0.353  # Fashion-MNIST's mean and deviation.


def lenet(
    activation: type[nn.Module] = nn.ReLU,
    *,
    standardise: bool = False,
    batch_norm: bool = False,
    dropout: float = 0.0,
    softmax: bool = False,
) -> nn.Sequential:
    """``softmax`` ends it with probabilities, which the cross-entropy then takes for logits."""

    def stage(inputs: int, outputs: int, padding: int) -> list[nn.Module]:
        norm = [nn.BatchNorm2d(outputs)] if batch_norm else []
        # Pooling first gives the same function, and leaves the activation a quarter of the work.
        return [
            nn.Conv2d(inputs, outputs, 5, padding=padding),
            *norm,
            nn.MaxPool2d(2),
            activation(),
        ]

    def dense(inputs: int, outputs: int) -> list[nn.Module]:
        return [nn.Linear(inputs, outputs), activation(), nn.Dropout(dropout)]

    return nn.Sequential(
        *[_Standardise()] * standardise,
        *stage(1, 6, padding=2),
        *stage(6, 16, padding=0),
        nn.Flatten(),
        *dense(400, 120),
        *dense(120, 84),
        nn.Linear(84, 10),
        *[nn.Softmax(1)] * softmax,
    )
