"""Find a data file, or fetch it from its publisher."""

from http.client import HTTPException
from pathlib import Path
from urllib.request import urlretrieve

from torchvision.datasets.utils import extract_archive


def fetched(path: Path, url: str) -> Path:
    if not path.exists():
        unfinished = path.with_name(path.name + ".part")
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            urlretrieve(url, unfinished)  # Unlike torchvision's download, it checks the length.
        except (OSError, HTTPException) as error:
            if unfinished.exists():
                unfinished.unlink()
            raise FileNotFoundError(
                f"{path} is missing and could not be downloaded ({error}). Save {url} there, or "
                "name another folder with --data-dir."
            ) from None
        unfinished.rename(path)
    return path


def unpacked(folder: Path, url: str) -> Path:
    """``folder``, which the archive at ``url`` holds at its top level."""
    if not folder.is_dir():
        archive = fetched(folder.parent / url.rpartition("/")[2], url)
        staging = folder.with_name(folder.name + ".part")
        extract_archive(archive, staging)
        (staging / folder.name).rename(folder)
    return folder
