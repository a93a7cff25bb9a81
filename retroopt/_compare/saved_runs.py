"""The runs on disk. Each fresh start has a numbered folder, so none overwrites another."""

import hashlib
import itertools
import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from retroopt._compare import storage
from retroopt._compare.labels import call_label
from retroopt._compare.plan import Planned
from retroopt._compare.run import Outcome, Run, Train
from retroopt._files import File


class SavedRuns:
    """Runs are known by their number in ``planned``, and found by arm, seed and values."""

    def __init__(self, directory: File, train: Train, planned: Sequence[Planned]) -> None:
        self.root = Path(directory).expanduser().absolute() / "runs"
        self.root.mkdir(parents=True, exist_ok=True)
        self._names = [_file_name(train, one) for one in planned]
        self.folder: Path | None = None
        """Where this comparison saves. It is made for the first run."""

    def latest(self) -> Path | None:
        """The newest folder with any of these runs. Older ones may be from other code."""
        folders = (self.root / str(number) for number in sorted(self._numbers(), reverse=True))
        return next((f for f in folders if any((f / n).exists() for n in self._names)), None)

    def resume(self) -> Iterator[tuple[int, Outcome]]:
        """Go on in the latest folder. A run that ended in an error gets another try."""
        self.folder = self.latest()
        for number, name in enumerate(self._names):
            if self.folder and (file := self.folder / name).exists():
                outcome = storage.read(file)
                try:
                    run = Run("", 0, {}, {}, **outcome)
                except TypeError as error:
                    raise storage.damaged(file, error) from None
                if run.error is None:
                    yield number, outcome

    def save(self, number: int, outcome: Outcome) -> None:
        self.folder = self.folder or self._new_folder()
        storage.write(self.folder / self._names[number], outcome)

    def _numbers(self) -> list[int]:
        return [int(path.name) for path in self.root.iterdir() if path.name.isdecimal()]

    def _new_folder(self) -> Path:
        numbers = itertools.count(max(self._numbers(), default=0) + 1)
        while True:
            with suppress(FileExistsError):  # Another process has just taken it.
                (folder := self.root / str(next(numbers))).mkdir()
                return folder


def _file_name(train: Train, planned: Planned) -> str:
    key = json.dumps(
        [call_label(train), call_label(planned.job.wrap), planned.labels], sort_keys=True
    )
    return f"{hashlib.sha256(key.encode()).hexdigest()[:24]}.json"
