"""Only steps that reach the weights count, whoever stands between the loop and the optimizer."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from lightning.fabric import Fabric
from lightning.fabric.plugins import MixedPrecision
from opacus import GradSampleModule
from opacus.optimizers import DPOptimizer
from timm.optim import Adahessian, Lookahead

from retroopt import DistillWrapper
from tests import helpers as h

pytestmark = pytest.mark.filterwarnings("ignore")
BATCHES = h.make_batches(10)


@h.each_kind
@pytest.mark.parametrize("when", ["first", "guarded by active", "later", "in a copy"])
def test_stepping_the_inner_optimizer_is_refused(kind, when):
    model = h.make_model()
    opt = h.wrap(kind, model)
    if when in ("later", "in a copy"):
        h.train(opt, model, BATCHES[:2])
    if when == "in a copy":
        model, opt = pickle.loads(pickle.dumps((model, opt)))
    before = copy.deepcopy(model)
    guarded = when == "guarded by active"
    (model(BATCHES[0][1]).sum() if guarded else h.total_loss(opt, model, BATCHES[0])).backward()
    with pytest.raises(RuntimeError, match="behind the back of its wrapper"):
        opt.base.step()
    h.assert_same(model, before, 0)


def test_a_leftover_step_after_the_whole_step_is_refused():
    model = h.make_model()
    opt = h.wrap("retro", model)
    h.whole_step(opt, model, BATCHES[0])
    with pytest.raises(RuntimeError, match="behind the back of its wrapper"):
        opt.base.step()


def test_the_inner_optimizer_may_go_on_alone_or_under_a_new_wrapper():
    model = h.make_model()
    unused = h.wrap("distill", model)
    unused.past(lambda net: net(BATCHES[0][1]))
    opt, literal = h.wrap("retro", model, unused.base), h.reference("retro", model)
    h.train(opt, model, BATCHES), h.train_reference(literal, BATCHES)
    del unused
    opt.base.step(), literal.optimizer.step()
    h.assert_same(model, literal.model)


@h.each_kind
def test_loading_a_wrappers_checkpoint_into_the_inner_optimizer_is_refused(kind):
    model = h.make_model()
    opt, literal = h.wrap(kind, model), h.reference(kind, model)
    h.train(opt, model, BATCHES[:4])
    with pytest.raises(ValueError, match="wrapper's load_state_dict"):
        opt.base.load_state_dict(opt.state_dict())
    opt.load_state_dict(opt.state_dict())
    h.assert_same(h.train(opt, model, BATCHES[4:]), h.train_reference(literal, BATCHES))


def under_fabric(kind, fabric, model, optimizer, wrapped, **settings):
    if wrapped == "before":
        wrapper = h.wrap(kind, model, optimizer, **settings)
        return *fabric.setup(model, wrapper), wrapper
    model, optimizer = fabric.setup(model, optimizer)
    return model, (wrapper := h.wrap(kind, model, optimizer, **settings)), wrapper


@h.each_kind
@pytest.mark.parametrize("wrapped", ["before", "after"])
@pytest.mark.parametrize("fused", [False, True])
def test_fabric_with_overflows(kind, wrapped, fused):
    precision = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", 1))
    precision.convert_input = precision.convert_output = lambda data: data  # Stay in float64.
    fabric, net = Fabric(accelerator="cpu", plugins=precision), h.make_model()
    literal = h.reference(kind, net)
    optimizer = torch.optim.SGD(net.parameters(), 0.1, fused=fused)
    literal.optimizer.param_groups[0]["momentum"] = 0
    model, opt, wrapper = under_fabric(kind, fabric, net, optimizer, wrapped)
    for number, batch in enumerate(BATCHES):
        overflows = number in (1, 4, 5)
        opt.zero_grad()
        fabric.backward(h.total_loss(wrapper, model, batch) * (torch.inf if overflows else 1))
        opt.step()
        if not overflows:
            literal.train_on(batch)
    assert wrapper.steps == 7
    h.assert_same(net, literal.model)


@pytest.mark.parametrize("wrapped", ["before", "after"])
@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true"])
def test_the_past_runs_in_fabrics_precision(wrapped, precision):
    fabric, net = Fabric(accelerator="cpu", precision=precision), h.make_model(dtype=torch.float32)
    model, opt, wrapper = under_fabric("distill", fabric, net, h.sgd(net.parameters()), wrapped)
    x = BATCHES[0][1].float()
    assert torch.equal(wrapper.past(lambda net: net(x)), model(x))
    assert opt.state_dict()["param_groups"][0]["retroopt"]["past"]["names"][0] == "0.weight"


@h.each_kind
@pytest.mark.parametrize("ours_is", ["outside", "inside"])
def test_opacus_with_a_batch_split_in_four(kind, ours_is):
    def private(optimizer):
        return DPOptimizer(optimizer, noise_multiplier=0, max_grad_norm=1e9, expected_batch_size=8)

    net = h.make_model()
    literal, model = h.reference(kind, net), GradSampleModule(net)
    if ours_is == "outside":
        opt = wrapper = h.wrap(kind, model, private(h.sgd(model.parameters())))
    else:
        opt = private(wrapper := h.wrap(kind, model))
    for batch in BATCHES:
        for part, quarter in enumerate(zip(*(tensor.chunk(4) for tensor in batch), strict=True)):
            opt.signal_skip_step(part < 3)
            opt.zero_grad()
            h.total_loss(wrapper, model, quarter).backward()
            opt.step()
    assert wrapper.steps == 10
    h.assert_same(net, h.train_reference(literal, BATCHES), 1e-7)


def test_the_wrapped_optimizers_own_attributes_are_in_reach():
    model = h.make_model()
    opt = h.wrap("retro", model, Lookahead(Adahessian(model.parameters()), k=5))
    for batch in BATCHES[:3]:
        opt.zero_grad()
        h.total_loss(opt, model, batch).backward(create_graph=opt.is_second_order)
        opt.step()
    assert (opt.steps, opt.sync_lookahead) == (3, opt.base.sync_lookahead)

    opt = h.wrap("retro", model, Adahessian(model.parameters()))
    opt.n_samples = 4
    assert opt.base.n_samples == 4
    fused = h.wrap("retro", model, torch.optim.Adam(model.parameters(), fused=True))
    assert not hasattr(fused, "_step_supports_amp_scaling")


def nested(optimizer, model):
    average = DistillWrapper(optimizer, model, weight=0)
    return DistillWrapper(average, model, memory="classes", activation="softmax")


def test_nested_wrappers_around_a_third_layer_resume():
    whole, resumed = (h.make_model() for _ in range(2))
    first, second = (nested(Lookahead(h.sgd(m.parameters())), m) for m in (whole, resumed))
    h.train(first, whole, BATCHES[:4])
    resumed.load_state_dict(whole.state_dict())
    second.load_state_dict(copy.deepcopy(first.state_dict()))
    h.train(first, whole, BATCHES[4:]), h.train(second, resumed, BATCHES[4:])
    torch.testing.assert_close(second.base.past_state_dict(), first.base.past_state_dict())


def test_nested_wrappers_count_no_step_that_a_third_layer_skips():
    model = GradSampleModule(h.make_model())
    settings = {"noise_multiplier": 0, "max_grad_norm": 1, "expected_batch_size": 1}
    opt = nested(private := DPOptimizer(h.sgd(model.parameters()), **settings), model)
    for number, (_, x, y) in enumerate(BATCHES):
        private.signal_skip_step(number % 2 == 0)
        opt.zero_grad()
        (F.cross_entropy(output := model(x), y) + opt.loss(output, y)).backward()
        opt.step()
    assert opt.steps == opt.base.steps == len(BATCHES) // 2


def test_an_inner_average_does_not_read_the_targets_of_a_whole_step():
    opt, (_, x, y) = nested(h.sgd((model := h.make_model()).parameters()), model), BATCHES[0]
    opt.step(lambda net: net(x), target=F.one_hot(y, 3).double(), criterion=F.cross_entropy)
    assert opt.base.steps == 1
