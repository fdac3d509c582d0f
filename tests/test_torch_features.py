"""What torch lets a user do to a policy still works while it learns."""

import io

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from gymnasium.wrappers import TransformObservation
from stable_baselines3 import PPO
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from sb3_reinforce import REINFORCE, ActorCritic, BaselineREINFORCE, ObservationNormalizer
from tests.helpers import ALL, TWO_FORCES, MaskedWander, SubclassedPolicy, quick, randomise, wander, weights


class Attending(BaseFeaturesExtractor):
    def __init__(self, observation_space):
        super().__init__(observation_space, 8)
        self.embed, self.attend = nn.Linear(1, 8), nn.TransformerEncoderLayer(8, 2, 8, dropout=0.0, batch_first=True)

    def forward(self, observations):
        return self.attend(self.embed(observations[:, :, None])).mean(dim=1)


class Gated(BaseFeaturesExtractor):
    def __init__(self, observation_space):
        super().__init__(observation_space, 4)
        self.gru, self.cudnn_when_differentiated = nn.GRU(1, 4, batch_first=True), set()

    def forward(self, observations):
        if th.is_grad_enabled():
            self.cudnn_when_differentiated.add(th.backends.cudnn.enabled)
        return self.gru(observations[:, :, None])[1][0]


@pytest.mark.parametrize("extractor", [Attending, Gated])
def test_a_natural_step_through_attention_or_a_gru_has_the_kl_asked_for(extractor):
    settings = dict(natural_gradient=True, target_kl=1e-3, policy_kwargs=dict(features_extractor_class=extractor))
    model = quick(REINFORCE, **settings).learn(1)
    assert model.logger.name_to_value["train/approx_kl"] == pytest.approx(1e-3, rel=0.5)


@pytest.mark.parametrize("algorithm", [BaselineREINFORCE, ActorCritic])
def test_cudnn_is_off_just_while_a_gru_is_differentiated_whatever_the_precision(algorithm, monkeypatch):
    monkeypatch.setattr(th.backends.cudnn, "fp32_precision", "ieee")
    policy = quick(algorithm, policy_kwargs=dict(features_extractor_class=Gated)).learn(20).policy
    assert policy.pi_features_extractor.cudnn_when_differentiated == {False} and th.backends.cudnn.enabled
    assert policy.vf_features_extractor.cudnn_when_differentiated == {False}


class Dtypes(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        self.seen.add(getattr(result, "dtype", None))
        return result


@pytest.mark.parametrize("algorithm", [BaselineREINFORCE, ActorCritic])
@pytest.mark.parametrize("policy_kwargs", [{}, dict(features_extractor_class=ObservationNormalizer)])
def test_learning_makes_no_float64_tensor_as_mps_has_none(algorithm, policy_kwargs):
    env = wander(action_space=TWO_FORCES)
    model = quick(algorithm, SubclassedPolicy, env, policy_kwargs=policy_kwargs)
    with Dtypes() as dtypes:
        model.learn(10).learn(10)
    assert th.float32 in dtypes.seen and th.float64 not in dtypes.seen


@pytest.mark.filterwarnings("ignore:The receiving policy has one")
@pytest.mark.parametrize("receiver", [BaselineREINFORCE, PPO])
def test_weights_can_be_assigned(receiver):
    giver, taker = (
        one("MlpPolicy", wander(), policy_kwargs=dict(features_extractor_class=Attending)) for one in (REINFORCE, receiver)
    )
    randomise(giver.policy)
    taker.policy.load_state_dict(state := giver.policy.state_dict(), assign=True)
    assert {type(weight) for weight in taker.policy.parameters()} == {nn.Parameter}
    observations = th.rand(5, 3)
    th.testing.assert_close(*(one.policy.get_distribution(observations).distribution.probs for one in (giver, taker)))
    if receiver is not PPO:
        np.testing.assert_array_equal(weights(taker), weights(giver))
    th.save(state, file := io.BytesIO())
    assert th.load(io.BytesIO(file.getvalue()), weights_only=True).keys() == state.keys()


@pytest.mark.parametrize("algorithm", [BaselineREINFORCE, ActorCritic])
def test_assigned_weights_learn(algorithm):
    model = quick(algorithm, auto_scale=False).learn(20)
    model.policy.load_state_dict(quick(algorithm, seed=1).policy.state_dict(), assign=True)
    before = [weight.clone() for weight in model.policy.parameters()]
    assert not any(map(th.equal, before, model.learn(20).policy.parameters(), strict=False))


@pytest.mark.parametrize("algorithm", ALL)
def test_shared_memory_stays_shared_and_sees_the_updates(algorithm):
    model = quick(algorithm).learn(20)
    view = model.policy.share_memory().action_net.weight.detach()
    before = view.clone()
    assert all(weight.is_shared() for weight in model.learn(40).policy.parameters())
    assert th.equal(view, model.policy.action_net.weight) and not th.equal(view, before)


HOOKS = {
    "backward pre": lambda layer, hook: layer.register_full_backward_pre_hook(hook),
    "backward": lambda layer, hook: layer.register_full_backward_hook(hook),
    "post-accumulate": lambda layer, hook: layer.weight.register_post_accumulate_grad_hook(hook),
    "tensor": lambda layer, hook: layer.weight.register_hook(hook),
    "global": lambda layer, hook: nn.modules.module.register_module_forward_hook(
        lambda module, *_: hook() if module is layer and th.is_grad_enabled() else None
    ),
}


@pytest.mark.parametrize("algorithm", [BaselineREINFORCE, ActorCritic])
@pytest.mark.parametrize("layer", ["action_net", "value_net"])
@pytest.mark.parametrize("kind", HOOKS)
def test_hooks_fire_at_every_update(algorithm, layer, kind):
    model, calls = quick(algorithm).learn(1), []
    with HOOKS[kind](getattr(model.policy, layer), lambda *_: calls.append(model._n_updates)):
        model.learn(100)
    assert set(range(1, model._n_updates)) <= set(calls)


@pytest.mark.parametrize("algorithm", [BaselineREINFORCE, ActorCritic])
@pytest.mark.parametrize("policy", ["MlpPolicy", "MaskableMlpPolicy", "LinearPolicy", SubclassedPolicy])
@pytest.mark.parametrize(
    ("sizes", "dtype"), [(3, np.uint8), (3, np.uint64), ([3, 4], np.uint8), ([3, 4], np.int8), ([100] * 3, np.uint32)], ids=str
)
def test_a_discrete_spaces_dtype_changes_nothing(algorithm, dtype, policy, sizes):
    def learned(dtype):
        wide, space = ((spaces.Discrete if sizes == 3 else spaces.MultiDiscrete)(sizes, dtype=one) for one in (int, dtype))
        env = TransformObservation(MaskedWander(wide, space, n_legal=100), lambda seen: seen.astype(dtype), space)
        model = quick(algorithm, policy, env).learn(8)
        assert space.contains(np.asarray(model.predict(space.sample())[0], dtype))
        return weights(model)

    np.testing.assert_array_equal(learned(dtype), learned(np.int64))
