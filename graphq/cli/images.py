"""An image file as a model's input."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from graphq.errors import GraphqError
from graphq.ir import Array, Node

IMAGE_SUFFIXES = (".bmp", ".gif", ".jpeg", ".jpg", ".png", ".ppm", ".tif", ".tiff", ".webp")
_MODES: dict[object, str] = {1: "L", 3: "RGB"}


@dataclass(frozen=True)
class Images:
    """Pixels are resized to ``size``, scaled to 0 to 1, and become ``(x - mean) / std``."""

    size: tuple[int, ...] = ()
    mean: tuple[float, ...] = ()
    std: tuple[float, ...] = ()
    bgr: bool = False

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

    def _size(self, fixed: Sequence[object]) -> tuple[int, int]:
        match self.size or fixed:
            case [int(side)] if side > 0:
                return side, side
            case [int(height), int(width)] if min(height, width) > 0:
                return height, width
        raise GraphqError("Give the images' size as --size 224, or --size HEIGHTxWIDTH.")


def _pixels(file: Path, mode: str, size: tuple[int, int]) -> Array:
    """(height, width, channels), from 0 to 1."""
    try:
        with Image.open(file) as stored:
            image = ImageOps.exif_transpose(stored)
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise GraphqError(f"Cannot read the image {file} ({error}); remove it.") from error
    if image.mode[0] in "IF":
        raise GraphqError(f"{file} has more than 8 bits a channel; preprocess it into a .npy file.")
    resized = image.convert(mode).resize(size[::-1], Image.Resampling.BILINEAR)
    return np.atleast_3d(np.asarray(resized, np.float64) / 255)
