"""Time every arm on one workload."""

import re
import warnings
from functools import partial
from statistics import median
from typing import Any

import torch
from torch import Tensor, nn
from torch.profiler import profile
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.speed import arms, timing
from benchmarks.speed.workloads import WORKLOADS
from retroopt import ShortPeriodWarning, distillation_loss, retrospective_loss

PERIOD = 50
_PRODUCTS = re.compile(r"aten::(add|b|badd|baddb)?mm|.*(conv|rnn_layer|flash_attention).*")


def timed(
    bench: arms.Bench, arm_names: list[str], budget: float
) -> tuple[dict[str, list[float]], dict[str, float]]:
    """For each arm that fits, the seconds of a step in each round, and of its first four steps."""
    warnings.simplefilter("ignore", ShortPeriodWarning)
    torch.compiler.reset()
    classes, device = bench.labels.max(), bench.labels.device
    too_large = "memory" if classes > 10_000 else "10M" if classes > 100 else None
    arm_names = [arm for arm in arm_names if not (too_large and too_large in arm)]
    built = {arm: arms.ARMS[arm](bench) for arm in arm_names}
    start_up = {arm: timing.seconds(built[arm].step, device, 4) * 4 for arm in built}

    times = timing.interleaved({arm: built[arm].step for arm in built}, device, budget)
    for arm, (_, refresh) in built.items():
        if refresh is not None:
            share = median(timing.seconds(refresh, device) for _ in range(5)) / PERIOD
            times[arm] = [step + share for step in times[arm]]
    return times, start_up


def measure(name: str, arm_names: list[str], device: torch.device, budget: float) -> dict[str, Any]:
    bench = bench_for(name, device)
    times, start_up = timed(bench, arm_names, budget)
    results = {}
    for arm in times:
        by_hand = f"{arm.split()[0]} by hand"
        results[arm] = {
            "to_plain": timing.paired_ratio(times[arm], times["plain"]),
            "to_hand": timing.paired_ratio(times[arm], times[by_hand])
            if by_hand in times
            else None,
            "start_up_seconds": round(start_up[arm], 2),
            "peak_bytes": timing.peak_bytes(partial(_two_steps, arm, bench), device)
            if arm in ("plain", "retro by hand", "retro step()")
            else None,
        }
    return {
        "plain_seconds": median(times["plain"]),
        "rounds": len(times["plain"]),
        "floor_seconds": _floor(bench, device),
        "kernel_seconds": _kernel_seconds(bench),
        "arms": results,
    }


def large_logits(device: torch.device, rows: int, classes: int) -> dict[str, Any]:
    """Each term's peak memory and time, beside those of the task loss alone."""
    labels = torch.randint(classes, (rows,), device=device)
    output = torch.randn(rows, classes, device=device, requires_grad=True)
    terms = {
        "plain": None,
        "retro by hand": arms.retrospective_by_hand,
        "retro": retrospective_loss,
        "distill by hand": arms.distillation_by_hand,
        "distill": partial(distillation_loss, tolerance=0.1),
    }

    def work(term: Any) -> None:
        loss = nn.functional.cross_entropy(output, labels)
        if term is not None:  # The past output is part of what a term costs.
            loss = loss + term(output, output.detach() * 0.9, labels)
        torch.autograd.grad(loss, output)

    return {
        name: {
            "peak_bytes": timing.peak_bytes(partial(work, term), device),
            "seconds": min(timing.seconds(partial(work, term), device) for _ in range(2)),
        }
        for name, term in terms.items()
    }


def bench_for(name: str, device: torch.device) -> arms.Bench:
    torch.manual_seed(0)
    model, inputs, bf16 = WORKLOADS[name]()
    model, inputs = model.to(device), tuple(tensor.to(device) for tensor in inputs)

    def forward(net: nn.Module) -> Tensor:
        output: Tensor = net(*inputs)
        return output

    def forward_bf16(net: nn.Module) -> Tensor:
        with torch.autocast(device.type, torch.bfloat16):
            return forward(net)

    with torch.no_grad():
        rows, classes = forward(model).shape
    # So slow that the one batch is never fitted, which would bring in slow subnormal numbers.
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-5, momentum=0.5)
    labels = torch.randint(classes, (rows,), device=device)
    return arms.Bench(model, optimizer, forward_bf16 if bf16 else forward, labels)


def _two_steps(arm: str, bench: arms.Bench) -> None:
    """From building the arm, so that its copy of the weights counts."""
    step = arms.ARMS[arm](bench).step
    step()
    step()
    bench.optimizer.zero_grad()


def _floor(bench: arms.Bench, device: torch.device) -> float:
    """The time of a forward pass's matrix products, at the best rate that the machine reaches."""
    uncounted = torch.backends.mkldnn.flags(enabled=False, allow_tf32=None)  # Its LSTM kernel.
    with FlopCounterMode(display=False) as counter, uncounted:
        dtype = bench.forward(bench.model).dtype
    square = torch.randn(2048, 2048, device=device, dtype=dtype)
    images, kernels = square.view(64, 64, 32, 32), square[:18].view(64, 64, 3, 3)
    images = images.contiguous(memory_format=torch.channels_last)
    rates = [
        flops / timing.seconds(work, device)
        for flops, work in (
            (2 * 2048**3, lambda: square @ square),
            (2 * 64**3 * 9 * 30**2, lambda: torch.conv2d(images, kernels)),
        )
        for _ in range(5)
    ]
    return float(counter.get_total_flops() / max(rates))


def _kernel_seconds(bench: arms.Bench) -> float:
    """The time that an eager past pass spends inside its matrix products and convolutions."""
    bench.model.eval()
    torch.backends.mha.set_fastpath_enabled(False)  # Its one kernel would hide the products.
    samples = []
    for _ in range(5):
        with torch.no_grad(), profile() as profiler:
            for _ in range(3):
                bench.forward(bench.model)
        events = (e for e in profiler.key_averages() if _PRODUCTS.fullmatch(e.key))
        samples.append(sum(e.self_device_time_total or e.self_cpu_time_total for e in events) / 3e6)
    bench.model.train()
    torch.backends.mha.set_fastpath_enabled(True)
    return float(median(samples))
