"""Records what `mlagents` 1.1.0 makes of `cases.py`. It runs in that package's environment."""

import re
import tempfile
from pathlib import Path

import cases
import numpy as np
import torch
from mlagents.plugins.trainer_type import register_trainer_plugins
from mlagents.trainers import buffer, settings, trajectory
from mlagents.trainers.behavior_id_utils import BehaviorIdentifiers
from mlagents.trainers.torch_entities.action_log_probs import LogProbsTuple
from mlagents.trainers.torch_entities.components.reward_providers import gail_reward_provider
from mlagents_envs import base_env

TRAINERS, _ = register_trainer_plugins()
# From a pattern in the name of one of their layers to the name of ours.
LAYERS = {
    r"conv_layers\.0$": "image0_conv0",
    r"conv_layers\.2$": "image0_conv1",
    r"processors\.2\.dense\.0$": "image0_dense",
    r"x_self_encoder\.": "context",
    r"processors\.3\.": "entities0",
    r"observation_encoder\.rsa\.fc_q": "attention_query",
    r"observation_encoder\.rsa\.fc_k": "attention_key",
    r"observation_encoder\.rsa\.fc_v": "attention_value",
    r"observation_encoder\.rsa\.fc_out": "attention_out",
    r"self_attn\.fc_q": "group_query",
    r"self_attn\.fc_k": "group_key",
    r"self_attn\.fc_v": "group_value",
    r"self_attn\.fc_out": "group_out",
    r"\.obs_encoder\.": "member",
    r"\.obs_action_encoder\.": "acting_member",
    r"hypernet\.0$": "goal0",
    r"hypernet\.2$": "goal1",
    r"hypernet\.5$": "goal_matrix",
    r"(_body_endoder\.layers|linear_encoder\.seq_layers)\.0$": "h0",
    r"linear_encoder\.seq_layers\.2$": "h1",
    r"value_heads\.extrinsic": "extrinsic",
    r"value_heads\.curiosity": "curiosity",
    r"value_heads\.gail": "gail",
    r"value_heads\.rnd": "rnd",
    r"inverse_model_action_encoding": "inverse_hidden",
    r"discrete_action_prediction": "inverse",
    r"next_state_prediction\.0": "forward_hidden",
    r"next_state_prediction\.1": "forward",
    r"_estimator": "estimate",
}


def load(module, network, is_sac=False):
    """Gives `network` our weights. Returns, by our name, the parameters that make up each bias."""
    found, biases = dict(network.named_parameters()), {}

    def put(parameter, values):
        parameter.data = torch.tensor(np.ascontiguousarray(values)).reshape(parameter.shape)

    def dense(ours, layers, kernel="weight", bias="bias"):
        """Several layers of theirs may be side by side in one of ours."""
        kernels, parts = ([found.pop(f"{x}.{key}") for x in layers] for key in (kernel, bias))
        edges = np.cumsum([len(part) for part in parts])
        shape = [*kernels[0].shape[2:], kernels[0].shape[1], int(edges[-1])]
        values = cases.weight(f"{module}/{ours}/kernel", shape)
        if ours == "image0_dense":  # They flatten [C, H, W], and we [H, W, C].
            values = values.reshape(1, 2, 144, -1).transpose(2, 0, 1, 3).reshape(shape)
        values = values.transpose(3, 2, 0, 1) if shape[2:] else values.T
        offsets = cases.weight(f"{module}/{ours}/bias", shape[-1:])
        for parameters, whole in ((kernels, values), (parts, offsets)):
            for index, piece in enumerate(np.split(whole, edges[:-1])):
                put(parameters[index], piece)
        biases[f"{module}/{ours}/bias"] = parts

    def ending(pattern):
        return list(dict.fromkeys(k.rpartition(".")[0] for k in found if re.search(pattern, k)))

    for layer in ending(r"lstm\.weight_ih_l0"):
        dense("lstm", [layer], "weight_ih_l0", "bias_ih_l0")
        recurrent = cases.weight(f"{module}/lstm/recurrent_kernel", [3, 12])
        put(found.pop(f"{layer}.weight_hh_l0"), recurrent.T)
        put(found.pop(f"{layer}.bias_hh_l0"), np.zeros(12, "f"))
    if layers := ending(r"\.mu\.") + ending(r"\.log_sigma\."):
        dense("gaussian" if is_sac else "mean", layers)
    if layers := ending(r"\.branches\."):
        dense("logits", layers)
    for key in list(found):
        layer = key.rpartition(".")[0]
        ours = next((name for pattern, name in LAYERS.items() if re.search(pattern, layer)), None)
        if ours and f"{layer}.weight" in found:
            dense(ours, [layer])
        elif key in found and key.endswith((".bias", ".log_sigma")):
            name = f"{module}/{'goal_bias' if key.endswith('bias') else 'log_sigma'}/value"
            put(found[key], cases.weight(name, [found[key].numel()]))
            biases[name] = [found.pop(key)]
    assert not [key for key, parameter in found.items() if parameter.requires_grad], list(found)
    return biases


def spec_of(actions):
    kind = base_env.DimensionProperty
    properties = {
        1: (kind.NONE,),
        2: (kind.VARIABLE_SIZE, kind.NONE),
        3: (kind.NONE, kind.TRANSLATIONAL_EQUIVARIANCE, kind.TRANSLATIONAL_EQUIVARIANCE),
    }
    sensors = [
        base_env.ObservationSpec(
            x.shape, properties[x.ndim], base_env.ObservationType(int(i == cases.GOAL)), str(i)
        )
        for i, x in enumerate(seen("agent", 0))
    ]
    return base_env.BehaviorSpec(sensors, base_env.ActionSpec(*actions))


def seen(who, time):
    return [np.moveaxis(x, 2, 0) if x.ndim == 3 else x for x in cases.observations(who, time)]


def trajectories(case):
    (count, branches), ending = case["actions"], case["ending"]
    has_mates, start = case["settings"]["trainer_type"] == "poca", 0

    def action(who, time):
        draws, choices, *_ = cases.decision(who, time, case["actions"])
        return base_env.ActionTuple(draws, np.array(choices, int))

    for length in cases.LENGTHS:
        steps = []
        for time in range(start, start + length):
            _, _, log_probs, allowed, memory = cases.decision("agent", time, case["actions"])
            mates = cases.mates(time, ending) if has_mates else []
            is_last, (own, group) = time + 1 == sum(cases.LENGTHS), cases.rewards("agent", time)
            statuses = [
                trajectory.AgentStatus(
                    seen(who, time), cases.rewards(who, time)[0], action(who, time), done
                )
                for who, done in mates
            ]
            steps.append(
                trajectory.AgentExperience(
                    obs=seen("agent", time),
                    reward=own,
                    done=is_last,
                    action=action("agent", time),
                    action_probs=LogProbsTuple(log_probs[:count], log_probs[count:]),
                    action_mask=np.split(~allowed, np.cumsum(branches)[:-1]) if branches else None,
                    prev_action=np.zeros(len(branches)),
                    interrupted=is_last and ending == "time limit",
                    memory=memory if "memory" in case["settings"]["network_settings"] else None,
                    group_status=statuses,
                    group_reward=group,
                )
            )
        start += length
        following = [seen(who, start) for who, _ in mates]
        yield trajectory.Trajectory(steps, seen("agent", start), following, "agent", "A?team=0")


def record(case, folder):
    kind, spec = case["settings"]["trainer_type"], spec_of(case["actions"])
    given = settings.TrainerSettings.structure(case["settings"], settings.TrainerSettings)
    trainer = TRAINERS[kind]("A", 1, given, True, False, 0, folder)
    name = BehaviorIdentifiers.from_name_behavior_id("A?team=0")
    trainer.add_policy(name, trainer.create_policy(name, spec))
    optimizer, signals = trainer.optimizer, trainer.optimizer.reward_signals

    actor, biases = trainer.policy.actor, {}
    if optimizer.critic is actor:
        heads = torch.nn.ModuleDict({"heads": actor.value_heads})
        rest = {"body": actor.network_body, "action": actor.action_model}
        biases |= load("value", heads) | load("policy", torch.nn.ModuleDict(rest))
    else:
        biases |= load("value", optimizer.critic)
        policy = load("policy", actor, kind == "sac")
        biases |= {} if kind == "sac" else policy  # SAC's policy loss differs on purpose.
    if kind == "sac":
        load("value_target", optimizer.target_network)
        biases |= load("Q1", optimizer.q_network.q1_network)
        biases |= load("Q2", optimizer.q_network.q2_network)
    if "rnd" in signals:
        load("rnd", signals["rnd"]._training_network)
        load("rnd_target", signals["rnd"]._random_network)
    if "gail" in signals:
        load("gail", signals["gail"]._discriminator_network)
        load("curiosity", signals["curiosity"]._network)
        signals["curiosity"]._has_updated_once = True

    for each in trajectories(case):
        trainer._process_trajectory(each)
    rows, keys = trainer.update_buffer, buffer.RewardSignalUtil
    valid = np.array(rows[buffer.BufferKey.MASKS]) > 0
    if kind == "sac":
        for signal, provider in signals.items():
            rows[keys.rewards_key(signal)].set(provider.evaluate(rows) * provider.strength)
    results = {"rewards": np.stack([rows[keys.rewards_key(x)] for x in signals], 1)[valid]}
    if kind != "sac":
        results["returns"] = np.stack([rows[keys.returns_key(x)] for x in signals], 1)[valid]
        results["advantages"] = np.array(rows[buffer.BufferKey.ADVANTAGES])[valid]
    results |= optimizer.update(rows, len(valid) // trainer.policy.sequence_length)
    for key, parts in biases.items():
        results[key] = np.concatenate([part.grad.numpy().ravel() for part in parts])
    if "gail" in signals:  # The experts are the policy's own rows.
        results |= signals["gail"]._discriminator_network.compute_loss(rows, rows)[1]
        results |= signals["curiosity"].update(rows) | signals["rnd"].update(rows)
    return {key: np.array(values, "f") for key, values in results.items()}


if __name__ == "__main__":
    torch.randn_like = lambda like: torch.full_like(like, 0.5)
    gail_reward_provider.demo_to_buffer = lambda *_: (None, None)
    for title, each in cases.CASES.items():
        with tempfile.TemporaryDirectory() as scratch:
            np.savez_compressed(Path(__file__).with_name(f"{title}.npz"), **record(each, scratch))
