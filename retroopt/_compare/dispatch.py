"""Hand jobs to joblib, and leave no worker running when the comparison is stopped."""

import itertools
import multiprocessing
import os
import signal
import sys
import threading
import time
import uuid
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import joblib
import psutil

from retroopt._compare.run import Outcome
from retroopt._compare.shipment import Shipment


def dispatch(
    shipment: Shipment,
    numbers: Iterator[int],
    n_jobs: int | None,
    finished: Callable[[int, Outcome], None],
) -> None:
    streams = joblib.parallel.get_active_backend()[0].supports_return_generator
    parallel = joblib.Parallel(
        n_jobs,
        batch_size=1,
        return_as="generator_unordered" if streams else "list",
        initializer=_end_with_parent,
        # New arguments make joblib start new workers, with today's files and environment.
        initargs=(uuid.uuid4(),),
    )
    calls = map(joblib.delayed(_call), itertools.repeat(shipment), numbers)
    # The workers come first. One that was forked with our handler could miss its signal to end.
    with warnings.catch_warnings(), parallel, _termination_as_exit():
        # After a refusal, joblib would add advice on its own iterators.
        warnings.filterwarnings("ignore", r"\d+ tasks", module="joblib")
        for first in calls:
            # A backend that answers only at the end gets a round at a time, to save as it goes.
            rest = None if streams else joblib.effective_n_jobs(n_jobs) - 1
            for number, outcome in parallel(
                itertools.chain([first], itertools.islice(calls, rest))
            ):
                finished(number, outcome)


def _call(shipment: Shipment, number: int) -> tuple[int, Outcome]:
    return shipment(number)


@contextmanager
def _termination_as_exit() -> Iterator[None]:
    """By default SIGTERM ends Python on the spot, with no word on how to resume."""
    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        yield
        return
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


def _end_with_parent(_: object) -> None:
    """Runs in each new worker. A parent that is killed outright cannot end its workers."""

    def watch(pid: int) -> None:
        with suppress(psutil.NoSuchProcess):
            while psutil.Process(pid).status() != psutil.STATUS_ZOMBIE:
                time.sleep(0.5)
        os._exit(1)

    if (parent := multiprocessing.parent_process()) is not None:
        threading.Thread(target=watch, args=(parent.pid,), daemon=True).start()
