"""Markdown tables, and the places in a page where they go."""

import re
from collections.abc import Iterable, Mapping, Sequence

from retroopt._compare.rows import Row
from retroopt._compare.wording import failure_note


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(map(str, cells)) + " |" for cells in lines)


def with_interval(value: float | None, interval: Sequence[float] | None, style: str) -> str:
    if value is None:
        return "-"
    bounds = f" [{interval[0]:{style}}, {interval[1]:{style}}]" if interval else ""
    return f"{value:{style}}{bounds}"


def difference(row: Row, style: str) -> str:
    """From the baseline, in bold if there is a verdict."""
    text = with_interval(row.difference, row.interval, "+" + style)
    return (f"**{text}**" if row.verdict in ("better", "worse") else text) + failure_note(row)


def span(values: Iterable[float], style: str) -> str:
    """From the least to the greatest, or one figure if they look the same."""
    ordered = sorted(values)
    return " to ".join(dict.fromkeys(f"{value:{style}}" for value in (ordered[0], ordered[-1])))


def filled(page: str, parts: Mapping[str, str]) -> str:
    """The page with new text between each ``<!-- name -->`` and ``<!-- /name -->``.

    Markers that begin a line hold a block. Those within a line hold part of a sentence.
    """
    for name, text in parts.items():
        start, end = f"<!-- {name} -->", f"<!-- /{name} -->"
        edge = "\n" if f"\n{start}" in f"\n{page}" else ""
        page, places = re.subn(
            f"{start}.*?{end}", lambda _: f"{start}{edge}{text}{edge}{end}", page, flags=re.S
        )
        if places != 1:
            raise ValueError(f"The page needs exactly one place for {start} ... {end}.")
    return page
