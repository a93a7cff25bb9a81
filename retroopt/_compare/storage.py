"""The JSON of runs and comparisons."""

import json
from pathlib import Path
from typing import Any

from retroopt._files import File, write_text

FORMAT_VERSION = 2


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
