from contextlib import contextmanager

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from retroopt import LabelAudit, graph_smoothness_loss
from retroopt._torch_internals import replays_cuda_graphs
from tests import helpers as h
from tests.graph.test_smoothness import value_and_gradient
from tests.setups import test_graphed as graphed
from tests.setups.test_loops import PRECISIONS, scaled_training
from tests.wrappers.test_checkpoints import through_a_file
from tests.wrappers.test_compile import Residual, follows_the_uncompiled_wrapper, images
from tests.wrappers.test_past_pass import X, aged, assert_past

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def on_gpu(batches):
    return [[tensor.cuda() for tensor in batch] for batch in batches]


@contextmanager
def no_syncs():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.filterwarnings("error:RNN module weights are not part")
@pytest.mark.parametrize("cell", [nn.LSTM, nn.GRU])
def test_cudnn_rnns(cell):
    model, opt, then = aged(lambda: cell(5, 3, num_layers=2).cuda())
    x = X.cuda()
    live = model(x)[0]
    assert_past(opt, then, lambda net: net(x))
    live.sum().backward()
    assert torch.equal(model(x)[0], live)


@h.each_kind
@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize(("dtype", "tolerance"), PRECISIONS)
def test_grad_scaler(kind, fused, dtype, tolerance):
    scaled_training(kind, "cuda", dtype, fused, 2 * tolerance)


@h.each_kind
def test_moving_between_devices(kind):
    model, batches = h.make_model(), h.make_batches(12)
    opt, literal = h.wrap(kind, model), h.reference(kind, model)
    for start, device in ((0, "cpu"), (4, "cuda"), (8, "cpu")):
        state = through_a_file(opt.state_dict())
        model.to(device)
        opt.load_state_dict(state)
        h.train(opt, model, [[t.to(device) for t in batch] for batch in batches[start : start + 4]])
    h.assert_same(model, h.train_reference(literal, batches))


@h.each_memory
def test_a_memory_on_the_host(kind):
    model, batches = h.make_model(), h.make_batches(9)
    literal, opt = h.reference(kind, model), h.wrap(kind, model.cuda(), memory_device="cpu")
    h.assert_same(h.train(opt, model, on_gpu(batches)), h.train_reference(literal, batches))


@h.each_memory
@h.each_form
def test_a_loaders_index_on_the_host_with_a_memory_on_the_gpu(kind, form):
    model, batches = h.make_model(), h.make_batches(9)
    literal, opt = h.reference(kind, model), h.wrap(kind, model.cuda())
    as_loaded = [(index.pin_memory(), x.cuda(), y.cuda()) for index, x, y in batches]
    h.train(opt, model, as_loaded[:2], form)
    with no_syncs():
        h.train(opt, model, as_loaded[2:], form)
    h.assert_same(model, h.train_reference(literal, batches))


@h.each_snapshot
@h.each_form
def test_data_parallel_moves_the_inputs(kind, form):
    model, batches = h.make_model(), h.make_batches(6)
    literal, parallel = h.reference(kind, model), nn.DataParallel(model.cuda())
    h.train(h.wrap(kind, parallel), parallel, [(i, x, y.cuda()) for i, x, y in batches], form)
    h.assert_same(model, h.train_reference(literal, batches))


@h.each_kind
@h.each_form
def test_a_step_cannot_be_captured_in_a_graph(kind, form):
    model, batches = h.make_model().cuda(), on_gpu(h.make_batches(3))
    opt, stream = h.wrap(kind, model), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        h.train(opt, model, batches[:2], form)
    with (
        pytest.raises(RuntimeError, match="Capture the model alone"),
        torch.cuda.graph(torch.cuda.CUDAGraph(), stream=stream),
    ):
        form(opt, model, batches[2])


@pytest.mark.parametrize(
    ("kind", "options"), [*((kind, {}) for kind in h.KINDS), ("retro", {"past_mode": "train"})]
)
@pytest.mark.parametrize("mode", ["train", "eval"])
@h.each_form
def test_a_model_that_is_captured_alone(kind, options, mode, form):
    """Its graph reads the live weights, whichever weights the module holds."""
    model, batches = h.make_model().train(mode == "train"), h.make_batches(9)
    literal = h.reference(kind, model)
    torch.cuda.make_graphed_callables(model.cuda(), (batches[0][1].cuda(),))
    h.train(h.wrap(kind, model, **options), model, on_gpu(batches), form)
    h.assert_same(model, h.train_reference(literal, batches))


@h.each_kind
def test_training_on_a_side_stream(kind):
    model, batches = h.make_model(batch_norm=True), h.make_batches(9)
    literal = h.reference(kind, model)
    model.cuda().register_forward_pre_hook(lambda *_: torch.cuda._sleep(10**7))
    moved = on_gpu(batches)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        h.train(h.wrap(kind, model), model, moved)
    torch.cuda.synchronize()
    h.assert_same(model, h.train_reference(literal, batches))


def test_the_past_goes_around_a_graphed_module():
    graphed.past_goes_around_graphed_modules("cuda")


def test_any_other_graph_is_refused():
    graphed.other_graphs_are_refused("cuda")


def test_a_graph_evaluates_with_the_past_weights_and_statistics():
    model, opt, then, x = graphed.trained("cuda")
    shell = torch.cuda.make_graphed_callables(nn.Sequential(model).eval(), (x,))
    with opt.past_weights():
        torch.testing.assert_close(shell(x), then(x))
    torch.testing.assert_close(shell(x), model(x))


@h.each_snapshot
@h.each_form
def test_training_under_reduce_overhead(kind, form):
    model, batches = h.make_model(), h.make_batches(9)
    literal = h.reference(kind, model)
    compiled = torch.compile(model.cuda(), mode="reduce-overhead")
    h.train(h.wrap(kind, compiled), compiled, on_gpu(batches), form)
    h.assert_same(model, h.train_reference(literal, batches))
    assert replays_cuda_graphs()
    torch.compiler.reset()


def test_the_audit_waits_for_nothing_between_its_transfers():
    audit, batches = LabelAudit(h.SAMPLES), h.make_batches(6)
    loaded = [(x[:, :3].cuda(), y.cuda(), index) for index, x, y in batches]
    audit.update(*loaded[0])
    with no_syncs():
        for batch in loaded[1:]:
            audit.update(*batch)
    on_cpu = LabelAudit(h.SAMPLES)
    for index, x, y in batches:
        on_cpu.update(x[:, :3], y, index)
    torch.testing.assert_close(audit.compute().score, on_cpu.compute().score, equal_nan=True)


def test_validation_under_reduce_overhead():
    model, opt, then = aged(lambda: nn.Sequential(nn.Linear(5, 3), nn.Tanh()).cuda())
    x, compiled = X.cuda(), torch.compile(lambda net, x: net(x), mode="reduce-overhead")
    with torch.no_grad():
        for _ in range(3):  # To warm up, to record and to replay.
            live = compiled(model.eval(), x)
            torch.testing.assert_close(opt.past(lambda net: compiled(net, x)), then(x))
            torch.testing.assert_close(live, model(x))
    assert replays_cuda_graphs()
    torch.compiler.reset()


@h.each_kind
@h.each_form
def test_no_syncs_after_the_first_steps(kind, form):
    model, batches = h.make_model(batch_norm=True).cuda(), on_gpu(h.make_batches(9))
    opt = h.wrap(kind, model)
    h.train(opt, model, batches[:2], form)
    with no_syncs():
        h.train(opt, model, batches[2:], form)
    assert opt.steps == 9


def test_the_gpus_random_stream_is_untouched_and_not_replayed():
    _, opt, _ = aged(lambda: nn.Linear(5, 50).cuda(), past_mode="train")
    x, before = X.cuda(), torch.cuda.get_rng_state()
    past = opt.past(lambda net: F.dropout(net(x)))
    assert torch.equal(torch.cuda.get_rng_state(), before)
    assert not torch.equal(past == 0, F.dropout(torch.ones_like(past)) == 0)


def test_compile():
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        graphs = follows_the_uncompiled_wrapper(
            "distill", Residual().cuda(), lambda s: images(s).cuda()
        )
    assert sum(graphs) == 2


@pytest.mark.parametrize("neighbors", [None, 5])
def test_graph_smoothness(neighbors):
    points, labels = torch.randn(5000, 16).double(), torch.randint(10, (5000,))
    results = [
        value_and_gradient(graph_smoothness_loss, points.to(device), labels, neighbors=neighbors)
        for device in ("cpu", "cuda")
    ]
    torch.testing.assert_close(*results, check_device=False)
