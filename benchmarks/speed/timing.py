"""Interleaved timing, and peak memory."""

import platform
import random
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from statistics import median

import numpy as np
import torch
from scipy import stats
from torch.profiler import ProfilerActivity, profile


def seconds(work: Callable[[], object], device: torch.device, repeats: int = 1) -> float:
    synchronize = torch.get_device_module(device).synchronize
    synchronize()
    began = time.perf_counter()
    for _ in range(repeats):
        work()
    synchronize()
    return (time.perf_counter() - began) / repeats


def interleaved(
    arms: Mapping[str, Callable[[], object]], device: torch.device, budget: float
) -> dict[str, list[float]]:
    """Seconds a call, for each arm in each round. Every round runs all arms in a new order."""
    typical = median(seconds(work, device, 2) for work in arms.values())
    # Quick steps are timed in blocks, after one call that refills the processor's caches.
    repeats = max(1, min(20, round(0.02 / typical)))
    times: dict[str, list[float]] = {name: [] for name in arms}
    shuffler, deadline, rounds = random.Random(0), time.perf_counter() + budget, 0
    while rounds < 7 or time.perf_counter() < deadline:
        for name in shuffler.sample(list(arms), len(arms)):
            if repeats > 1:
                arms[name]()
            times[name].append(seconds(arms[name], device, repeats))
        rounds += 1
    return times


def paired_ratio(times: list[float], reference: list[float]) -> list[float]:
    """The median of the rounds' ratios, and its 95% interval from order statistics."""
    ratios = np.sort(np.divide(times, reference))
    rank = max(int(stats.binom.ppf(0.025, len(ratios), 0.5)) - 1, 0)
    return [round(float(r), 4) for r in (np.median(ratios), ratios[rank], ratios[-1 - rank])]


def peak_bytes(work: Callable[[], object], device: torch.device) -> int:
    """The most tensor memory in use at once, above that at the start."""
    activities = [ProfilerActivity.CPU] + [ProfilerActivity.CUDA] * (device.type == "cuda")
    with profile(activities=activities, profile_memory=True) as profiler:
        work()
    events = profiler.profiler.kineto_results.events()
    changes = sorted(
        (event.start_ns(), event.nbytes())
        for event in events
        if event.name() == "[memory]" and event.device_type().name.lower() == device.type
    )
    return int(np.cumsum([0, *(size for _, size in changes)]).max())


def hardware(device: torch.device) -> str:
    name = platform.processor()
    if device.type == "cuda":
        name = torch.cuda.get_device_name(device)
    elif (cpuinfo := Path("/proc/cpuinfo")).exists():
        name = cpuinfo.read_text().partition("model name")[2].partition("\n")[0].strip("\t :")
    vectors = torch.backends.cpu.get_cpu_capability()
    return f"{name} ({vectors}, {torch.get_num_threads()} threads), torch {torch.__version__}"
