"""Opens image files as cameras and editors save them."""

import warnings
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from ..files import FileError

MAX_PIXELS = 1 << 26
_OVERSHOOT = 0.1  # that resampling may leave


def open_image(path: Path) -> Image.Image:
    """Upright, and as RGBA with eight bits a channel."""
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(path) as stored:
            if stored.width * stored.height > MAX_PIXELS:
                raise ValueError(f"it has more than the limit of {MAX_PIXELS:,} pixels")
            image = ImageOps.exif_transpose(stored)
            if image.mode[0] in "IF":  # Pillow would clip such values, and not scale them.
                image = Image.fromarray(_as_bytes(np.asarray(image)))
            return image.convert("RGBA")
    except Image.UnidentifiedImageError:
        raise FileError(f"{path} is not an image, or is damaged") from None
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise FileError(f"cannot read {path}: {getattr(error, 'strerror', 0) or error}") from None


def _as_bytes(values: np.ndarray) -> np.ndarray:
    """Such a file does not say which value is white, so the largest decides."""
    low, high = float(values.min()), float(values.max())
    if values.dtype.kind != "f" and 0 <= low <= high <= 65535:
        return (values >> 8 if high > 255 else values * (255 if high == 1 else 1)).astype(np.uint8)
    for white, darkest in ((1, 0), (255, 16)):
        if darkest <= high <= white * (1 + _OVERSHOOT) and low >= -high * _OVERSHOOT:
            return np.rint(values * (255 / white)).clip(0, 255).astype(np.uint8)
    raise ValueError(
        f"its values run from {low:g} to {high:g}, so which is white is unclear: "
        "scale them to run from 0 to 1, or to 255"
    )


def flatten(image: Image.Image, background: str) -> Image.Image:
    """RGB, with the background showing where the image is transparent."""
    return Image.alpha_composite(Image.new("RGBA", image.size, background), image).convert("RGB")
