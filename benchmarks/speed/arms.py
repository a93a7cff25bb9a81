"""The training steps to time. All arms share one model, and the state of one optimizer."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from retroopt import DistillWrapper, RetroWrapper

SAMPLES = 10_000


@dataclass
class Bench:
    model: nn.Module
    optimizer: torch.optim.Optimizer
    forward: Callable[[nn.Module], Tensor]
    labels: Tensor

    def optimizer_to_wrap(self) -> torch.optim.Optimizer:
        """A wrapper refuses steps that go around it, as those of the other arms would."""
        twin = type(self.optimizer)(self.model.parameters(), **self.optimizer.defaults)
        twin.state = self.optimizer.state
        return twin

    def descend(self, loss: Tensor, optimizer: torch.optim.Optimizer) -> None:
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


class Arm(NamedTuple):
    step: Callable[[], object]
    refresh: Callable[[], object] | None = None
    """Work that is done once a period. It is timed apart, and its share added to each step."""


def retrospective_by_hand(output: Tensor, past: Tensor, labels: Tensor) -> Tensor:
    now = output.softmax(1)
    one_hot = torch.zeros_like(now).scatter_(1, labels[:, None], 1.0)
    term = 3 * F.l1_loss(now, one_hot) - 2 * F.l1_loss(now, past.softmax(1))
    return term * (0.1 * output.shape[1])


def distillation_by_hand(output: Tensor, past: Tensor, labels: Tensor) -> Tensor:
    divergence = F.kl_div((output / 3).log_softmax(1), (past / 3).softmax(1), reduction="none")
    return 0.1 * (90 * divergence.sum(1)).log1p().mean()


def _plain(bench: Bench) -> Arm:
    def step() -> None:
        bench.descend(F.cross_entropy(bench.forward(bench.model), bench.labels), bench.optimizer)

    return Arm(step)


def _step_by_hand(bench: Bench, past_model: nn.Module, term: Callable[..., Tensor]) -> None:
    output = bench.forward(bench.model)
    with torch.no_grad():
        past = bench.forward(past_model)
    loss = F.cross_entropy(output, bench.labels) + term(output, past, bench.labels)
    bench.descend(loss, bench.optimizer)


def _retro_by_hand(bench: Bench) -> Arm:
    past = copy.deepcopy(bench.model).eval().requires_grad_(False)
    return Arm(
        partial(_step_by_hand, bench, past, retrospective_by_hand),
        lambda: past.load_state_dict(bench.model.state_dict()),
    )


def _distill_by_hand(bench: Bench) -> Arm:
    teacher = AveragedModel(bench.model, multi_avg_fn=get_ema_multi_avg_fn(0.99)).eval()

    def step() -> None:
        _step_by_hand(bench, teacher, distillation_by_hand)
        teacher.update_parameters(bench.model)

    return Arm(step)


def _memory_by_hand(bench: Bench) -> Arm:
    """The least that a memory can be: one read, the term and one write, with no check."""
    with torch.no_grad():
        classes = bench.forward(bench.model).shape[1]
    table = torch.zeros(SAMPLES, classes, device=bench.labels.device)
    index = torch.randperm(SAMPLES)[: len(bench.labels)]

    def step() -> None:
        output, past = bench.forward(bench.model), table[index]
        term = distillation_by_hand(output, past, bench.labels)
        table[index] = past.lerp(output.detach().to(past), 0.5)
        bench.descend(F.cross_entropy(output, bench.labels) + term, bench.optimizer)

    return Arm(step)


def _ours(wrapper: Any, bench: Bench, *, own_loop: bool = False, **settings: Any) -> Arm:
    periodic = wrapper is RetroWrapper and "memory" not in settings
    settings |= {"period": None} if periodic else {}
    opt = wrapper(bench.optimizer_to_wrap(), bench.model, **settings)
    batches: list[dict[str, Tensor]] = [{}]
    if isinstance(opt.memory, int):
        # Scattered over the table, and revisited, so that samples have a past.
        order = torch.randperm(opt.memory, device=bench.labels.device)
        batches = [{"index": order.roll(i)[: len(bench.labels)].clone()} for i in (0, 7, 15)]
    turn = 0

    def step() -> None:
        nonlocal turn
        turn += 1
        index = batches[turn % len(batches)]
        if own_loop:
            output = bench.forward(bench.model)
            term = opt.loss(output, bench.labels, bench.forward, **index)
            bench.descend(F.cross_entropy(output, bench.labels) + term, opt)
        else:
            opt.step(bench.forward, target=bench.labels, criterion=F.cross_entropy, **index)

    return Arm(step, opt.snapshot if periodic else None)


_retro, _distill = partial(_ours, RetroWrapper), partial(_ours, DistillWrapper)
_NEVER = 10**9

ARMS: dict[str, Callable[[Bench], Arm]] = {
    "plain": _plain,
    "retro by hand": _retro_by_hand,
    "retro step()": _retro,
    "retro loss()": partial(_retro, own_loop=True),
    "retro compiled": partial(_retro, compile=True),
    "distill by hand": _distill_by_hand,
    "distill step()": _distill,
    "distill loss()": partial(_distill, own_loop=True),
    "distill compiled": partial(_distill, compile=True),
    "memory by hand": _memory_by_hand,
    "retro memory": partial(_retro, memory=SAMPLES),
    "distill memory": partial(_distill, memory=SAMPLES),
    "distill memory loss()": partial(_distill, memory=SAMPLES, own_loop=True),
    "distill memory 10M": partial(_distill, memory=10_000_000),
    "class memory loss()": partial(_distill, memory="classes", own_loop=True),
    "retro warm-up": partial(_retro, warmup=_NEVER),
    "weight=0 loss()": partial(_retro, weight=0.0, own_loop=True),
    "distill warm-up": partial(_distill, warmup=_NEVER),
}
QUICK_TO_BUILD = [name for name in ARMS if not name.endswith(("compiled", "10M"))]
