import copy
import pickle
from contextlib import nullcontext
from functools import partial

import pytest
import torch
import torch.nn.functional as F

from retroopt import (
    DEFAULT_ARMS,
    RIVAL_ARMS,
    Arm,
    DistillWrapper,
    LabelSmoothing,
    RetroWrapper,
    UsageError,
    WeightAverage,
    memory_arms,
)
from tests import helpers as h
from tests.compare.test_runner import compare, histories

AVERAGE = {"weight average": WeightAverage}


def train(seed, wrap, smoothing=0.0, inside=lambda epoch: True, index=True):
    x, model = torch.randn(40, 5), torch.nn.Linear(5, 5)
    opt, y = wrap(h.sgd(model.parameters()), model, past_mode="eval"), x.argmax(1)
    criterion = partial(F.cross_entropy, label_smoothing=smoothing)
    for epoch in range(3):
        for i in torch.randperm(40).split(10):
            more = {"index": i} if index else {}
            opt.step(lambda net: net(x[i]), target=y[i], criterion=criterion, **more)
        with opt.past_weights() if inside(epoch) else nullcontext():
            score = F.cross_entropy(model(x), y)
        yield score


def smoothing_term(output, target, **options):
    model = h.make_model()
    opt = LabelSmoothing(h.sgd(model.parameters()), model, smoothing=0.2, weight=5)
    return opt.loss(output, target, **options)


@pytest.mark.parametrize(
    ("shape", "target", "options"),
    [
        ((4, 3), torch.tensor([0, 2, 1, 1]), {}),
        ((4, 3), torch.tensor([0, -100, 1, 1]), {"reduction": "sum"}),
        ((2, 3, 2), torch.tensor([[0, 2], [1, -100]]), {}),
        ((2, 3), torch.tensor([[0.3, 0.7, 0.0], [0.0, 0.0, 1.0]]), {}),
    ],
)
def test_label_smoothing_is_torchs(shape, target, options):
    output = torch.randn(shape, requires_grad=True)
    term = smoothing_term(output, target, activation="softmax", **options)
    ours = F.cross_entropy(output, target, **options) + term
    torchs = F.cross_entropy(output, target, label_smoothing=0.2, **options)
    torch.testing.assert_close(*((x, torch.autograd.grad(x, output)) for x in (ours, torchs)))


def test_label_smoothing_of_other_outputs():
    output, target = torch.randn(4, 2), torch.eye(4)[:, :2]
    loss = partial(F.binary_cross_entropy_with_logits, output)
    term = smoothing_term(output, target, activation="sigmoid")
    torch.testing.assert_close(loss(target) + term, loss(0.8 * target + 0.1))
    masked, labels = F.pad(output, (0, 1), value=-torch.inf), torch.tensor([0, 1, 1, 0])
    torch.testing.assert_close(smoothing_term(masked, labels), smoothing_term(output, labels))
    with pytest.raises(ValueError, match="needs classes"):
        smoothing_term(output, target, activation="identity")


def test_one_function_serves_every_ready_made_arm():
    by_hand = {"by hand": Arm(arguments={"smoothing": 0.1})}
    result = compare(train, arms={**DEFAULT_ARMS, **RIVAL_ARMS, **memory_arms(40), **by_hand})
    assert result.row("label smoothing").mean == pytest.approx(result.row("by hand").mean)
    assert len({row.mean for row in result.rows[:-1]}) == 8
    assert result.row("label smoothing").settings == {"wrapper": "LabelSmoothing", "smoothing": 0.1}
    plain, average = (result.runs_of(result.row(arm)) for arm in ("plain", "weight average"))
    assert [run.end for run in average] == [run.end for run in plain]


def test_past_weights_does_nothing_in_the_other_arms():
    assert histories(compare(train)) == histories(compare(partial(train, inside=lambda _: False)))


def test_the_weight_average_follows_its_formula_and_its_checkpoint():
    model = h.make_model()
    opt = WeightAverage(h.sgd(model.parameters()), model, decay=0.5)
    expected = copy.deepcopy(model)
    for batch in h.make_batches(4):
        for mean, now in zip(expected.parameters(), model.parameters(), strict=True):
            mean.detach().lerp_(now.detach(), 0.5)
        h.own_loop(opt, model, batch)
    live, resumed = copy.deepcopy(model), WeightAverage(h.sgd(model.parameters()), model, decay=0.5)
    resumed.load_state_dict(opt.state_dict())
    for each in (opt, resumed):
        with each.past_weights():
            h.assert_same(model, expected)
        h.assert_same(model, live, tolerance=0)
    with pytest.raises(RuntimeError, match="Only evaluate"), opt.past_weights():
        opt.step()
    h.assert_same(model, live, tolerance=0)


def scored_after_the_block(seed, wrap):
    model = torch.nn.Linear(5, 3).double()
    opt, (_, x, y) = wrap(h.sgd(model.parameters()), model), h.make_batches(1)[0]
    h.train(opt, model, h.make_batches(3))
    with opt.past_weights():
        validation = F.cross_entropy(model(x), y)
    pickle.dumps((model, opt))
    return {"validation": validation, "score": F.cross_entropy(model(x), y)}


@pytest.mark.parametrize(
    "function",
    [
        partial(train, inside=lambda epoch: False),
        partial(train, inside=lambda epoch: epoch < 2),
        lambda seed, wrap: list(train(seed, wrap, inside=lambda epoch: False)),
        scored_after_the_block,
    ],
)
def test_a_weight_average_that_is_evaluated_on_live_weights_is_refused(function):
    with pytest.raises(UsageError, match=r"with opt\.past_weights\(\):"):
        compare(function, arms=AVERAGE)


def test_a_weight_average_inside_another_wrapper_is_still_evaluated():
    arms = {"both": lambda o, m, **options: RetroWrapper(WeightAverage(o, m), m, weight=0)}
    result = compare(lambda seed, wrap: list(train(seed, wrap)), arms=arms | AVERAGE)
    assert result.row("both").mean == result.row("weight average").mean != result.row("plain").mean


def test_the_sample_memory_without_an_index_says_what_to_add():
    with pytest.raises(RuntimeError, match=r"(?s)'sample memory' crashed.*index"):
        compare(partial(train, index=False), arms=memory_arms(40))


def test_plain_runs_a_loop_without_labels():
    def label_free(seed, wrap):
        x, model = torch.randn(8, 5), torch.nn.Linear(5, 5)
        opt = wrap(h.sgd(model.parameters()), model, activation="identity")
        for _ in range(3):
            opt.zero_grad()
            (F.mse_loss(out := model(x), x) + opt.loss(out, None, lambda net: net(x))).backward()
            opt.step()
        return F.mse_loss(model(x), x)

    result = compare(label_free, arms={"distillation": DistillWrapper})
    assert [row.failed for row in result.rows] == [0, 0]
    assert result.row("distillation").difference != 0


def test_a_distill_wrapper_with_no_term_is_evaluated_on_its_average():
    result = compare(train, arms=AVERAGE | {"no term": partial(DistillWrapper, weight=0)})
    assert result.row("no term").mean == result.row("weight average").mean != result.rows[0].mean
