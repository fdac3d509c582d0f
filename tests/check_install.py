"""`make test-install`: a wheel, an sdist and a git URL each install outside the checkout and run the one-liner.

It takes minutes and needs the package index, so it is no part of the pytest suite.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[1].resolve()
PROGRAM = """
from importlib.resources import files
import sb3_reinforce.analysis
from sb3_reinforce import REINFORCE

assert "site-packages" in sb3_reinforce.__file__
assert all(files("sb3_reinforce").joinpath(name).is_file() for name in ("py.typed", "zoo/hyperparams/reinforce.yml"))
model = REINFORCE("MlpPolicy", "CartPole-v1", tensorboard_log="runs", seed=0).learn(progress_bar=True)
assert model.ep_info_buffer[-1]["r"] > 100
try:
    REINFORCE("MlpLstmPolicy", "CartPole-v1")
except ImportError as error:
    assert ".[contrib]" in str(error)
else:
    raise AssertionError("an extra was installed with the required dependencies")
"""


def main():
    with tempfile.TemporaryDirectory() as folder:

        def run(*command):
            subprocess.run(list(map(str, command)), cwd=folder, check=True)

        run("git", "clone", "-q", ROOT, "clone")
        run(sys.executable, "-m", "build", "--outdir", "dist", "clone")
        run(sys.executable, "-m", "venv", "venv")
        python = Path(folder, "venv/bin/python")
        for source in (*Path(folder, "dist").iterdir(), f"git+{ROOT.as_uri()}"):
            run(python, "-m", "pip", "install", "-q", source)
            run(python, "-c", PROGRAM)
            run(python, "-m", "pip", "uninstall", "-q", "-y", "sb3-reinforce")
            print(f"ok: {source}")


if __name__ == "__main__":
    main()
