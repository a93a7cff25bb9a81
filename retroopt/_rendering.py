"""Tables and pages, in which users' text stays text."""

from collections.abc import Iterable
from html import escape

Columns = list[list[str]]
"""Each begins with its heading."""


_STYLE = """
body { font: 14px/1.45 system-ui, sans-serif; color: #222; max-width: 84em; margin: 2em auto;
  padding: 0 1em }
section { overflow-x: auto }
strong { display: block; font-size: 1.25em; font-weight: 500; color: #000; margin-bottom: 1em }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; margin-bottom: 1em }
th, td { text-align: left; padding: .25em .6em; border-bottom: 1px solid #ddd; white-space: nowrap }
td:last-child { white-space: normal }
.better td:last-child { color: #1458a6; font-weight: bold }
.worse td:last-child { color: #b2182b; font-weight: bold }
p { color: #555; margin: .2em 0 }
figure { display: inline-block; vertical-align: top; margin: 0; max-width: 100% }
img { max-width: 100% }
"""


def page(title: str, sections: Iterable[str], footer: str) -> str:
    return "\n".join(
        [
            '<!doctype html>\n<html lang="en">\n<meta charset="utf-8">',
            f"{element('title', title)}\n<style>{_STYLE}</style>\n{element('h1', title)}",
            *(f"<section>\n{section}\n</section>" for section in sections if section),
            f"{element('p', footer)}\n</html>\n",
        ]
    )


def as_text(columns: Columns) -> str:
    columns = [[printable(cell) for cell in column] for column in columns]
    padded = [[cell.ljust(max(map(len, column))) for cell in column] for column in columns]
    head, *body = ("  ".join(cells).rstrip() for cells in zip(*padded, strict=True))
    rule = "  ".join("-" * len(column[0]) for column in padded)
    return "\n".join([head, rule, *body])


def as_html(columns: Columns) -> str:
    def line(tag: str, cells: tuple[str, ...]) -> str:
        mark = f' class="{cells[-1]}"' if cells[-1] in ("better", "worse") else ""
        return f"<tr{mark}>" + "".join(element(tag, cell) for cell in cells) + "</tr>\n"

    head, *body = zip(*columns, strict=True)
    lines = "".join(line("td", cells) for cells in body)
    return f"<table>\n<thead>{line('th', head)}</thead>\n<tbody>\n{lines}</tbody></table>\n"


def element(tag: str, text: str) -> str:
    return f"<{tag}>{escape(text)}</{tag}>"


def printable(text: str) -> str:
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def inert(value: object) -> object:
    """A spreadsheet would run text that starts like a formula."""
    is_formula = isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{value}" if is_formula else value
