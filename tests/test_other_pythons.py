"""A zip that holds another Python's bytecode opens, and none of that is run. These two were saved under 3.11."""

import base64
import io
import json
import re
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor

from sb3_reinforce import REINFORCE, BaselineREINFORCE
from tests.helpers import quick, wander, weights

SAVED = Path(__file__).parent / "saved_models" / "python3.11"
RECORDED = json.loads((SAVED / "actions.json").read_text())
LOST = r"The saved baseline .*Python 3\.11.*custom_objects=\{'baseline': \.\.\., 'reward_hook': \.\.\., 'learning_rate'"


def actions(model):
    return model.predict(np.array(RECORDED["observations"]), deterministic=True)[0].tolist()


def test_without_its_functions_a_model_predicts_and_names_what_it_needs_to_learn():
    file = SAVED / "functions.zip"
    for _ in range(2):  # saving it again forgets nothing
        with pytest.warns(UserWarning, match=LOST):
            model = BaselineREINFORCE.load(file, "CartPole-v1")
        assert actions(model) == RECORDED["functions"]
        before = weights(model)
        for call in (model.learn, model.estimate_gradient):
            with pytest.raises(ValueError, match=LOST):
                call()
        np.testing.assert_array_equal(weights(model), before)
        model.save(file := io.BytesIO())
    model.learning_rate, model.reward_hook, model.baseline = 0.01, None, "leave_one_out"
    assert not np.array_equal(weights(model.learn(1)), before)


@pytest.mark.filterwarnings("error")
def test_replacements_make_it_whole():
    own = dict(learning_rate=lambda left: 0.25, reward_hook=None, baseline="leave_one_out")
    model = BaselineREINFORCE.load(SAVED / "functions.zip", "CartPole-v1", custom_objects=own)
    assert model.learn(1).logger.name_to_value["train/learning_rate"] == 0.25


class Doubling(BaseFeaturesExtractor):
    def __init__(self, observation_space):
        super().__init__(observation_space, 4)

    def forward(self, observations):
        return 2 * observations


def test_a_missing_class_is_an_error_whose_advice_works():
    with pytest.raises(ValueError, match=r"Python 3\.11.*custom_objects=\{'policy_kwargs': \.\.\.\}.*\[4\].*Doubling"):
        BaselineREINFORCE.load(SAVED / "extractor.zip")
    own = dict(policy_kwargs=dict(net_arch=[4], features_extractor_class=Doubling))
    for arguments in (own, dict(custom_objects=own)):
        assert actions(BaselineREINFORCE.load(SAVED / "extractor.zip", **arguments)) == RECORDED["extractor"]


def test_this_pythons_bytecode_is_recognised_as_such_by_another(monkeypatch):
    quick(REINFORCE, learning_rate=lambda left: left / 8).save(file := io.BytesIO())
    assert REINFORCE.load(file).learning_rate(2) == 0.25
    monkeypatch.setattr("platform.python_version", lambda: "3.99.0")
    with pytest.warns(UserWarning, match="The saved learning_rate cannot run here"):
        REINFORCE.load(file)


def falling(left):
    return left


def test_a_schedule_that_was_renamed_is_not_replaced_by_the_default(monkeypatch):
    quick(REINFORCE, learning_rate=falling).save(file := io.BytesIO())
    monkeypatch.delattr(sys.modules[__name__], "falling")
    with pytest.warns(UserWarning, match="falling"), pytest.raises(ValueError, match="learning_rate cannot be rebuilt"):
        REINFORCE.load(file, wander()).learn(1)


@pytest.mark.parametrize("path", sorted(SAVED.parent.glob("*/*.zip")), ids=lambda path: f"{path.parent.name}-{path.stem}")
def test_no_saved_model_names_a_folder(path):
    text = zipfile.ZipFile(path).read("data")
    pickles = map(base64.b64decode, re.findall(rb'":serialized:": "(.*?)"', text))
    assert not re.search(rb"(/[a-z]{3,}){2}", re.sub(rb'":serialized:": ".*?"', b"", text) + b"".join(pickles))
