"""What is particular to the class memory. The tests of every kind cover it too."""

import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from retroopt import DistillWrapper, RetroWrapper
from tests import helpers as h
from tests.wrappers.test_checkpoints import entry

BATCHES = h.make_batches(9)


def pair(**settings):
    model = h.make_model()
    return model, *(make("class-memory", model, **settings) for make in (h.wrap, h.reference))


def tables(opt):
    return entry(opt.state_dict())["past"]["tables"]


def step(opt, output, target, **options):
    opt.zero_grad()
    (term := opt.loss(output, target, **options)).backward()
    opt.step()
    return term.detach()


def test_a_step_worked_out_by_hand():
    model = nn.Linear(1, 1)
    opt = DistillWrapper(h.sgd(model.parameters()), model, memory="classes")
    assert (opt.weight, opt.temperature, opt.tolerance, opt.decay) == (1, 8, None, None)
    # Ten samples, all right, move class 0 half-way: to logits 5 apart, and an accuracy of a half.
    labels = torch.zeros(10, dtype=torch.long)
    assert step(opt, torch.tensor([[10.0, 0, 0]] * 10) + 0 * model.bias, labels) == 0
    teacher = torch.tensor([5 / 8, 0, 0]).softmax(0)
    pull = 8**2 * (teacher * (3 * teacher).log()).sum()
    margin = math.log(11) - math.log(3)  # The label's probability would fall from 1/3 to 1/11.
    expected = 0.5**2 * (0.5 * pull + 1.5 * margin)
    torch.testing.assert_close(opt.loss(torch.zeros(10, 3), labels), expected)


def remembering(past, labels, **settings):
    model = nn.Linear(1, 1)
    optimizer = h.sgd(model.parameters())
    opt = DistillWrapper(optimizer, model, memory="classes", decay=0, **settings)
    step(opt, past + 0 * model.bias, labels, activation="softmax")
    return opt


def test_a_class_ten_times_as_common_gets_a_tenth_of_the_term():
    labels = torch.arange(11) // 10
    opt = remembering(2.0 * F.one_hot(labels), labels)
    common, rare = opt.loss(torch.eye(2), torch.arange(2), reduction="none").tolist()
    assert common == pytest.approx(rare / 10, rel=1e-4) != 0


@pytest.mark.parametrize("tolerance", [None, 0.1])
@pytest.mark.parametrize("classes", [2, 3])
def test_a_sample_like_its_class_gets_only_the_margin(classes, tolerance):
    labels, output = torch.arange(classes), torch.eye(classes)
    term = remembering(output, labels, tolerance=tolerance).loss(output, labels)
    lowered = output - math.log(5) * F.one_hot(labels)
    margin = F.cross_entropy(lowered, labels) - F.cross_entropy(output, labels)
    assert term.item() == pytest.approx(1.5 * margin.item(), rel=1e-4)


def test_the_margin_does_not_sharpen_a_soft_label():
    soft = torch.tensor([[0.6, 0.4, -3e-8]] * 4)  # As rounding leaves it.
    output = soft.clamp(min=0).log().requires_grad_()
    opt = remembering(output.detach(), soft)
    assert step(opt, output, soft, activation="softmax").abs() < 1e-5
    assert output.grad.abs().max() < 1e-6
    step(opt, output, soft.argmax(1))
    assert output.grad[:, 0].max() < -0.01


@pytest.mark.parametrize("shape", [(3,), (1, 3)], ids=["samples", "sequence"])
def test_the_margin_follows_the_smoothing_of_the_criterion(shape):
    labels = torch.arange(3).view(shape)
    output = (0.7 * F.one_hot(labels) + 0.1).log().movedim(-1, 1)
    opt, criterion = remembering(output, labels), nn.CrossEntropyLoss(label_smoothing=0.3)
    assert opt.loss(output, labels, criterion=criterion).abs() < 1e-5
    assert opt.loss(output, labels).item() == pytest.approx(1.5 * math.log(1.8), rel=1e-4)


@pytest.mark.parametrize("mask", [-torch.inf, -100])
def test_a_class_that_one_sample_masks_is_not_remembered_as_impossible(mask):
    output = torch.tensor([[2.0, 0, 0], [2, 0, mask]])
    averages = tables(remembering(output, torch.zeros(2, dtype=torch.long)))[0][0]
    assert (averages[0] - averages[1:3]).tolist() == pytest.approx([2, 2])


def test_one_hot_labels_are_class_indices_beside_a_masked_class():
    model, opt, _ = pair(activation="softmax")
    h.train(opt, model, BATCHES)
    output, labels = (
        model(BATCHES[0][1]).detach() + torch.tensor([0, 0, -torch.inf]),
        BATCHES[0][2] % 2,
    )
    with torch.no_grad():
        terms = [opt.loss(output, y) for y in (labels, F.one_hot(labels, 3).double())]
    assert terms[0] == terms[1] > 0


@pytest.mark.parametrize("settings", [{}, {"decay": 0.8}, {"agreement": 1, "tolerance": 0.1}])
@pytest.mark.parametrize("size", [1, 8, 300])
def test_batches_with_absent_classes_and_with_many_positions(settings, size):
    (model, opt, literal), batches = pair(**settings), h.make_batches(9, size)
    h.assert_same(h.train(opt, model, batches), h.train_reference(literal, batches))


@pytest.mark.parametrize("smoothing", [0, 0.1])
def test_mixup(smoothing):
    model, opt, literal = pair(activation="softmax")
    labels = (F.one_hot(y, 3).double() * (1 - smoothing) + smoothing / 3 for *_, y in BATCHES)
    mixed = [
        (i, x.lerp(x.roll(1, 0), 0.3), y.lerp(y.roll(1, 0), 0.3))
        for (i, x, _), y in zip(BATCHES, labels, strict=True)
    ]
    h.assert_same(h.train(opt, model, mixed), h.train_reference(literal, mixed))


@given(
    shape=st.sampled_from([(2, 3), (2, 3, 4), (3, 10, 10)]),
    ignored=st.sampled_from([0, 0.5, 1]),
    soft=st.booleans(),
)
def test_maps_and_ignored_positions_are_a_batch_of_the_counted_ones(shape, ignored, soft):
    (model, opt, _), (_, flat, _) = pair(activation="softmax"), pair(activation="softmax")
    for _ in range(3):
        output = torch.randn(shape[0], 5, *shape[1:], dtype=torch.float64) + 0 * model[0].bias[0]
        labels, kept = output.argmax(1).roll(1), torch.rand(shape) >= ignored
        target = labels.where(kept, -100)
        if soft:
            target = F.one_hot(labels, 5).double().where(kept[..., None], torch.nan).movedim(-1, 1)
        rows = output.detach().movedim(1, -1)[kept].requires_grad_()
        torch.testing.assert_close(step(opt, output, target), step(flat, rows, labels[kept]))
        torch.testing.assert_close(tables(opt), tables(flat))


def test_trust_follows_the_worst_tenth_of_many_classes():
    model = nn.Linear(30, 30).double()
    opt, literal = h.wrap("class-memory", model), h.reference("class-memory", model)
    batches = [
        (y, torch.eye(30).double()[y] * (1 + y[:, None]), y) for y in torch.randint(30, (40, 40))
    ]
    h.assert_same(h.train(opt, model, batches), h.train_reference(literal, batches))
    assert opt.last_term > 0


def test_a_rare_class_keeps_its_recall():
    y, recalls = (torch.arange(4000) % 66 == 0).long(), []
    x = torch.randn(4000, 4) + y[:, None]
    for weight in (0, "auto"):
        model = nn.Linear(4, 2)
        nn.init.zeros_(model.weight), nn.init.zeros_(model.bias)
        opt = DistillWrapper(
            torch.optim.Adam(model.parameters(), 0.1), model, memory="classes", weight=weight
        )
        for _ in range(150):
            opt.step(lambda net: net(x), target=y, criterion=F.cross_entropy)
        recalls.append(model(x[y == 1]).softmax(1)[:, 1].mean().item())
    assert recalls[1] == pytest.approx(recalls[0], rel=0.05)


@h.each_form
@pytest.mark.parametrize("held_out", ["their labels", "a placeholder"])
def test_labels_that_the_task_loss_masks_are_neither_learned_nor_remembered(form, held_out):
    (model, opt, literal), trained = pair(warmup=0), torch.arange(40) < 12
    for index, x, y in h.make_batches(6, 40):
        given = y if held_out == "their labels" else y * trained

        def criterion(output, labels):
            return F.cross_entropy(output[trained], labels[trained])

        if form is h.whole_step:
            opt.step(lambda net, x=x: net(x), target=given, criterion=criterion)
        else:
            opt.zero_grad()
            (criterion(output := model(x), given) + opt.loss(output, given)).backward()
            opt.step()
        literal.train_on((index[trained], x[trained], y[trained]))
    h.assert_same(model, literal.model)


def test_class_weights_weigh_the_term():
    model, opt, _ = pair()
    h.train(opt, model, BATCHES)
    (_, x, y), weight = BATCHES[1], torch.tensor([1.0, 5, 20]).double()
    with torch.no_grad():
        each = opt.loss(model(x), y, reduction="none")
        weighted = opt.loss(model(x), y, criterion=nn.CrossEntropyLoss(weight))
    torch.testing.assert_close(weighted, (each * weight[y]).sum() / weight[y].sum())
    assert abs(weighted / each.mean() - 1) > 0.01


@pytest.mark.parametrize("mask", [-torch.inf, -1e9, -1e4, -200])
def test_classes_that_are_masked_and_never_occur_change_nothing(mask):
    model, opt, literal = pair()
    model.register_forward_hook(lambda _, x, out: F.pad(out, (0, 7), value=mask))
    h.assert_same(h.train(opt, model, BATCHES), h.train_reference(literal, BATCHES))


def test_a_sample_that_is_sure_beyond_any_mask_is_remembered_as_sure():
    opt = remembering(torch.tensor([[80.0, 0, 0]]), torch.zeros(1, dtype=torch.long))
    assert tables(opt)[0][0].tolist() == [0, -30, -30, 1]


def test_outputs_that_are_not_finite_are_not_written():
    (_, opt, _), (_, clean, _) = pair(), pair()
    output = torch.tensor([[1.0, 0, 0], [torch.nan, 0, 0], [0, torch.inf, 0]], requires_grad=True)
    step(opt, output, torch.arange(3))
    step(clean, output[:1], torch.arange(1))
    torch.testing.assert_close(tables(opt), tables(clean))


def test_autocast_does_not_round_the_table():
    results = []
    for enabled in (False, True):
        torch.manual_seed(0)
        opt = pair(activation="softmax")[1]
        for output, target in torch.randn(3, 2, 8, 3):
            with torch.autocast("cpu", torch.bfloat16, enabled):
                term = step(opt, output.requires_grad_(), target.softmax(1))
        results.append((term, tables(opt)))
    torch.testing.assert_close(*results)


def test_each_head_has_its_own_table():
    heads = nn.ModuleList(nn.Linear(5, 3).double() for _ in range(2))
    frozen = (torch.optim.SGD(heads.parameters(), 0) for _ in range(3))
    both, *alone = (h.wrap("class-memory", heads, optimizer) for optimizer in frozen)
    for _, x, y in BATCHES:
        both.zero_grad()
        terms = [both.loss(heads[n](x), (y + n) % 3, head=n) for n in range(2)]
        sum(terms).backward()
        both.step()
        apart = [step(alone[n], heads[n](x), (y + n) % 3) for n in range(2)]
        torch.testing.assert_close(terms, apart)
    assert 0 < terms[0] != terms[1]


def test_two_views_through_one_layer_share_its_table():
    model, opt, literal = pair()
    for views in zip(BATCHES[:4], BATCHES[4:8], strict=True):
        opt.zero_grad()
        (sum(h.total_loss(opt, model, view) for view in views) / 2).backward()
        opt.step()
        literal.train_on(*views)
    h.assert_same(model, literal.model)


def test_validation_that_keeps_gradients_on_changes_nothing():
    model, opt, literal = pair()
    for batch in BATCHES:
        losses = [h.total_loss(opt, model, other).item() for other in BATCHES]
        h.own_loop(opt, model, batch)
    h.assert_same(model, h.train_reference(literal, BATCHES))
    assert len(tables(opt)) == 2 < len(losses)


def test_mixup_in_two_calls_is_refused():
    (model, opt, _), (_, x, y) = pair(), BATCHES[1]
    opt.loss(output := model(x), y)
    with pytest.raises(ValueError, match="mixed labels in one call"):
        opt.loss(output, y.roll(1))


@pytest.mark.parametrize(
    ("output", "target", "activation", "message"),
    [
        (torch.zeros(2, 3), torch.zeros(2, 3), "sigmoid", r"memory=len\(dataset\)"),
        (torch.zeros(2, 3), torch.zeros(2, 3), "identity", r"memory=len\(dataset\)"),
        (torch.zeros(2, 3), None, "softmax", "no target"),
        (torch.zeros(2, 50_257), torch.arange(2), None, "50,257 x 50,257.*pass a closure"),
    ],
)
def test_tasks_that_it_cannot_serve_name_another_source(output, target, activation, message):
    with pytest.raises(ValueError, match=message):
        pair()[1].loss(output, target, activation=activation)


def test_options_that_do_not_go_with_it():
    optimizer = h.sgd((model := h.make_model()).parameters())
    with pytest.raises(ValueError, match="or DistillWrapper"):
        RetroWrapper(optimizer, model, memory="classes")
    with pytest.raises(ValueError, match="'classes' or the number of samples"):
        DistillWrapper(optimizer, model, memory="class")
    with pytest.raises(ValueError, match="memory_device"):
        DistillWrapper(optimizer, model, memory="classes", memory_device="cpu")
