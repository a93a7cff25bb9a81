"""A digest of everything that a function can reach, the same in every process.

The user's code is followed into its helpers, classes, constants and data. An installed library
counts by name and version. Pickles would not do: they name functions instead of holding them, and
differ from one process to the next.
"""

import dis
import hashlib
import importlib.util
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from types import CodeType, FunctionType, MappingProxyType, ModuleType
from typing import Any

import numpy as np
import torch

_ATOMS = (type(None), bool, int, float, complex, str, bytes)
_NOT_BEHAVIOUR = {"__dict__", "__weakref__", "__doc__", "__slotnames__", "__firstlineno__"}
_NOT_BEHAVIOUR |= {"__annotations__", "_abc_impl"}
_PACKAGE = Path(__file__).parents[1]


def fingerprint(root: object) -> str:
    digest = hashlib.sha256()
    # The root's package is the user's code even if they have installed it.
    home = str(getattr(getattr(root, "func", root), "__module__", "")).partition(".")[0]
    seen: dict[int, tuple[int, object]] = {}  # Holds each object, so that no id is used again.
    stack = [root]
    while stack:
        value = stack.pop()
        if type(value) in _ATOMS:
            digest.update(f"{value!r};".encode(errors="backslashreplace"))
        elif type(value) is memoryview:
            digest.update(value)
        elif id(value) in seen and type(value) is not tuple:
            digest.update(f"@{seen[id(value)][0]};".encode())
        else:
            if type(value) is not tuple:  # Whether equal tuples are one object is up to Python.
                seen[id(value)] = (len(seen), value)
            parts = _parts(value, home)
            digest.update(f"{type(value).__name__}[{len(parts)}]".encode())
            stack += parts
    return digest.hexdigest()


@cache
def library_fingerprint() -> str:
    """Of retroopt's own source and torch's version, on which every run depends."""
    return fingerprint([torch.__version__, *map(Path.read_bytes, sorted(_PACKAGE.rglob("*.py")))])


def _parts(value: Any, home: str) -> list[object]:
    if type(value) in (list, tuple):
        return list(value)
    if type(value) in (dict, MappingProxyType):
        return list(value.items())
    if isinstance(value, set | frozenset):
        return [*sorted(map(fingerprint, value))]
    if isinstance(value, torch.Tensor):
        return _tensor_parts(value)
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return [str(value.dtype), value.shape, np.ascontiguousarray(value).view(np.uint8).data]
    if isinstance(value, CodeType):
        return [value.co_code, value.co_consts, value.co_names, value.co_varnames]
    if isinstance(value, FunctionType):
        return _function_parts(value, home)
    if isinstance(value, ModuleType):
        return [value.__name__, _version(value.__name__, home) or _source(value.__name__)]
    if isinstance(value, type):
        if version := _version(value.__module__, home):
            return [value.__module__, value.__qualname__, version]
        members = {k: v for k, v in vars(value).items() if k not in _NOT_BEHAVIOUR}
        return [value.__qualname__, value.__bases__, members]
    if isinstance(value, property):
        return [value.fget, value.fset]
    with suppress(Exception):
        reduced = value.__reduce_ex__(4)
        if not isinstance(reduced, str):
            parts = [list(part) if isinstance(part, Iterator) else part for part in reduced]
            return [*parts, getattr(value, "__func__", None)]
        return [reduced, getattr(value, "__wrapped__", None)]
    # It cannot be pickled: a lock, an open file, a static method.
    return [type(value), getattr(value, "__wrapped__", None), getattr(value, "__dict__", None)]


def _tensor_parts(tensor: torch.Tensor) -> list[object]:
    if torch.nn.parameter.is_lazy(tensor) or tensor.is_meta:
        return []
    tensor = tensor.detach().cpu()
    if tensor.layout is not torch.strided:
        sparse = tensor.to_sparse_coo().coalesce()
        return [tuple(tensor.shape), sparse.indices(), sparse.values()]
    raw = tensor.contiguous().view(-1).view(torch.uint8).numpy()
    return [str(tensor.dtype), tuple(tensor.shape), raw.data]


def _function_parts(function: FunctionType, home: str) -> list[object]:
    cells = []
    for cell in function.__closure__ or ():  # A library's decorator may hold the user's function.
        with suppress(ValueError):
            cells.append(cell.cell_contents)
    if version := _version(function.__globals__.get("__name__", ""), home):
        return [function.__qualname__, version, [cell for cell in cells if callable(cell)]]

    steps = list(_instructions(function.__code__))
    loaded = sorted({s.argval for s in steps if s.opname in ("LOAD_GLOBAL", "LOAD_NAME")})
    used = [function.__globals__[name] for name in loaded if name in function.__globals__]
    attributes = sorted({s.argval for s in steps if s.opname in ("LOAD_ATTR", "LOAD_METHOD")})
    for module in (*used, *cells):
        if isinstance(module, ModuleType) and not _version(module.__name__, home):
            used += [vars(module)[name] for name in attributes if name in vars(module)]
    imported = [s.argval for s in steps if s.opname == "IMPORT_NAME"]
    if imported:  # An import may be relative.
        imported.append(function.__globals__.get("__package__") or "")
    sources = [_source(name) for name in imported]
    return [function.__code__, function.__defaults__, function.__kwdefaults__, cells, used, sources]


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)


def _version(module_name: str, home: str) -> str | None:
    """An installed library's version, or None for the user's own code."""
    package = module_name.partition(".")[0]
    if package in sys.stdlib_module_names or package == "retroopt":
        return package
    file = getattr(sys.modules.get(package), "__file__", None)
    if file is not None and _is_installed(file) and package not in (home, "__main__"):
        return f"{package} {vars(sys.modules[package]).get('__version__')}"
    return None


def _source(module_name: str) -> list[bytes]:
    """Every file of the module's package, any of which may be reached by a computed name."""
    spec = None
    with suppress(ImportError, ValueError):
        spec = importlib.util.find_spec(module_name.partition(".")[0])
    if spec is None:
        return []
    files = [Path(spec.origin)] if spec.has_location and spec.origin else []
    for folder in spec.submodule_search_locations or ():
        if not _is_installed(folder):
            files += sorted(Path(folder).rglob("*.py"))
    return [file.read_bytes() for file in files]


def _is_installed(path: str) -> bool:
    return "-packages" in path or path.startswith(sysconfig.get_path("stdlib"))
