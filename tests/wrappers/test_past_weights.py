import copy

import pytest
import torch
import torch.nn.functional as F
from peft import LoraConfig, get_peft_model
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from retroopt import DEFAULT_ARMS, DistillWrapper, WeightAverage, load_past_weights
from tests import helpers as h
from tests.wrappers.test_checkpoints import STORED, through_a_file

BATCHES = h.make_batches(7)
X = BATCHES[0][1]


def tied():
    model = nn.Sequential(nn.Linear(5, 5), nn.Tanh(), nn.Linear(5, 5), nn.Linear(5, 3)).double()
    model[2].weight = model[0].weight
    return model


def frozen():
    model = h.make_model()
    model[0].requires_grad_(False)
    return model


MODELS = {
    "buffers": lambda: h.make_model(batch_norm=True),
    "tied": tied,
    "frozen": frozen,
    "lora": lambda: get_peft_model(h.make_model(), LoraConfig(r=2, target_modules=["0"])),
    "compiled": lambda: torch.compile(h.make_model(), backend="eager"),
    "parallel": lambda: nn.DataParallel(h.make_model()),
}


def averaged(model, batches=BATCHES, decay=0.7):
    """A loop that never asks for the term, beside torch's own average."""
    opt = DistillWrapper(h.sgd(model.parameters()), model, weight=0, decay=decay)
    theirs = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(decay))
    for _, x, y in batches:
        opt.zero_grad()
        F.cross_entropy(model(x), y).backward()
        theirs.update_parameters(model)
        opt.step()
    return opt, theirs.module


@pytest.mark.parametrize("name", MODELS)
def test_every_way_of_reading_gives_torchs_average(name):
    model, by_dict, by_file = (MODELS[name]() for _ in range(3))
    opt, expected = averaged(model)
    live = copy.deepcopy(model)
    with opt.past_weights():
        h.assert_same(model, expected)
        torch.testing.assert_close(model.eval()(X), expected.eval()(X))
    state = opt.past_state_dict()
    h.assert_same(model, live, 0)
    assert model.training

    by_file.load_state_dict(model.state_dict())
    load_past_weights(by_file, through_a_file(opt.state_dict()))
    h.train(opt, model, BATCHES)
    by_dict.load_state_dict(state)
    for other in (by_dict, by_file):
        h.assert_same(other, expected)


@h.each_snapshot
def test_reading_the_past_changes_nothing_in_training(kind):
    model = h.make_model(batch_norm=True)
    opt, literal = h.wrap(kind, model), h.reference(kind, model)
    for batch in BATCHES:
        opt.zero_grad()
        loss = h.total_loss(opt, model, batch)
        with pytest.raises(ZeroDivisionError), opt.past_weights():
            model(batch[1] + 1).numel() / 0  # In training mode, so the statistics move.
        loss.backward()
        opt.step()
        literal.train_on(batch)
        with torch.inference_mode(), opt.past_weights():
            h.assert_same(model, literal.past)
    h.assert_same(model, literal.model)


def test_before_the_first_step_the_past_is_the_present():
    model = h.make_model()
    opt = h.wrap("distill", model)
    opt.past_state_dict()
    nn.init.zeros_(model[0].weight)
    assert not opt.past_state_dict()["0.weight"].any()


def test_a_half_precision_average_is_rounded_only_when_read():
    model = nn.Linear(1, 1, bias=False).bfloat16()
    nn.init.ones_(model.weight)
    opt = DistillWrapper(h.sgd(model.parameters()), model, weight=0, decay=0.999)
    opt.step()
    nn.init.constant_(model.weight, 2)
    for _ in range(300):  # Each step moves the average by an eighth of bfloat16's resolution.
        opt.step()
    past = opt.past_state_dict()["weight"]
    assert (past.dtype, past.item()) == (torch.bfloat16, pytest.approx(2 - 0.999**300, abs=0.004))


def test_autocast_keeps_no_cast_of_the_other_weights():
    model = h.make_model(dtype=torch.float32)
    opt, expected = averaged(model, h.make_batches(7, dtype=torch.float32))
    with torch.autocast("cpu", torch.bfloat16):
        live = model(X.float())
        with opt.past_weights():
            assert torch.equal(model(X.float()), expected(X.float()))
        assert torch.equal(model(X.float()), live)


@pytest.mark.parametrize("weight", [0, 1])
def test_the_average_of_a_mask_keeps_its_infinities(weight):
    model, mask = h.make_model(), torch.tensor([0, 0, 0, -torch.inf]).double()
    model.mask = nn.Parameter(mask.clone(), requires_grad=False)
    opt = DistillWrapper(h.sgd(model.parameters()), model, weight=weight)
    for _, x, y in BATCHES:
        opt.step(
            lambda net, x=x: net(x) + net.mask.exp().sum(), target=y, criterion=F.cross_entropy
        )
    assert torch.equal(opt.past_state_dict()["mask"], mask)
    assert model(X).isfinite().all()


def with_a_late_mask():
    (model := h.make_model()).mask = nn.Parameter(torch.zeros(2), requires_grad=False)
    opt, _ = averaged(model)
    model.mask.data.copy_(torch.tensor([-torch.inf, 1]))
    return model, opt


@pytest.mark.parametrize("from_checkpoint", [False, True])
def test_a_mask_that_is_set_during_training_is_exported(from_checkpoint):
    model, opt = with_a_late_mask()
    for _ in range(3):
        opt.step()
    if from_checkpoint:
        load_past_weights(model, opt.state_dict())
    mask = model.mask if from_checkpoint else opt.past_state_dict()["mask"]
    assert mask.tolist() == pytest.approx([-torch.inf, 1 - 0.7**3])


def test_after_a_snapshot_the_past_pass_sees_a_late_mask():
    model, opt = with_a_late_mask()
    opt.snapshot()
    opt.step()
    assert torch.equal(opt.past(lambda net: net(X).sum() * 0 + net.mask), model.mask)


def test_a_snapshot_restarts_the_rival_average():
    model = h.make_model()
    h.train(opt := WeightAverage(h.sgd(model.parameters()), model), model, BATCHES)
    opt.snapshot()
    torch.testing.assert_close(opt.past_state_dict(), model.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize("last", [torch.float16, torch.float64])
def test_a_cast_for_export_is_undone(last, monkeypatch):
    monkeypatch.setattr("retroopt._sources.weights.FEW_FROZEN", 0)
    model = h.make_model(batch_norm=True)
    model[0].requires_grad_(False)
    model.register_buffer("cache", torch.rand(3).double(), persistent=False)
    opt, live = averaged(model)[0], copy.deepcopy(model)
    with opt.past_weights():
        model.half().to(last)
    h.assert_same(model, live, 0)
    assert torch.equal(model.cache, live.cache)
    opt.step()


def test_buffers_that_are_expanded_or_grow():
    model = h.make_model()
    model.register_buffer("grid", torch.arange(3.0).expand(2, 3))
    model.register_buffer("table", torch.ones(2))
    opt, live = averaged(model, BATCHES[:0])[0], copy.deepcopy(model)
    for _ in range(2):
        with torch.inference_mode(), opt.past_weights():
            model.table = torch.ones(5)
        h.assert_same(model, live, 0)


def test_what_would_mix_the_past_into_training_is_refused():
    opt, _ = averaged(model := h.make_model())
    live, other = copy.deepcopy(model), h.sgd(model[0].parameters())
    with opt.past_weights():
        for step in (opt.step, other.step, lambda: h.whole_step(opt, model, BATCHES[0])):
            with pytest.raises(RuntimeError, match="would be undone"):
                step()
        with pytest.raises(RuntimeError, match="Save it outside"):
            opt.state_dict()
        h.sgd(nn.Linear(1, 1).parameters()).step()  # A probe's optimizer may step.
        output = model(X)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        output.sum().backward()
    h.assert_same(model, live, 0)
    opt.step(), other.step(), opt.state_dict()


@pytest.mark.parametrize("kind", ["distill-memory", "class-memory"])
def test_a_memory_has_no_weights_but_a_wrapper_inside_it_may(kind):
    inner, expected = averaged(model := h.make_model())
    alone = h.wrap(kind, model)
    for call in (alone.past_state_dict, alone.past_weights().__enter__):
        with pytest.raises(RuntimeError, match="Leave memory= out"):
            call()
    with pytest.raises(ValueError, match="no snapshot"):
        load_past_weights(model, alone.state_dict())
    load_past_weights(model, h.wrap(kind, model, inner).state_dict())
    h.assert_same(model, expected)


@pytest.mark.parametrize("file", sorted(STORED.glob("format-*.pt")), ids=lambda file: file.stem)
def test_the_past_of_a_stored_checkpoint(file):
    saved, model = torch.load(file, weights_only=True)["retro"], h.make_model()
    literal = h.reference("retro", model)
    literal.model.load_state_dict(saved["start"])
    h.train_reference(literal, saved["batches"][:4])
    load_past_weights(model, saved["opt"])
    h.assert_same(model, literal.past)
    with pytest.raises(ValueError, match="which this model lacks"):
        load_past_weights(nn.Linear(5, 3), saved["opt"])


def test_plain_training_lends_its_present():
    model = h.make_model()
    opt = DEFAULT_ARMS["plain"](h.sgd(model.parameters()), model)
    h.train(opt, model, BATCHES)
    torch.testing.assert_close(opt.past_state_dict(), model.state_dict())
