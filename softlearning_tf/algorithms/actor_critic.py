"""The networks that the SAC family shares: a Gaussian policy, critics, and their slow copies."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Generic, Protocol, TypeVar

import tensorflow as tf

from dreamer_tf import seeds
from dreamer_tf.agents.features import Fields, flat
from dreamer_tf.agents.scaler import Scaler
from dreamer_tf.envs.spec import ObservationSpec, Spec
from dreamer_tf.errors import UsageError, suggestion
from dreamer_tf.guard.update.learner import Tensors
from dreamer_tf.guard.update.own import OwnEncoder
from dreamer_tf.guard.update.step import Step
from dreamer_tf.guard.update.watched import Watched, present, weights_of
from dreamer_tf.numerics import cloning, runtime
from dreamer_tf.numerics.distributions import Normal, TanhNormal
from dreamer_tf.numerics.noise import Noise
from dreamer_tf.numerics.optimizer import Optimizer
from dreamer_tf.replay.episode_files import key_of
from softlearning_tf.algorithms.config import AgentConfig, ConvnetConfig, NetworkConfig, is_bytes
from softlearning_tf.algorithms.networks import (
    MLP,
    ConvEncoder,
    Observations,
    as_float,
    flattened,
    shifted,
)
from softlearning_tf.algorithms.pool import NEXT_OBSERVATIONS, OBSERVATIONS, part_of

TAU = "tau"  # A batch with this key moves the targets by its value, and not by the setting.

_LARGEST_INPUT = 20.0  # After the scaler's logarithm, so 5e8 deviations from the mean.


class Blueprint:
    """What one agent's networks are built from, with the generators of their first weights.

    Attributes:
        spec: The observations by their names in batches. uint8 `[H, W, C]` come as they are, and
            all others as float32, flat or not.
    """

    def __init__(self, config: AgentConfig, spec: Spec) -> None:
        self.config, self.spec = config, spec
        self.rng = seeds.generator(config.seed, "weights")
        self.extractor_rng = seeds.generator(config.seed, "own encoder")


class Features:
    """Joins observations into `[N, size]`, in the order of their keys.

    An image gets a convnet, unless `preprocessors` gives it another or none.

    Attributes:
        image_layouts: The shape and the axis of the height of each image that is convolved.
    """

    def __init__(self, owner: str, config: NetworkConfig, blueprint: Blueprint) -> None:
        spec, given = blueprint.spec, blueprint.spec.observations
        self.keys = tuple(sorted(config.observation_keys or given))
        named, filters = config.preprocessors or {}, (blueprint.config.image_depth,) * 3
        usual = ConvnetConfig(conv_filters=filters, normalization_type="layer")  # The original's.
        convnets = {key: usual for key in spec.images if key not in named}
        convnets |= {key: part.config for key, part in named.items() if part}
        self._images = {key: image for key, image in spec.images.items() if key in convnets}
        for key in (*self.keys, *convnets):
            if key not in given:
                raise UsageError(
                    f"{owner} asks for the observation {key}, but there are only "
                    f"{', '.join(sorted(given))}.{suggestion(key, given)}"
                )
            if key in convnets and key not in self._images and not is_bytes(given[key]):
                raise UsageError(f"The convnet of {owner} needs an image, which {key} is not.")
        self._convolved, self._own = [key for key in self.keys if key in convnets], None
        if source := blueprint.config.feature_extractor:
            shapes, rng = Fields(spec).shapes, blueprint.extractor_rng
            self._own = OwnEncoder(f"{owner}_encoder", "feature_extractor", source, shapes, rng)
        self.encoders = {
            key: ConvEncoder(f"{owner}_encoder{number or ''}", convnets[key], blueprint.rng)
            for number, key in enumerate(() if self._own else self._convolved)
        }
        self.modules: list[Watched] = [self._own.module] if self._own else [*self.encoders.values()]
        self.image_layouts = {
            key: (given[key].shape, given[key].height_axis)
            for key in (*self._convolved, *self._images)
        }
        self.size = self({key: _blank(given[key]) for key in self.keys}).shape[1]

    def __call__(self, observations: Observations) -> tf.Tensor:
        if self._own:
            images = [tf.cast(observations[key], tf.float32) / 255 for key in self._convolved]
            kinds = {"image": images, "state": list(map(flattened, self.vectors(observations)))}
            return self._own({kind: tf.concat(some, -1) for kind, some in kinds.items() if some})
        parts = (
            self.encoders.get(key, as_float)(self._input(observations, key)) for key in self.keys
        )
        return tf.concat([flattened(part) for part in parts], axis=1)

    def vectors(self, observations: Observations) -> list[tf.Tensor]:
        """The observations that no convnet reads."""
        return [as_float(observations[key]) for key in self.keys if key not in self._convolved]

    def _input(self, observations: Observations, key: str) -> tf.Tensor:
        """Returns one observation; an image as `[N, H, W, C]`, uint8 or floats in [-1, 1]."""
        values, image = observations[key], self._images.get(key)
        if image is None or (values.dtype == tf.uint8 and image.height_axis == 0):
            return values
        values = image.channels_last(values, tf)
        return values if values.dtype == tf.uint8 else 2 * (values / image.white - 0.5)


class Actor(Protocol):
    features: Features
    modules: list[Watched]

    def __call__(self, observations: Observations, /) -> TanhNormal | Normal: ...


class QFunction(Protocol):
    features: Features
    modules: list[Watched]

    def __call__(self, observations: Observations, actions: tf.Tensor, /) -> tf.Tensor: ...


_Actor = TypeVar("_Actor", bound=Actor)
_Critic = TypeVar("_Critic", bound=QFunction)


class _Network:
    """Features, then an MLP that takes so many further `inputs`."""

    def __init__(
        self, name: str, config: NetworkConfig, blueprint: Blueprint, inputs: int, outputs: int
    ) -> None:
        self.features = Features(name, config, blueprint)
        sizes = [self.features.size + inputs, *config.hidden_layer_sizes, outputs]
        self.head = MLP(name, sizes, blueprint.rng, config.activation, config.output_activation)
        self.modules: list[Watched] = [*self.features.modules, self.head]


class GaussianPolicy(_Network):
    def __init__(self, blueprint: Blueprint) -> None:
        config = blueprint.config.policy
        super().__init__("policy", config, blueprint, 0, 2 * blueprint.spec.actions.size)
        self._family = TanhNormal if config.squash else Normal

    def __call__(self, observations: Observations, repeat: int = 1) -> TanhNormal | Normal:
        """The action distribution, with `repeat` neighbouring rows for each observation."""
        loc, spread = tf.split(_repeated(self.head(self.features(observations)), repeat), 2, axis=1)
        return self._family(loc, tf.nn.softplus(spread) + 1e-5)  # So that its log is finite.


class Critic(_Network):
    def __init__(self, name: str, blueprint: Blueprint) -> None:
        super().__init__(name, blueprint.config.critic, blueprint, blueprint.spec.actions.size, 1)

    def __call__(
        self, observations: Observations, actions: tf.Tensor, repeat: int = 1
    ) -> tf.Tensor:
        """Values `[N]` of actions `[N, A]`, of which `repeat` in a row share an observation."""
        features = _repeated(self.features(observations), repeat)
        return tf.squeeze(self.head(tf.concat([features, actions], axis=1)), axis=1)


class ActorCritic(Generic[_Actor, _Critic]):
    """An agent's networks and their optimisers, in the current Keras precision.

    The targets start as copies of the critics.

    Attributes:
        scaler: None if observations are not normalised, or all are images.
    """

    def __init__(
        self,
        blueprint: Blueprint,
        actor: Callable[[Blueprint], _Actor],
        critic: Callable[[str, Blueprint], _Critic],
        unit_kernels: bool = False,
    ) -> None:
        config, spec = blueprint.config, blueprint.spec
        names = [f"Q_{i}" for i in range(config.critics)]
        self.policy = actor(blueprint)
        self.critics = [critic(name, blueprint) for name in names]
        self.targets = [critic(f"{name}_target", blueprint) for name in names]
        self.vectors = {key: each for key, each in spec.observations.items() if not each.is_image}
        is_scaled = config.normalize_observations and self.vectors
        self.scaler = (
            Scaler(Fields(Spec({key_of(k): v for k, v in self.vectors.items()}, spec.actions)))
            if is_scaled
            else None
        )
        critics = [module for Q in self.critics for module in Q.modules]
        targets = [module for target in self.targets for module in target.modules]
        self.modules = present(self.scaler, *self.policy.modules, *critics, *targets)
        self._copies = [
            pair
            for copy, source in zip(targets, critics, strict=True)
            for pair in _pairs(weights_of([copy]), weights_of([source]))
        ]
        self._target_pairs = [pair for pair in self._copies if pair[1].trainable]

        self._config, self._cloning = config.algorithm, config.cloning
        options: dict[str, Any] = {"float16": runtime.is_float16(), "unit_kernels": unit_kernels}
        self.critic_optimizers = [
            Optimizer(name, weights_of(Q.modules), self._config.Q_lr, **options)
            for name, Q in zip(names, self.critics, strict=True)
        ]
        self.policy_optimizer = Optimizer(
            "policy", weights_of(self.policy.modules), self._config.policy_lr, **options
        )
        self.optimizers = [*self.critic_optimizers, self.policy_optimizer]
        self.reset_targets()

    def inputs(self, observations: Observations) -> Tensors:
        """What the networks read: categories are one-hot, and the scaler has normalised vectors."""
        vectors = self.vectors
        if not self.scaler:
            hot = {
                key: flat(observations[key], each) for key, each in vectors.items() if each.counts
            }
            return {**observations, **hot}
        state = tf.concat([flat(observations[key], each) for key, each in vectors.items()], -1)
        state = tf.clip_by_value(self.scaler(state), -_LARGEST_INPUT, _LARGEST_INPUT)
        parts = tf.split(state, [each.size for each in vectors.values()], axis=1)
        return {**observations, **dict(zip(vectors, parts, strict=True))}

    def prepared(self, batch: Tensors, noise: Noise) -> Tensors:
        """The batch with `inputs` for its observations, and convolved images shifted at random."""
        batch, most = dict(batch), self._config.image_shift
        for prefix in (OBSERVATIONS, NEXT_OBSERVATIONS):
            batch |= {prefix + key: x for key, x in self.inputs(part_of(batch, prefix)).items()}
        layouts = self.policy.features.image_layouts | self.critics[0].features.image_layouts
        for key, (shape, height_axis) in layouts.items() if most else ():
            for name in (OBSERVATIONS + key, NEXT_OBSERVATIONS + key):
                images = tf.reshape(batch[name], [-1, *shape])
                moved = shifted(images, height_axis + 1, most, noise)
                batch[name] = tf.reshape(moved, batch[name].shape)
        return batch

    def fit_critics(
        self,
        step: Step,
        batch: Tensors,
        target: tf.Tensor,
        reduce: Callable[[tf.Tensor], tf.Tensor],
    ) -> Tensors:
        """Stages a step of each critic on `reduce` of half its squared errors. Returns metrics."""
        observations = part_of(batch, OBSERVATIONS)
        step.signs.observations(*self.policy.features.vectors(observations))
        values = [Q(observations, batch["action"]) for Q in self.critics]
        errors = [0.5 * tf.square(q - tf.stop_gradient(target)) for q in values]
        for optimizer, error in zip(self.critic_optimizers, errors, strict=True):
            step.minimize(optimizer, {f"{optimizer.name}_loss": reduce(error)})
        return {"Q_value": step.mean(tf.stack(values)), "Q_loss": step.mean(tf.stack(errors))}

    def cloning_term(
        self, step: Step, batch: Tensors, actions: tf.Tensor, values: tf.Tensor
    ) -> tuple[Tensors, Tensors]:
        """The policy's further loss terms and their metrics: none unless it is to clone."""
        if not self._cloning:
            return {}, {}
        error = step.mean(cloning.squared_errors(actions, batch["action"]))
        term = self._cloning * step.magnitude(values) * error
        return {"cloning_loss": term}, {"cloning_loss": error}

    def move_targets(self, step: Step, batch: Tensors) -> None:
        step.follow(self._target_pairs, batch.get(TAU, tf.constant(self._config.tau)))

    def reset_targets(self) -> None:
        for target, source in self._copies:
            target.assign(source)


class Acting:
    """An `Actor` as the guard's `Policy`, which reads observations through `prepare`."""

    def __init__(
        self,
        policy: Actor,
        deterministic: bool,
        prepare: Callable[[Observations], Observations] = dict,
    ) -> None:
        self.inputs = policy.features.keys
        self._policy, self._deterministic, self._prepare = policy, deterministic, prepare

    def initial_state(self, batch_size: int) -> tf.Tensor:
        return tf.zeros([batch_size, 0])

    def __call__(
        self, observation: Observations, state: tf.Tensor, noise: Noise
    ) -> tuple[tf.Tensor, tf.Tensor]:
        choices = self._policy(self._prepare(observation))
        if self._deterministic:
            return choices.median(), state
        return choices.sample_with_log_prob(noise)[0], state


def lowest(values: Sequence[tf.Tensor]) -> tf.Tensor:
    return tf.reduce_min(tf.stack(values), axis=0)


def _blank(spec: ObservationSpec) -> tf.Tensor:
    """One row of zeros, as the networks get that observation."""
    if is_bytes(spec):
        return tf.zeros([1, *spec.shape], tf.uint8)
    return tf.zeros([1, *spec.shape] if spec.is_image else [1, spec.size])


def _pairs(copies: Mapping[str, Any], sources: Mapping[str, Any]) -> list[tuple[Any, Any]]:
    """Pairs each weight of a module's copy with its source, which may have statistics besides."""
    by_place = {name.partition("/")[2]: weight for name, weight in sources.items()}
    return [(weight, by_place[name.partition("/")[2]]) for name, weight in copies.items()]


def _repeated(rows: tf.Tensor, times: int) -> tf.Tensor:
    if times == 1:
        return rows
    return tf.reshape(tf.tile(rows, [1, times]), [-1, rows.shape[1]])
