"""Tell the user's modules from installed libraries."""

import sys
import sysconfig
from types import ModuleType

_STANDARD_LIBRARY = sysconfig.get_path("stdlib")


def own_modules(train: object) -> dict[str, ModuleType]:
    """Those imported so far. The package of ``train`` counts, even if it is installed."""
    home = str(getattr(getattr(train, "func", train), "__module__", "")).partition(".")[0]
    own = {}
    for name, module in list(sys.modules.items()):
        package = name.partition(".")[0]
        if type(module) is not ModuleType or package in ("retroopt", "torch", "numpy"):
            continue
        file = str(vars(module).get("__file__"))
        installed = "-packages" in file or file.startswith(_STANDARD_LIBRARY)
        if name == "__main__" or (file.endswith(".py") and (package == home or not installed)):
            own[name] = module
    return own
