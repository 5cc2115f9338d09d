"""An image, as people save it, to the pixels that a tower takes."""

import io
from contextlib import suppress
from typing import TYPE_CHECKING

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..errors import InvalidArgument

if TYPE_CHECKING:
    from PIL.Image import Image

MAX_PIXELS = 1 << 28
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF")
_ORIENTATION = 0x0112
_UPRIGHT = dict(
    enumerate(
        ["FLIP_LEFT_RIGHT", "ROTATE_180", "FLIP_TOP_BOTTOM", "TRANSPOSE", "ROTATE_270", "TRANSVERSE", "ROTATE_90"], 2
    )
)


def read_pixels(source: "bytes | Image", name: str) -> Tensor:
    """uint8 [height, width, 3]: upright, and on white."""
    try:
        image = _opened(source, name) if isinstance(source, bytes) else source
        if not 0 < image.width * image.height <= MAX_PIXELS:
            raise InvalidArgument(f"{name} has {image.width} x {image.height} pixels; the limit is {MAX_PIXELS:,}")
        return torch.from_numpy(np.array(_as_seen(image)))
    except (InvalidArgument, MemoryError):
        raise
    except Exception as error:  # Pillow's decoders raise many kinds
        raise InvalidArgument(f"{name} is damaged or cut short: {error}") from None


def resized(pixels: Tensor, size: tuple[int, int], resampling: str) -> Tensor:
    return F.interpolate(pixels[None].movedim(-1, 1), size, mode=resampling, antialias=True)[0].movedim(0, -1)


def as_png(pixels: Tensor) -> bytes:
    from PIL import Image

    Image.fromarray(pixels.numpy()).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def _opened(data: bytes, name: str) -> "Image":
    """Only its header is read. `Image.open` would apply its own limit, which is below what some phones take."""
    from PIL import Image

    Image.init()
    for open_as, recognises in map(Image.OPEN.__getitem__, _FORMATS):
        if recognises and recognises(data[:16]) is True:
            return open_as(io.BytesIO(data), "")
    raise InvalidArgument(f"{name} is not an image in one of these formats: {', '.join(_FORMATS)}")


def _as_seen(image: "Image") -> "Image":
    from PIL import Image

    image.load()
    with suppress(Exception):  # faulty EXIF is common, and spoils no pixel
        image = image.transpose(Image.Transpose[_UPRIGHT[image.getexif()[_ORIENTATION]]])
    if image.mode[0] in "IF":  # grey of 16 or 32 bits, which `convert` would clip
        values = np.nan_to_num(np.asarray(image, np.float32))
        white = 65535 if ";" in image.mode else next((each for each in (1, 255) if values.max() <= each), 65535)
        values[values == image.info.get("transparency")] = white
        image = Image.fromarray((values.clip(0, white) * (255 / white)).round().astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")
