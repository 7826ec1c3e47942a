"""MP4 files."""

from collections.abc import Sequence
from pathlib import Path

import imageio.v2 as imageio
import numpy as np


def write_video(path: Path, frames: Sequence[np.ndarray], rate: float | None) -> None:
    """Writes uint8 frames `[H, W, 3]`, of which `rate` (or else 30) are shown in a second."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with imageio.get_writer(
        path, fps=rate or 30, macro_block_size=2, ffmpeg_log_level="error"
    ) as file:
        for frame in frames:
            file.append_data(frame)
