"""Running an LSTM over whole episodes, and one step at a time."""

from contextlib import nullcontext

import numpy as np
import torch as th
from torch import nn

LstmState = tuple[th.Tensor, th.Tensor]


def run_over_episodes(lstm: nn.LSTM, features: th.Tensor, starts: np.ndarray) -> th.Tensor:
    """The LSTM's output at each row of consecutive episodes, each run from a zero state."""
    firsts = np.flatnonzero(starts)
    lengths = np.diff(firsts, append=len(starts))
    # Only episodes of like length are padded together, so padding at most doubles the work.
    octaves = np.log2(lengths).astype(int)
    outputs, rows = [], []
    for octave in np.unique(octaves):
        alike = octaves == octave
        times = np.arange(lengths[alike].max())[:, None]
        real = times < lengths[alike]
        padded = np.where(real, firsts[alike] + times, 0)
        # cuDNN's LSTM has no gradient in evaluation mode, which is the mode that acted.
        with th.backends.cudnn.flags(enabled=False) if features.is_cuda else nullcontext():
            output, _ = lstm(features[th.from_numpy(padded)])
        outputs.append(output[th.from_numpy(real)])
        rows.append(padded[real])
    return th.cat(outputs)[th.from_numpy(np.concatenate(rows).argsort())]


def run_one_step(lstm: nn.LSTM, features: th.Tensor, state: LstmState | None, starts: np.ndarray) -> LstmState:
    """The next (hidden, cell) state, forgetting the rows that start an episode. The output is ``hidden[-1]``."""
    if state is None:
        zeros = features.new_zeros(lstm.num_layers, len(features), lstm.hidden_size)
        state = zeros, zeros
    elif starts.any():
        keep = th.as_tensor(~starts, device=features.device)[None, :, None]
        state = state[0] * keep, state[1] * keep
    if type(lstm) is not nn.LSTM:
        return lstm(features[None], state)[1]
    # The module reorders its weights on every call, which costs several times the step itself.
    layers = []
    for index, weights in enumerate(lstm.all_weights):
        layers.append(th.lstm_cell(features, (state[0][index], state[1][index]), *weights))
        features = layers[-1][0]
    hidden, cell = zip(*layers, strict=True)
    return th.stack(hidden), th.stack(cell)
