"""What both terms share: shapes, ignored positions, precision, errors and fast paths."""

import pytest
import torch
import torch.utils.checkpoint

from retroopt import distillation_loss, retrospective_loss

pytestmark = pytest.mark.parametrize("term", [retrospective_loss, distillation_loss])
longs = torch.tensor


def batch(rows=6, classes=4):
    output, past = torch.randn(2, rows, classes, dtype=torch.float64)
    return output.clone().requires_grad_(), past, torch.randint(classes, (rows,))


@pytest.mark.parametrize("ignored", [-100, 255, 0])
@pytest.mark.parametrize("shape", [(9, 4), (2, 4, 7), (2, 4, 3, 5)])
def test_ignored_positions_do_not_count(term, shape, ignored):
    output, past = torch.randn(2, *shape)
    labels = torch.randint(1, 4, shape[:1] + shape[2:])
    counted = torch.rand(labels.shape) < 0.6
    padded = labels.where(counted, ignored)
    rows = output.movedim(1, -1)[counted], past.movedim(1, -1)[counted], labels[counted]
    for reduction in ("mean", "sum"):
        ours = term(output, past, padded, ignore_index=ignored, reduction=reduction)
        torch.testing.assert_close(ours, term(*rows, reduction=reduction))
    each = term(output, past, padded, ignore_index=ignored, reduction="none")
    torch.testing.assert_close(each[counted], term(*rows, reduction="none"))
    assert not each[~counted].any()


def test_ignored_sigmoid_targets_do_not_count(term):
    (output, past), target = torch.randn(2, 3), longs([1, 255, 0])
    ours = term(output, past, target, activation="sigmoid", ignore_index=255)
    torch.testing.assert_close(
        ours, term(output[::2], past[::2], target[::2], activation="sigmoid")
    )


@pytest.mark.parametrize("rows", [0, 3])
def test_nothing_to_count_gives_an_attached_zero(term, rows):
    output, past, labels = batch(rows)
    value = term(output, past, torch.full_like(labels, -100))
    assert value == 0
    assert not torch.autograd.grad(value, output)[0].any()


def test_a_single_sample_needs_no_batch(term):
    output, past, labels = batch(1)
    torch.testing.assert_close(term(output[0], past[0], labels[0]), term(output, past, labels))


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int32])
def test_small_integer_labels(term, dtype):
    output, past, labels = batch()
    assert term(output, past, labels.to(dtype)) == term(output, past, labels)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_is_computed_in_single(term, dtype):
    output, past, labels = batch()
    output, past = output.to(dtype), past.to(dtype)
    torch.testing.assert_close(
        term(output, past, labels), term(output.float(), past.float(), labels)
    )


def test_the_past_gets_no_gradient(term):
    output, past, labels = batch()
    term(output, past.requires_grad_(), labels).backward()
    assert past.grad is None


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_nan_is_passed_on(term, reduction):
    output, past, labels = batch()
    assert term(output * torch.nan, past, labels, reduction=reduction).isnan().all()


@pytest.mark.parametrize(
    ("shape", "target", "options", "message"),
    [
        ((3, 1), torch.zeros(3), {"activation": "identity"}, r"\(3,\).*\(3, 1\)"),
        ((3, 1), longs([0, 0, 0]), {}, r"\(3,\).*\(3, 1\).*sigmoid"),
        ((3,), torch.zeros(3, 1), {"activation": "identity"}, r"\(3, 1\).*\(3,\)"),
        ((3, 2), torch.zeros(3, 2), {}, "identity.*softmax.*sigmoid"),
        ((3, 1), torch.zeros(3, 1), {"activation": "softmax"}, "two or more classes"),
        ((3, 2), torch.zeros(3), {}, "must be integers"),
        ((2, 3, 5), torch.zeros(2, 3).long(), {}, "flatten"),
        ((3, 2), longs([0, 1, 2]), {}, "holds 2, outside the range 0 to 1"),
        ((3, 2), longs([0, -1, -100]), {}, "holds -1"),
        ((2,), longs([-1.0, 1.0]), {"activation": "sigmoid"}, "holds -1"),
        ((2,), torch.zeros(2), {"activation": "identity", "ignore_index": 0}, "your own mask"),
        ((3, 2), longs([0, 1, 1]), {"activation": "relu"}, "activation must be one of"),
        ((3, 2), longs([0, 1, 1]), {"reduction": "batchmean"}, "reduction must be one of"),
    ],
)
def test_bad_batches_are_refused(term, shape, target, options, message):
    with pytest.raises(ValueError, match=message):
        term(torch.zeros(shape), torch.zeros(shape), target, **options)


def test_the_past_is_never_broadcast(term):
    output, past, labels = batch()
    with pytest.raises(ValueError, match=r"\(1, 4\).*\(6, 4\)"):
        term(output, past[:1], labels)


@pytest.fixture(params=["chunks", "plain"])
def path(request, monkeypatch):
    if request.param == "chunks":
        for name in ("LARGE", "CPU_CHUNK"):
            monkeypatch.setattr(f"retroopt._terms.chunks.{name}", 10)


def test_every_path_has_the_same_value_and_true_derivatives(term, path, monkeypatch):
    output, past, labels = batch(7)
    value = term(output, past, labels)
    assert torch.autograd.gradcheck(lambda x: 3 * term(x, past, labels), output)
    assert torch.autograd.gradgradcheck(lambda x: term(x, past, labels), output)
    monkeypatch.undo()
    torch.testing.assert_close(value, term(output, past, labels, reduction="none").mean())


@pytest.mark.parametrize("activation", ["softmax", "sigmoid"])
@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.float16])
def test_each_position_has_its_own_weight_in_every_backward_pass(
    term, path, monkeypatch, activation, dtype
):
    output, past, target = torch.rand(3, 5, 4, 3).to(dtype)

    def gradients():
        values = term(
            output.requires_grad_(), past, target, activation=activation, reduction="none"
        )
        weights = torch.arange(values.numel()).view_as(values).to(values)
        return [torch.autograd.grad(values, output, n * weights, retain_graph=True) for n in (1, 2)]

    found = gradients()
    monkeypatch.undo()
    torch.testing.assert_close(found, gradients())


def test_activation_checkpointing_runs_its_block_twice(term, path):
    (output, past, labels), calls = batch(7), []

    def block(x):
        calls.append(x)
        return term(2 * x, past, labels)

    value = torch.utils.checkpoint.checkpoint(block, output, use_reentrant=False)
    found = torch.autograd.grad(value, output)
    assert len(calls) == 2
    torch.testing.assert_close(found, torch.autograd.grad(block(output), output))


def test_torch_func_transforms(term, path):
    output, past, labels = batch(7)
    (expected,) = torch.autograd.grad(term(output, past, labels, reduction="sum"), output)
    torch.testing.assert_close(torch.func.grad(term)(output, past, labels), expected / 7)
    torch.testing.assert_close(torch.vmap(torch.func.grad(term))(output, past, labels), expected)


def test_compiles_to_one_graph(term):
    output, past, labels = batch()
    compiled = torch.compile(term, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(output, past, labels), term(output, past, labels))
