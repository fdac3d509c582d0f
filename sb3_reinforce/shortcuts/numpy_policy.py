"""A NumPy network and a closed form, as the actor and the divergence that the estimators use."""

import numpy as np

from sb3_reinforce.shortcuts.closed_forms import ClosedForm, apply_masks
from sb3_reinforce.shortcuts.numpy_network import NumpyNetwork
from sb3_reinforce.spaces.steps import Steps


class NumpyActor:
    """See ``Network``."""

    def __init__(self, network: NumpyNetwork, form: ClosedForm) -> None:
        self.network, self.form, self.parameters = network, form, network.parameters

    def output(self, steps: Steps) -> np.ndarray:
        return self.forward_pass(steps).output

    def forward_pass(self, steps: Steps) -> ActorPass:
        return ActorPass(self.network, self.form, steps)


class ActorPass:
    """See ``Pass`` and ``Divergence``."""

    def __init__(self, network: NumpyNetwork, form: ClosedForm, steps: Steps) -> None:
        self._network, self._form, self._steps = network, form, steps
        self.network_pass = network.forward_pass(steps)
        self._prepared = form.prepare(apply_masks(self.network_pass.output, steps.action_masks))

    @property
    def output(self) -> np.ndarray:
        return np.stack([self._form.log_prob(self._prepared, self._steps.actions), self._form.entropy(self._prepared)], 1)

    def _slope(self, coefficients: np.ndarray) -> np.ndarray:
        slope = self._form.log_prob_slope(self._prepared, self._steps.actions)
        if coefficients.shape[1] == 1:
            return coefficients * slope
        return coefficients[:, :1] * slope + coefficients[:, 1:] * self._form.entropy_slope(self._prepared)

    def gradient(self, coefficients: np.ndarray) -> np.ndarray:
        return self.network_pass.gradient(self._slope(coefficients))

    def row_gradients(self, coefficients: np.ndarray) -> np.ndarray:
        return self.network_pass.row_gradients(self._slope(coefficients))

    def entropy(self) -> float:
        return float(self._form.entropy(self._prepared).sum())

    def kl(self) -> float:
        with np.errstate(over="ignore", invalid="ignore"):
            output = apply_masks(self._network.output(self._steps), self._steps.action_masks)
            return float(self._form.kl(self._prepared, self._form.prepare(output)).sum())

    def fisher_product(self, direction: np.ndarray) -> np.ndarray:
        return self.network_pass.gradient(self._form.fisher_product(self._prepared, self.network_pass.derivative(direction)))
