"""A MkDocs hook: show the docstring in place of each link to the source in ``reference.md``."""

import re

from mkdocs.structure.pages import Page

_ENTRY = re.compile(r"^- \[`([\w.]+)`\]\(\.\./([\w/]+)\.py\).*$", re.MULTILINE)
_OPTIONS = {
    "AuditResult": "{inherited_members: true, merge_init_into_class: false}",
    **dict.fromkeys(("Comparison", "Row", "Run"), "{merge_init_into_class: false}"),
}


def on_page_markdown(markdown: str, page: Page, **_: object) -> str:
    return _ENTRY.sub(_directive, markdown) if page.file.src_uri == "reference.md" else markdown


def _directive(entry: re.Match[str]) -> str:
    name, module = entry[1], entry[2].replace("/", ".")
    options = _OPTIONS.get(name)
    return f"::: {module}.{name}\n" + (f"    options: {options}\n" if options else "")
