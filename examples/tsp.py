"""The travelling salesman: an attention policy learns to tour 20 random cities, with masks and a shared-start baseline."""

import argparse
from pathlib import Path

import numpy as np
import torch as th
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space
from matplotlib.figure import Figure
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import nn

from sb3_reinforce import BaselineREINFORCE, CachedEncoder

N_CITIES = 20
#: An update is on this many instances, each toured this many times.
N_INSTANCES, GROUP_SIZE = 128, 4
WIDTH, N_LAYERS, N_HEADS = 64, 3, 4
LEARNING_RATE = 1e-3
STEPS = 45_000_000


class Tours(VectorEnv):
    """Many instances at once. A tour starts at city 0, each step pays minus its length, and the last one also goes home."""

    metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}  # noqa: RUF012
    single_observation_space = spaces.Dict(
        cities=spaces.Box(0, 1, (N_CITIES, 2)), here=spaces.MultiBinary(N_CITIES), unvisited=spaces.MultiBinary(N_CITIES)
    )
    single_action_space = spaces.Discrete(N_CITIES)

    def __init__(self, num_envs):
        self.num_envs, self.rows = num_envs, np.arange(num_envs)
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cities = self.np_random.random((self.num_envs, N_CITIES, 2), np.float32)
        self.unvisited = np.ones((self.num_envs, N_CITIES), np.int8)
        return self._go_to(np.zeros(self.num_envs, int)), {}

    def _go_to(self, cities):
        self.position = self.cities[self.rows, cities]
        self.unvisited[self.rows, cities] = 0
        return dict(cities=self.cities, here=np.eye(N_CITIES, dtype=np.int8)[cities], unvisited=self.unvisited.copy())

    def action_masks(self):
        return self.unvisited.astype(bool)

    def step(self, actions):
        before, observations = self.position, self._go_to(actions)
        lengths = np.linalg.norm(self.position - before, axis=1)
        if done := not self.unvisited.any():
            lengths += np.linalg.norm(self.position - self.cities[:, 0], axis=1)
            observations, _ = self.reset()
        return observations, -lengths, np.full(self.num_envs, done), np.zeros(self.num_envs, bool), {}


class Encoder(nn.Module):
    """All that depends on the cities alone: how much each draws the tour when it is at another, or has yet to go there."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Linear(2, WIDTH)
        self.home = nn.Parameter(th.randn(WIDTH))
        layer = dict(d_model=WIDTH, nhead=N_HEADS, dim_feedforward=2 * WIDTH, dropout=0.0, batch_first=True)
        self.layers = nn.Sequential(*(nn.TransformerEncoderLayer(**layer) for _ in range(N_LAYERS)))
        self.project = nn.Linear(WIDTH, 3 * WIDTH)

    def forward(self, cities):
        is_home = th.eye(N_CITIES, 1, device=cities.device)
        nodes = self.layers(self.embed(4 * cities - 2) + is_home * self.home)
        keys, from_here, from_unvisited = self.project(nodes).chunk(3, dim=2)
        return th.cat([from_here, from_unvisited], dim=1) @ keys.transpose(1, 2) / WIDTH**0.5


class Pointer(BaseFeaturesExtractor):
    """A logit for each city: its attention score, for a query made of the current city and the mean unvisited one."""

    def __init__(self, observation_space):
        super().__init__(observation_space, N_CITIES)
        self.encoder = CachedEncoder(Encoder())

    def forward(self, observations):
        return logits(self.encoder(observations["cities"]), observations["here"], observations["unvisited"])


def logits(scores, here, unvisited):
    shares = th.cat([here, unvisited / unvisited.sum(dim=1, keepdim=True).clamp(min=1)], dim=1)
    return 10 * th.tanh((shares[:, :, None] * scores).sum(dim=1) / 3)


def make_model(seed):
    model = BaselineREINFORCE(
        "MaskableMultiInputPolicy",
        Tours(N_INSTANCES),
        learning_rate=lambda progress_left: LEARNING_RATE * min(1, 2 * progress_left),
        baseline="leave_one_out",
        group_size=GROUP_SIZE,
        gamma=1.0,
        reward_to_go=False,
        auto_scale=False,
        max_kl=None,
        policy_kwargs=dict(features_extractor_class=Pointer, net_arch=[], ortho_init=False, share_features_extractor=True),
        seed=seed,
    )
    # The features are the logits already, so the last layer is fixed to pass them on.
    model.policy.action_net.requires_grad_(False).load_state_dict(dict(weight=th.eye(N_CITIES), bias=th.zeros(N_CITIES)))
    return model


def greedy_tours(model, n_instances=1000):
    """The cities in the order visited, and each tour's length. The seed lies above all that training can draw."""
    env = Tours(n_instances)
    observations, _ = env.reset(seed=2**40)
    cities, order, lengths = env.cities, [np.zeros(n_instances, int)], 0
    for _ in range(N_CITIES - 1):
        actions, _ = model.predict(observations, action_masks=env.action_masks(), deterministic=True)
        observations, rewards, *_ = env.step(actions)
        order.append(actions)
        lengths -= rewards
    return cities[env.rows[:, None], np.transpose(order)], lengths


def plot_tours(tours, lengths, title, path):
    figure = Figure(figsize=(11, 3.2), dpi=110, layout="constrained")
    for axes, tour, length in zip(figure.subplots(1, 4), tours, lengths, strict=False):
        axes.plot(*np.vstack([tour, tour[:1]]).T, "o-", markersize=4)
        axes.plot(*tour[0], "s", color="C3")
        axes.set(title=f"Length {length:.2f}", xlim=(-0.03, 1.03), ylim=(-0.03, 1.03), xticks=[], yticks=[], aspect=1)
    figure.suptitle(title)
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=STEPS)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--output", type=Path, default=Path("runs/tsp"))
    args = parser.parse_args()
    args.output.mkdir(parents=True, exist_ok=True)

    model = make_model(args.seed).learn(args.steps, progress_bar=True)
    tours, lengths = greedy_tours(model)
    verdict = f"Greedy tours average {lengths.mean():.3f} on {len(lengths):,} unseen instances"
    print(f"{verdict}. The optimum averages about 3.84, farthest insertion 3.93, and nearest neighbour 4.50.")
    plot_tours(tours, lengths, verdict, args.output / "tours.png")
    print(f"Plot: {args.output / 'tours.png'}")


if __name__ == "__main__":
    main()
