"""What counts as an image, and how one becomes the frame that is stored and that a policy sees."""

import io
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import PIL.Image

from offline_udrl.core.errors import UserError

SMALLEST = 32  # a grid with a shorter side, such as MiniGrid's, is read as numbers. Minari draws the same line
MAX_CHANNELS = 16
MAX_VALUES = 2**23  # a 1920 x 1080 picture in colour is within this


def _find_spatial_axes(shape: Sequence[int]) -> list[int]:
    return [axis for axis, size in enumerate(shape) if size >= SMALLEST]


def has_image_shape(shape: Sequence[int]) -> bool:
    """Two long axes, and perhaps short ones of channels before or after them."""
    return len(_find_spatial_axes(shape)) == 2 and math.prod(size for size in shape if size < SMALLEST) <= MAX_CHANNELS


def is_image(shape: Sequence[int], dtype: Any) -> bool:
    return dtype == np.uint8 and has_image_shape(shape)


@dataclass(frozen=True)
class Image:
    """One leaf of an observation. `shape` is as the environment gives it."""

    key: tuple[str | int, ...]
    shape: tuple[int, ...]
    side: int = 84  # a longer side is shrunk to this
    jpeg: bool = False  # whether the data went through Minari's JPEG encoding

    def __post_init__(self) -> None:
        if math.prod(self.shape) > MAX_VALUES:
            raise UserError(
                f"an image has {math.prod(self.shape):,} values and the limit is {MAX_VALUES:,}. Store smaller ones."
            )

    @property
    def name(self) -> str:
        return "/".join(map(str, self.key)) or "observation"

    @property
    def frame_shape(self) -> tuple[int, int, int]:
        """A frame's channels, height and width."""
        height, width = (self.shape[axis] for axis in _find_spatial_axes(self.shape))
        return math.prod(self.shape) // (height * width), min(height, self.side), min(width, self.side)

    def frames(self, images: np.ndarray) -> np.ndarray:
        """(n, *shape) -> (n, *frame_shape), in uint8."""
        planes = np.moveaxis(images, [axis + 1 for axis in _find_spatial_axes(self.shape)], [-2, -1])
        planes = np.ascontiguousarray(planes).reshape(-1, *planes.shape[-2:])
        if planes.shape[1:] != self.frame_shape[1:]:
            planes = np.array([resize_plane(plane, *self.frame_shape[1:]) for plane in planes])
        return planes.reshape(-1, *self.frame_shape)

    def live(self, images: Any) -> np.ndarray:
        """As `frames`, for an environment's own images. They first lose what the data's lost to JPEG."""
        images = np.asarray(images).astype(np.uint8, casting="safe", copy=False)
        if images.shape[1:] != self.shape:
            raise ValueError(f"{self.name} has the shape {images.shape[1:]}, not {self.shape}")
        if self.jpeg:
            images = np.array([decode_jpeg(_encode_jpeg(image), self.shape) for image in images])
        return self.frames(images)


def resize_plane(picture: np.ndarray, height: int, width: int) -> np.ndarray:
    return np.asarray(PIL.Image.fromarray(picture).resize((width, height), PIL.Image.Resampling.BOX))


def _encode_jpeg(picture: np.ndarray) -> bytes:
    PIL.Image.fromarray(picture).save(buffer := io.BytesIO(), format="JPEG")
    return buffer.getvalue()


def decode_jpeg(jpeg: bytes, shape: tuple[int, ...]) -> np.ndarray:
    picture = PIL.Image.open(io.BytesIO(jpeg), formats=["JPEG"])
    if picture.size[::-1] != shape[:2]:
        raise ValueError(f"a JPEG is {picture.height} x {picture.width}, not {shape[0]} x {shape[1]}")
    return np.asarray(picture).reshape(shape)
