"""Files that are replaced whole or not at all."""

import os
import shutil
from pathlib import Path

File = str | os.PathLike[str]


def write_text(file: File, text: str, encoding: str = "utf-8") -> None:
    """A full disk or a killed process leaves the old file as it was."""
    path, content = Path(file).expanduser(), text.encode(encoding)
    if path.exists() and not path.is_file():  # A pipe or a terminal must not be replaced.
        path.write_bytes(content)
        return
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    unfinished = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        unfinished.write_bytes(content)
        if path.exists():
            shutil.copymode(path, unfinished)
        unfinished.replace(path)
    finally:
        unfinished.unlink(missing_ok=True)
