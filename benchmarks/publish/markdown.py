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


def filled(page: str, parts: Mapping[str, str]) -> str:
    """The page with new text between each ``<!-- name -->`` and ``<!-- /name -->``."""
    for name, text in parts.items():
        start, end = f"<!-- {name} -->", f"<!-- /{name} -->"
        page, places = re.subn(
            f"{start}.*?{end}", lambda _: f"{start}\n{text}\n{end}", page, flags=re.S
        )
        if places != 1:
            raise ValueError(f"The page needs exactly one place for {start} ... {end}.")
    return page
