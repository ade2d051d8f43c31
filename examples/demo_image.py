"""Reads one image file of any kind into the demo's 8-bit squares."""

from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps

FORMATS = {
    suffix: kind for suffix, kind in Image.registered_extensions().items() if kind in Image.OPEN
}


def read_image(path: Path, size: int) -> torch.Tensor | None:
    """Upright, in RGB on white, cropped to a square. None for a file that Pillow has no use for."""
    kind = FORMATS.get(path.suffix.lower())
    if kind is None or not path.is_file():
        return None
    try:
        with Image.open(path) as file:
            image = ImageOps.exif_transpose(file)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        # Pillow also lists formats of video and data, such as HDF5, which it can't decode.
        if not Image.MIME.get(kind, "").startswith("image/"):
            return None
        raise ValueError(f"{path} can't be read as an image: {error}") from error
    if image.mode.startswith(("I", "F")):  # Converting would clip it to black or white.
        is_16_bit = image.mode.startswith("I;16") or (file.format, image.mode) == ("PPM", "I")
        values = np.asarray(image)
        values = values >> 8 if is_16_bit else scale_to_255(values, path)
        image = Image.fromarray(values.astype(np.uint8))
    image = ImageOps.fit(image.convert("RGBA"), (size, size))
    image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")
    return torch.from_numpy(np.array(image)).permute(2, 0, 1)


def scale_to_255(values: np.ndarray, path: Path) -> np.ndarray:
    """A file of floats or signed integers doesn't say which value is white."""
    low, high = values.min(), values.max()
    if low >= 0 and high <= 1 and values.dtype.kind == "f":
        return (255 * values).round()
    if low >= 0 and high <= 255 and np.array_equal(values, values.round()):
        return values
    raise ValueError(
        f"{path} holds {values.dtype} values from {low:g} to {high:g}, so black and white are "
        "unknown. Save it with 8 or 16 unsigned bits, or as floats from 0 to 1"
    )
