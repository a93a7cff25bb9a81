"""Every private name of torch that retroopt uses. ``tests/test_torch_internals.py`` tries each."""

import inspect
import sys
from collections.abc import Callable
from operator import attrgetter
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

# torch.compiler.disable would import the compiler at once, which takes a second. This form, which
# torch's own optimizers use, waits for the first call.
from torch._compile import _disable_dynamo
from torch.nn.modules.module import _global_forward_hooks, _global_forward_pre_hooks
from torch.nn.utils import parametrize

never_compiled = _disable_dynamo

# Tensors and autograd.

version: Callable[[Tensor], int] = attrgetter("_version")
in_func_transform = torch._C._are_functorch_transforms_active
is_batched = torch._C._functorch.is_legacy_batchedtensor
preserved_versions = torch.autograd.grad_mode._unsafe_preserve_version_counter
assert_on_device = torch._assert_async
copy_all = torch._foreach_copy_
lerp_all = torch._foreach_lerp_


def copy_on_write(tensor: Tensor) -> Tensor:
    """A copy that shares the original's memory until either is written, by whatever means."""
    if tensor.is_cpu or (tensor.is_cuda and _on_default_stream(tensor)):
        try:  # Not suppress(), which would take as long as the call.
            return torch._lazy_clone(tensor)
        except RuntimeError:  # Sparse tensors and shared memory allow only a real copy.
            pass
    return tensor.clone()


def _on_default_stream(tensor: Tensor) -> bool:
    """torch makes a lazy clone's real copy there, and that stream waits for no other."""
    return not torch._C._cuda_getCurrentRawStream(tensor.get_device())


def result_shape(node: Any) -> tuple[int, ...]:
    """Of the tensor that has this ``grad_fn``."""
    return tuple(node._input_metadata[0].shape)


def at_end_of_backward(callback: Callable[[], Any]) -> None:
    """Queued twice, so that it follows the callbacks in which DDP and FSDP set the gradients."""
    queue = torch.autograd.Variable._execution_engine.queue_callback
    queue(lambda: queue(callback))


# Modules. These are the keys of a module's ``__dict__``.

PARAMETERS, BUFFERS, CHILDREN = "_parameters", "_buffers", "_modules"
NON_PERSISTENT = "_non_persistent_buffers_set"
PRE_HOOKS, POST_HOOKS = "_forward_pre_hooks", "_forward_hooks"
OWN_ATTRIBUTES = frozenset(vars(nn.Module()))
GLOBAL_HOOKS = (_global_forward_pre_hooks, _global_forward_hooks)
COMPILED_CHILD, CHECKPOINTED_CHILD = "_orig_mod", "_checkpoint_wrapped_module"


def is_compiled(module: nn.Module) -> bool:
    return module._compiled_call_impl is not None or COMPILED_CHILD in module._modules


def is_graphed(forward: object) -> bool:
    name = getattr(getattr(forward, "__code__", None), "co_qualname", "")
    return name.startswith("make_graphed_callables.") and name.endswith(".new_fwd")


def ungraphed(forward: Any) -> Any:
    """The one that a graphed ``forward`` replaced. torch 2.11 holds it bound, and 2.16 unbound."""
    while is_graphed(forward):  # Once for each mode, at most.
        held = inspect.getclosurevars(forward).nonlocals
        forward = held.get("orig_fwd") or held["orig_call"]
        if held.get("orig_bound_to_func"):
            forward = MethodType(forward, held["func_ref"]())
    return forward


def is_fsdp1(parameter: Tensor) -> bool:
    return hasattr(parameter, "_fsdp_flattened") or hasattr(parameter, "_is_flat_param")


def call_on_device(device: torch.device, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
    """With the tensors among its arguments moved, as DDP moves them."""
    from torch.distributed.utils import _recursive_to

    [(args, kwargs)] = _recursive_to((args, kwargs), device, False)
    return forward(*args, **kwargs)


def swap_parametrization_cache(depth: int) -> int:
    """Set how many ``parametrize.cached()`` blocks are open, and return how many were."""
    before, parametrize._cache_enabled = parametrize._cache_enabled, depth
    return before


# Optimizers.

OPTIMIZER_HOOKS = {
    (event, moment): f"_optimizer_{event}_{moment}_hooks"
    for event in ("step", "state_dict", "load_state_dict")
    for moment in ("pre", "post")
}
SCALER_STEP = torch.amp.GradScaler._maybe_opt_step.__code__

# The compiler, which is imported at the first call.


def inductor(graph: torch.fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
    backend: Callable[..., Callable[..., Any]] = torch._dynamo.lookup_backend("inductor")
    return backend(graph, inputs)


def replays_cuda_graphs() -> bool:
    """Whether anything has run under ``mode="reduce-overhead"`` in this thread."""
    trees = sys.modules.get("torch._inductor.cudagraph_trees")
    return trees is not None and bool(getattr(trees.local, "tree_manager_containers", None))


def restarts_compiling(error: Exception) -> bool:
    return isinstance(error, torch._dynamo.exc.RestartAnalysis)


def fusable_convolution(*arguments: Any) -> Tensor:
    """oneDNN's kernel: input, weight, bias, padding, stride, dilation and groups."""
    result: Tensor = torch.ops.mkldnn._convolution_pointwise(*arguments, "none", [], "")
    return result
