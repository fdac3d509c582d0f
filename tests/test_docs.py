"""Every snippet in the README and the docs runs, as does every example."""

import inspect
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from stable_baselines3.common.base_class import BaseAlgorithm

import sb3_reinforce
from sb3_reinforce import analysis

ROOT = Path(__file__).parents[1]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]
#: Each example, with a small budget, what it must print, and what it must write.
EXAMPLES = [
    ("cartpole.py", "Solved", "cartpole/scores.png"),
    ("cartpole.py --tutorial", "Solved", "cartpole/model.zip"),
    ("short_corridor.py --runs 4 --episodes 10 --jobs 1", "median final p", "short_corridor/figure_13_2.png"),
    ("short_corridor.py --runs 4 --episodes 10 --jobs 1 --decimal", "2e-5", "short_corridor/figure_13_1.png"),
    ("traces.py --runs 2 --jobs 1", "Plot", "traces/traces.png"),
    ("average_reward.py --steps 5000", "exact 0.33", None),
    ("batched.py --steps 1", "A damped spring scores -3", None),
    ("gaussian.py --steps 2000", "sigma", None),
    ("ladder.py --steps 600 --seeds 2 --jobs 1", "Pendulum-v1, 5. natural gradient", "ladder/ladder.png"),
    ("inventory.py --steps 2000", "A batch of 1000: the export", "inventory/policy.onnx"),
    ("self_play.py --steps 2000 --games 20", "Moving second", None),
    ("tsp.py --steps 1", "Greedy tours average", "tsp/tours.png"),
    ("pong.py --steps 2000 --no-sticky", "The recorded game ended", "pong/video/pong-episode-0.mp4"),
    ("knapsack.py --steps 2000", "below the optimum", "knapsack/knapsack.png"),
]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def commands(start):
    lines = [line for page in PAGES for block in blocks(page, "sh") for line in block.replace("\\\n", " ").splitlines()]
    return [shlex.split(line, comments=True) for line in lines if line.startswith(start)]


def sections(page):
    """The anchors that GitHub makes of a page's headings."""
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.name)
def test_a_pages_python_runs_from_top_to_bottom(page):
    script = Path("page.py")
    script.write_text("\n".join(blocks(page, "python")))
    if "init_process_group" in script.read_text():
        launch = [
            sys.executable,
            "-m",
            "torch.distributed.run",
            "--standalone",
            "--local-addr=127.0.0.1",
            "--nproc-per-node=2",
        ]
        assert subprocess.run([*launch, script], timeout=200).returncode == 0
    else:
        assert runpy.run_path(str(script), run_name="__main__")


@pytest.mark.parametrize("command", commands("python -m sb3_reinforce.zoo train"), ids=" ".join)
def test_zoo_commands_run(command, monkeypatch, capsys):
    env = command[command.index("--env") + 1]
    if env.endswith("-v5") or "Lunar" in env:
        pytest.importorskip("mujoco" if env.endswith("-v5") else "Box2D")
    shorter = ["-n", "200", "--n-trials", "1", "--n-evaluations", "1", "--no-optim-plots"]
    follow_ups = [[*other, "-n", "600", "--no-render"] for other in commands("python -m sb3_reinforce.zoo enjoy")]
    for words in [[*command, *shorter], *(words for words in follow_ups if words[4:8] == command[4:])]:
        monkeypatch.setattr(sys, "argv", words[2:])
        runpy.run_path(str(ROOT / "sb3_reinforce/zoo/__main__.py"), run_name="__main__")
        assert re.search("Saving to|Best trial|Mean reward", capsys.readouterr().out)


@pytest.mark.parametrize(("command", "printed", "written"), EXAMPLES)
def test_examples_run(command, printed, written, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", command.split())
    runpy.run_path(str(ROOT / "examples" / sys.argv[0]), run_name="__main__")
    assert printed in capsys.readouterr().out
    assert written is None or Path("runs", written).stat().st_size > 0


def test_every_example_is_run_and_every_other_command_exists():
    assert {path.name for path in ROOT.glob("examples/*.py")} == {command.split()[0] for command, *_ in EXAMPLES}
    for _, script, *_ in commands("python examples/"):
        assert (ROOT / script).is_file()
    for _, _, module, *words in commands("python -m benchmarks"):
        source = (ROOT / f"{module.replace('.', '/')}.py").read_text()
        assert all(f'"{word}"' in source for word in words[:1] + [word for word in words if word.startswith("--")])
    for _, target, *_ in commands("make "):
        assert f"\n{target}:" in (ROOT / "Makefile").read_text()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, section in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        assert not section or section in sections(target)


def public(module):
    return [getattr(module, name) for name in module.__all__]


ALGORITHMS = [thing for thing in public(sb3_reinforce) if inspect.isclass(thing) and issubclass(thing, BaseAlgorithm)]


@pytest.mark.parametrize("thing", ALGORITHMS + public(analysis), ids=lambda thing: thing.__name__)
def test_help_describes_every_argument(thing):
    arguments = set(inspect.signature(thing).parameters) - {"_init_setup_model", "unknown"}
    assert arguments - set(re.findall(r"(?::param |``)(\w+)", thing.__doc__)) == set()
