"""Images on the wire: uncompressed, or as RGB PNG files back to back."""

import io
import re
from typing import Any

import numpy as np
from PIL import Image, PngImagePlugin

from softlearning_tf.mlagents.config import ImageOrder
from softlearning_tf.mlagents.unity.messages import Malformed

_BETWEEN_PNGS = re.compile(rb"(?<=IEND\xaeB`\x82)(?=\x89PNG)")
_CHANNELS_FIRST, _CHANNELS_LAST = [1, 2, 2], [2, 2, 1]  # As dimension properties.
_DAMAGE = (OSError, SyntaxError, ValueError, EOFError)


def uncompressed(values: np.ndarray, shape: tuple[int, ...], order: ImageOrder) -> np.ndarray:
    """Returns flat `values` as the image `shape`, which is `[H, W, C]`."""
    if order == "channels_last":
        return values.reshape(shape)
    return np.ascontiguousarray(np.moveaxis(values.reshape(shape[-1], *shape[:-1]), 0, -1))


def shape_of(observation: Any, order: ImageOrder) -> tuple[int, int, int]:
    """Returns `[H, W, C]`. Releases before 1.0 declare that order, and later ones `[C, H, W]`."""
    first, middle, last = observation.shape
    properties = list(observation.dimension_properties)
    if order == "channels_first" and properties != _CHANNELS_LAST:
        channels_first = True
    elif properties in (_CHANNELS_FIRST, _CHANNELS_LAST):
        channels_first = properties == _CHANNELS_FIRST
    elif observation.compression:
        channels_first = _opened(observation.png).size != (middle, first)
    else:
        channels_first = first < last
    return (middle, last, first) if channels_first else (first, middle, last)


def decode(observation: Any, shape: tuple[int, ...]) -> np.ndarray:
    """Returns uint8 pixels of that `shape`. No PNG is decoded unless its header fits."""
    height, width, channels = shape
    files, mapping = _BETWEEN_PNGS.split(observation.png), np.array(observation.channel_mapping)
    if not len(mapping):
        files = files[: -(-channels // 3)]
        mapping = np.zeros(3, int) if channels == 1 else np.arange(3 * len(files))
        mapping[channels:] = -1 if channels > 1 else 0
    fits = len(mapping) == 3 * len(files) <= 3 * channels
    if not fits or set(mapping.tolist()) - {-1} != set(range(channels)):
        raise Malformed(f"an image of {channels} channels does not fit its {len(files)} PNGs")
    planes = np.concatenate([_pixels(file, (width, height)) for file in files], axis=2)
    if np.array_equal(mapping[mapping >= 0], np.arange(channels)):
        return planes[..., mapping >= 0]
    means = [planes[..., mapping == channel].mean(axis=2) for channel in range(channels)]
    return np.stack(means, axis=2).round().astype(np.uint8)


def encode(image: np.ndarray, observation: Any) -> None:
    """Fills in `observation` as Release 21 does."""
    height, width, channels = image.shape
    observation.shape.extend([channels, height, width])
    observation.dimension_properties.extend(_CHANNELS_FIRST)
    if image.dtype != np.uint8:
        observation.floats.data.extend(image.ravel().tolist())
        return
    spare, files = -channels % 3, io.BytesIO()
    padded = np.pad(image, [(0, 0), (0, 0), (0, spare)])
    for planes in np.split(padded, padded.shape[2] // 3, axis=2):
        file = io.BytesIO()
        Image.fromarray(planes).save(file, "PNG")
        files.write(file.getvalue())
    observation.compression, observation.png = 1, files.getvalue()
    observation.channel_mapping.extend([*range(channels), *[-1] * spare])


def _opened(file: bytes) -> Image.Image:
    try:
        return PngImagePlugin.PngImageFile(io.BytesIO(file))
    except _DAMAGE as error:
        raise Malformed(f"a PNG is damaged ({error})") from None


def _pixels(file: bytes, size: tuple[int, int]) -> np.ndarray:
    image = _opened(file)
    if image.size != size:
        raise Malformed("a PNG is {}×{}, in an observation of {}×{}".format(*image.size, *size))
    try:
        return np.asarray(image.convert("RGB"))
    except _DAMAGE as error:
        raise Malformed(f"a PNG is damaged ({error})") from None
