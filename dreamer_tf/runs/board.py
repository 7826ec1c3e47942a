"""TensorBoard events: scalars, histograms, text, and videos as GIFs."""

import contextlib
import errno
import io
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
import tensorflow as tf
from PIL import Image

from dreamer_tf.errors import RunError

_FRAMES_PER_SECOND = 20


def encode_gif(frames: np.ndarray) -> bytes:
    """Encodes uint8 `[T, H, W, 3]` as a looping GIF."""
    first, *rest = (
        Image.fromarray(frame).quantize(method=Image.Quantize.FASTOCTREE) for frame in frames
    )
    gif = io.BytesIO()
    delay = 1000 // _FRAMES_PER_SECOND
    first.save(gif, "GIF", save_all=True, append_images=rest, duration=delay, loop=0)
    return gif.getvalue()


class Board:
    """Writes one event file into `directory`."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        with self._plain_errors():
            self._writer = tf.summary.create_file_writer(str(directory))

    def scalars(self, step: int, prefix: str, metrics: Mapping[str, float]) -> None:
        """Writes scalars. What float32 cannot hold is shown as infinite."""
        summary = tf.compat.v1.Summary()  # One event takes a tenth of the time of `scalar`'s many.
        with np.errstate(over="ignore"):
            for name, value in metrics.items():
                entry = summary.value.add(tag=f"{prefix}/{name}" if prefix else name)
                entry.metadata.plugin_data.plugin_name = "scalars"
                entry.tensor.dtype = tf.float32.as_datatype_enum
                entry.tensor.tensor_content = np.float32(value).tobytes()
        with self._writing():
            tf.summary.experimental.write_raw_pb(summary.SerializeToString(), step)

    def histogram(self, step: int, name: str, values: Sequence[float]) -> None:
        with self._writing():
            tf.summary.histogram(name, np.array(values), step)

    def text(self, step: int, name: str, text: str) -> None:
        with self._writing():
            tf.summary.text(name, text, step)

    def video(self, step: int, name: str, frames: np.ndarray) -> bytes:
        """Writes uint8 frames `[T, H, W, 3]` as a GIF, and returns that."""
        summary = tf.compat.v1.Summary()
        image = summary.value.add(tag=f"{name}/gif").image
        _, image.height, image.width, image.colorspace = frames.shape
        image.encoded_image_string = encode_gif(frames)
        with self._writing():
            tf.summary.experimental.write_raw_pb(summary.SerializeToString(), step)
        return image.encoded_image_string

    def close(self) -> None:
        # Each write was flushed, or has reported why not.
        with contextlib.suppress(tf.errors.OpError):
            self._writer.close()

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        with self._plain_errors(), self._writer.as_default():  # Flushes on leaving.
            yield

    @contextlib.contextmanager
    def _plain_errors(self) -> Iterator[None]:
        """Rewords TensorFlow's errors, in which a full disk looks like exhausted memory."""
        try:
            yield
        except tf.errors.ResourceExhaustedError as error:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(self._directory)) from error
        except tf.errors.OpError as error:
            reason = error.message.splitlines()[0].rpartition("; ")[2]
            raise RunError(
                f"Cannot write TensorBoard events to {self._directory}: {reason}"
            ) from error
