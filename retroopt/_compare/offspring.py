"""Let a run in a worker start processes, as a ``DataLoader`` does, just as it would at home."""

import multiprocessing
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

_NAMES_OF_THE_SCRIPT = ("__main__", "__mp_main__")  # The second is where it is imported afresh.


class Origin(NamedTuple):
    """How the user's own process starts others."""

    start_method: str
    script: Path | None
    module: str | None
    """The script's name, if it was run with ``python -m``."""


def origin() -> Origin:
    chosen, main = multiprocessing.get_start_method(allow_none=True), vars(sys.modules["__main__"])
    return Origin(
        chosen or multiprocessing.get_all_start_methods()[0],
        Path(file).absolute() if (file := main.get("__file__")) else None,
        getattr(main.get("__spec__"), "name", None),
    )


@contextmanager
def started_as_from(origin: Origin) -> Iterator[ModuleType]:
    """Yields a stand-in for the main script, to be filled with its functions and classes.

    Those pass between processes by name, and a process that is not forked imports the script.
    joblib's workers have another main module, may be daemons, and have a start method that a
    ``DataLoader`` cannot use.
    """
    script = ModuleType("__main__")
    vars(script).update(vars(sys.modules["__main__"]))
    if origin.script and origin.script.exists():  # A notebook has none. Another machine may not.
        script.__file__ = str(origin.script)
        script.__spec__ = ModuleSpec(origin.module, None) if origin.module else None
    process = multiprocessing.current_process()
    daemon, own_method = process.daemon, multiprocessing.get_start_method(allow_none=True)
    own_modules = {name: sys.modules[name] for name in _NAMES_OF_THE_SCRIPT}
    process.daemon = False
    multiprocessing.set_start_method(origin.start_method, force=True)
    sys.modules.update(dict.fromkeys(_NAMES_OF_THE_SCRIPT, script))
    try:
        yield script
    finally:
        process.daemon = daemon
        multiprocessing.set_start_method(own_method, force=True)
        sys.modules.update(own_modules)
