"""Sentences and dialogues, as dense word n-gram features fitted on the training text."""

import csv
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from sklearn.decomposition import TruncatedSVD
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from benchmarks.data.files import fetched
from retroopt._studies.data import Split, Splits

_RAW = "https://raw.githubusercontent.com/"
_MELD = _RAW + "declare-lab/MELD/2d2011b409d3ca2d7e94460cd007d434b1d0a102/data/MELD/"
_EMOBANK = _RAW + "JULIELab/EmoBank/248ce2a43e165a66d31aeaed83cff9641d6654e0/corpus/emobank.csv"
_PARTS = ("train", "dev", "test")
EMOTIONS = ("anger", "disgust", "fear", "joy", "neutral", "sadness", "surprise")
PADDING = -100

Row = dict[str, str]


def meld(folder: Path) -> Splits:
    """Dialogues of shape (turns, 1 + features). Column 0 is the speaker, or -1 after the end."""
    names = (f"{part}_sent_emo.csv" for part in _PARTS)
    columns = ("Utterance", "Speaker", "Emotion", "Dialogue_ID")
    parts = [_rows(fetched(folder / "meld" / name, _MELD + name), columns) for name in names]
    encode = _encoder([row["Utterance"] for row in parts[0]], 100)

    def split(rows: list[Row]) -> Split:
        dialogues: dict[str, list[int]] = {}
        for number, row in enumerate(rows):
            dialogues.setdefault(row["Dialogue_ID"], []).append(number)
        features, inputs, labels = encode([row["Utterance"] for row in rows]), [], []
        for turns in dialogues.values():
            speakers = [rows[turn]["Speaker"] for turn in turns]
            order = list(dict.fromkeys(speakers))
            who = torch.tensor([[order.index(speaker)] for speaker in speakers])
            inputs.append(torch.cat([who, features[turns]], 1))
            labels.append(torch.tensor([EMOTIONS.index(rows[turn]["Emotion"]) for turn in turns]))
        return Split(pad_sequence(inputs, True, -1), pad_sequence(labels, True, PADDING))

    return Splits(*map(split, parts))


def emobank(folder: Path) -> Splits:
    """The targets are valence, arousal and dominance, less the middle of their scale."""
    path = fetched(folder / "emobank" / "emobank.csv", _EMOBANK)
    rows = _rows(path, ("split", "text", *"VAD"))
    if (found := {row["split"] for row in rows}) != set(_PARTS):
        raise ValueError(
            f"{path} has the splits {sorted(found)}, where {list(_PARTS)} were expected. Remove it "
            "to download it again."
        )
    parts = [[row for row in rows if row["split"] == part] for part in _PARTS]
    encode = _encoder([row["text"] for row in parts[0]], 300)

    def split(rows: list[Row]) -> Split:
        ratings = torch.tensor([[float(row[name]) - 3 for name in "VAD"] for row in rows])
        return Split(encode([row["text"] for row in rows]), ratings)

    return Splits(*map(split, parts))


def generated_dialogues() -> Splits:
    features = torch.randn(12, 4, 8, generator=torch.Generator().manual_seed(0))
    features[..., 0] = torch.tensor([0, 1, 0, 2])
    labels = features[..., 1:].argmax(2)
    features[::2, -1], labels[::2, -1] = -1, PADDING
    return Splits(*map(Split, features.chunk(3), labels.chunk(3)))


def generated_ratings() -> Splits:
    features = torch.randn(60, 8, generator=torch.Generator().manual_seed(0))
    return Splits(*map(Split, features.chunk(3), features[:, :3].chunk(3)))


def _rows(path: Path, columns: Sequence[str]) -> list[Row]:
    with path.open(encoding="utf-8-sig", newline="") as file:
        reader = csv.DictReader(file)
        if missing := [name for name in columns if name not in (reader.fieldnames or ())]:
            raise ValueError(f"{path} lacks the columns {missing}. Remove it to download it again.")
        rows = list(reader)
    for number, row in enumerate(rows, 1):
        if None in row or None in row.values():  # How DictReader marks extra and missing fields.
            raise ValueError(
                f"Row {number} of {path} does not have a field for each column. Remove the file to "
                "download it again."
            )
    return rows


def _encoder(texts: list[str], size: int) -> Callable[[list[str]], Tensor]:
    words = TfidfVectorizer(ngram_range=(1, 2), token_pattern=r"\w+|[!?]", sublinear_tf=True)
    reduce = TruncatedSVD(min(size, len(texts) - 1), random_state=0)
    pipeline = make_pipeline(words, reduce, StandardScaler()).fit(texts)
    return lambda texts: torch.tensor(pipeline.transform(texts), dtype=torch.float32)
