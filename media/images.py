"""An image, as people save it, to the pixels that a tower takes."""

import io
from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..errors import InvalidArgument
from ..model.towers import ImageConfig

if TYPE_CHECKING:
    from PIL.Image import Image

MAX_PIXELS = 1 << 28
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF")
_ORIENTATION = 0x0112
# By EXIF orientation: what turns the image upright, and the stored edge that is then at the top.
_UPRIGHT = {
    2: ("FLIP_LEFT_RIGHT", "top"),
    3: ("ROTATE_180", "bottom"),
    4: ("FLIP_TOP_BOTTOM", "bottom"),
    5: ("TRANSPOSE", "left"),
    6: ("ROTATE_270", "left"),
    7: ("TRANSVERSE", "right"),
    8: ("ROTATE_90", "right"),
}
_STRIP_PIXELS = 1 << 20  # that are converted at a time, so that a large image is held only once


def read_pixels(source: "bytes | Image", name: str, config: ImageConfig | None = None) -> Tensor:
    """uint8 [height, width, 3]: upright, and on white. With a tower's config, at the size that it takes."""
    try:
        image = _opened(source, name) if isinstance(source, bytes) else source
        if not 0 < image.width * image.height <= MAX_PIXELS:
            raise InvalidArgument(f"{name} has {image.width} x {image.height} pixels; the limit is {MAX_PIXELS:,}")
        upright = _Upright(image)
        return torch.cat(list(upright.strips())) if config is None else _resized(upright, config)
    except (InvalidArgument, MemoryError):
        raise
    except Exception as error:  # Pillow's decoders raise many kinds
        raise InvalidArgument(f"{name} is damaged or cut short: {error}") from None


class _Upright:
    """An image as a person sees it."""

    def __init__(self, image: "Image") -> None:
        image.load()
        self._image = image
        self._turn, self._top = None, "top"
        with suppress(Exception):  # faulty EXIF is common, and spoils no pixel
            self._turn, self._top = _UPRIGHT[image.getexif()[_ORIENTATION]]
        self.width, self.height = image.size if self._top in ("top", "bottom") else image.size[::-1]

    def strips(self) -> Iterator[Tensor]:
        """uint8 [rows, width, 3], from the top down."""
        white = self._white()
        for strip in self._stored_strips():
            yield torch.from_numpy(np.array(_on_white(strip, white)))

    def _stored_strips(self) -> Iterator["Image"]:
        from PIL import Image

        width, height = self._image.size
        rows = max(1, _STRIP_PIXELS // self.width)
        for start in range(0, self.height, rows):
            stop = min(start + rows, self.height)
            boxes = {
                "top": (0, start, width, stop),
                "bottom": (0, height - stop, width, height - start),
                "left": (start, 0, stop, height),
                "right": (width - stop, 0, width - start, height),
            }
            strip = self._image.crop(boxes[self._top])
            yield strip.transpose(Image.Transpose[self._turn]) if self._turn else strip

    def _white(self) -> int | None:
        """The value of white in a grey image of 16 or 32 bits, which Pillow's `convert` would clip."""
        if self._image.mode[0] not in "IF":
            return None
        if ";" in self._image.mode:
            return 65535
        brightest = max(_grey_values(strip).max() for strip in self._stored_strips())
        return next((white for white in (1, 255) if brightest <= white), 65535)


def _resized(image: _Upright, config: ImageConfig) -> Tensor:
    """torch resizes the rows and then the columns, so narrowing each strip first changes no pixel."""
    height, width = config.size_for(image.height, image.width)

    def resize(pixels: Tensor, *size: int) -> Tensor:
        planes = pixels[None].movedim(-1, 1)
        return F.interpolate(planes, size, mode=config.resampling, antialias=True)[0].movedim(0, -1)

    narrowed = min(width, image.width)
    pixels = torch.cat([resize(strip, len(strip), narrowed) for strip in image.strips()])
    if image.height * width > MAX_PIXELS // 4:  # widening so tall an image first would take gigabytes
        pixels = resize(pixels, height, narrowed)
    return resize(pixels, height, width)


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


def _grey_values(image: "Image") -> np.ndarray:
    return np.nan_to_num(np.asarray(image, np.float32))


def _on_white(image: "Image", white: int | None) -> "Image":
    """As 8-bit RGB. white: its value, in a grey image of more bits."""
    from PIL import Image

    if white is not None:
        values = _grey_values(image)
        values[values == image.info.get("transparency")] = white
        image = Image.fromarray((values.clip(0, white) * (255 / white)).round().astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")
