import json
import signal
import subprocess
import sys
import time
from functools import partial

import joblib
import pytest
import torch
from dask.distributed import Client

import retroopt
from retroopt import DEFAULT_ARMS, Arm, Comparison, RetroWrapper
from tests import helpers as h

compare = partial(retroopt.compare, goal="min", seeds=2, directory=None, progress=False)
ONE_ARM = {"retrospective": RetroWrapper}


def train(seed, wrap, lr=0.1, steps=6):
    x = torch.randn(40, 5)
    model = torch.nn.Sequential(torch.nn.Linear(5, 8), torch.nn.Dropout(0.1), torch.nn.Linear(8, 5))
    opt = wrap(torch.optim.SGD(model.parameters(), lr), model)
    for _ in range(steps):
        batch = torch.randint(40, (20,))
        h.whole_step(opt, model, (batch, x[batch], x[batch].argmax(1)))
        yield torch.nn.functional.cross_entropy(model(x), x.argmax(1))


def scripted(report):
    """A training function that reports ``report(seed, **values)``."""

    def train(seed, wrap, **values):
        model = torch.nn.Linear(1, 1)
        wrap(h.sgd(model.parameters()), model)
        return report(seed, **values)

    return train


def histories(result):
    return [(run.arm, run.seed, run.history) for run in result.runs]


def test_arms_share_weights_and_batches_and_the_callers_state_is_kept():
    state = torch.get_rng_state()
    result = compare(train, arms={"twin": DEFAULT_ARMS["plain"], **DEFAULT_ARMS}, threads=2)
    assert [row.arm for row in result.rows] == ["plain", "twin", *list(DEFAULT_ARMS)[1:]]
    assert [row.difference == 0 for row in result.rows[1:]] == [True, False, False, False]
    assert result.row("plain").deviation > 0
    assert torch.equal(torch.get_rng_state(), state)
    assert torch.get_num_threads() == 1


def test_the_control_is_the_default_terms_target_half():
    model, [(_, x, y)] = h.make_model(), h.make_batches(1)
    control, full = (
        DEFAULT_ARMS[a](h.sgd(model.parameters()), model) for a in ("control", "retrospective")
    )
    # At the first step the past is the present, so only the target half is left.
    terms = [opt.loss(model(x), y, lambda net: net(x)) for opt in (control, full)]
    torch.testing.assert_close(*terms)


def test_the_training_function_cannot_change_what_an_arm_is():
    def weighted(seed, wrap):
        def ramped(optimizer, model):
            opt = wrap(optimizer, model, weight=0.2)
            opt.weight = 0.5
            return opt

        return train(seed, ramped)

    plain = compare(weighted, arms=ONE_ARM).row("plain")
    assert plain.mean == compare(train, arms=ONE_ARM).row("plain").mean
    with pytest.raises(ValueError, match="override an arm's own value"):
        compare(weighted)


def test_a_planted_effect_is_found():
    result = compare(train, seeds=8, arms={"longer": Arm(arguments={"steps": 40})})
    assert result.row("longer").verdict == "better"


def test_tuning_chooses_on_validation_and_avoids_failures():
    def report(seed, lr, momentum):
        broken = lr == 3 and seed == 1
        return {"validation": torch.nan if broken else -lr, "test": lr + momentum}

    result = compare(
        scripted(report),
        arms={"other": Arm(tune={"lr": [0.5, 1.5, 1.0]})},
        metric="test",
        validation="validation",
        tune={"lr": [1, 2, 3]},
        grid={"momentum": [0, 10]},
    )
    assert [(row.tuned["lr"], row.mean) for row in result.rows] == [
        (2, 2),
        (1.5, 1.5),
        (2, 12),
        (1.5, 11.5),
    ]
    assert result.row("plain", momentum=10).failed_in_tuning == 1
    assert len(result.runs) == 24


def test_failed_runs_are_counted_and_shown():
    def report(seed):
        return [1.0, 1 / seed if seed < 2 else torch.inf]

    result = compare(scripted(report), arms=ONE_ARM, seeds=3)
    assert [run.status for run in result.runs[:3]] == ["crashed", "finished", "diverged"]
    assert "2/3" in str(result)
    assert "Failed: 1 of plain: ZeroDivisionError: division by zero (test_runner.py:" in str(result)


def test_weights_that_are_not_finite_are_a_divergence_whatever_the_score():
    def exploding(seed, wrap):
        list(train(seed, wrap, lr=1e30))
        return 90.0

    assert {run.status for run in compare(exploding, arms=ONE_ARM).runs} == {"diverged"}


def test_parallel_and_serial_runs_agree():
    assert histories(compare(train, n_jobs=2)) == histories(compare(train))


def test_a_dask_cluster():
    cluster = {"n_workers": 1, "threads_per_worker": 2, "host": "127.0.0.1"}
    with Client(**cluster, dashboard_address=None), joblib.parallel_config("dask"):
        on_dask = compare(train, n_jobs=-1)
    assert histories(on_dask) == histories(compare(train))


SCRIPT = """
import os, time, retroopt
from tests.compare.test_runner import train

class Settings:
    steps = 4
    names = {"a set", "whose order", "differs between processes"}

def slow(seed, wrap):
    with open(os.environ["LOG"], "a") as log:
        log.write("x")
    time.sleep(60 if seed == 1 and os.environ["HANG"] else 0)
    return train(seed, wrap, steps=Settings.steps)

retroopt.compare(slow, goal="min", seeds=2, directory=os.environ["DIR"]).to_json(os.environ["OUT"])
"""


def test_a_killed_comparison_resumes_to_the_same_table(tmp_path, monkeypatch):
    log, out = tmp_path / "log", tmp_path / "out.json"
    for name, value in {"LOG": log, "OUT": out, "DIR": tmp_path, "HANG": "1"}.items():
        monkeypatch.setenv(name, str(value))
    log.touch()
    with subprocess.Popen([sys.executable, "-c", SCRIPT], cwd=h.ROOT) as process:
        while len(log.read_text()) < 5 and process.poll() is None:
            time.sleep(0.05)
        process.send_signal(signal.SIGKILL)
    monkeypatch.setenv("HANG", "")
    progress = h.python("-c", SCRIPT).stderr
    assert len(log.read_text()) == 5 + 4
    assert "4/8 [00:00<" in progress
    assert histories(Comparison.load(out)) == histories(compare(partial(train, steps=4)))


def test_only_what_has_changed_is_run_again(tmp_path):
    def new_runs(train=train, **changes):
        before = len(list(tmp_path.glob("runs/*")))
        compare(train, **{"arms": ONE_ARM, "directory": tmp_path} | changes)
        return len(list(tmp_path.glob("runs/*"))) - before

    assert [new_runs(), new_runs(), new_runs(seeds=3)] == [4, 0, 2]
    assert new_runs(arms={"retrospective": partial(RetroWrapper, kappa=1)}) == 2
    assert (
        new_runs(grid={"lr": [0.2]}) == new_runs(partial(train, lr=0.3)) == new_runs(threads=2) == 4
    )


def test_a_crash_is_tried_again_and_a_damaged_run_is_named(tmp_path):
    data = tmp_path / "data"
    run = partial(compare, scripted(lambda _: float(data.read_text())), directory=tmp_path)
    assert run().row("plain").failed == 2
    data.write_text("1")
    assert run().row("plain").failed == 0
    file = next(tmp_path.glob("runs/*"))
    for content in ("{", json.dumps({"format": 1})):
        file.write_text(content)
        with pytest.raises(ValueError, match=f"{file.name} is damaged"):
            run()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"goal": "minimize"}, "goal must be"),
        ({"seeds": 0}, "seeds must be"),
        ({"seeds": [1, 1]}, "distinct"),
        ({"confidence": 95}, "confidence must be"),
        ({"arms": {"plain": RetroWrapper}}, "an arm besides"),
        ({"arms": {"a": 3}}, "arms must map"),
        ({"baseline": "sgd"}, "baseline must be"),
        ({"grid": {"lr": 0.1}}, "list of distinct values"),
        ({"grid": {"momentum": [0.1]}}, r"train\(seed, wrap, momentum=...\)"),
        ({"grid": {"lr": [1]}, "tune": {"lr": [1]}}, "more than one"),
        ({"tune": {"lr": [0.1, 1]}}, "needs a validation metric"),
        ({"tune": {"lr": [0.1, 1]}, "validation": "score"}, "needs a validation metric"),
        ({"validation": "loss"}, "no effect"),
        ({"arms": {"a": Arm(tune={"lr": [0.1, 1]})}}, "budgets differ"),
        ({"metric": "accuracy"}, r"reported \['score'\]"),
        ({"train": lambda seed, wrap: 1.0}, "never called wrap"),
        ({"train": scripted(lambda _: None)}, "a number or a dict"),
    ],
)
def test_bad_arguments(changes, message):
    with pytest.raises((TypeError, ValueError), match=message):
        compare(**{"train": train} | changes)


def test_a_model_that_is_shared_between_runs_is_refused():
    model = h.make_model()

    def leaky(seed, wrap):
        h.train(wrap(h.sgd(model.parameters()), model), model, h.make_batches(1))
        return 0

    with pytest.raises(ValueError, match="Build the model inside train"):
        compare(leaky)
