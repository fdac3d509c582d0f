"""Imports point one way, and the extras stay optional."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

import sb3_reinforce
from sb3_reinforce.extras import import_extra

PACKAGE = Path(sb3_reinforce.__file__).parent


@pytest.mark.parametrize(
    ("layer", "allowed"),
    [
        ("envs", set()),
        ("spaces", set()),
        ("policies", {"spaces", "extras"}),
        ("scaling", {"spaces", "policies", "ranks"}),
        ("estimators", {"spaces", "scaling", "ranks"}),
        ("shortcuts", {"spaces", "policies", "estimators", "rewards"}),
        ("networks", {"spaces", "policies", "scaling", "estimators", "shortcuts", "ranks", "threads"}),
        ("rollouts", {"spaces", "policies", "estimators", "networks", "rewards"}),
        ("algorithms", {"spaces", "policies", "scaling", "estimators", "networks", "rollouts", "ranks", "threads", "extras"}),
        ("analysis", {"extras"}),
    ],
)
def test_a_layer_imports_only_those_below_it(layer, allowed):
    source = "".join(file.read_text() for file in (PACKAGE / layer).glob("*.py"))
    assert set(re.findall(r"from sb3_reinforce\.(\w+)", source)) - {layer} == allowed


def test_importing_loads_no_extra_and_changes_no_thread_count():
    program = """
import sys, torch
torch.set_num_threads(2)
import sb3_reinforce.analysis
sb3_reinforce.REINFORCE("MlpPolicy", "CartPole-v1").learn(1)
assert not {"sb3_contrib", "rl_zoo3", "joblib"} & set(sys.modules) and torch.get_num_threads() == 2
"""
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0


def test_a_missing_extra_is_named():
    with pytest.raises(ImportError, match=r'pip install "\.\[zoo\]"'):
        import_extra("not_a_real_module", "zoo")
