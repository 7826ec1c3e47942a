"""Chooses threads, device and precision, by the same rules for every system."""

import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

from dreamer_tf.envs import rendering
from dreamer_tf.numerics import cuda, runtime

_SMALL_PRODUCT = 256**3  # Multiplications: a layer of 256 units on a batch of 256.


class Workload(NamedTuple):
    """An update's size: the rows and the width of its largest layer, and whether it sees images."""

    rows: int
    width: int
    has_images: bool = False

    @property
    def is_small(self) -> bool:
        """Whether it is faster to run operations side by side, on one thread each."""
        return not self.has_images and self.rows * self.width**2 <= _SMALL_PRODUCT

    def compiles_policy(self, precision: str | None) -> bool:
        """Whether XLA speeds the policy up. A small one spends its time between operations."""
        return self.is_small and precision == "32"


@dataclasses.dataclass(frozen=True)
class DeviceOptions:
    """A run's settings for the device. None stands for the automatic choice."""

    devices: str = runtime.AUTO
    precision: str | None = None
    deterministic: bool = False
    gpu_growth: bool = True
    threads: int | None = None
    tf32: bool = False
    prefers_bfloat16: bool = False
    most_replicas: int = 1

    def start(self) -> runtime.Device:
        """Starts TensorFlow on the devices, without printing anything."""
        device = runtime.start(self.gpu_growth, self.deterministic, self.devices, self.tf32)
        return dataclasses.replace(device, replicas=device.replicas[: self.most_replicas])

    def precision_on(self, device: runtime.Device) -> str:
        return self.precision or device.default_precision(self.prefers_bfloat16)


def warnings_on(device: runtime.Device) -> Iterator[str]:
    """Yields a warning for each thing that makes this device unusable or slow."""
    if device.problem:
        yield f"This machine has an NVIDIA GPU, but {device.problem}."
    if device.capability[0] > cuda.NEWEST_BUILT:
        yield (
            "TensorFlow lacks machine code for compute capability {}.{}, so the driver compiles "
            "it. The first start can take up to half an hour, and later ones reuse that."
        ).format(*device.capability)
    if device.gpu and rendering.is_software():
        yield (
            "Frames are drawn in software, which is slow, and not on the GPU. In Docker, set "
            "NVIDIA_DRIVER_CAPABILITIES=compute,utility,graphics; elsewhere, install the driver's "
            "EGL library."
        )
