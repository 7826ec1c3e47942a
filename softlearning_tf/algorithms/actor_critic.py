"""What the SAC family shares: a policy, critics with target networks, and their optimisers."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Generic, TypeVar

import tensorflow as tf
from numpy.random import Generator

from dreamer_tf import seeds
from dreamer_tf.agents.features import Fields, Scaler, flat
from dreamer_tf.envs.actions import Actions
from dreamer_tf.envs.spec import ObservationSpec, Spec
from dreamer_tf.errors import UsageError, suggestion
from dreamer_tf.guard.update.learner import Tensors
from dreamer_tf.guard.update.own import OwnEncoder
from dreamer_tf.guard.update.step import Step
from dreamer_tf.guard.update.watched import Watched, present, weights_of
from dreamer_tf.numerics import runtime
from dreamer_tf.numerics.distributions import Normal, TanhNormal, squared_errors
from dreamer_tf.numerics.noise import Noise
from dreamer_tf.numerics.optimizer import Optimizer
from softlearning_tf.algorithms.config import AgentConfig, ConvnetConfig, NetworkConfig, is_bytes
from softlearning_tf.algorithms.networks import (
    MLP,
    ConvEncoder,
    Observations,
    StatelessPolicy,
    Temperature,
    as_float,
    flattened,
    shifted,
)
from softlearning_tf.algorithms.pool import NEXT_OBSERVATIONS, OBSERVATIONS, part_of

TAU = "tau"  # A batch with this key moves the targets by its value, and not by the setting.

_LARGEST_INPUT = 20.0  # After the scaler's logarithm, so 5e8 deviations from the mean.


class Blueprint:
    """The settings, spaces and random generators from which an agent's networks are built.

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
        layouts: The shape and the axis of the height of each image that is convolved.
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
        self.layouts = {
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
        """Returns the observations that no convnet reads."""
        return [as_float(observations[key]) for key in self.keys if key not in self._convolved]

    def _input(self, observations: Observations, key: str) -> tf.Tensor:
        """Returns one observation; an image as `[N, H, W, C]`, uint8 or floats in [-1, 1]."""
        values, image = observations[key], self._images.get(key)
        if image is None or (values.dtype == tf.uint8 and image.height_axis == 0):
            return values
        values = image.channels_last(values, tf)
        return values if values.dtype == tf.uint8 else 2 * (values / image.white - 0.5)


class Network:
    """`Features` followed by an MLP. Unless its name is `policy`, it is a critic."""

    def __init__(self, name: str, blueprint: Blueprint) -> None:
        is_policy, actions = name == "policy", blueprint.spec.actions.size
        config = blueprint.config.policy if is_policy else blueprint.config.critic
        self.features, self._config = Features(name, config, blueprint), blueprint.config
        inputs = self.features.size + (0 if is_policy else actions)
        sizes = [inputs, *config.hidden_layer_sizes, self._outputs(blueprint.spec.actions)]
        self.head = self._head(name, sizes, blueprint.rng, config)
        self.modules: list[Watched] = [*self.features.modules, self.head]

    def __call__(self, *inputs: Any, **options: Any) -> Any:
        raise NotImplementedError

    def as_policy(
        self, deterministic: bool, prepare: Callable[[Observations], Observations] = dict
    ) -> StatelessPolicy:
        """Returns a `Policy` that acts with this network, on what `prepare` returns."""

        def act(observation: Observations, noise: Noise) -> tf.Tensor:
            choices = self(prepare(observation))
            return choices.median() if deterministic else choices.sample_with_log_prob(noise)[0]

        return StatelessPolicy(self.features.keys, act)

    def _outputs(self, actions: Actions) -> int:
        """Returns the size of the output: by default a mean and a scale for each action."""
        return 2 * actions.size

    def _head(self, name: str, sizes: list[int], rng: Generator, config: NetworkConfig) -> Watched:
        return MLP(name, sizes, rng, config.activation, config.output_activation)


class GaussianPolicy(Network):
    def __call__(self, observations: Observations, repeat: int = 1) -> TanhNormal | Normal:
        """Returns the action distribution, with `repeat` neighbouring rows per observation."""
        loc, spread = tf.split(repeated(self.head(self.features(observations)), repeat), 2, axis=1)
        family = TanhNormal if self._config.policy.squash else Normal
        return family(loc, tf.nn.softplus(spread) + 1e-5)  # So that its log is finite.


class Critic(Network):
    def __call__(
        self, observations: Observations, actions: tf.Tensor, repeat: int = 1
    ) -> tf.Tensor:
        """Returns the values `[N]` of `actions`. `repeat` of them in a row share an observation."""
        features = repeated(self.features(observations), repeat)
        return tf.squeeze(self.head(tf.concat([features, actions], axis=1)), axis=1)

    def _outputs(self, actions: Actions) -> int:
        return 1


_Policy = TypeVar("_Policy", bound=Network)
_Critic = TypeVar("_Critic", bound=Network)


class ActorCritic(Generic[_Policy, _Critic]):
    """An algorithm's networks and optimisers, in the current precision. A subclass adds `learn`.

    The targets start as copies of the critics.

    Attributes:
        scaler: None if observations are not normalised, or all are images.
    """

    POLICY: type[_Policy]
    CRITIC: type[_Critic]
    UNIT_KERNELS = False

    def __init__(self, blueprint: Blueprint) -> None:
        config, spec = blueprint.config, blueprint.spec
        self.config: Any = config.algorithm
        self.action_size, self.cloning = spec.actions.size, config.cloning
        self._imitates = config.imitates
        names = [f"Q_{i}" for i in range(config.critics)]
        self.policy = self.POLICY("policy", blueprint)
        self.critics = [self.CRITIC(name, blueprint) for name in names]
        self.targets = [self.CRITIC(f"{name}_target", blueprint) for name in names]
        self.image_layouts = self.policy.features.layouts | self.critics[0].features.layouts
        self.vectors = {key: each for key, each in spec.observations.items() if not each.is_image}
        is_scaled = config.normalize_observations and self.vectors
        self.scaler = Scaler(self.vectors) if is_scaled else None
        critics = [module for Q in self.critics for module in Q.modules]
        targets = [module for target in self.targets for module in target.modules]
        self.modules = present(self.scaler, *self.policy.modules, *critics, *targets)
        self._copies = [
            pair
            for copy, source in zip(targets, critics, strict=True)
            for pair in _pairs(weights_of([copy]), weights_of([source]))
        ]
        self._target_pairs = [pair for pair in self._copies if pair[1].trainable]

        options: dict[str, Any] = {
            "float16": runtime.is_float16(),
            "unit_kernels": self.UNIT_KERNELS,
        }
        rates = [*[self.config.Q_lr] * len(names), self.config.policy_lr]
        self.optimizers = [
            Optimizer(network.head.name, weights_of(network.modules), rate, **options)
            for network, rate in zip((*self.critics, self.policy), rates, strict=True)
        ]
        *self.critic_optimizers, self.policy_optimizer = self.optimizers
        self.reset_targets()

    def update(self, step: Step, batch: Tensors) -> Tensors:
        """Stages one update on a batch `[N, ...]` of `Transitions`, and returns its metrics."""
        batch = self.prepared(batch, step.noise)
        if not self._imitates:
            return self.learn(step, batch)
        choices = self.choices(part_of(batch, OBSERVATIONS))
        actions, _ = choices.sample_with_log_prob(step.noise)
        error = step.mean(self.cloning_errors(choices, actions, batch["action"]))
        return {"cloning_loss": self.minimize(step, self.policy_optimizer, error)}

    def learn(self, step: Step, batch: Tensors) -> Tensors:
        """Stages the reinforcement learning losses, on a batch from `prepared`."""
        raise NotImplementedError

    def as_policy(self, deterministic: bool) -> StatelessPolicy:
        return self.policy.as_policy(deterministic, self.inputs)

    def choices(self, observations: Observations) -> Any:
        """Returns the policy's action distribution, in training mode."""
        return self.policy(observations)

    def minimize(
        self, step: Step, optimizer: Optimizer, loss: tf.Tensor, **others: tf.Tensor
    ) -> tf.Tensor:
        """Stages a step on `loss` plus `others`, and returns their sum."""
        terms = {f"{optimizer.name}_loss": loss} | others
        return step.minimize(optimizer, terms, self._rate(optimizer))

    def _rate(self, optimizer: Optimizer) -> tf.Tensor | None:
        """Returns the next step's learning rate, or None for the optimiser's own."""
        return None

    def add_temperature(self, first: float, usual_entropy: float) -> None:
        """Adds `temperature`. It is learnt, by the last optimiser, if there is a target entropy."""
        self.temperature, target = Temperature(first=first), self.config.target_entropy
        self.target_entropy = usual_entropy if target == "auto" else target
        self.modules.append(self.temperature)
        if target is not None:
            self.optimizers.append(self.temperature.new_optimizer("alpha", self.config.alpha_lr))

    def inputs(self, observations: Observations) -> Tensors:
        """Makes categories one-hot, and normalises vectors if there is a scaler."""
        names = [key for key, each in self.vectors.items() if self.scaler or each.counts]
        vectors = [flat(observations[key], self.vectors[key]) for key in names]
        if self.scaler:
            state = self.scaler(tf.concat(vectors, -1))
            state = tf.clip_by_value(state, -_LARGEST_INPUT, _LARGEST_INPUT)
            vectors = tf.split(state, [each.size for each in self.vectors.values()], axis=1)
        return {**observations, **dict(zip(names, vectors, strict=True))}

    def prepared(self, batch: Tensors, noise: Noise) -> Tensors:
        """Applies `inputs` to the batch's observations, and shifts its images at random."""
        batch, most = dict(batch), self.config.image_shift
        for prefix in (OBSERVATIONS, NEXT_OBSERVATIONS):
            batch |= {prefix + key: x for key, x in self.inputs(part_of(batch, prefix)).items()}
        for key, (shape, height_axis) in self.image_layouts.items() if most else ():
            for name in (OBSERVATIONS + key, NEXT_OBSERVATIONS + key):
                images = tf.reshape(batch[name], [-1, *shape])
                moved = shifted(images, height_axis + 1, most, noise)
                batch[name] = tf.reshape(moved, batch[name].shape)
        return batch

    def fit_critics(
        self, step: Step, batch: Tensors, target: tf.Tensor, reduce: Callable[..., tf.Tensor]
    ) -> Tensors:
        """Stages a step of each critic on `reduce` of half its squared errors. Returns metrics."""
        observations = part_of(batch, OBSERVATIONS)
        step.signs.observations(*self.policy.features.vectors(observations))
        values = [Q(observations, batch["action"]) for Q in self.critics]
        errors = [0.5 * tf.square(q - tf.stop_gradient(target)) for q in values]
        for optimizer, error in zip(self.critic_optimizers, errors, strict=True):
            self.minimize(step, optimizer, reduce(error))
        return {"Q_value": step.mean(tf.stack(values)), "Q_loss": step.mean(tf.stack(errors))}

    def cloning_term(
        self, step: Step, batch: Tensors, choices: Any, actions: tf.Tensor, values: tf.Tensor
    ) -> tuple[Tensors, Tensors]:
        """Returns the behaviour cloning term and its metric, or two empty dicts without cloning."""
        if not self.cloning:
            return {}, {}
        error = step.mean(self.cloning_errors(choices, actions, batch["action"]))
        term = self.cloning * step.magnitude(values) * error
        return {"cloning_loss": term}, {"cloning_loss": error}

    def cloning_errors(self, choices: Any, actions: tf.Tensor, recorded: tf.Tensor) -> tf.Tensor:
        """Returns the cloning loss `[N]` of `choices`, or of its samples `actions`."""
        return squared_errors(actions, recorded)

    def move_targets(self, step: Step, batch: Tensors) -> None:
        step.follow(self._target_pairs, batch.get(TAU, tf.constant(self.config.tau)))

    def reset_targets(self) -> None:
        for target, source in self._copies:
            target.assign(source)


def lowest(values: Sequence[tf.Tensor]) -> tf.Tensor:
    return tf.reduce_min(tf.stack(values), axis=0)


def _blank(spec: ObservationSpec) -> tf.Tensor:
    """Returns one row of zeros, in the shape and type that the networks take."""
    if is_bytes(spec):
        return tf.zeros([1, *spec.shape], tf.uint8)
    return tf.zeros([1, *spec.shape] if spec.is_image else [1, spec.size])


def _pairs(copies: Mapping[str, Any], sources: Mapping[str, Any]) -> list[tuple[Any, Any]]:
    """Pairs each weight of a target network with its source, which may have more weights."""
    by_place = {name.partition("/")[2]: weight for name, weight in sources.items()}
    return [(weight, by_place[name.partition("/")[2]]) for name, weight in copies.items()]


def repeated(rows: tf.Tensor, times: int) -> tf.Tensor:
    """Repeats each of the `rows` `[N, size]` `times` times in a row."""
    if times == 1:
        return rows
    return tf.reshape(tf.tile(rows, [1, times]), [-1, rows.shape[1]])
