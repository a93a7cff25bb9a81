"""Exchange batches between the ranks of ``torch.distributed``."""

import torch
import torch.distributed as dist
from torch import Tensor


def in_process_group() -> bool:
    return dist.is_available() and dist.is_initialized()


def from_all_ranks(
    tensors: list[Tensor], group: "dist.ProcessGroup | None" = None
) -> list[list[Tensor]]:
    """For each tensor, every rank's version. Ranks may bring different numbers of rows."""

    def gather(tensor: Tensor) -> list[Tensor]:
        parts = [torch.empty_like(tensor) for _ in range(dist.get_world_size(group))]
        dist.all_gather(parts, tensor, group)
        return parts

    rows = len(tensors[0])
    sizes = torch.cat(gather(torch.full((1,), rows, device=tensors[0].device))).tolist()
    padded = (torch.cat([t, t.new_zeros(max(sizes) - rows, *t.shape[1:])]) for t in tensors)
    return [[part[:size] for part, size in zip(gather(t), sizes, strict=True)] for t in padded]
