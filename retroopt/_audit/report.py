"""An audit's findings as text, CSV and HTML."""

import csv
import io
from collections.abc import Callable
from typing import Any

import torch

from retroopt._audit import pictures
from retroopt._audit.findings import Findings
from retroopt._files import File, write_text
from retroopt._rendering import Columns, as_html, as_text, element, inert, page, printable
from retroopt._replay import randomness
from retroopt._version import __version__

_ROWS_AT_A_TIME = 1 << 16
_STYLE = """<style>
.suspects { display: grid; grid-template-columns: repeat(auto-fill, minmax(13.5em, 1fr)); gap: 1em;
  margin: 1em 0 }
.suspects:has(blockquote) { grid-template-columns: repeat(auto-fill, minmax(26em, 1fr)) }
.suspects figure { display: flex; flex-direction: column; justify-content: space-between; gap: .6em;
  padding: .7em; border: 1px solid #ddd; border-radius: 4px; overflow-wrap: anywhere }
.suspects img { width: 100%; aspect-ratio: 1; object-fit: contain; image-rendering: pixelated }
blockquote { margin: 0; white-space: pre-wrap; unicode-bidi: plaintext; max-height: 16em;
  overflow-y: auto }
dl { display: grid; grid-template-columns: max-content 1fr; column-gap: .6em; margin: 0 }
dt, small { color: #555 }
dd { margin: 0; font-weight: 600 }
</style>"""


def summary(found: Findings) -> str:
    tables = [_suspect_columns(found, 10), *[_confusion_columns(found, 5)] * bool(found.confusions)]
    notes = "\n".join(map(printable, _notes(found)))
    return "\n\n".join(filter(None, [found.conclusion, *map(as_text, tables), notes]))


def write_csv(found: Findings, path: File) -> None:
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(
        ["index", "label", "suggested", "alternative", "score", "flagged", "visits", "forgotten"]
    )
    classes = found.labels, found.suggested, found.alternative
    columns = *classes, found.score, found.flagged, found.visits, found.forgotten
    for index in torch.arange(len(found.score), device="cpu").split(_ROWS_AT_A_TIME):
        rows = zip(index.tolist(), *(column[index].tolist() for column in columns), strict=True)
        for sample, *numbers, score, flagged, visits, forgotten in rows:
            names = (inert(_name(found, number)) for number in numbers)
            shown = f"{score:.4f}" if visits else ""
            writer.writerow([sample, *names, shown, int(flagged), visits, forgotten])
    write_text(path, text.getvalue(), "utf-8-sig")


def write_page(
    found: Findings, path: File, show: Callable[[int], Any] | None, count: int, title: str
) -> None:
    if show is None:
        suspects = as_html(_suspect_columns(found, count))
    elif not callable(show):
        raise TypeError(
            f"show must be a function of a sample's index, got {type(show).__name__}. Pass, say, "
            "show=lambda i: dataset[i][0]."
        )
    else:
        # A data set's augmentations draw from the streams that training goes on to use.
        with randomness.forked([randomness.TORCH_CPU, randomness.PYTHON, randomness.NUMPY], None):
            cards = [_card(found, i, show(i)) for i in found.most_suspect(count).tolist()]
        suspects = _STYLE + '<div class="suspects">\n' + "\n".join(cards) + "\n</div>"
    sections = [
        f"<p>{element('strong', found.conclusion)}</p>"
        + "".join(element("p", note) for note in _notes(found)),
        element("h2", "Most suspect samples") + suspects,
    ]
    if found.confusions:
        sections.append(element("h2", "Classes most often confused"))
        sections[-1] += as_html(_confusion_columns(found, 15))
    write_text(path, _encodable(page(title, sections, f"retroopt {__version__}")))


def _card(found: Findings, index: int, sample: Any) -> str:
    given, other = (_name(found, int(c[index])) for c in (found.labels, found.alternative))
    kind = "suggested" if found.flagged[index] else "runner-up"
    facts = (
        f"sample {index}, score {found.score[index]:.1f}"
        f"{'' if found.flagged[index] else ', not flagged'}"
    )
    return (
        f"<figure>{pictures.as_html(sample, index)}<figcaption><dl>"
        f"<dt>label</dt>{element('dd', given)}<dt>{kind}</dt>{element('dd', other)}</dl>"
        f"{element('small', facts)}</figcaption></figure>"
    )


def _suspect_columns(found: Findings, count: int) -> Columns:
    top = found.most_suspect(count)
    return [
        ["sample", *map(str, top.tolist())],
        ["label", *(_name(found, number) for number in found.labels[top].tolist())],
        ["alternative", *(_name(found, number) for number in found.alternative[top].tolist())],
        ["score", *(f"{score:.2f}" for score in found.score[top].tolist())],
        ["visits", *map(str, found.visits[top].tolist())],
        ["forgotten", *map(str, found.forgotten[top].tolist())],
        ["flagged", *("yes" if flag else "no" for flag in found.flagged[top].tolist())],
    ]


def _confusion_columns(found: Findings, count: int) -> Columns:
    pairs = found.confusions[:count]
    return [
        ["label", *(_name(found, pair.label) for pair in pairs)],
        ["suggested", *(_name(found, pair.suggested) for pair in pairs)],
        ["flagged samples", *(f"{pair.samples:,}" for pair in pairs)],
    ]


def _notes(found: Findings) -> list[str]:
    notes = []
    if found.confusions:
        notes.append("A flag marks a suspect. Hard samples with right labels are flagged too.")
        flagged = found.labels[found.flagged].bincount()
        parts = found.labels.split(_ROWS_AT_A_TIME)
        sizes = sum(p[p >= 0].bincount(minlength=len(flagged))[: len(flagged)] for p in parts)
        overall = int(flagged.sum()) / int(found.visits.count_nonzero())
        if lost := (flagged / sizes > min(0.5, max(0.2, 3 * overall))).nonzero()[:, 0].tolist():
            names = ", ".join(_name(found, number) for number in lost[:5]) + ", …" * (len(lost) > 5)
            notes.append(
                f"Flags gather in these classes, which may just be rare or hard to learn: {names}."
            )
    if unseen := len(found.visits) - int(found.visits.count_nonzero()):
        notes.append(f"Never seen, and so not judged: {unseen:,} of {len(found.visits):,} samples.")
    if found.skipped:
        notes.append(f"Outputs left out because they were not finite: {found.skipped:,}.")
    return notes


def _name(found: Findings, number: int) -> str:
    if number < 0:
        return ""
    return _encodable(found.class_names[number]) if found.class_names else str(number)


def _encodable(text: str) -> str:
    """Folders' names and texts that were cut within an emoji can hold lone surrogates."""
    return text.encode(errors="backslashreplace").decode()
