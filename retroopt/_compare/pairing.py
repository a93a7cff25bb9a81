"""Arms must share what a seed decides, and the seeds must decide something."""

from collections.abc import Iterable

from retroopt._compare.run import Run, UsageError


def check_pairing(run: Run, earlier: Iterable[Run]) -> None:
    for other in earlier:
        if run.start is None or other.start is None or not _same_values(run, other):
            continue
        if other.seed == run.seed:
            _check_arms(other, run)
        elif other.arm == run.arm and _is_repeat(other, run):
            raise UsageError(
                f"The seeds have no effect: {other.seed} and {run.seed} gave arm {run.arm!r} the "
                "same run, and one run supports no verdict. Remove any fixed seed from train, such "
                "as torch.manual_seed(42), or seed with its first argument. If the training is "
                "meant to have nothing random in it, pass seeds=1."
            )


def parting_step(run: Run, other: Run) -> int | None:
    """The first recorded step at which two runs that should share their batches did not."""
    steps = [int(s) for s, digest in run.batches.items() if other.batches.get(s, digest) != digest]
    return min(steps) if steps and _same_values(run, other) else None


def _same_values(run: Run, other: Run) -> bool:
    """Other values, such as a width or a batch size, may rightly change weights and batches."""
    return run.grid | run.tuned | run.arguments == other.grid | other.tuned | other.arguments


def _check_arms(first: Run, second: Run) -> None:
    which = f"With seed {first.seed}, arms {first.arm!r} and {second.arm!r} began from different"
    if first.start != second.start:
        raise UsageError(
            f"{which} weights, so they are no pair. Build the model inside train, and draw random "
            "numbers only from the seed or the global generators."
        )
    # Later batches may follow the weights, as in self-training, so they only get a note.
    if parting_step(first, second) == 1:
        raise UsageError(
            f"{which} batches, so they are no pair. Build the loader inside train, and draw random "
            "numbers only from the seed or the global generators. If an arm is meant to change "
            "the inputs, let train do that, and switch it on with Arm(arguments=...)."
        )


def _is_repeat(first: Run, second: Run) -> bool:
    if (first.start, first.batches) != (second.start, second.batches):
        return False
    if not first.status == second.status == "finished":
        return False
    if first.batches:  # On a GPU even one seed may end with other weights each time.
        return first.end == second.end or first.torch_seed == second.torch_seed
    return (first.end, first.history) == (second.end, second.history)
