"""``save``, ``load`` and ``set_parameters``: SB3's, made safe."""

import io
import warnings
from collections.abc import Mapping
from copy import copy
from pathlib import Path
from typing import Any, ClassVar, Self, override

import torch as th
from stable_baselines3.common.base_class import maybe_make_env
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.save_util import load_from_zip_file
from torch.utils._pytree import tree_map_only

from sb3_reinforce.algorithms import arguments as check
from sb3_reinforce.algorithms.migration import DROPPED, migrated
from sb3_reinforce.algorithms.pickling import Lost, describe_lost, read_entry, zip_entry
from sb3_reinforce.algorithms.run import Run
from sb3_reinforce.algorithms.saving import FORMAT_VERSION, check_zip, write_safely
from sb3_reinforce.estimators.statistics import Statistics
from sb3_reinforce.policies.catalogue import uncompiled

#: A warning points past these, at the user's line.
OUR_FILES = (str(Path(__file__).parent),)
#: Without these there is no policy to put the weights in.
ESSENTIALS = ("policy_class", "policy_kwargs", "observation_space", "action_space")


class PersistentAlgorithm(OnPolicyAlgorithm):
    #: The public class's name, which a saved model records.
    algorithm: ClassVar[str]
    #: The arguments that are kept under another name.
    _attribute_names: ClassVar[dict[str, str]] = {"stats_window_size": "_stats_window_size"}
    _run: Run
    running_statistics: Statistics

    @override
    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_run", "lr_schedule"]

    @override
    def _get_torch_save_params(self) -> tuple[list[str], list[str]]:
        extra = [name for name in ("critic_optimizer", "q_net") if getattr(self, name) is not None]
        return ["policy", "policy.optimizer", *extra], []

    @override
    def save(self, path: Any, exclude: Any = None, include: Any = None) -> None:
        """As in SB3, but a failure leaves any earlier file whole. During a data-parallel ``learn``, only rank 0 writes."""
        if self._run.is_learning and self._run.ranks.index:
            return
        state_dicts, exclude, include = self._get_torch_save_params()[0], list(exclude or ()), list(include or ())
        left_out = {*exclude, *self._excluded_save_params()}.difference(include).union(state_dicts)
        attributes = vars(self) | {"running_statistics": self.running_statistics.state_dict()}
        entries = {name: zip_entry(name, value, self) for name, value in attributes.items() if name not in left_out}
        # SB3 writes out an object's attributes, so it is given a twin whose attributes are those entries.
        twin, content = copy(self), io.BytesIO()
        vars(twin).update(entries, algorithm=self.algorithm, format_version=FORMAT_VERSION, state_dicts=state_dicts)
        OnPolicyAlgorithm.save(twin, content, exclude, include)
        write_safely(path, content)

    @classmethod
    @override
    def load(  # type: ignore[override]
        cls,
        path: Any,
        env: Any = None,
        device: th.device | str = "auto",
        custom_objects: dict[str, Any] | None = None,
        print_system_info: bool = False,
        force_reset: bool = True,
        **kwargs: Any,
    ) -> Self:
        """As in SB3. ``kwargs`` replace saved arguments, and are checked as the constructor's are."""
        check.refuse_arguments(cls, [name for name in kwargs if name not in check.accepted_arguments(cls)])
        saved, python = check_zip(path, cls.algorithm)
        # What is replaced is not unpickled, and so need not be importable. SB3 compares policy_kwargs with the saved ones.
        replaced = {name: value for name, value in kwargs.items() if name != "policy_kwargs"} | (custom_objects or {})
        entries = {name: read_entry(name, entry, python) for name, entry in saved.items() if name not in replaced} | replaced
        if isinstance(entries["policy_kwargs"], Lost) and "policy_kwargs" in kwargs:
            entries["policy_kwargs"] = kwargs["policy_kwargs"]
        if lost := describe_lost({name: entries.get(name) for name in ESSENTIALS}):
            settings = {key: value for key, value in saved["policy_kwargs"].items() if not key.startswith(":")}
            raise ValueError(f"The policy cannot be rebuilt. {lost} It was saved with policy_kwargs={settings}.")
        attributes = migrated(entries) | {cls._attribute_names.get(name, name): value for name, value in replaced.items()}
        statistics = attributes.get("running_statistics", {})
        own = {"policy_kwargs": kwargs["policy_kwargs"]} if "policy_kwargs" in kwargs else {}
        # SB3 takes from custom_objects only what the zip has too.
        own |= {name: value for name, value in attributes.items() if name not in saved and name not in (custom_objects or {})}
        model = super().load(path, maybe_make_env(env, 0), device, attributes, print_system_info, force_reset, **own)
        model.running_statistics = Statistics()
        model.running_statistics.load_state_dict(statistics)
        for name in DROPPED if saved["format_version"] < FORMAT_VERSION else ():
            vars(model).pop(name, None)
        if lost := model._lost():
            warnings.warn(f"This model can predict, but not yet learn. {lost}", skip_file_prefixes=OUR_FILES)
        return model

    def _lost(self) -> str:
        """What ``load`` could not bring back and no one has replaced since, with the cure."""
        return describe_lost(vars(self))

    @override
    def set_parameters(self, load_path_or_dict: Any, exact_match: bool = True, device: th.device | str = "auto") -> None:
        """As in SB3, but parameters that do not fit leave the model as it was.

        With ``exact_match=False``, an optimizer's state for another list of weights is left out, as that of a PPO whose
        actor and critic share a CNN.
        """
        given: Any = load_path_or_dict
        if not isinstance(given, dict):
            given = load_from_zip_file(given, device=device, load_data=False)[1]
        before: Any = tree_map_only(th.Tensor, th.clone, self.get_parameters())  # several times quicker than deepcopy
        for name in before.keys() & given.keys():
            check.refuse_if(not isinstance(given[name], Mapping), f"{name} must be a state dict, as get_parameters() gives.")
        if not exact_match:
            misfits = {name for name in before.keys() & given.keys() if _sizes(given[name]) != _sizes(before[name])}
            given = {name: state for name, state in given.items() if name not in misfits}
        policy, self.policy = self.policy, uncompiled(self.policy)  # whose keys are the saved ones
        unloaded = [module for module in policy.modules() if not hasattr(module, "was_loaded")]
        try:
            super().set_parameters(given, exact_match, device)
        except Exception:
            super().set_parameters(before, True, device)
            for module in unloaded:
                vars(module).pop("was_loaded", None)
            raise
        finally:
            self.policy = policy


def _sizes(state: Any) -> list[int]:
    return [len(group["params"]) for group in state.get("param_groups", ())]
