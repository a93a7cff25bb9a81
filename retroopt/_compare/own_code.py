"""Tell the user's modules from installed libraries."""

import sys
import sysconfig
from types import ModuleType

_STANDARD_LIBRARY = sysconfig.get_path("stdlib")


def own_modules(train: object) -> dict[str, ModuleType]:
    """Those imported so far."""
    return {name: module for name, module in sys.modules.copy().items() if is_own(name, train)}


def is_own(name: object, train: object) -> bool:
    """Of a module's name. The package of ``train`` counts, even if it is installed."""
    if not isinstance(name, str) or type(module := sys.modules.get(name)) is not ModuleType:
        return False
    package, file = name.partition(".")[0], str(vars(module).get("__file__"))
    if package in ("retroopt", "torch", "numpy") or not file.endswith(".py"):
        return name == "__main__"
    home = str(getattr(getattr(train, "func", train), "__module__", "")).partition(".")[0]
    installed = "-packages" in file or file.startswith(_STANDARD_LIBRARY)
    return name == "__main__" or package == home or not installed
