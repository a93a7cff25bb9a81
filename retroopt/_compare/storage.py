"""Finished runs and whole comparisons, as JSON files."""

import json
import os
from pathlib import Path
from typing import Any

FORMAT_VERSION = 1


def write(path: Path, content: dict[str, Any]) -> None:
    """Replace the file in one move, so that a killed process leaves no half of one."""
    text = json.dumps({"format": FORMAT_VERSION, **content}, allow_nan=False)
    path.parent.mkdir(parents=True, exist_ok=True)
    unfinished = path.with_name(f".{path.name}.{os.getpid()}")
    unfinished.write_text(text + "\n", encoding="utf-8")
    unfinished.replace(path)


def read(path: Path) -> dict[str, Any]:
    try:
        content: dict[str, Any] = json.loads(path.read_bytes())
        version = content.pop("format")
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise damaged(path, error) from None
    if version != FORMAT_VERSION:
        raise ValueError(
            f"{path} has format {version!r} and this release reads format {FORMAT_VERSION}. "
            "Upgrade retroopt."
        )
    return content


def damaged(path: Path, error: Exception) -> ValueError:
    return ValueError(
        f"{path} is damaged or was not saved by retroopt ({type(error).__name__}: {error}). "
        "Restore it, or remove it and run the comparison again."
    )
