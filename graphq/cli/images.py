"""An image file as a model's input."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image

from graphq.errors import GraphqError
from graphq.ir import Array, Dim, Node
from graphq.ir.size import symbol_name

# Not all that Pillow opens, which includes videos, HDF5 and PostScript.
IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".jp2", ".j2k", ".jpf", ".jpx", ".jxl"),
    *(".png", ".apng", ".gif", ".webp", ".avif", ".heic", ".heif", ".tif", ".tiff"),
    *(".bmp", ".dib", ".pbm", ".pgm", ".ppm", ".pnm", ".pcx", ".qoi", ".tga"),
    *(".dcm", ".exr", ".hdr", ".dng", ".arw", ".cr2", ".cr3", ".nef"),
)
_MODES: dict[object, str] = {1: "L", 3: "RGB"}
_UNREADABLE = (OSError, SyntaxError, ValueError, RuntimeError, Image.DecompressionBombError)
_UPRIGHT: dict[object, Image.Transpose] = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
"""By EXIF orientation. ``exif_transpose`` rewrites the tags too, and fails on a mistyped one."""


@dataclass(frozen=True)
class Images:
    """Pixels are resized to ``size``, scaled to 0 to 1, and become ``(x - mean) / std``."""

    size: tuple[int, ...] = ()
    mean: tuple[float, ...] = ()
    std: tuple[float, ...] = ()
    bgr: bool = False
    declared: Mapping[str, int] = field(default_factory=dict)
    """The sizes that the model's file names, which serve where there is no ``size``."""

    def read(self, file: Path, inputs: Sequence[Node]) -> Array:
        node = inputs[0]
        axes = [axis for axis in (1, 3) if node.rank == 4 and node.shape[axis] in _MODES]
        if len(inputs) != 1 or not axes or node.dtype.kind != "f":
            takes = ", ".join(str(node.type) for node in inputs)
            raise GraphqError(f"The model takes {takes}, not one image; give .npy or .npz data.")
        batch, channels, *fixed = node.shape if axes[0] == 1 else node.shape[::3] + node.shape[1:3]
        self._check(channels)
        pixels = _pixels(file, _MODES[channels], self._size(fixed))
        values = ((pixels[..., ::-1] if self.bgr else pixels) - self.mean) / self.std
        image = np.moveaxis(values[None], 3, axes[0]).astype(node.dtype, order="C")
        return image.repeat(batch, 0) if isinstance(batch, int) else image

    def _check(self, channels: object) -> None:
        if not (self.mean and self.std):
            raise GraphqError(
                "Images need the --mean and --std that the model was trained with, such as "
                "--mean 0.485,0.456,0.406 --std 0.229,0.224,0.225."
            )
        if not {len(self.mean), len(self.std)} <= {1, channels}:
            raise GraphqError(f"--mean and --std take one value, or one for each of {channels}.")
        if not (all(0 <= x <= 1 for x in self.mean) and all(0 < x <= 1 for x in self.std)):
            raise GraphqError(
                "--mean and --std are for pixels from 0 to 1, and --std must be above 0; divide "
                "values that are on a scale of 255 by 255."
            )

    def _size(self, fixed: Sequence[Dim]) -> tuple[int, int]:
        match self.size or [self.declared.get(symbol_name(size) or "", size) for size in fixed]:
            case [int(side)] if side > 0:
                return side, side
            case [int(height), int(width)] if min(height, width) > 0:
                return height, width
        raise GraphqError("Give the images' size as --size 224, or --size HEIGHTxWIDTH.")


def lacks_decoder(file: Path) -> bool:
    suffix = file.suffix.lower()
    return suffix in IMAGE_SUFFIXES and suffix not in Image.registered_extensions()


def _pixels(file: Path, mode: str, size: tuple[int, int]) -> Array:
    """(height, width, channels), from 0 to 1."""
    try:
        with Image.open(file) as stored:
            white = _white(stored, file)
            # Pillow's own conversion would clip a deep image at 255.
            deep = white > 255
            image = Image.fromarray(np.asarray(stored, "f4")) if deep else _opaque(stored, mode)
            # Only now, as a TIFF turns itself on loading.
            if (turn := _UPRIGHT.get(stored.getexif().get(ExifTags.Base.Orientation))) is not None:
                image = image.transpose(turn)
    except _UNREADABLE as error:
        raise GraphqError(f"Cannot read the image {file} ({error}); remove it.") from error
    resized = np.asarray(image.resize(size[::-1], Image.Resampling.BILINEAR), np.float64)
    return np.broadcast_to(np.atleast_3d(resized / white), (*size, len(mode)))


def _white(image: Image.Image, file: Path) -> int:
    if image.mode[0] not in "IF":
        return 255
    # Pillow holds the 16 bits of a PGM or a PNG in 32.
    if image.mode.startswith("I;16") or (image.mode == "I" and image.format in ("PPM", "PNG")):
        return 65535
    raise GraphqError(
        f"{file} holds signed, 32-bit or float pixels, which have no set scale; preprocess it "
        "into a .npy file."
    )


def _opaque(image: Image.Image, mode: str) -> Image.Image:
    """Alpha is dropped, as torchvision and OpenCV do."""
    image.load()
    image.info.pop("transparency", None)
    return image.convert("RGB").convert(mode)
