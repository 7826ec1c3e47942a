"""Times the walker's 64×64 frames in each `--render_quality`, in turns."""

import numpy as np
from time_update import hardware_line, seconds, spread

from dreamer_tf.envs.config import TaskConfig
from dreamer_tf.envs.tasks import find_task

ROUNDS = 200


def main() -> None:
    envs = [find_task(TaskConfig(render_quality=name), 0).open() for name in ("full", "draft")]
    for env in envs:
        env.reset(seed=0)
    rng, times, gaps = np.random.default_rng(0), [], []
    for action in rng.uniform(-1, 1, (ROUNDS, 6)).astype(np.float32):
        full, draft = (env.step(action)[0]["image"].astype(float) for env in envs)
        gaps.append(np.abs(full - draft).mean())
        times.append([1000 * seconds(env.unwrapped.render) for env in envs])
    for env in envs:
        env.close()
    print(hardware_line(), f"Medians of {ROUNDS} frames, with their range:")
    for name, column in zip(("full", "draft"), zip(*times, strict=True), strict=True):
        print(f"{name:6}{spread(list(column), 1)} ms")
    print(f"Ratio {spread([full / draft for full, draft in times], 1)}")
    print(f"Mean difference of a pixel, of 255: {spread(gaps, 1)}")


if __name__ == "__main__":
    main()
