import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import ChainDataset, DataLoader, Subset, TensorDataset

from retroopt import DistillWrapper, WithIndex
from tests import helpers as h


class Probe:
    """Shows outputs to a memory and reads them back, through the public interface alone."""

    def __init__(self, **settings):
        self.model = nn.Linear(1, 1)
        optimizer = h.sgd(self.model.parameters())
        self.opt = DistillWrapper(
            optimizer, self.model, memory=4, activation="identity", tolerance=None, **settings
        )

    def show(self, index, values):
        output = torch.tensor(values) + 0 * self.model.bias
        return self.opt.loss(output, None, index=index)

    def step(self, index, values):
        self.show(index, values).backward()
        self.opt.step()

    @torch.no_grad()
    def read(self):
        """The term at an output of 0 is the past squared, and 0 for a sample with no past."""
        term = self.opt.loss(torch.zeros(4), None, index=range(4), reduction="none")
        return pytest.approx(term.sqrt().tolist())


def test_the_average_is_not_biased_toward_zero():
    probe = Probe(warmup=1)
    probe.step([0, 1], [6.0, 6.0])
    assert probe.read() == [6, 6, 0, 0]
    probe.step([1, 2], [3.0, 3.0])
    assert probe.read() == [6, (6 / 4 + 3 / 2) / (1 / 4 + 1 / 2), 3, 0]


@h.each_memory
def test_an_unseen_sample_adds_nothing(kind):
    model, [(index, x, y)] = h.make_model(), h.make_batches(1)
    term = h.wrap(kind, model, warmup=0).loss(model(x), y, index=index)
    assert term == 0
    assert not torch.autograd.grad(term, model[0].weight)[0].any()


@h.each_memory
def test_rows_with_masked_classes_are_remembered(kind):
    model, batches = h.make_model(), h.make_batches(9)
    batches = [(i, x, y % 2) for i, x, y in batches]
    opt, literal = h.wrap(kind, model), h.reference(kind, model)
    for owner, mask in ((model, -torch.inf), (literal.model, -1e3)):
        # A sample is always masked or never, and the masked ones first come in the second batch.
        unmasked = batches[0][1][:, 0]
        owner.register_forward_hook(
            lambda _, x, out, mask=mask: out.masked_fill(
                ~torch.isin(x[0][:, :1], unmasked) & (torch.arange(3) == 2), mask
            )
        )
    h.assert_same(h.train(opt, model, batches), h.train_reference(literal, batches))


def test_a_mask_may_change_between_visits():
    opt = h.wrap("distill-memory", model := h.make_model(), warmup=0)
    for masked in (0, 1, 2, 0):
        output = torch.tensor([[1.0, 2.0, 3.0]]).double() + 0 * model[-1].bias
        output = output.index_fill(1, torch.tensor(masked), -torch.inf)
        term = opt.loss(output, None, index=[0], activation="softmax")
        term.backward(), opt.step()
        assert term == 0
        assert model[-1].bias.isfinite().all()


@pytest.mark.parametrize("widths", [(3, 3), (3, 2)])
def test_each_head_has_its_own_table(widths):
    model, (_, x, y) = h.make_model(), h.make_batches(1)[0]
    heads = nn.ModuleList(nn.Linear(3, width).double() for width in widths)

    def terms(opt):
        return [opt.loss(heads[n](model(x)), y % 2, index=range(8), head=2 * n) for n in (0, 1)]

    def build():
        return h.wrap("distill-memory", model, torch.optim.SGD(model.parameters(), 0), warmup=0)

    opt = build()
    for _ in range(3):
        state, opt = opt.state_dict(), build()
        opt.load_state_dict(state)
        with torch.no_grad():
            assert terms(opt) + terms(opt) == pytest.approx([0] * 4, abs=1e-12)
        sum(terms(opt)).backward()
        opt.step()
    heads[1].bias.data[0] += 1
    with torch.no_grad():
        first, second = terms(opt)
    assert abs(first) < 1e-12 < 0.01 < second


@pytest.mark.parametrize("kind", ["distill-memory", "class-memory"])
@pytest.mark.parametrize("how", ["together", "by turns", "split", "no bias", "autocast"])
def test_heads_that_would_share_a_table_are_refused(kind, how):
    layers = nn.ModuleList(nn.Linear(5, 6, bias=how != "no bias") for _ in range(2))
    opt, [(index, x, y)] = h.wrap(kind, layers), h.make_batches(1, dtype=torch.float32)
    with torch.autocast("cpu", enabled=how == "autocast"):
        first, second = layers[0](x).chunk(2, 1) if how == "split" else (f(x) for f in layers)
    opt.loss(first, y, index=index).backward()
    if how == "by turns":
        opt.step()
    with pytest.raises(ValueError, match=r"another layer.*head=1"):
        opt.loss(second, y, index=index)


def test_heads_that_autograd_does_not_show_are_told_by_their_targets():
    model, (index, x, y) = h.make_model(), h.make_batches(2)[1]
    opt = h.wrap("distill-memory", model)
    opt.loss(model(x) * 2, y, index=index)
    with pytest.raises(ValueError, match=r"two targets.*head=1"):
        opt.loss(model(x) * 3, (y + 1) % 3, index=index)


@h.each_memory
def test_views_of_the_same_samples_and_overlapping_batches_share_the_rows(kind):
    model, batches = h.make_model(), h.make_batches(8)
    opt, literal = h.wrap(kind, model), h.reference(kind, model)
    for (index, x, y), other in zip(batches[:4], batches[4:], strict=True):
        views = (index, x, y), (index, x + 0.1, y), other
        opt.zero_grad()
        (sum(h.total_loss(opt, model, view) for view in views) / 3).backward()
        opt.step(), literal.train_on(*views)
    h.assert_same(model, literal.model)


@h.each_memory
@pytest.mark.parametrize("form", ["soft", "smoothed", "sigmoid", "two calls"])
def test_mixup_is_refused(kind, form):
    model, [(index, x, _)], y = h.make_model(), h.make_batches(1), torch.arange(8) // 3
    opt = h.wrap(kind, model, activation="sigmoid" if form == "sigmoid" else "softmax")
    output, fixed = model(x), torch.eye(3).double()[y]
    fixed = 0.9 * fixed + 0.1 / 3 if form == "smoothed" else fixed
    opt.loss(output, y if form == "two calls" else fixed, index=index)
    mixed = y.roll(1) if form == "two calls" else fixed.lerp(fixed.roll(1, 0), 0.37)
    with pytest.raises(ValueError, match=r"mixup.*snapshot"):
        opt.loss(output if form == "two calls" else model(x), mixed, index=index)


@pytest.mark.parametrize("votes", [None, 3, 5])
def test_fixed_soft_labels_are_no_mixup(votes):
    model, [(index, x, _)] = h.make_model(), h.make_batches(1)
    soft = torch.tensor([[2, votes - 2, 0]] * 8) / votes if votes else torch.randn(8, 3).softmax(1)
    opt = h.wrap("retro-memory", model, activation="softmax")
    for _ in range(2):
        opt.step(
            lambda net: net(x), target=soft.double(), criterion=nn.CrossEntropyLoss(), index=index
        )
    assert opt.last_term > 0


@pytest.mark.parametrize("how", ["model", "opt", "data"])
def test_a_batch_whose_gradients_are_zeroed_is_forgotten(how):
    model, batches = h.make_model(), h.make_batches(6)
    opt, literal = h.wrap("distill-memory", model), h.reference("distill-memory", model)
    for number, batch in enumerate(batches):
        (h.total_loss(opt, model, batch)).backward()
        if number != 2:
            opt.step(), literal.train_on(batch)
        if how == "data":
            [parameter.grad.data.zero_() for parameter in model.parameters()]
        else:
            {"model": model, "opt": opt}[how].zero_grad(set_to_none=False)
    h.assert_same(model, literal.model)


def test_a_batch_that_is_discarded_just_before_the_step_is_forgotten():
    probe = Probe()
    probe.show([1], [9.0]).backward()
    probe.opt.zero_grad()
    probe.opt.step()
    assert probe.read() == [0, 0, 0, 0]


@pytest.mark.parametrize("removed", [False, True])
def test_one_parameter_without_a_gradient_discards_nothing(removed):
    model, batches = h.make_model(), h.make_batches(2)
    opt = h.wrap("distill-memory", model)
    h.total_loss(opt, model, batches[0]).backward()
    model[-1].bias.grad = None if removed else model[-1].bias.grad.zero_()
    opt.step()
    h.total_loss(opt, model, batches[0])
    assert opt.last_term > 0


def test_duplicates_are_averaged_over_the_whole_step_and_read_only_after_it():
    probe = Probe()
    probe.show([0, 0, 1], [1.0, 2.0, 5.0]).backward()
    assert probe.read() == [0, 0, 0, 0]
    probe.step([0], [6.0])
    assert probe.read() == [3, 5, 0, 0]


def test_outputs_that_are_not_finite_are_not_written():
    probe = Probe()
    probe.step([0], [1.0])
    probe.step([0, 1, 1, 2], [torch.inf, torch.nan, 4.0, torch.nan])
    assert probe.read() == [1, 4, 0, 0]


@pytest.mark.parametrize("validation", [torch.no_grad, torch.inference_mode, torch.enable_grad])
def test_validation_writes_nothing(validation):
    probe = Probe()
    with validation():
        probe.show([1], [9.0])
    probe.step([0], [1.0])
    assert probe.read() == [1, 0, 0, 0]


@pytest.mark.parametrize("through", ["opt", "model"])
@pytest.mark.parametrize("clear_before_forward", [True, False])
def test_a_skipped_step_writes_nothing(through, clear_before_forward):
    probe = Probe()
    probe.show([1], [9.0]).backward()
    probe.model.bias.sum().backward()
    if clear_before_forward:
        getattr(probe, through).zero_grad()
    terms = probe.show([0], [1.0]) + probe.show([2], [2.0])
    if not clear_before_forward:
        getattr(probe, through).zero_grad()
    terms.backward()
    probe.opt.step()
    assert probe.read() == [1, 0, 2, 0]


def test_the_callers_tensors_may_be_reused_before_the_step():
    probe, index, output = Probe(), torch.tensor([0]), torch.ones(1, requires_grad=True) * 2
    probe.opt.loss(output, None, index=index).backward()
    index += 1
    output += 1
    probe.opt.step()
    assert probe.read() == [2, 0, 0, 0]


@h.each_memory
def test_batches_without_duplicates_and_a_named_device(kind):
    model, (_, x, y) = h.make_model(), h.make_batches(1, size=h.SAMPLES)[0]
    batches = [(i, x[i], y[i]) for _ in range(3) for i in torch.randperm(h.SAMPLES).split(7)]
    opt, literal = h.wrap(kind, model, memory_device="cpu"), h.reference(kind, model)
    h.assert_same(h.train(opt, model, batches), h.train_reference(literal, batches))


@h.each_memory
def test_what_a_memory_cannot_serve_points_to_the_snapshot(kind):
    model, [batch] = h.make_model(), h.make_batches(1)
    opt, (index, _, y) = h.wrap(kind, model), batch
    h.own_loop(opt, model, batch)
    for call in (
        lambda: opt.loss(torch.zeros(8, 3, 2), y[:, None].repeat(1, 2), index=index),
        lambda: opt.loss(torch.zeros(8, 4), y, index=index),
    ):
        with pytest.raises(ValueError, match="snapshot"):
            call()
    for call in (opt.snapshot, lambda: opt.past(lambda net: net)):
        with pytest.raises(RuntimeError, match="Leave memory= out"):
            call()


def test_a_memory_too_large_for_the_host_is_refused_with_its_size():
    model = h.make_model()
    opt = h.wrap("distill-memory", model, memory=10**12)
    with pytest.raises(MemoryError, match=r"32,000\.0 GB"):
        h.train(opt, model, h.make_batches(1))


@h.each_kind
@h.each_form
@pytest.mark.parametrize("off", [{}, {"weight": 0}])
def test_no_step_reads_a_value_from_the_device(kind, form, off):
    # A meta tensor has no values, so whatever would stall a GPU raises here.
    model = h.make_model(batch_norm=True).to("meta")
    opt = h.wrap(kind, model, **off)
    batches = [[tensor.to("meta") for tensor in batch] for batch in h.make_batches(5)]
    h.train(opt, model, batches, form)
    assert opt.steps == 5


@h.each_kind
def test_clipping_makes_no_step_read_from_the_device(kind):
    model = h.make_model().to("meta")
    opt = h.wrap(kind, model)
    opt.register_step_pre_hook(lambda *_: nn.utils.clip_grad_value_(model.parameters(), 1))
    h.train(opt, model, [[tensor.to("meta") for tensor in batch] for batch in h.make_batches(3)])
    assert opt.steps == 3


def test_with_index():
    data = TensorDataset(torch.arange(10) * 2)
    for source in (data, Subset(data, range(10))):  # A Subset reads whole batches.
        for index, (value,) in DataLoader(WithIndex(source), batch_size=4, shuffle=True):
            assert torch.equal(value, index * 2)
    assert WithIndex("abc")[-1] == (2, "c")
    with pytest.raises(TypeError, match="no indices"):
        WithIndex(ChainDataset([]))


@pytest.mark.parametrize(
    "key",
    [
        *(np.int64(-2), torch.tensor(3), slice(2, None, 3), slice(0), range(2, 5)),
        *([1, -1], [], np.array([4, 0]), torch.tensor([[1], [2]]), torch.arange(10) > 6),
    ],
)
def test_with_index_takes_what_its_data_set_takes(key):
    index, (value,) = WithIndex(TensorDataset(torch.arange(10) * 2))[key]
    assert torch.equal(value, torch.as_tensor(index) * 2)


def test_with_index_explains_a_key_that_is_no_position():
    with pytest.raises(TypeError, match="column's name"):
        WithIndex({"label": [0, 1]})["label"]
