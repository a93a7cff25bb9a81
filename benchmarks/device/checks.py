"""Each check uses one feature on a device, and returns numbers that the CPU must give too.

Indices stay on the CPU, where a ``DataLoader`` leaves them.
"""

import copy
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import retroopt
from retroopt import DistillWrapper, RetroWrapper

Check = Callable[[torch.device], Any]
Batch = tuple[Tensor, Tensor, Tensor]
Wrapper = RetroWrapper | DistillWrapper

SAMPLES, CLASSES = 48, 3
# The squared distance, because under L1 a device's rounding may flip a gradient's sign.
WRAPPERS: dict[str, Callable[..., Wrapper]] = {
    "retro snapshot": partial(RetroWrapper, period=3, norm="l2"),
    "retro memory": partial(RetroWrapper, memory=SAMPLES, norm="l2"),
    "distill average": DistillWrapper,
    "distill memory": partial(DistillWrapper, memory=SAMPLES),
    "distill host memory": partial(DistillWrapper, memory=SAMPLES, memory_device="cpu"),
    "distill class memory": partial(DistillWrapper, memory="classes"),
}


def batches(device: torch.device, steps: int) -> Iterator[Batch]:
    """Indices, inputs and labels. An index may repeat within a batch."""
    generator = torch.Generator().manual_seed(0)
    inputs = torch.randn(SAMPLES, 5, generator=generator)
    labels = inputs[:, :CLASSES].argmax(1)
    for index in torch.randint(SAMPLES, (steps, 24), generator=generator):
        yield index, inputs[index].to(device), labels[index].to(device)


def network(device: torch.device, depth: int = 1) -> nn.Module:
    torch.manual_seed(0)
    blocks = ((nn.Linear(5, 5, bias=False), nn.BatchNorm1d(5), nn.Tanh()) for _ in range(depth))
    return nn.Sequential(*(x for block in blocks for x in block), nn.Linear(5, CLASSES)).to(device)


def wrapped(name: str, model: nn.Module) -> Wrapper:
    return WRAPPERS[name](torch.optim.SGD(model.parameters(), 0.1, 0.5), model, warmup=1)


def own_loop(opt: Wrapper, model: nn.Module, batch: Batch) -> None:
    index, x, y = batch
    output = model(x)
    loss = F.cross_entropy(output, y) + opt.loss(output, y, lambda net: net(x), index=index)
    opt.zero_grad()
    loss.backward()
    opt.step()


def whole_step(opt: Wrapper, model: nn.Module, batch: Batch) -> None:
    index, x, y = batch
    opt.step(lambda net: net(x), target=y, criterion=F.cross_entropy, index=index)


FORMS = {"loss()": own_loop, "step()": whole_step}


def _training(name: str, form: str, device: torch.device) -> Any:
    """With a checkpoint half-way, which a new wrapper loads."""
    model = network(device)
    opt = wrapped(name, model)
    for step, batch in enumerate(batches(device, 8)):
        if step == 4:
            state, opt = copy.deepcopy(opt.state_dict()), wrapped(name, model)
            opt.load_state_dict(state)
        FORMS[form](opt, model, batch)
    return model.state_dict(), opt.last_term, opt.past_state_dict() if opt.memory is None else {}


def _soft_targets(name: str, activation: str, device: torch.device) -> Any:
    model = network(device)
    opt = wrapped(name, model)
    for index, x, y in batches(device, 4):
        output, target = model(x), F.one_hot(y, CLASSES) * 0.7 + 0.1
        opt.zero_grad()
        term = opt.loss(output, target, lambda net: net(x), index=index, activation=activation)
        (F.mse_loss(output, target) + term).backward()
        opt.step()
    return model.state_dict(), opt.last_term


def _audit(device: torch.device) -> Any:
    audit = retroopt.LabelAudit(SAMPLES)
    for index, x, y in batches(device, 40):
        audit.update(4 * x[:, :CLASSES], y.where(index.to(device) != 7, (y + 1) % CLASSES), index)
    result = audit.compute()
    return result.score, result.flagged, result.suggested


def _smoothness(device: torch.device, **options: Any) -> Any:
    torch.manual_seed(0)
    points, labels = torch.randn(500, 8).to(device).requires_grad_(), torch.randint(5, (500,))
    loss = retroopt.graph_smoothness_loss(points, labels, **options)
    return loss, 100 * torch.autograd.grad(loss, points)[0]


def _classifier(device: torch.device) -> Any:
    [(_, x, y)] = batches(device, 1)
    return retroopt.EmbeddingClassifier(network(device), "1-nn").fit(x, y).predict(x + 0.01)


def _comparison(device: torch.device) -> Any:
    def train(seed: int, wrap: retroopt.Wrap) -> Tensor:
        model = nn.Linear(5, CLASSES).to(device)
        opt = wrap(torch.optim.SGD(model.parameters(), 0.1), model)
        for batch in batches(device, 4):
            whole_step(opt, model, batch)
        return F.cross_entropy(model(batch[1]), batch[2])

    arms = {"distill": DistillWrapper}
    result = retroopt.compare(train, goal="min", seeds=2, arms=arms, directory=None, progress=False)
    return torch.tensor([run.history[-1]["score"] for run in result.runs])


CHECKS: dict[str, Check] = {
    **{f"{name}, {form}": partial(_training, name, form) for name in WRAPPERS for form in FORMS},
    **{
        f"{name}, soft targets under {activation}": partial(_soft_targets, name, activation)
        for name in WRAPPERS
        for activation in ("softmax", "sigmoid", "identity")
        if activation == "softmax" or "class" not in name
    },
    "audit": _audit,
    "smoothness": _smoothness,
    "smoothness, random walk": partial(_smoothness, laplacian="random-walk"),
    "smoothness, neighbors": partial(_smoothness, neighbors=5),
    "classifier": _classifier,
    "compare": _comparison,
}


def assert_as_on_cpu(name: str, device: torch.device) -> None:
    with warnings.catch_warnings(action="ignore", category=retroopt.ShortPeriodWarning):
        found, expected = CHECKS[name](device), CHECKS[name](torch.device("cpu"))
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-3, check_device=False)
