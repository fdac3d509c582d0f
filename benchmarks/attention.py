"""Tours per second in ``examples/tsp.py``, beside a plain PyTorch loop with the same network, batch and estimator."""

import time

import numpy as np
import torch as th

from benchmarks import print_header, print_row
from examples import tsp

TOURS_PER_UPDATE = tsp.N_INSTANCES * tsp.GROUP_SIZE
N_TURNS = 9


def plain_update(encoder, optimizer):
    """Each instance is encoded once, and the graph that was built while acting is the one that is differentiated."""
    cities = th.rand(tsp.N_INSTANCES, tsp.N_CITIES, 2)
    scores, cities = (part.repeat_interleave(tsp.GROUP_SIZE, dim=0) for part in (encoder(cities), cities))
    rows, one_hot = th.arange(len(cities)), th.eye(tsp.N_CITIES)
    order, log_probs = [th.zeros_like(rows)], 0
    unvisited = 1 - one_hot[order[0]]
    for _ in range(tsp.N_CITIES - 1):
        choices = tsp.logits(scores, one_hot[order[-1]], unvisited).masked_fill(unvisited == 0, -1e8).log_softmax(dim=1)
        order.append(choices.exp().multinomial(1)[:, 0])
        log_probs = log_probs + choices[rows, order[-1]]
        unvisited = unvisited - one_hot[order[-1]]
    tours = cities[rows[:, None], th.stack(order, dim=1)]
    lengths = (tours - tours.roll(1, dims=1)).norm(dim=2).sum(dim=1).view(-1, tsp.GROUP_SIZE)
    others = (lengths.sum(dim=1, keepdim=True) - lengths) / (tsp.GROUP_SIZE - 1)
    optimizer.zero_grad()
    ((lengths - others).flatten() * log_probs).mean().backward()
    optimizer.step()


def tours_per_second(train, n_updates):
    began = time.perf_counter()
    train(n_updates)
    return n_updates * TOURS_PER_UPDATE / (time.perf_counter() - began)


def main():
    encoder, cached, uncached = tsp.Encoder(), tsp.make_model(0), tsp.make_model(0)
    optimizer = th.optim.Adam(encoder.parameters(), tsp.LEARNING_RATE)
    pointer = uncached.policy.features_extractor
    pointer.encoder = pointer.encoder.module
    trainers = {
        "A plain PyTorch loop": lambda count: [plain_update(encoder, optimizer) for _ in range(count)],
        "With `CachedEncoder`": lambda count: cached.learn(total_episodes=count * TOURS_PER_UPDATE),
    }
    # They take turns, as the machine's speed drifts.
    peer, ours = np.median([[tours_per_second(train, 10) for train in trainers.values()] for _ in range(N_TURNS)], axis=0)
    without = tours_per_second(lambda count: uncached.learn(total_episodes=count * TOURS_PER_UPDATE), 1)
    print_header("Training", "Tours per second", "x the plain loop")
    for name, rate in zip([*trainers, "Without it"], (peer, ours, without), strict=True):
        print_row(name, f"{rate:,.0f}", f"{rate / peer:.2f}")


if __name__ == "__main__":
    main()
