import base64
import io
import json
import pickle
import pickletools
import threading
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch as th
from stable_baselines3 import PPO

from sb3_reinforce import REINFORCE, AllActionsPolicyGradient, BaselineREINFORCE, ObservationNormalizer
from tests.helpers import ALL, IMAGE, ONLINE, TWO_FORCES, SubclassedPolicy, quick, wander, weights, whole_state
from tests.test_collection import Keeper

NORMALIZED = dict(features_extractor_class=ObservationNormalizer)
SAVED = Path(__file__).parent / "saved_models"


@pytest.mark.parametrize("algorithm", ALL)
@pytest.mark.parametrize("policy", ["MlpPolicy", "LinearPolicy", SubclassedPolicy])
def test_a_checkpoint_carries_on_exactly_as_the_model_would(algorithm, policy, tmp_path):
    model = quick(algorithm, policy, policy_kwargs=NORMALIZED).learn(60)
    model.save(tmp_path / "model")
    loaded = algorithm.load(tmp_path / "model", wander())
    np.testing.assert_equal(whole_state(loaded), whole_state(model))
    for twin in (model, loaded):
        twin.set_env(wander())
        twin.set_random_seed(7)
        twin.learn(60, reset_num_timesteps=False)
    np.testing.assert_equal(whole_state(loaded), whole_state(model))
    assert loaded.num_timesteps == model.num_timesteps


@pytest.mark.parametrize("algorithm", ALL)
def test_a_model_loads_into_more_envs_or_none(algorithm, tmp_path):
    quick(algorithm).learn(20).save(tmp_path / "model")
    assert algorithm.load(tmp_path / "model", wander(3)).learn(30).n_envs == 3
    with pytest.raises(ValueError, match="set_env"):
        algorithm.load(tmp_path / "model").learn(10)


def test_load_can_change_the_batch_rule_and_keeps_a_users_baseline(tmp_path):
    quick(BaselineREINFORCE, baseline=Keeper()).learn(1).save(tmp_path / "model")
    model = BaselineREINFORCE.load(tmp_path / "model", wander(), n_episodes=3).learn(1)
    assert model.baseline.calls == ["predict", "fit"] * 2
    assert len(model.baseline.batches[-1].episode_lengths) == 3


def assert_migrated(old, statistics, algorithm):
    for key, value in old.items():
        if key.startswith("inputs of "):
            scale = statistics.inputs[key.removeprefix("inputs of ")]
            np.testing.assert_allclose([scale.centre, scale.spread**2], [value[0], value[1] * value[3]])
        elif key == "return_by_timestep":
            np.testing.assert_array_equal(statistics.mean_by_timestep.means, value[0])
        elif key == "value_gradient_square":
            assert statistics.value_gradient_square.value == value[0] / value[1]
        elif key == ("target_square" if algorithm is AllActionsPolicyGradient else "advantage_square"):
            assert statistics.returns.square.value == value[0] / value[1]
        elif key == "reward_size" and algorithm in ONLINE:
            assert statistics.returns.unit == 3  # CartPole pays 1


@pytest.mark.parametrize("algorithm", ALL)
@pytest.mark.parametrize("version", [1, 2, 3])
def test_every_format_version_opens_whole(algorithm, version):
    path = SAVED / f"v{version}" / f"{algorithm.__name__}.zip"
    model = algorithm.load(path, "CartPole-v1", device="cpu")
    with zipfile.ZipFile(path) as archive:
        data = json.loads(archive.read("data"))
        stored = {name: th.load(io.BytesIO(archive.read(f"{name}.pth"))) for name in data["state_dicts"]}
    assert data["format_version"] == version
    assert model.auto_scale == (version > 1)
    for name, state in model.get_parameters().items():
        th.testing.assert_close(state.get("state", state), stored[name].get("state", stored[name]), rtol=0, atol=0)
    recorded = json.loads(path.with_suffix(".json").read_text())
    entry, statistics = data["running_statistics"], model.running_statistics
    old = pickle.loads(base64.b64decode(entry[":serialized:"])) if ":serialized:" in entry else entry
    if version == 3:
        np.testing.assert_equal(statistics.state_dict(), old)
    else:
        assert_migrated(old, statistics, algorithm)
        assert getattr(model, "average_reward", None) == data.get("average_reward")
    np.testing.assert_array_equal(
        model.predict(np.array(recorded["observations"]), deterministic=True)[0], recorded["actions"]
    )
    assert model.learn(50, reset_num_timesteps=False).num_timesteps >= data["num_timesteps"] + 50


@pytest.mark.parametrize("n_steps", [None, 64])
def test_a_version_1_model_keeps_its_batch_and_its_policy_when_scaling_is_turned_on(n_steps):
    def with_n_steps(members):
        return members | {"data": json.dumps(json.loads(members["data"]) | {"n_steps": n_steps})}

    file = io.BytesIO(rezipped((SAVED / "v1" / "REINFORCE.zip").read_bytes(), with_n_steps))
    model = REINFORCE.load(file, "CartPole-v1", learning_rate=0.0, auto_scale=True)
    assert (model.n_steps, model.max_kl) == (n_steps or 512, None)
    observations = th.tensor([[0.1, 0.2, -0.05, 0.3]])
    before = model.policy.get_distribution(observations).distribution.probs
    th.testing.assert_close(model.learn(1000).policy.get_distribution(observations).distribution.probs, before)
    model.n_steps = 7
    model.save(file := io.BytesIO())
    assert REINFORCE.load(file).n_steps == 7 and REINFORCE.load(file, custom_objects=dict(n_steps=9)).n_steps == 9


@pytest.mark.parametrize("algorithm", ALL)
@pytest.mark.parametrize("policy", ["LinearPolicy", "MlpPolicy"])
def test_a_zip_names_no_private_module(algorithm, policy):
    quick(algorithm, policy, policy_kwargs=NORMALIZED).learn(20).save(file := io.BytesIO())
    data = json.loads(zipfile.ZipFile(file).read("data"))
    pickles = [base64.b64decode(value[":serialized:"]) for value in data.values() if ":serialized:" in str(value)]
    names = {argument for one in pickles for _, argument, _ in pickletools.genops(one) if isinstance(argument, str)}
    assert {name for name in names if name.startswith("sb3_reinforce")} == {"sb3_reinforce"}


@pytest.mark.parametrize("failure", ["pickling", "disk"])
def test_a_failed_save_leaves_the_old_file(failure, tmp_path, monkeypatch):
    def full(_):
        raise OSError("No space left on device")

    model = quick(REINFORCE)
    model.save(tmp_path / "model")
    old = (tmp_path / "model.zip").read_bytes()
    if failure == "pickling":
        model.lock = threading.Lock()
    else:
        monkeypatch.setattr("os.fsync", full)
    with pytest.raises((TypeError, OSError)):
        model.learn(20).save(tmp_path / "model")
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [old]


def test_another_algorithms_zip_is_named(tmp_path):
    PPO("MlpPolicy", wander()).save(tmp_path / "ppo")
    quick(BaselineREINFORCE).save(tmp_path / "baseline")
    with pytest.raises(ValueError, match=r"such as PPO.*load_state_dict"):
        REINFORCE.load(tmp_path / "ppo")
    with pytest.raises(ValueError, match="saved by BaselineREINFORCE, not by REINFORCE"):
        REINFORCE.load(tmp_path / "baseline")


def rezipped(content, change):
    with zipfile.ZipFile(io.BytesIO(content)) as old, zipfile.ZipFile(file := io.BytesIO(), "w") as new:
        for name, member in change({name: old.read(name) for name in old.namelist()}).items():
            if member is not None:
                new.writestr(name, member)
    return file.getvalue()


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda content: b"", "damaged"),
        (lambda content: content[: len(content) // 2], "damaged"),
        (lambda content: content[:30_000] + bytes(50) + content[30_050:], "damaged"),
        (lambda content: rezipped(content, lambda zip: zip | {"policy.pth": None}), "damaged: it lacks policy"),
        (lambda content: rezipped(content, lambda zip: zip | {"data": None}), "damaged"),
        (lambda content: rezipped(content, lambda zip: zip | {"policy.pth": zip["policy.pth"][:99]}), "damaged"),
        (
            lambda content: rezipped(content, lambda z: z | {"data": z["data"].replace(b'version": 3', b'version": 99')}),
            "Upgrade",
        ),
    ],
)
def test_a_damaged_zip_is_named(damage, message, tmp_path):
    quick(REINFORCE).learn(20).save(path := tmp_path / "model.zip")
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(ValueError, match=message):
        REINFORCE.load(path)


def test_parameters_that_do_not_fit_change_nothing():
    model = quick(REINFORCE).learn(20)
    before = whole_state(model)
    with pytest.raises(RuntimeError, match="size mismatch"):
        model.set_parameters(quick(REINFORCE, env=wander(action_space=TWO_FORCES), seed=1).get_parameters())
    np.testing.assert_equal(whole_state(model), before)


@pytest.mark.parametrize(
    ("policy", "env", "policy_kwargs"),
    [
        ("CnnPolicy", dict(observation_space=IMAGE), {}),
        ("LinearPolicy", {}, dict(min_action_prob=0.1, state_features=np.abs)),
        ("StateDependentStdPolicy", dict(action_space=TWO_FORCES), NORMALIZED),
    ],
)
def test_a_policy_saved_alone_keeps_its_actor(policy, env, policy_kwargs, tmp_path):
    model = quick(BaselineREINFORCE, policy, wander(**env), policy_kwargs=policy_kwargs).learn(20)
    model.policy.save(tmp_path / "policy.pth")
    np.testing.assert_array_equal(type(model.policy).load(tmp_path / "policy.pth").parameters_to_vector(), weights(model))


def test_the_callers_policy_kwargs_are_left_alone():
    quick(REINFORCE, policy_kwargs=(given := dict(net_arch=[4])))
    assert given == dict(net_arch=[4])


@pytest.mark.parametrize("exact_match", [True, False])
@pytest.mark.parametrize("name", ["unknown", "policy", "policy.optimizer"])
def test_parameters_that_are_no_state_dict_are_a_value_error(name, exact_match):
    model = quick(REINFORCE)
    with pytest.raises(ValueError, match=name):
        model.set_parameters(model.get_parameters() | {name: "text"}, exact_match)


def test_a_subclass_whose_annotations_only_a_type_checker_can_read_is_loaded():
    class Annotated(REINFORCE):
        def __init__(self, *args, folder: NotImported | None = None, **kwargs):  # noqa: F821
            super().__init__(*args, **kwargs)
            self.folder = folder

    Annotated("MlpPolicy", wander()).save(file := io.BytesIO())
    assert Annotated.load(file, folder="here").folder == "here"


def test_a_function_whose_annotations_only_a_type_checker_can_read_is_saved():
    def schedule(left: NotImported) -> float:  # noqa: F821
        return left / 8

    quick(REINFORCE, learning_rate=schedule).save(file := io.BytesIO())
    assert REINFORCE.load(file).learning_rate(2) == 0.25
