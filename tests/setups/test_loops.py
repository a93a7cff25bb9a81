"""Mixed precision, accumulation, clipping, checkpointing, compiling, and odd outputs."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests import helpers as h


def scaled_training(kind, device, dtype, fused, tolerance):
    """Autocast, loss scaling with one overflow, accumulation and clipping, all in one loop."""
    make = partial(torch.optim.SGD, lr=0.1, momentum=0.5)
    model = h.make_model(dtype=torch.float32).to(device)
    settings = {"norm": "l2"} if "retro" in kind else {}  # Rounding may flip the sign under L1.
    opt = h.wrap(kind, model, make(model.parameters(), fused=fused), **settings)
    literal, scaler = h.reference(kind, model, make, **settings), torch.amp.GradScaler(device, 1024)
    batches = [[t.to(device) for t in batch] for batch in h.make_batches(16, dtype=torch.float32)]

    def forward(net, x):
        with torch.autocast(device, dtype, enabled=dtype is not torch.float32):
            return net(x).float()

    for step in range(8):
        overflow = step == 2
        model.zero_grad(), literal.model.zero_grad()
        for index, x, y in batches[2 * step : 2 * step + 2]:
            with torch.autocast(device, dtype, enabled=dtype is not torch.float32):
                loss = h.total_loss(opt, model, (index, x, y))
            scaler.scale(loss * (torch.inf if overflow else 1)).backward()
            if not overflow:
                output = forward(literal.model, x)
                term = literal.term(output, y, partial(forward, x=x), index)
                (F.cross_entropy(output, y) + term).backward()
        scaler.unscale_(opt)
        nn.utils.clip_grad_norm_(model.parameters(), 0.8)
        scaler.step(opt)
        scaler.update()
        if not overflow:
            nn.utils.clip_grad_norm_(literal.model.parameters(), 0.8)
            literal.step()
    assert opt.steps == 7
    h.assert_same(model, literal.model, tolerance)


PRECISIONS = [(torch.float32, 1e-6), (torch.float16, 5e-4), (torch.bfloat16, 3e-3)]


@h.each_kind
@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize(("dtype", "tolerance"), PRECISIONS)
def test_autocast_scaling_accumulation_and_clipping(kind, fused, dtype, tolerance):
    scaled_training(kind, "cpu", dtype, fused, tolerance)


def test_a_closure_through_the_scaler_is_refused():
    model, [batch], scaler = h.make_model(), h.make_batches(1), torch.amp.GradScaler("cpu")
    opt = h.wrap("retro", model)

    def closure():
        scaler.scale(h.total_loss(opt, model, batch)).backward()

    closure()
    with pytest.raises(RuntimeError, match="cannot go through GradScaler"):
        scaler.step(opt, closure)
    h.assert_same(model, h.make_model(), 0)


class Checkpointed(nn.Sequential):
    reentrant = False

    def forward(self, x):
        return checkpoint(super().forward, x.clone().requires_grad_(), use_reentrant=self.reentrant)


@h.each_kind
@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(kind, reentrant):
    plain, batches = h.make_model(dropout=0.3), h.make_batches(7)
    literal, model = h.reference(kind, plain), Checkpointed(*plain)
    model.reentrant = reentrant
    torch.manual_seed(1)
    h.train(h.wrap(kind, model), model, batches)
    torch.manual_seed(1)
    h.assert_same(model, h.train_reference(literal, batches))


class UsersOwn(nn.Sequential):
    def forward(self, x):  # Module.compile() passes over torch's own classes.
        return super().forward(x)


@h.each_kind
@pytest.mark.parametrize("what", ["model", "model, after wrapping", "in place", "whole loop"])
def test_the_users_own_torch_compile(kind, what):
    torch.compiler.reset()
    compiled = partial(torch.compile, backend="aot_eager")
    model, batches = UsersOwn(*h.make_model(batch_norm=True)), h.make_batches(7)
    literal = h.reference(kind, model)
    if what == "in place":
        model.compile(backend="aot_eager")
    live = compiled(model) if what.startswith("model") else model
    opt = h.wrap(kind, live if what == "model" else model)
    h.train(opt, live, batches, compiled(h.own_loop) if what == "whole loop" else h.own_loop)
    h.assert_same(model, h.train_reference(literal, batches))


@h.each_kind
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float16, 4e-3), (torch.bfloat16, 3e-2)])
def test_half_precision_models(kind, dtype, tolerance):
    model, settings = h.make_model(dtype=dtype), {"norm": "l2"} if "retro" in kind else {}
    literal = h.reference(kind, h.make_model(), **settings)
    h.train(h.wrap(kind, model, **settings), model, h.make_batches(7, dtype=dtype))
    h.assert_same(model.double(), h.train_reference(literal, h.make_batches(7)), tolerance)


def test_a_half_precision_average_does_not_stall():
    # In bfloat16, 1 + 0.001 * (2 - 1) is 1 again.
    model, x = nn.Linear(1, 1, bias=False).bfloat16(), torch.ones(1).bfloat16()
    opt = h.wrap("distill", model, decay=0.999, activation="identity")
    nn.init.ones_(model.weight)
    opt.snapshot()
    nn.init.constant_(model.weight, 2)
    opt.loss(model(x), None, lambda net: net(x))
    for _ in range(300):
        opt.step()
    assert opt.past(lambda net: net(x)).item() == pytest.approx(2 - 0.999**300, abs=0.01)


class Structured(nn.Conv2d):
    def forward(self, x):
        return {"maps": (super().forward(x), None)}


@h.each_snapshot
@pytest.mark.parametrize("layout", ["segmentation", "language model"])
def test_dense_outputs_in_a_structure_with_ignored_positions(kind, layout):
    model, x, y = (
        Structured(2, 3, 1).double(),
        torch.randn(2, 2, 4, 5).double(),
        torch.randint(4, (2, 4, 5)),
    )
    opt, literal, counted = h.wrap(kind, model), h.reference(kind, model), y != 3

    def maps(net):
        return net(x)["maps"][0]

    def flat(net):
        return maps(net).movedim(1, -1).flatten(0, -2)

    def kept(net):
        return flat(net)[counted.flatten()]

    closure, target = (maps, y) if layout == "segmentation" else (flat, y.flatten())
    for _ in range(7):
        opt.step(closure, target=target, criterion=nn.CrossEntropyLoss(ignore_index=3))
        literal.model.zero_grad()
        output = kept(literal.model)
        (F.cross_entropy(output, y[counted]) + literal.term(output, y[counted], kept)).backward()
        literal.step()
    h.assert_same(model, literal.model)


@h.each_kind
def test_capture_in_a_cuda_graph_is_refused(kind, monkeypatch):
    """With a ``GradScaler``, the loss is captured and the step is not."""
    model, [batch] = h.make_model(), h.make_batches(1)
    opt = h.wrap(kind, model)
    for name in ("is_initialized", "is_current_stream_capturing"):
        monkeypatch.setattr(torch.cuda, name, lambda: True)
    for call in (opt.step, lambda: h.total_loss(opt, model, batch), lambda: opt.past(model)):
        with pytest.raises(RuntimeError, match="captured in a CUDA graph"):
            call()
