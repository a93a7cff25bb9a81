"""A clear error for a missing optional dependency."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"This needs {error.name}, which is not installed. Install retroopt with its "
            f"'{extra}' extra: in a clone, run pip install \".[{extra}]\".",
            name=error.name,
        ) from None
