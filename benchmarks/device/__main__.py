"""``python -m benchmarks.device``: check every feature on your accelerator, and time each arm."""

import argparse
import json
import subprocess
import sys
import time
import traceback
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import torch

from benchmarks.device import checks
from benchmarks.speed import arms, smoothness, steps, timing

_ROOT = Path(__file__).parents[2]
_CUDA_TESTS = (
    "tests/setups/test_cuda.py",
    "tests/setups/test_cuda_trainers.py",
    "tests/project/test_stacking.py",
)
_WORKLOADS = ("lenet", "resnet-20", "lstm", "encoder", "resnet-50", "gpt-2")
_SECONDS = 8  # Of timing, for each workload.
_LATEST_START = 8 * 60


def parts(device: torch.device, quick: bool) -> dict[str, Callable[[], Any]]:
    """The checks, and then the timings, with the slowest to start last."""
    found: dict[str, Callable[[], Any]] = {
        name: partial(checks.assert_as_on_cpu, name, device) for name in checks.CHECKS
    }
    if device.type == "cuda":
        found |= {file: partial(_cuda_tests, file) for file in _CUDA_TESTS}
    eager = arms.QUICK_TO_BUILD
    if quick:
        return found | {"mlp": partial(_overheads, "mlp", eager, device, 0)}
    found["logits"] = partial(steps.large_logits, device, 4096, 50257)
    found["smoothness, 4096 x 128"] = partial(smoothness.measure, 4096, 128, device, 2)
    for name in _WORKLOADS if device.type == "cuda" else _WORKLOADS[:4]:
        found[name] = partial(_overheads, name, eager, device, _SECONDS)
    compiled = ["plain", "retro by hand", "retro step()", "retro compiled"]
    found["resnet-20, compiled"] = partial(_overheads, "resnet-20", compiled, device, _SECONDS)
    return found


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.device", description=__doc__)
    parser.add_argument("--device", type=torch.device, help="default: this machine's accelerator")
    parser.add_argument("--quick", action="store_true", help="the checks, and one short timing")
    parser.add_argument("--out", type=Path, default=Path("retroopt-results"), help="for the report")
    options = parser.parse_args(arguments)
    device = options.device or torch.accelerator.current_accelerator(check_available=True)
    if device is None:
        parser.error("torch finds no accelerator; pass --device cpu to try the command without one")

    options.out.mkdir(parents=True, exist_ok=True)
    file, began = options.out / f"device-{device.type}.json", time.monotonic()
    report: dict[str, Any] = {"hardware": timing.hardware(device), "failed": {}, "skipped": []}
    print(report["hardware"])
    for name, part in parts(device, options.quick).items():
        if time.monotonic() - began > _LATEST_START:
            report["skipped"].append(name)
            print(f"{name}: skipped, for lack of time")
        else:
            _run(name, part, report)
        file.write_text(json.dumps(report, indent=1) + "\n")
    print(f"The report is in {file}.")
    if report["failed"]:
        sys.exit(f"Failed: {'; '.join(report['failed'])}. The report has the tracebacks.")


def _run(name: str, part: Callable[[], Any], report: dict[str, Any]) -> None:
    try:
        report[name] = part() or "ok"
        print(f"{name}: {json.dumps(report[name], indent=2)}", flush=True)
    except torch.OutOfMemoryError:
        report["skipped"].append(name)
        print(f"{name}: skipped, for lack of memory")
    except Exception as error:
        report["failed"][name] = traceback.format_exc()
        print(f"{name}: FAILED with {error!r:.200}", flush=True)


def _cuda_tests(file: str) -> None:
    """In a process of their own, since they change torch's settings."""
    command = [sys.executable, "-m", "pytest", "-q", "-n", "4", "--tb=short", file]
    done = subprocess.run(command, cwd=_ROOT, capture_output=True, text=True, timeout=240)
    if done.returncode:
        raise RuntimeError(done.stdout[-20_000:] or done.stderr)


def _overheads(name: str, names: list[str], device: torch.device, budget: float) -> dict[str, str]:
    """Each arm's time over the plain step's, with its 95% interval."""
    times, _ = steps.timed(steps.bench_for(name, device), names, budget)
    ratios = {arm: timing.paired_ratio(own, times["plain"]) for arm, own in times.items()}
    overheads = {
        arm: "{:+.1%} [{:+.1%}, {:+.1%}]".format(*(ratio - 1 for ratio in three))
        for arm, three in ratios.items()
    }
    return overheads | {"plain": f"{1000 * median(times['plain']):.2f} ms"}


if __name__ == "__main__":
    main()
