"""Files that are replaced whole or not at all, and the JSON of runs and comparisons."""

import json
import os
import shutil
from pathlib import Path
from typing import Any

FORMAT_VERSION = 2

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


def write(file: File, content: dict[str, Any]) -> None:
    write_text(file, json.dumps({"format": FORMAT_VERSION, **content}, allow_nan=False) + "\n")


def read(file: File) -> dict[str, Any]:
    """The content, as the present format has it."""
    try:
        content: dict[str, Any] = json.loads(Path(file).expanduser().read_bytes())
        version = content.pop("format")
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise damaged(file, error) from None
    if version not in (1, FORMAT_VERSION):
        raise ValueError(
            f"{file} has format {version!r} and this release reads formats up to {FORMAT_VERSION}. "
            "Upgrade retroopt."
        )
    return content | {"judge_at": "last"} if version == 1 else content


def damaged(file: File, error: Exception) -> ValueError:
    return ValueError(
        f"{file} is damaged or was not saved by retroopt ({type(error).__name__}: {error}). "
        "Restore it, or remove it and run the comparison again."
    )
