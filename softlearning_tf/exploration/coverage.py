"""How much of the state space was visited, as a number and as a picture."""

from pathlib import Path

import gymnasium as gym
import numpy as np

from dreamer_tf.runs import storage
from softlearning_tf.exploration.config import ANT, CAR, CHEETAH
from softlearning_tf.exploration.environments import OPEN_CELLS, WALLS

GRID = 20
_REACH = 5  # Of the grid along an unbounded dimension, after a signed logarithm: ±147.
_VIEWS = {
    CHEETAH: {0: "Forward velocity", 12: "Pitch rate"},
    ANT: {2: "x", 3: "y"},
    CAR: {0: "Position", 1: "Velocity"},
}


def coverage(env_name: str, space: gym.spaces.Box, states: np.ndarray) -> float:
    """Counts the cells that hold a state: of the ant's maze, and otherwise of a 20×20 grid.

    With more than two dimensions it is the mean over the pairs (0, 1), (2, 3) and so on.
    """
    if env_name == ANT:
        cells = 2 * np.floor((states[:, 2:4] + 1) / 2)
        return len({*map(tuple, cells.tolist())} & {*OPEN_CELLS})
    bounded = (np.abs(space.low) < 1e30) & (np.abs(space.high) < 1e30) & (space.low < space.high)
    low, high = np.where(bounded, space.low, -_REACH), np.where(bounded, space.high, _REACH)
    values = np.where(bounded, states, np.sign(states) * np.log1p(np.abs(states)))
    cells = np.floor(GRID * (values - low) / (high - low)).clip(0, GRID - 1)
    pairs = (cells[:, first : first + 2] for first in range(0, cells.shape[1], 2))
    return float(np.mean([len(np.unique(pair, axis=0)) for pair in pairs]))


def draw(path: Path, env_name: str, space: gym.spaces.Box, states: np.ndarray, last: int) -> None:
    """Plots two dimensions of the states, coloured by their step, of which `last` is the newest."""
    from matplotlib.figure import Figure  # It takes a second to import.
    from matplotlib.patches import Rectangle

    other = min(1, states.shape[1] - 1)
    view = _VIEWS.get(env_name)
    (x, x_name), (y, y_name) = view.items() if view else ((d, f"State {d}") for d in (0, other))
    figure = Figure(figsize=(5.6, 4.4), layout="constrained")
    axes = figure.subplots()
    steps = np.arange(last - len(states), last) + 1
    dots = axes.scatter(states[:, x], states[:, y], c=steps, s=4, linewidths=0)
    figure.colorbar(dots, label="Step")
    for wall in WALLS if env_name == ANT else ():
        axes.add_patch(Rectangle((wall[0] - 1, wall[1] - 1), 2, 2, color="0.8", zorder=0))
    bounds = np.array([space.low, space.high])[:, [x, y]]
    if (np.abs(bounds) < 1e30).all():
        axes.update_datalim(bounds)
    axes.autoscale_view()
    axes.locator_params(nbins=6)
    axes.set(xlabel=x_name, ylabel=y_name, aspect="equal" if env_name == ANT else "auto")
    axes.set_title(f"{env_name}: coverage {coverage(env_name, space, states):.3g}", size=10)
    with storage.atomic(path) as file:
        figure.savefig(file, format="png", dpi=110)
