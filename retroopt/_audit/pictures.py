"""A user's sample as a piece of HTML."""

import base64
import io
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from retroopt._extras import needs_extra
from retroopt._rendering import element

_LONGEST_TEXT, _LARGEST_SIDE = 1500, 256
_CHANNELS = (1, 3, 4)


def as_html(sample: Any, index: int) -> str:
    if isinstance(sample, str):
        text = sample[:_LONGEST_TEXT] + "…" * (len(sample) > _LONGEST_TEXT)
        return element("blockquote", text)
    with needs_extra("images"):
        from PIL import Image

    if isinstance(sample, Image.Image):
        deep = sample.mode.startswith(("I", "F"))  # Converting would clip them to white.
        sample = np.asarray(sample if deep else sample.convert("RGBA")).copy()
    image = Image.fromarray(_pixels(sample, index))
    image.thumbnail((_LARGEST_SIDE, _LARGEST_SIDE))
    png = io.BytesIO()
    image.save(png, "PNG")
    address = "data:image/png;base64," + base64.b64encode(png.getvalue()).decode()
    return f'<img alt="sample {index}" src="{address}">'


def _pixels(sample: Any, index: int) -> NDArray[np.uint8]:
    """Bytes of shape (height, width) or (height, width, channels)."""
    if isinstance(sample, np.ndarray) and sample.dtype.kind in "buif":
        sample = torch.from_numpy(sample.copy())
    image = sample.detach().cpu() if torch.is_tensor(sample) else torch.empty(0)
    if image.ndim == 3 and image.shape[0] in _CHANNELS:
        image = image.movedim(0, 2)
    if not image.numel() or not (
        image.ndim == 2 or (image.ndim == 3 and image.shape[2] in _CHANNELS)
    ):
        shape = f" of shape {tuple(sample.shape)}" if hasattr(sample, "shape") else ""
        raise TypeError(
            f"show({index}) returned a {type(sample).__name__}{shape}. It must return a string, a "
            "PIL image, or one image as a tensor or array, as in show=lambda i: dataset[i][0]. "
            "For anything else, return its text."
        )
    if image.dtype is not torch.uint8:
        image = image.float().nan_to_num(0, 0, 0)
        least, greatest = image.aminmax()
        if least < 0 or greatest > 1:  # Normalised for a network.
            image = (image - least) / (greatest - least).clamp(min=1e-12)
        image = (255 * image).round().byte()
    return (image.squeeze(2) if image.ndim == 3 else image).contiguous().numpy()
