"""Cora and Citeseer, in the split of Yang, Cohen and Salakhutdinov (2016)."""

import hashlib
from pathlib import Path

import torch
from torch_geometric.data import Data
from torch_geometric.io import read_planetoid_data
from torch_geometric.transforms import NormalizeFeatures

from benchmarks.data.files import fetched

_URL = (
    "https://raw.githubusercontent.com/kimiyoung/planetoid/"
    "af6abf468a772cc055bec88c52e4d6f51b7c37e3/data/"
)
_PARTS = ("allx", "ally", "graph", "test.index", "tx", "ty", "x", "y")
# The files are pickles, so only the publisher's very bytes are opened. Each digest is of the parts
# above, joined in that order.
_SHA256 = {
    "cora": "90e586ac50c217480f796143b94b3b1e97bcd0ea8a8067b407c9049c8352d82e",
    "citeseer": "508a3d202ae2da2b638d1aa149e253db78246646c05cc792e28710869f81c084",
}


def planetoid(name: str, folder: Path) -> Data:
    folder = folder / "planetoid"
    files = [fetched(folder / f"ind.{name}.{part}", f"{_URL}ind.{name}.{part}") for part in _PARTS]
    if hashlib.sha256(b"".join(map(Path.read_bytes, files))).hexdigest() != _SHA256[name]:
        raise ValueError(
            f"The ind.{name} files in {folder} are not the publisher's, and pickles can run code. "
            "Remove them to download them again."
        )
    return NormalizeFeatures()(read_planetoid_data(str(folder), name))


def generated() -> Data:
    generator, node = torch.Generator().manual_seed(0), torch.arange(60)
    parts = ("train", "val", "test")
    return Data(
        x=torch.eye(3)[node % 3] + torch.rand(60, 3, generator=generator),
        y=node % 3,
        edge_index=torch.stack([node, (node + 3) % 60]),
        **{f"{part}_mask": node // 15 == i for i, part in enumerate(parts)},
    )
