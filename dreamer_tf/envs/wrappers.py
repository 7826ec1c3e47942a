"""The wrappers that every task gets, from the simulator outwards."""

import contextvars
import random
from collections.abc import Callable, Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector.utils import batch_space, iterate

from dreamer_tf.envs.actions import Actions
from dreamer_tf.envs.adapters.foreign import Step, is_wrapper, layers
from dreamer_tf.envs.config import Bounds, ObservationKind
from dreamer_tf.envs.images import is_image
from dreamer_tf.envs.rendering import first_frame
from dreamer_tf.envs.spaces import ArraySpace, KeyPath, at, leaves, squeezed
from dreamer_tf.envs.spec import ObservationSpec
from dreamer_tf.errors import UsageError, suggestion
from dreamer_tf.registry import MASK_COMMAND

MASK = "action_mask"  # In `info` and in observations. 1 allows an action.
_METHOD = "action_masks"
RENDERED = "image"
PATHS = "observation_paths"  # In `metadata`: for each key but a rendered one, its nested keys.
_OVERSHOOT = 0.01  # Of white. Filters and rounding take float images a little out of range.

# How many environments the pool has opened before the one that is opening now.
COPY = contextvars.ContextVar("copy", default=0)


def seed_globals(seed: int) -> None:
    """Seeds `random` and `np.random`, from which many environments draw in spite of their seed."""
    random.seed(seed)
    np.random.seed(seed % 2**32)


class PlainSteps(gym.Wrapper[Any, Any, Any, Any]):
    """Makes the reward a float, and `info` a dictionary with the `discount` and the mask, if any.

    The mask comes from `info`, or else an `action_mask` observation, or else `action_masks()`. It
    is refused unless the agent obeys it. An episode's seed also seeds the global random generators.
    """

    def __init__(self, env: gym.Env[Any, Any], name: str, obeys_masks: bool) -> None:
        super().__init__(env)
        self._name = name
        self._is_discrete = not isinstance(env.action_space, gym.spaces.Box)
        self._is_obeyed = obeys_masks and self._is_discrete
        paths = (p[: p.index(MASK) + 1] for p, _ in leaves(env.observation_space) if MASK in p)
        self._path, self._method = next(paths, None), _method_of(env)
        if self._path:
            self._require_obeyed(f"the observation {MASK}", "removes that key")
        if self._method:
            self._require_obeyed(f"the method {_METHOD}()", f"sets {_METHOD} = None")

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        if seed is not None:
            seed_globals(seed)
        observation, info = self.env.reset(seed=seed, options=options)
        return observation, self._with_mask(observation, info, is_last=False)

    def step(self, action: Any) -> Step:
        observation, reward, terminated, truncated, info = self.env.step(action)
        info = info or {}
        if "discount" in info:
            info = {**info, "discount": (discount := _number(info["discount"], 'info["discount"]'))}
            if np.isfinite(discount) and not 0 <= discount <= 1:  # The guard sees to the others.
                raise UsageError(
                    f'The environment gave {discount} as info["discount"], which scales future '
                    "rewards and must be from 0 to 1. If it means something else, rename it."
                )
        reward = _number(reward, "the reward")
        info = self._with_mask(observation, info, terminated or truncated)
        return observation, reward, terminated, truncated, info

    def _with_mask(self, observation: Any, info: dict[str, Any], is_last: bool) -> dict[str, Any]:
        if info and info.get(MASK) is not None:
            self._require_obeyed(f'info["{MASK}"]', "removes that key")
        elif self._path:
            return {**info, MASK: at(observation, self._path)}
        elif self._method and not is_last:  # No action follows, and it may have no answer.
            return {**info, MASK: self._method()}
        return info

    def _require_obeyed(self, form: str, hiding: str) -> None:
        if not self._is_obeyed:
            way = f"Train with `{MASK_COMMAND}`, which can, or hide"
            raise UsageError(
                f"{self._name} offers an action mask as {form}, but this agent cannot obey one. "
                f"{way if self._is_discrete else 'Hide'} the mask with a wrapper that {hiding}."
            )


class ActionRepeat(gym.Wrapper[Any, Any, Any, Any]):
    """Holds each action for `count` steps, or until the episode ends, and sums the rewards.

    The steps' discounts are multiplied.
    """

    def __init__(self, env: gym.Env[Any, Any], count: int) -> None:
        super().__init__(env)
        self._count = count

    def step(self, action: Any) -> Step:
        total, earlier, info = 0.0, 1.0, dict[str, Any]()
        for _ in range(self._count):
            earlier *= info.get("discount", 1.0)
            observation, reward, terminated, truncated, info = self.env.step(action)
            total += float(reward)
            if terminated or truncated:
                break
        if earlier != 1:
            info = {**info, "discount": earlier * info.get("discount", not terminated)}
        return observation, total, terminated, truncated, info


class FlatObservations(gym.ObservationWrapper[Any, Any, Any]):
    """Flattens and checks observations, and keeps those that are asked for.

    Nested keys are joined by `/`. A bare array is called `bare_key`, `image` or `state`.
    If an image is asked for and there is none, a rendered frame is added. Outside `ActionRepeat`,
    only the frames that are used are rendered. With `image` the state stays, for the record.
    Every observation's shape, and an image's type and range, must be those of its space.
    """

    def __init__(
        self,
        env: gym.Env[Any, Any],
        wanted: ObservationKind | None,
        keys: Sequence[str] | None,
        bare_key: str | None = None,
    ) -> None:
        super().__init__(env)
        self._paths: dict[str, KeyPath] = {}
        spaces = {}
        for path, space in leaves(env.observation_space):
            key = flat_key(path, space, bare_key)
            if key in spaces:
                raise UsageError(f"Two observations have the key {key}. Rename one.")
            self._paths[key], spaces[key] = path, space
        for key in keys or ():
            if key not in (*spaces, RENDERED):
                hint = suggestion(key, spaces) or f" There are: {', '.join(spaces)}."
                raise UsageError(f"The environment has no observation {key}.{hint}")
        asked_by_key = RENDERED in (keys or ()) and RENDERED not in spaces
        spaces = {key: space for key, space in spaces.items() if not keys or key in keys}

        has_image = any(map(is_image, spaces.values()))
        self._rendered = None
        if wanted != "state" and (asked_by_key or (wanted and not has_image)):
            self._rendered = RENDERED if RENDERED not in spaces else f"{RENDERED}/rendered"
            spaces[self._rendered] = gym.spaces.Box(0, 255, first_frame(env).shape, np.uint8)
        if wanted == "state":
            spaces = {key: space for key, space in spaces.items() if not is_image(space)}
        elif wanted == "image":
            spaces = {key: space for key, space in spaces.items() if isinstance(space, ArraySpace)}
        if not spaces or (wanted == "both" and all(map(is_image, spaces.values()))):
            raise UsageError(f"--observation {wanted or 'state'} needs a state, but there is none.")
        self._spaces = spaces
        self._whites = {
            key: ObservationSpec.from_gym(key, s).white for key, s in spaces.items() if is_image(s)
        }
        self.observation_space = gym.spaces.Dict(list(spaces.items()))
        self.metadata = {**env.metadata, PATHS: self._paths}

    def observation(self, observation: Any) -> dict[str, np.ndarray]:
        return {key: self._entry(observation, key) for key in self._spaces}

    def _entry(self, observation: Any, key: str) -> Any:
        value: Any = self.env.render() if key == self._rendered else observation
        space = self._spaces[key]
        try:
            value = at(value, self._paths.get(key, ()))
        except (LookupError, TypeError):
            raise self._mismatch(key, "is missing") from None
        if not isinstance(space, ArraySpace):  # Whoever would learn from it refuses it by name.
            return value
        try:
            values = np.asarray(value)
        except ValueError:
            raise self._mismatch(key, "has parts of unequal shapes") from None
        shape = space.shape or ()
        fits = values.shape == shape or squeezed(values.shape) == squeezed(shape)
        if not fits or values.dtype.kind not in "biuf":
            raise self._mismatch(key, f"has the shape {values.shape} and the type {values.dtype}")
        values = values.reshape(shape)
        return self._image(values, key) if key in self._whites else values

    def _image(self, values: np.ndarray, key: str) -> np.ndarray:
        dtype, white = np.dtype(self._spaces[key].dtype), self._whites[key]
        if values.dtype == np.uint8 and white == 255:
            return values
        low, high = values.min(), values.max()
        slack = _OVERSHOOT * white if dtype.kind == "f" else 0
        is_outside = np.isfinite([low, high]).all() and (low < -slack or high > white + slack)
        if is_outside or (dtype.kind != "f" and values.dtype.kind == "f"):
            raise self._mismatch(key, f"is {values.dtype} from {low:.4g} to {high:.4g}")
        return values.astype(dtype) if dtype.kind != "f" else values

    def _mismatch(self, key: str, finding: str) -> UsageError:
        space = self._spaces[key]
        kind = f" and is {space.dtype} from 0 to {self._whites[key]}" if key in self._whites else ""
        return UsageError(
            f"The observation {key} {finding}, but its space has the shape {space.shape}{kind}."
        )


class VectorActions(gym.ActionWrapper[Any, np.ndarray, Any]):
    """Takes the vectors that `Actions` describes, perhaps for narrower `bounds`."""

    def __init__(self, env: gym.Env[Any, Any], bounds: Bounds | None = None) -> None:
        super().__init__(env)
        self._actions = Actions.from_gym(space := env.action_space)
        self._batch_space = batch_space(space)
        self._start = int(space.start) if isinstance(space, gym.spaces.Discrete) else None
        if bounds:
            self._actions = actions = self._actions.within(bounds)
            sides = np.array([actions.low, actions.high], actions.dtype).reshape(2, *actions.shape)
            self.action_space = gym.spaces.Box(sides[0, ...], sides[1, ...], dtype=sides.dtype.type)

    def action(self, action: np.ndarray) -> Any:
        actions = self._actions
        if self._start is not None:  # The commonest case, in a tenth of the time.
            return self._start + int(np.argmax(action))
        batch = actions.in_units(np.asarray(action).reshape(1, -1))
        if actions.parts:
            return next(iterate(self._batch_space, batch))
        return batch.reshape(actions.shape)


def flat_key(path: KeyPath, space: gym.Space[Any], bare_key: str | None = None) -> str:
    """The key of one of `leaves`."""
    return "/".join(map(str, path)) or bare_key or (RENDERED if is_image(space) else "state")


def _method_of(env: gym.Env[Any, Any]) -> Callable[[], Any] | None:
    """Returns the outermost `action_masks`. An environment that merely uses another hides its."""
    for layer in layers(env):
        if hasattr(layer, _METHOD) or not is_wrapper(layer):
            return method if callable(method := getattr(layer, _METHOD, None)) else None
    return None


def _number(value: Any, what: str) -> float:
    if isinstance(value, float):
        return float(value)
    try:
        return float(np.asarray(value).item())
    except (TypeError, ValueError):
        shown = " ".join(repr(value).split())
        raise UsageError(f"The environment gave {shown:.60} as {what}, not one number.") from None
