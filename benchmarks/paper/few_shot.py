"""5-way 5-shot classification (Table 2), in the setting of Chen et al. (2019)."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.data import few_shot
from benchmarks.models import backbones
from benchmarks.paper.arms import Schedule
from benchmarks.paper.workload import (
    Reports,
    Workload,
    at_best_validation,
    operations,
    placed,
    report_count,
)
from retroopt import Wrap
from retroopt._studies.data import Split, Splits
from retroopt._studies.training import batches, predict, report_steps

WAYS, SHOTS, QUERIES = 5, 5, 15
EPISODES_AN_EPOCH, TEST_EPISODES, BATCH_SIZE = 100, 600, 16
_CUB_SIDE = {4: 84, 6: 84, 34: 224}


def episodes(labels: Tensor, seed: int) -> Iterator[Tensor]:
    """Indices of shape (ways, shots + queries), without end."""
    generator = torch.Generator().manual_seed(seed)
    members = [(labels == label).nonzero()[:, 0] for label in labels.unique()]
    size = min(SHOTS + QUERIES, *map(len, members))
    while True:
        classes = (members[i] for i in torch.randperm(len(members), generator=generator)[:WAYS])
        yield torch.stack([c[torch.randperm(len(c), generator=generator)[:size]] for c in classes])


def by_prototypes(features: Tensor) -> Tensor:
    """From (..., ways, shots + queries, features) to each query's logits."""
    prototypes, queries = features[..., :SHOTS, :].mean(-2), features[..., SHOTS:, :]
    return -(queries.flatten(-3, -2).unsqueeze(-2) - prototypes.unsqueeze(-3)).square().sum(-1)


def _cosines(features: Tensor, weights: Tensor) -> Tensor:
    scale = 2 if weights.shape[-2] <= 200 else 10  # Many classes need sharper logits.
    return scale * F.normalize(features, dim=-1) @ F.normalize(weights, dim=-1).mT


def _by_new_cosine_head(features: Tensor) -> Tensor:
    """Baseline++ at test time: fit a head to each episode's shots, all episodes at once."""
    shots, queries = features[:, :, :SHOTS].flatten(1, 2), features[:, :, SHOTS:].flatten(1, 2)
    labels = episode_labels(SHOTS).repeat(len(features))
    start = torch.randn(WAYS, features.shape[3], generator=torch.Generator().manual_seed(0))
    weights = F.normalize(start).repeat(len(features), 1, 1).requires_grad_()
    optimizer = torch.optim.Adam([weights], lr=0.01)
    for _ in range(100):
        optimizer.zero_grad()
        F.cross_entropy(_cosines(shots, weights).flatten(0, 1), labels).backward()
        optimizer.step()
    return _cosines(queries, weights.detach())


def episode_labels(each: int) -> Tensor:
    return torch.arange(WAYS).repeat_interleave(each)


def _accuracy(body: nn.Module, split: Split, classify: Callable[[Tensor], Tensor]) -> float:
    """On the same episodes for every arm and seed."""
    count = min(TEST_EPISODES, len(split.labels))
    drawn = torch.stack(list(islice(episodes(split.labels, seed=0), count)))
    features, labels = predict(body, split), episode_labels(drawn.shape[2] - SHOTS)
    guesses = torch.cat([classify(features[some]).argmax(2) for some in drawn.split(100)])
    return 100 * (guesses == labels).double().mean().item()


def _backbone(depth: int, channels: int, side: int) -> nn.Module:
    if depth == 34:
        return backbones.resnet(depth, channels, None, small=side < 224)
    return backbones.convnet(depth, channels)


class _Network(nn.Module):
    """A backbone. With ``classes`` it has Baseline++'s head; without, it takes an episode."""

    def __init__(self, depth: int, example: Tensor, classes: int | None) -> None:
        super().__init__()
        channels, side = example.shape[1:3]
        self.body = _backbone(depth, channels, side)
        with torch.no_grad():
            features = self.body.eval()(example.float()).shape[1]
        self.head = nn.Parameter(F.normalize(torch.randn(classes, features))) if classes else None

    def forward(self, images: Tensor) -> Tensor:
        if self.head is None:
            return by_prototypes(self.body(images.flatten(0, 1)).unflatten(0, images.shape[:2]))
        return _cosines(self.body(images), self.head)


def _train(
    method: str,
    depth: int,
    data: Splits,
    steps: int,
    seed: int,
    wrap: Wrap,
    device: str,
    label_smoothing: float = 0.0,
) -> Reports:
    episodic, (train, validation, test) = method == "protonet", data
    classes = None if episodic else int(train.labels.max()) + 1
    model = placed(_Network(depth, train.inputs[:1], classes), device).train()
    opt = wrap(torch.optim.Adam(model.parameters()), model)
    criterion = partial(F.cross_entropy, label_smoothing=label_smoothing)
    order = (
        episodes(train.labels, seed) if episodic else batches(len(train.labels), BATCH_SIZE, seed)
    )
    accuracy = partial(
        _accuracy, model.body, classify=by_prototypes if episodic else _by_new_cosine_head
    )

    def reports() -> Reports:
        for step, index in enumerate(islice(order, steps), 1):
            x, y = train.batch(index, device)
            target = episode_labels(index.shape[1] - SHOTS).to(device) if episodic else y
            opt.step(lambda net: net(x), target=target, criterion=criterion)
            if step in report_steps(steps, report_count(steps)):
                yield {"validation_accuracy": accuracy(validation), "test_accuracy": accuracy(test)}

    return at_best_validation(reports(), "accuracy", "max")


def _schedule(method: str, depth: int, data: Splits) -> Schedule:
    if method == "protonet":
        return Schedule(400 * EPISODES_AN_EPOCH, EPISODES_AN_EPOCH, 280 / 400 * (depth == 34))
    epoch = len(data.train.labels) // BATCH_SIZE
    return Schedule(200 * epoch, epoch, 150 / 200 * (depth == 34))


def _operations_on_cub(method: str, depth: int) -> float:
    """Half of its 11,788 images are trained on."""
    episodic = 400 * EPISODES_AN_EPOCH * WAYS * (SHOTS + QUERIES)
    side, samples = _CUB_SIDE[depth], episodic if method == "protonet" else 200 * 11_788 // 2
    return operations(partial(_backbone, depth, 3, side), (3, side, side), samples)


WORKLOADS = {
    f"{name}-{method}-{backbone}": Workload(
        few_shot.omniglot if name == "omniglot" else partial(few_shot.cub, _CUB_SIDE[depth]),
        few_shot.generated,
        partial(_schedule, method, depth),
        partial(_train, method, depth),
        WAYS if method == "protonet" else base_classes,
        "test_accuracy",
        "max",
        operations=partial(_operations_on_cub, method, depth) if name == "cub" else None,
    )
    for name, base_classes in (("omniglot", 884), ("cub", 100))
    for method in ("protonet", "baseline++")
    for backbone, depth in (("conv4", 4), ("conv6", 6), ("resnet-34", 34))
}
