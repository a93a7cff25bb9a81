import errno
from functools import partial

import pytest
import torch

import retroopt
from retroopt import DEFAULT_ARMS, Arm, RetroWrapper, UsageError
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
    assert result.conclusion.endswith("; plain and retrospective had runs that failed.")
    assert "Failed: 1 of plain: ZeroDivisionError: division by zero (test_runner.py:" in str(result)


def test_weights_that_are_not_finite_are_a_divergence_whatever_the_score():
    def exploding(seed, wrap):
        list(train(seed, wrap, lr=1e30))
        return 90.0

    assert {run.status for run in compare(exploding, arms=ONE_ARM).runs} == {"diverged"}


def overfitting(seed, wrap, peak=76.5, end=70.7):
    """Its accuracy peaks at the second report, with the lowest validation loss."""
    noise = torch.randn(3).tolist()
    values = [(60, 0.9), (peak, 0.5), (end, 0.7)]
    wobble = [(a + noise[i] * end / 500, loss) for i, (a, loss) in enumerate(values)]
    return scripted(lambda _: [{"accuracy": a, "val_loss": loss} for a, loss in wobble])(seed, wrap)


def test_a_gain_that_early_stopping_erases_is_no_gain():
    arms = {"steady": Arm(arguments={"peak": 75.8, "end": 75.6})}
    run = partial(compare, overfitting, metric="accuracy", goal="max", seeds=8, arms=arms)
    assert run().row("steady").difference == pytest.approx(4.9, abs=0.2)
    early = run(validation="val_loss")
    assert early.row("steady").difference == pytest.approx(-0.7, abs=0.05)
    assert early.row("steady").verdict == "worse"
    assert "judged at its lowest val_loss" in str(early)


@pytest.mark.parametrize(("judge_at", "lr", "mean"), [("best", 1, 10), ("last", 2, 21)])
def test_tuning_looks_at_the_report_that_is_judged(judge_at, lr, mean):
    def report(seed, lr):
        curve = {1: (0, 9), 2: (5, 4)}[lr]
        return [{"val": value, "score": 10 * lr + i} for i, value in enumerate(curve)]

    result = compare(scripted(report), tune={"lr": [1, 2]}, validation="val", judge_at=judge_at)
    assert (result.row("plain").tuned, result.row("plain").mean) == ({"lr": lr}, mean)


@pytest.mark.parametrize(
    ("metric", "validation", "more", "kept"),
    [
        ("accuracy", "val_loss", {}, 1),
        ("accuracy", "valid/top1_acc", {}, 2),
        ("test_neg_loss", "val_neg_loss", {}, 2),
        ("accuracy", "validation", {}, 2),
        ("accuracy", "val_loss", {"validation_goal": "max"}, 2),
        ("accuracy", "objective", {"goals": {"objective": "min"}}, 1),
    ],
)
def test_the_validation_metric_has_its_own_goal(metric, validation, more, kept):
    train = scripted(lambda seed, lr: {metric: seed, validation: lr})
    options = {"metric": metric, "goal": "max", "validation": validation, "tune": {"lr": [1, 2]}}
    assert compare(train, arms=ONE_ARM, **options, **more).row("plain").tuned == {"lr": kept}


def test_a_validation_metric_that_moves_the_other_way_is_refused():
    train = scripted(lambda _: [{"score": epoch, "val": 1 / epoch} for epoch in range(1, 6)])
    with pytest.raises(UsageError, match="validation_goal"):
        compare(train, goal="max", validation="val")
    assert compare(train, goal="max", validation="val", validation_goal="min").rows[0].mean == 5


def failing(error, when):
    """Raises ``error`` where ``when(seed, fragile)``. ``calls`` lists the runs that began."""

    def report(seed, fragile=False):
        calls.append((seed, fragile))
        if when(seed, fragile):
            raise error
        return seed + fragile

    calls = []
    return partial(compare, scripted(report), arms={"a": Arm(arguments={"fragile": True})}), calls


@pytest.mark.parametrize(
    "error",
    [
        MemoryError(),
        torch.OutOfMemoryError("CUDA out of memory"),
        RuntimeError("DefaultCPUAllocator: can't allocate memory: you tried to allocate 8 bytes"),
        RuntimeError("DataLoader worker (pid 7) is killed by signal: Killed."),
        OSError(errno.ENOSPC, "No space left on device"),
    ],
    ids=lambda error: type(error).__name__,
)
@pytest.mark.parametrize("victim", [(3, True), (3, False)], ids=["arm", "baseline"])
def test_a_run_that_dies_of_the_machine_holds_the_verdict_back(error, victim, tmp_path):
    doomed = [victim]
    run, calls = failing(error, lambda *which: which in doomed)
    result = run(seeds=9, directory=tmp_path)
    assert result.row("a").verdict == "no verdict until rerun"
    assert [row.failed for row in result.rows] == [0, 0]
    assert "resume=True" in str(result)
    doomed.clear()
    assert run(seeds=9, directory=tmp_path, resume=True).row("a").verdict == "worse"
    assert calls[18:] == [victim]


def test_an_arm_that_always_crashes_raises_its_error_at_once():
    run, calls = failing(KeyError("head"), lambda seed, fragile: fragile)
    with pytest.raises(RuntimeError, match=r"(?s)Arm 'a' crashed in every run.*KeyError: 'head'"):
        run(seeds=20)
    assert calls == [(0, False), (0, True), (1, True), (2, True)]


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
        ({"validation": "loss", "judge_at": "last"}, "no effect"),
        ({"validation": "score"}, "needs a validation metric other"),
        ({"validation": "val_objective"}, "validation_goal="),
        ({"validation": "val", "train": scripted(lambda _: [{"val": 1}, {"score": 1}])}, "both"),
        ({"judge_at": "first"}, "judge_at must be"),
        ({"margin": -1}, "margin must be"),
        ({"planned": "plain"}, "planned must be"),
        ({"goals": {"nll": "low"}}, r"goals\['nll'\] must be"),
        ({"resume": True}, "needs the directory"),
        ({"arms": {"a": Arm(tune={"lr": [0.1, 1]})}}, "budgets differ"),
        ({"metric": "accuracy"}, r"reported \['score'\]"),
        ({"train": lambda seed, wrap: 1.0}, "never called wrap"),
        ({"train": scripted(lambda _: None)}, "a number or a dict"),
    ],
)
def test_bad_arguments(changes, message):
    with pytest.raises((TypeError, ValueError), match=message):
        compare(**{"train": train} | changes)
