import os

import torch as th
from hypothesis import settings

# The networks are tiny, and the suite runs a worker on each core.
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["SDL_VIDEODRIVER"] = os.environ["SDL_AUDIODRIVER"] = "dummy"
th.set_num_threads(1)

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="leave the GPU visible, for test_gpu.py")


def pytest_configure(config):
    if not config.getoption("gpu"):  # the other tests expect device="auto" to be the CPU
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
