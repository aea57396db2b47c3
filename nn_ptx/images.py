"""Opens image files as cameras and editors save them."""

import warnings
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from ..files import FileError

MAX_PIXELS = 1 << 26


def open_image(path: Path) -> Image.Image:
    """Upright, and as RGBA with eight bits a channel."""
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(path) as stored:
            if stored.width * stored.height > MAX_PIXELS:
                raise ValueError(f"it has more than the limit of {MAX_PIXELS:,} pixels")
            image = ImageOps.exif_transpose(stored)
            if image.mode.startswith("I"):  # Pillow would clip 16 bits, and not scale them.
                image = Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
            return image.convert("RGBA")
    except Image.UnidentifiedImageError:
        raise FileError(f"{path} is not an image, or is damaged") from None
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise FileError(f"cannot read {path}: {getattr(error, 'strerror', 0) or error}") from None


def flatten(image: Image.Image, background: str) -> Image.Image:
    """RGB, with the background showing where the image is transparent."""
    return Image.alpha_composite(Image.new("RGBA", image.size, background), image).convert("RGB")
