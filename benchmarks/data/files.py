"""Find a data file, or fetch it from its publisher."""

from pathlib import Path

from torchvision.datasets.utils import download_url, extract_archive


def fetched(path: Path, url: str) -> Path:
    if not path.exists():
        unfinished = path.with_name(path.name + ".part")
        unfinished.unlink(missing_ok=True)
        try:
            download_url(url, path.parent, unfinished.name)
        except OSError as error:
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
