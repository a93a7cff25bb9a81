import json
import os
import signal
import subprocess
import sys
import time
from argparse import Namespace
from functools import partial

import psutil
import pytest

from retroopt import Comparison, RetroWrapper
from tests import helpers as h
from tests.compare.test_runner import ONE_ARM, compare, histories, scripted, train


@pytest.fixture
def experiment(tmp_path):
    """Each run scores what the file ``config`` holds, and is listed in ``calls``."""
    config, calls = tmp_path / "config", []

    def report(seed, lr=0):
        calls.append(seed)
        return float(config.read_text())

    config.write_text("1")
    run = partial(compare, train=scripted(report), arms=ONE_ARM, directory=tmp_path)
    return Namespace(config=config, calls=calls, run=run)


def test_nothing_is_reused_or_overwritten_unasked(experiment, tmp_path, capsys):
    assert experiment.run().row("plain").mean == 1
    saved = {file: file.read_bytes() for file in tmp_path.glob("runs/*/*")}
    experiment.config.write_text("2")
    assert experiment.run().row("plain").mean == 2
    assert "With resume=True" in capsys.readouterr().err
    assert len(saved) == 4
    assert all(file.read_bytes() == content for file, content in saved.items())


def test_resuming_never_mixes_in_the_runs_of_an_earlier_start(experiment):
    experiment.run(seeds=3)
    experiment.config.write_text("2")
    experiment.run(seeds=1)
    assert [run.final("score") for run in experiment.run(seeds=3, resume=True).runs] == [2] * 6


def test_runs_are_reused_by_arm_seed_and_values(experiment, capsys):
    def new_runs(**changes):
        experiment.calls.clear()
        experiment.run(resume=True, **changes)
        return len(experiment.calls)

    assert [new_runs(), new_runs(), new_runs(seeds=3)] == [4, 0, 2]
    assert "Reusing 4 of 6 runs" in capsys.readouterr().err
    assert new_runs(arms={"retrospective": partial(RetroWrapper, kappa=1)}) == 2
    assert new_runs(grid={"lr": [0.2]}) == new_runs(grid={"lr": [0.2, 0.3]}) == 4
    inner = experiment.run.keywords["train"]
    assert new_runs(train=partial(inner, lr=1)) == new_runs(train=partial(inner, lr=2)) == 4

    def configured(args, seed, wrap):
        return inner(seed, wrap)

    counts = [new_runs(train=partial(configured, Namespace(seeds=n)), seeds=n) for n in (2, 3)]
    assert counts == [4, 2]


def test_a_crash_is_tried_again_and_a_damaged_run_is_named(experiment, tmp_path):
    experiment.config.write_text("no number")
    with pytest.raises(RuntimeError, match="could not convert"):
        experiment.run()
    experiment.config.write_text("1")
    assert experiment.run(resume=True).row("plain").failed == 0
    file = next(tmp_path.glob("runs/*/*"))
    for content in ("{", json.dumps({"format": 2})):
        file.write_text(content)
        with pytest.raises(ValueError, match=f"{file.name} is damaged"):
            experiment.run(resume=True)


def test_a_tilde_is_the_home_folder(experiment, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    result = experiment.run(directory="~/mine")
    result.to_json("~/result.json")
    assert Comparison.load("~/result.json") == result
    assert len(list(tmp_path.glob("home/mine/runs/*/*"))) == 4
    assert not (tmp_path / "~").exists()


SCRIPT = """
import os, pathlib, sys, time, retroopt
from tests.compare.test_runner import ONE_ARM, train

folder, hang, n_jobs = pathlib.Path(sys.argv[1]), sys.argv[2] == "hang", int(sys.argv[3])

def slow(seed, wrap):
    if seed == 1 and hang:
        (folder / f"pid-{os.getpid()}").touch()
        time.sleep(600)
    return train(seed, wrap)

options = {"arms": ONE_ARM, "directory": folder, "n_jobs": n_jobs, "resume": not hang}
retroopt.compare(slow, goal="min", seeds=2, **options).to_json(folder / "result.json")
"""


def wait_until(condition):
    for _ in range(2400):
        if condition():
            return
        time.sleep(0.05)
    pytest.fail("It never happened.")


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.parametrize(
    ("stop", "n_jobs"), [(signal.SIGINT, 1), (signal.SIGTERM, 2), (signal.SIGKILL, 2)]
)
def test_a_stopped_comparison_ends_its_workers_and_resumes(tmp_path, stop, n_jobs):
    # A shell's background jobs ignore SIGINT, and so would their children.
    script = f"import signal; signal.signal(signal.SIGINT, signal.default_int_handler)\n{SCRIPT}"
    command = [sys.executable, "-c", script, tmp_path, "hang", str(n_jobs)]
    with open(tmp_path / "log", "w") as log:
        process = subprocess.Popen(command, cwd=h.ROOT, stderr=log)
    try:
        wait_until(lambda: len(list(tmp_path.glob("pid-*"))) == n_jobs)
        wait_until(lambda: len(list(tmp_path.glob("runs/1/*.json"))) == 2)
        os.kill(process.pid, stop)
        assert process.wait(120) != 0
    finally:
        process.kill()
    workers = [int(file.name.removeprefix("pid-")) for file in tmp_path.glob("pid-*")]
    wait_until(lambda: not any(map(is_alive, workers)))
    said = (tmp_path / "log").read_text()
    assert stop == signal.SIGKILL or "run it again with resume=True" in said

    assert "Reusing 2 of 4 runs" in h.python("-c", SCRIPT, tmp_path, "go", 1).stderr
    resumed = Comparison.load(tmp_path / "result.json")
    assert histories(resumed) == histories(compare(train, arms=ONE_ARM))
