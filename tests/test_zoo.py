"""RL Zoo's commands, run as a user would run them."""

import sys
from pathlib import Path

import pytest

import sb3_reinforce
from sb3_reinforce.zoo.__main__ import main

pytestmark = pytest.mark.full_setup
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
        # MuJoCo and Box2D are not development requirements, so each entry is tried on a classic task of its kind.
        stand_in = "Pendulum-v1" if env.endswith("-v5") or env.startswith(("Pendulum", "MountainCarCont")) else "CartPole-v1"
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
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.replace("0.001", "1e-3").replace("100", "1e2").encode(),
    ],
    ids=["clean", "windows", "exponents"],
)
def test_a_hyperparameter_file_as_users_save_it(zoo, content):
    Path("mine.yml").write_bytes(content)
    zoo("train --algo baseline_reinforce --env CartPole-v1 --seed 0 -conf mine.yml")
    model = saved(sb3_reinforce.BaselineREINFORCE)
    assert (model.lr_schedule(1), model.critic_learning_rate(0.5), model._total_timesteps) == (0.001, 0.01, 100)


@pytest.mark.parametrize("content", [CLEAN.encode("utf-16"), CLEAN.replace("  ", "\t").encode()], ids=["utf-16", "tabs"])
def test_an_unreadable_hyperparameter_file_is_named(zoo, content):
    Path("mine.yml").write_bytes(content)
    with pytest.raises(ValueError, match=r"mine\.yml is not valid YAML in UTF-8"):
        zoo("train --algo baseline_reinforce --env CartPole-v1 -conf mine.yml")


@pytest.mark.parametrize(
    ("content", "message"), [("", "holds no settings"), (CLEAN.replace(" MlpPolicy", ""), "names no policy")]
)
def test_an_incomplete_hyperparameter_file_is_named(zoo, content, message):
    Path("mine.yml").write_text(content)
    with pytest.raises(ValueError, match=message):
        zoo("train --algo baseline_reinforce --env CartPole-v1 -conf mine.yml")
