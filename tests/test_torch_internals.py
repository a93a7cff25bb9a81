"""Each private name of torch that we use still means what we take it to mean."""

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.nn.utils import parametrizations, parametrize

from retroopt import _torch_internals as internals
from tests.devices import pretend


def test_never_compiled():
    inside = internals.never_compiled(lambda: torch.compiler.is_compiling())
    assert torch.compile(lambda x: x + inside(), backend="eager")(torch.zeros(())) == 0


def test_versions():
    tensor = torch.zeros(2)
    tensor[1:].add_(1)
    assert internals.version(tensor) == 1


def test_in_func_transform():
    seen = [internals.in_func_transform()]
    torch.func.grad(lambda x: seen.append(internals.in_func_transform()) or x)(torch.ones(()))
    assert seen == [False, True]


def test_assert_on_device():
    with pytest.raises(RuntimeError, match="our message"):
        internals.assert_on_device(torch.tensor(False), "our message")


def test_operations_on_lists():
    tensors = [torch.zeros(1)]
    internals.copy_all(tensors, [torch.ones(1)])
    internals.lerp_all(tensors, [torch.full((1,), 5.0)], 0.25)
    assert tensors[0] == 2


@pytest.mark.parametrize(("stream", "copies"), [(0, 0), (1, 1)])
def test_a_copy_waits_for_a_write_only_on_the_default_stream(stream, copies):
    assert not torch.version.cuda or callable(torch._C._cuda_getCurrentRawStream)
    with pretend.accelerator("cuda", stream) as counts:
        tensor = torch.zeros(2, device=pretend.DEVICE)
        internals.copy_on_write(tensor)
    assert counts["copies"] == copies


@pytest.mark.parametrize("shared", [False, True])
def test_copy_on_write(shared):
    original = torch.zeros(2).share_memory_() if shared else torch.zeros(2)
    copy = internals.copy_on_write(original)
    assert torch._C._is_cow_tensor(copy) != shared
    copy.data += 1
    assert (original.sum(), copy.sum()) == (0, 2)


def test_result_shape():
    assert internals.result_shape(nn.Linear(2, 3)(torch.ones(4, 2)).grad_fn) == (4, 3)


def test_at_end_of_backward():
    leaf, seen = torch.ones((), requires_grad=True), []
    result = leaf * 2
    result.register_hook(lambda _: internals.at_end_of_backward(lambda: seen.append(leaf.grad)))
    result.backward()
    assert seen == [2]


def test_the_tables_of_a_module():
    module = nn.BatchNorm1d(1, track_running_stats=False)
    module.child = nn.ReLU()
    module.register_buffer("cache", torch.ones(1), persistent=False)
    module.register_forward_pre_hook(print), module.register_forward_hook(repr)
    own = vars(module)
    assert own[internals.PARAMETERS]["weight"] is module.weight
    assert own[internals.BUFFERS]["cache"] is module.cache
    assert own[internals.CHILDREN] == {"child": module.child}
    assert own[internals.NON_PERSISTENT] == {"cache"}
    assert [*own[internals.PRE_HOOKS].values(), *own[internals.POST_HOOKS].values()] == [
        print,
        repr,
    ]
    assert {"eps", "training"} - internals.OWN_ATTRIBUTES == {"eps"}
    with register_module_forward_pre_hook(print), register_module_forward_hook(repr):
        assert [list(table.values()) for table in internals.GLOBAL_HOOKS] == [[print], [repr]]


def test_modules_around_modules():
    module = nn.Linear(1, 1)
    assert getattr(torch.compile(module), internals.COMPILED_CHILD) is module
    assert getattr(checkpoint_wrapper(module), internals.CHECKPOINTED_CHILD) is module
    assert internals.is_compiled(torch.compile(module))
    assert not internals.is_compiled(module)
    module.compile()
    assert internals.is_compiled(module)


def test_fsdp1s_mark():
    from torch.distributed.fsdp import FlatParameter

    assert internals.is_fsdp1(FlatParameter(torch.ones(1)))
    assert not internals.is_fsdp1(nn.Parameter(torch.ones(1)))


def test_the_cache_of_parametrizations():
    module = parametrizations.weight_norm(nn.Linear(2, 2))
    with parametrize.cached():
        cached = module.weight
        assert internals.swap_parametrization_cache(0) == 1
        assert module.weight is not cached
        internals.swap_parametrization_cache(1)


def test_the_hooks_of_an_optimizer():
    for (event, moment), table in internals.OPTIMIZER_HOOKS.items():
        optimizer = torch.optim.SGD([torch.ones(1)])
        getattr(optimizer, f"register_{event}_{moment}_hook")(print)
        assert list(getattr(optimizer, table).values()) == [print]


def test_the_scaler_steps_from_there():
    assert "step" in internals.SCALER_STEP.co_names


def test_the_compilers_names():
    x = torch.arange(3.0)
    assert torch.equal(torch.compile(lambda x: x * 2, backend=internals.inductor)(x), x * 2)
    assert internals.restarts_compiling(torch._dynamo.exc.RestartAnalysis())
    assert not internals.restarts_compiling(RuntimeError())


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
def test_the_fusable_convolution():
    x, weight = torch.randn(1, 2, 5, 5), torch.randn(3, 2, 3, 3)
    ours = internals.fusable_convolution(x, weight, None, (1, 1), (2, 2), (1, 1), 1)
    torch.testing.assert_close(ours, torch.conv2d(x, weight, stride=2, padding=1))


def test_preserved_versions():
    tensors = torch.zeros(1), torch.zeros(1)
    with internals.preserved_versions(tensors):
        assert internals.version(tensors[1].add_(1)) == 1
    assert internals.version(tensors[1]) == 0


def test_is_batched():
    leaf, seen = torch.ones(2, requires_grad=True), []
    (result := leaf * 2).register_hook(lambda gradient: seen.append(internals.is_batched(gradient)))
    torch.autograd.grad(result, leaf, torch.ones(2), retain_graph=True)
    torch.autograd.grad(result, leaf, torch.eye(2), is_grads_batched=True)
    assert seen == [False, True]


def test_replays_cuda_graphs():
    from torch._inductor import cudagraph_trees

    cudagraph_trees.local.tree_manager_containers.clear()
    assert not internals.replays_cuda_graphs()
    cudagraph_trees.get_container(0)  # The first thing that a graphed function asks for.
    assert internals.replays_cuda_graphs()
    cudagraph_trees.local.tree_manager_containers.clear()


def test_call_on_device():
    one, meta = torch.ones(1), torch.device("meta")
    moved = internals.call_on_device(meta, lambda x, more: [x, *more], one, more=[one, "word"])
    assert (moved[0].device, moved[1].device, moved[2]) == (meta, meta, "word")
