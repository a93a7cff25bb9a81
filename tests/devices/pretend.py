"""A pretended accelerator: tensors on the meta device, whose values are kept on the CPU.

It refuses what a real one refuses, and counts what would cost time there. It says nothing about a
real device's kernels, streams or rounding.
"""

from collections import Counter
from contextlib import ExitStack, contextmanager
from unittest import mock

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

aten = torch.ops.aten
DEVICE, CPU = torch.device("meta"), torch.device("cpu")
_COPIES = {aten.copy_, aten._to_copy, aten.clone, aten._foreach_copy_}
_INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}


@contextmanager
def accelerator(kind, stream=0):
    """``"cuda"`` or ``"mps"``. Yields a count of operators, copies, uploads and host reads."""
    with ExitStack() as stack:
        for flag, value in (("is_meta", False), (f"is_{kind}", True)):
            answer = property(lambda tensor, value=value: value and _is_there(tensor))
            stack.enter_context(mock.patch.object(Tensor, flag, answer))
        for owner, name in ((torch, "tensor"), (torch, "as_tensor"), (Tensor, "new_tensor")):
            stack.enter_context(mock.patch.object(owner, name, _by_the_host(getattr(owner, name))))
        stack.enter_context(mock.patch("torch.optim.adam._device_dtype_check_for_fused"))
        current_stream = mock.patch("torch._C._cuda_getCurrentRawStream", create=True)
        stack.enter_context(current_stream).return_value = stream
        yield stack.enter_context(_Accelerator(kind)).counts


class _Accelerator(TorchDispatchMode):
    def __init__(self, kind):
        super().__init__()
        self.kind, self.counts = kind, Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        tensors = _tensors((args, kwargs))
        there, target = any(map(_is_there, tensors)), kwargs.get("device")
        if func is aten._lazy_clone.default and there:
            func = aten.clone.default  # Not counted, since it launches nothing.
        elif func.is_view or torch.Tag.inplace_view in func.tags or not (there or target == DEVICE):
            return func(*args, **kwargs)
        else:
            self._admit(func, args, tensors, target)

        values, options = tree_map_only(Tensor, _values, (args, kwargs))
        originals = dict(zip(map(id, _tensors((values, options))), tensors, strict=True))
        result = func(*values, **options | ({"device": CPU} if target else {}))

        def back(value):
            if id(value) in originals:
                return originals[id(value)]
            if value.dtype is torch.float64 and self.kind == "mps" and target != CPU:
                raise TypeError(f"{func} makes a float64 tensor, which MPS does not support.")
            return value if target == CPU else _placed(value)

        return tree_map_only(Tensor, back, result)

    def _admit(self, func, args, tensors, target):
        name, counts = func.overloadpacket, self.counts
        on_host = [x for x in tensors if x.device == CPU and x.ndim]
        if name is aten._assert_async and self.kind == "mps":
            raise NotImplementedError("MPS has no _assert_async.")
        if on_host and not (name in _COPIES or (name in _INDEXING and _is_there(args[0]))):
            raise RuntimeError(f"Expected all tensors to be on the same device, in {func}.")
        if name in _INDEXING:
            unknown_size = any(x is not None and x.dtype is torch.bool for x in args[1])
        else:
            unknown_size = torch.Tag.dynamic_output_shape in func.tags
        to_host = target == CPU or (name is aten.copy_ and args[0].device == CPU)
        counts["reads"] += to_host or unknown_size or torch.Tag.data_dependent_output in func.tags
        counts["uploads"] += bool(on_host) and not to_host
        counts["copies"] += name in _COPIES
        counts["operators"] += 1


def _is_there(tensor):
    return tensor.device == DEVICE


def _tensors(tree):
    return [x for x in tree_leaves(tree) if isinstance(x, Tensor)]


def _over(storage, like):
    empty = torch.empty(0, dtype=like.dtype, device=storage.device)
    return empty.set_(storage, like.storage_offset(), like.shape, like.stride())


def _values(tensor):
    return _over(tensor.untyped_storage().values, tensor) if _is_there(tensor) else tensor


def _placed(value):
    storage = torch.UntypedStorage(value.untyped_storage().nbytes(), device=DEVICE)
    storage.values = value.untyped_storage()  # torch keeps the attribute as long as the storage.
    return _over(storage, value)


def _by_the_host(make):
    """On the meta device, torch would drop the numbers that it is given."""

    def made(*args, device=None, **options):
        if isinstance(args[-1], Tensor):
            return make(*args, device=device, **options)
        device = device or (args[0].device if isinstance(args[0], Tensor) else None)
        return make(*args, device="cpu", **options).to(device)

    return made
