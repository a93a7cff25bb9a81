"""``python -m benchmarks.trainer``: what the class memory adds to a step of the Trainer.

Run it on an idle machine. A step is all of the Trainer's loop: loading, both passes and the update.
"""

import argparse
import json
import random
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import torch
import transformers

from benchmarks.options import results_folder
from benchmarks.speed import timing
from retroopt import DistillWrapper
from retroopt.transformers import LookBackTrainer

BATCH, TOKENS, CLASSES, STEPS = 32, 16, 77, 4
# Layers, width and heads, and the share of the time. The weights are random.
ENCODERS = {"MiniLM-L6": (6, 384, 12, 0.75), "BERT-Tiny": (2, 128, 2, 0.25)}
ARMS: dict[str, Callable[..., Any]] = {
    "plain": transformers.Trainer,
    "class memory": partial(LookBackTrainer, wrap=partial(DistillWrapper, memory="classes")),
}


class _Stopwatch(transformers.TrainerCallback):  # type: ignore[misc]
    def __init__(self) -> None:
        self.moments: list[float] = []

    def on_step_end(self, args: Any, *_: Any, **__: Any) -> None:
        torch.get_device_module(args.device).synchronize()
        self.moments.append(time.perf_counter())


def step_seconds(build: Callable[..., Any]) -> float:
    """The first step is left out: it sets up the optimizer, and measures the loss's scale."""
    stopwatch = _Stopwatch()
    trainer = build(callbacks=[stopwatch])
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train()
    return float(np.median(np.diff(stopwatch.moments)))


def measure(
    layers: int, width: int, heads: int, device: torch.device, budget: float
) -> dict[str, Any]:
    torch.manual_seed(0)
    config = transformers.BertConfig(
        num_hidden_layers=layers,
        hidden_size=width,
        num_attention_heads=heads,
        intermediate_size=4 * width,
        num_labels=CLASSES,
    )
    model = transformers.BertForSequenceClassification(config)
    tokens = torch.randint(config.vocab_size, (BATCH * STEPS, TOKENS)).tolist()
    data = [{"input_ids": ids, "label": n % CLASSES} for n, ids in enumerate(tokens)]
    times: dict[str, list[float]] = {name: [] for name in ARMS}
    shuffler, deadline = random.Random(0), time.perf_counter() + budget
    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder,
            max_steps=STEPS,
            per_device_train_batch_size=BATCH,
            use_cpu=device.type == "cpu",
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        while not times["plain"] or time.perf_counter() < deadline:
            for name in shuffler.sample(list(ARMS), len(ARMS)):
                build = partial(ARMS[name], model, arguments, train_dataset=data)
                times[name].append(step_seconds(build))
    return {
        "rounds": len(times["plain"]),
        "plain_seconds": median(times["plain"]),
        "to_plain": timing.paired_ratio(times["class memory"], times["plain"]),
    }


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.trainer", description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--seconds", type=float, default=95, help="in all (default: %(default)s)")
    parser.add_argument("--quick", action="store_true", help="one round, to check that it runs")
    parser.add_argument("--out", type=Path, help="default: benchmarks/results, unless --quick")
    options = parser.parse_args(arguments)
    encoders = {"toy": (1, 8, 2, 0.0)} if options.quick else ENCODERS
    results = {
        "hardware": f"{timing.hardware(options.device)}, Transformers {transformers.__version__}",
        "batch": f"{BATCH} samples of {TOKENS} tokens, in {CLASSES} classes",
        "encoders": {
            name: measure(layers, width, heads, options.device, share * options.seconds)
            for name, (layers, width, heads, share) in encoders.items()
        },
    }
    file = results_folder(options) / f"trainer-{options.device.type}.json"
    file.write_text(json.dumps(results) + "\n")
    print(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
