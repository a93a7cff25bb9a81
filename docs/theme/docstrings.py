"""A griffe extension: the package's docstrings, in the dialect that mkdocstrings reads."""

import re

import griffe


class AsMarkdown(griffe.Extension):
    def on_instance(self, *, obj: griffe.Object, **_: object) -> None:
        if obj.docstring:
            text = re.sub(r":(?:class|func|meth|attr):`", "`", obj.docstring.value)
            obj.docstring.value = re.sub(r"(?m)^Example:$", "Examples:", text)
