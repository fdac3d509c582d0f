"""RL Zoo's commands, run as a user would run them."""

import json
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest

import sb3_reinforce
from sb3_reinforce.zoo.__main__ import main

ALGOS = ["reinforce", "baseline_reinforce", "actor_critic"]
HYPERPARAMS = Path(sb3_reinforce.__file__).parent / "zoo" / "hyperparams"


@pytest.fixture
def zoo(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run(command):
        monkeypatch.setattr(sys, "argv", ["zoo", *command.split()])
        main()
        return capsys.readouterr().out

    return run


def saved(algorithm, env="CartPole-v1", run=1):
    return algorithm.load(next(Path("logs").glob(f"*/{env}_{run}/{env}.zip")))


@pytest.mark.parametrize("algo", ALGOS)
@pytest.mark.parametrize("env", ["CartPole-v1", "ShortCorridor-v0"])
def test_train_continue_and_enjoy(zoo, algo, env):
    assert "mean_reward" in zoo(f"train --algo {algo} --env {env} -n 600 --eval-freq 400 --seed 0")
    assert f"{env}_2" in zoo(f"train --algo {algo} --env {env} -n 100 --seed 0 -i logs/{algo}/{env}_1/{env}.zip")
    output = zoo(f"enjoy --algo {algo} --env {env} -n 600 --no-render")
    assert "Mean reward" in output  # which a greedy policy, stuck in the corridor, would never print


@pytest.mark.parametrize(
    ("algo", "options"),
    [*[(algo, "") for algo in ALGOS], ("baseline_reinforce", "-params natural_gradient:True n_episodes:2")],
)
def test_optuna_searches_and_its_trials_can_be_trained(zoo, algo, options):
    common = f"train --algo {algo} --env CartPole-v1 -n 300 --seed 0 --storage study.log --study-name s"
    assert "Best trial" in zoo(f"{common} -optimize --n-trials 2 --n-evaluations 1 --no-optim-plots {options}")
    assert "Loading from Optuna study" in zoo(f"{common} --trial-id 1 {options}")


@pytest.mark.parametrize("name", [*ALGOS, "baseline_reinforce_natural"])
def test_every_packaged_setting_builds_and_learns(zoo, name):
    yaml, algo = pytest.importorskip("yaml"), name.removesuffix("_natural")
    for env, settings in yaml.safe_load((HYPERPARAMS / f"{name}.yml").read_text()).items():
        if env == "atari":
            continue
        # MuJoCo and Box2D are not development requirements, so each entry is tried on a classic task of its kind.
        stand_in = "Pendulum-v1" if env.endswith("-v5") or env.startswith(("Pendulum", "MountainCarCont")) else "CartPole-v1"
        if env.endswith("-v5"):
            settings.pop("env_kwargs", None)
        Path("one.yml").write_text(yaml.safe_dump({"default": settings}))
        assert "Saving to" in zoo(f"train --algo {algo} --env {stand_in} -n 10 --seed 0 --eval-freq -1 -conf one.yml")


def test_natural_names_the_packaged_natural_settings(zoo):
    zoo("train --algo baseline_reinforce --env Pendulum-v1 -n 10 --seed 0 -conf natural")
    assert saved(sb3_reinforce.BaselineREINFORCE, "Pendulum-v1").natural_gradient
    assert "Mean reward" in zoo("enjoy --algo baseline_reinforce --env Pendulum-v1 -n 200 --no-render")


CLEAN = "CartPole-v1:\n  policy: MlpPolicy\n  n_timesteps: 100\n  learning_rate: 0.001\n  critic_learning_rate: lin_0.02\n"


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode(),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.replace("0.001", "1e-3").replace("100", "1e2").encode(),
        CLEAN.replace("0.001", '"0.001"').encode() + b'  n_envs: "2"\n  frame_stack: "2"\n  normalize: "False"\n',
    ],
    ids=["clean", "utf-16", "windows", "exponents", "quoted"],
)
@pytest.mark.parametrize("name", ["mine.yml", "MINE.YML"])
def test_a_hyperparameter_file_as_users_save_it(zoo, name, content):
    Path(name).write_bytes(content)
    zoo(f"train --algo baseline_reinforce --env CartPole-v1 --seed 0 -conf {name}")
    model = saved(sb3_reinforce.BaselineREINFORCE)
    assert (model.lr_schedule(1), model.critic_learning_rate(0.5), model._total_timesteps) == (0.001, 0.01, 100)
    assert (model.n_envs, *model.observation_space.shape) == ((2, 8) if b"n_envs" in content else (1, 4))
    assert "Loading running average" not in zoo("enjoy --algo baseline_reinforce --env CartPole-v1 -n 5 --no-render")


@pytest.mark.parametrize(
    "content", [f"# \xe9\n{CLEAN}".encode("cp1252"), CLEAN.replace("  ", "\t").encode()], ids=["cp1252", "tabs"]
)
def test_an_unreadable_hyperparameter_file_is_named(zoo, content):
    Path("mine.yml").write_bytes(content)
    with pytest.raises(ValueError, match=r"mine\.yml is not valid YAML in UTF-8"):
        zoo("train --algo baseline_reinforce --env CartPole-v1 -conf mine.yml")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "holds no settings"),
        (CLEAN.replace(" MlpPolicy", ""), "names no policy"),
        (CLEAN + "  n_envs: two", "n_envs must be a whole number"),
        (CLEAN.replace("  n_timesteps: 100\n", ""), "n_timesteps must be"),
    ],
)
def test_an_incomplete_hyperparameter_file_is_named(zoo, content, message):
    Path("mine.yml").write_text(content)
    with pytest.raises(ValueError, match=message):
        zoo("train --algo baseline_reinforce --env CartPole-v1 -conf mine.yml")


@pytest.mark.parametrize(
    ("name", "env", "message"),
    [("mine.txt", "CartPole-v1", "Rename mine.txt"), ("mine.yml", "ALE/Pong-v5", "entry named atari")],
)
def test_a_file_that_rl_zoo_cannot_use_is_named(zoo, name, env, message):
    Path(name).write_text(CLEAN)
    with pytest.raises(ValueError, match=message):
        zoo(f"train --algo baseline_reinforce --env {env} -conf {name}")


@pytest.mark.parametrize("algo", [*ALGOS, "baseline_reinforce -conf natural"])
def test_atari_is_learned_from_stacked_frames(zoo, algo):
    short = "--env-kwargs max_episode_steps:120 frameskip:1" + " -params n_episodes:1" * (algo != "actor_critic")
    zoo(f"train --algo {algo} --env ALE/Pong-v5 -n 5 --eval-freq -1 --seed 0 {short}")
    with zipfile.ZipFile(next(Path("logs").glob("*/*/ALE-Pong-v5.zip"))) as archive:
        assert json.loads(archive.read("data"))["observation_space"]["_shape"] == [4, 84, 84]


@pytest.mark.parametrize(
    ("algo", "env", "length"),
    [
        ("reinforce", "ShortCorridorContinuing-v0", 1000),
        ("actor_critic", "ShortCorridorContinuing-v0", 1000),
        ("reinforce -conf mine.yml", "MountainCar-v0", 30),
        ("reinforce -conf mine.yml --eval-env-kwargs max_episode_steps:20", "MountainCar-v0", 20),
    ],
)
def test_evaluation_has_the_time_limit_of_training(zoo, algo, env, length):
    Path("mine.yml").write_text("default: {policy: MlpPolicy, env_kwargs: {max_episode_steps: 30}}")
    zoo(f"train --algo {algo} --env {env} -n 500 --eval-freq 500 --eval-episodes 1 --seed 0")
    assert set(np.load(next(Path("logs").glob("*/*/evaluations.npz")))["ep_lengths"].flat) == {length}


def test_a_video_is_recorded_in_the_env_of_training(zoo):
    Path("mine.yml").write_text("default: {policy: MlpPolicy, env_kwargs: {observe_state: true}}")  # another space
    zoo("train --algo reinforce --env ShortCorridor-v0 -n 10 --eval-freq -1 --seed 0 -conf mine.yml")
    zoo("record_video --algo reinforce --env ShortCorridor-v0 -n 5")
    assert next(Path("logs").glob("reinforce/*/videos/*.mp4")).stat().st_size
