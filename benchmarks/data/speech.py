"""Spoken words as normalised spectrograms of one second."""

import io
import tarfile
import zipfile
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

import torch
import torch.nn.functional as F
from scipy.io import wavfile
from torch import Tensor

from benchmarks.data.files import fetched
from retroopt._studies.data import Split, Splits

FRAMES = 101
_FSDD = "https://github.com/Jakobovski/free-spoken-digit-dataset/archive/refs/tags/v1.0.10.zip"
_COMMANDS = "http://download.tensorflow.org/data/speech_commands_v0.01.tar.gz"


def spoken_digits(folder: Path) -> Splits:
    """By name, the last speaker is the test set and the one before the validation set."""
    clips = defaultdict(list)
    with zipfile.ZipFile(fetched(folder / "fsdd" / "recordings.zip", _FSDD)) as archive:
        for name in sorted(archive.namelist()):
            if (path := PurePosixPath(name)).match("recordings/[0-9]_*.wav"):
                digit, speaker, _ = path.stem.split("_")
                clips[speaker].append((spectrogram(archive.read(name)), int(digit)))
    *train, validation, test = (clips[speaker] for speaker in sorted(clips))
    return Splits(*map(_split, ([clip for part in train for clip in part], validation, test)))


def speech_commands(folder: Path) -> Splits:
    """Version 0.01, with its 30 words and the publisher's lists."""
    clips: dict[str, Tensor] = {}
    part_of: dict[str, str] = {}
    with tarfile.open(fetched(folder / _COMMANDS.rpartition("/")[2], _COMMANDS)) as archive:
        for member in archive:
            path, file = PurePosixPath(member.name), archive.extractfile(member)
            if file and path.name in ("validation_list.txt", "testing_list.txt"):
                part_of |= dict.fromkeys(file.read().decode().split(), path.name)
            elif file and path.match("[a-z]*/*.wav"):
                clips[str(path)] = spectrogram(file.read())
    words = sorted({name.split("/")[0] for name in clips})
    return Splits(
        *(
            _split(
                (clips.pop(name), words.index(name.split("/")[0]))
                for name in sorted(clips)
                if part_of.get(name) == part
            )
            for part in (None, "validation_list.txt", "testing_list.txt")
        )
    )


def spectrogram(wav: bytes) -> Tensor:
    """Windows of 20 ms, every 10 ms."""
    rate, samples = wavfile.read(io.BytesIO(wav))
    sound = torch.tensor(samples[:rate]) / 32768
    window = torch.hamming_window(rate // 50)
    transform = F.pad(sound, (0, rate - len(sound))).stft(
        len(window), rate // 100, window=window, return_complex=True
    )
    power: Tensor = transform.abs().log1p()
    return ((power - power.mean()) / power.std().clamp(min=1e-8))[None]


def _split(clips: Iterable[tuple[Tensor, int]]) -> Split:
    pictures, labels = zip(*clips, strict=True)
    return Split(torch.stack(pictures), torch.tensor(labels))
