"""Frame stacks, in which an agent without memory sees motion. Imports no TensorFlow.

Each frame is stored once. A stack joins the newest frames along their channels, oldest first, and
an episode's first frame stands in for those before it.
"""

import dataclasses
from collections.abc import Mapping, Sequence, Set
from typing import Annotated, Self

import numpy as np
import pydantic

from dreamer_tf.engine.loop.config import LoopConfig
from dreamer_tf.envs.images import IMAGE_SIDE, Sides
from dreamer_tf.envs.spec import ObservationSpec, Spec
from dreamer_tf.errors import UsageError
from dreamer_tf.replay.episode_files import field
from dreamer_tf.settings.schema import Size, Tag

_USUAL_FRAMES = 3
_GOAL = "desired_goal"  # It shows no motion, and hindsight replaces it.


@dataclasses.dataclass(frozen=True)
class FrameStack:
    """Stacks `count` frames of some images.

    Attributes:
        shapes: One frame's `[H, W, C]` for each of those images, by field.
    """

    count: int = 1
    shapes: Mapping[str, tuple[int, ...]] = dataclasses.field(default_factory=dict)

    def widened(self, spec: Spec) -> Spec:
        """Returns the spec for the networks, in which these images have all frames' channels."""
        stacks = {
            key: ObservationSpec("image", (*x.sides, self.count * x.size), "uint8", sides=x.sides)
            for key, x in spec.images.items()
            if x.sides and field(key) in self.shapes
        }
        return dataclasses.replace(spec, observations=spec.observations | stacks)

    def earlier(self, rows: np.ndarray, firsts: np.ndarray) -> np.ndarray:
        """Returns the rows `[count - 1, N]` of the frames before `rows`, oldest first.

        Args:
            firsts: The first row of each one's episode.
        """
        return np.maximum(rows - np.arange(self.count - 1, 0, -1)[:, None], firsts)


SINGLE_FRAMES = FrameStack()


def stacked(frames: Sequence[np.ndarray]) -> np.ndarray:
    """Joins frames `[..., C]` along their channels, six times as fast as `np.concatenate`."""
    return np.stack([x[..., channel] for x in frames for channel in range(x.shape[-1])], axis=-1)


class FrameConfig(LoopConfig):
    """The settings of an agent that sees images without a memory."""

    frame_stack: Annotated[Annotated[Size, pydantic.Field(le=16)] | None, Tag.WEIGHTS] = None
    """Frames of each image that the agent sees at once, so that it sees motion. Unset: 3."""
    image_size: Annotated[Size, pydantic.Field(ge=8, le=256), Tag.EPISODES] = IMAGE_SIDE
    """Height and width to which images are resized."""

    def image_sides(self, given: Set[Sides]) -> tuple[Sides, str | None]:
        return (self.image_size, self.image_size), None

    def frames_of(self, spec: Spec) -> FrameStack:
        """Returns the stack of those images. With one frame, it holds none."""
        count = self.frame_stack or _USUAL_FRAMES
        shapes = {field(key): x.prepared_shape for key, x in spec.images.items() if key != _GOAL}
        return FrameStack(count, shapes) if shapes and count > 1 else SINGLE_FRAMES

    def fitted_to(self, spaces: Spec) -> Self:
        count, advice = self.frames_of(spaces).count, "needs an image. Give --observation image, or"
        if self.frame_stack not in (None, count):
            raise UsageError(f"--frame_stack {self.frame_stack} {advice} --frame_stack 1.")
        if self.image_size != IMAGE_SIDE and not spaces.images:
            raise UsageError(f"--image_size {self.image_size} {advice} --image_size {IMAGE_SIDE}.")
        return super().fitted_to(spaces).model_copy(update={"frame_stack": count})
