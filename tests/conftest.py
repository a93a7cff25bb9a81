import gc
import os
import sys

import pytest
import torch
from hypothesis import HealthCheck, settings

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"
os.environ["OMP_NUM_THREADS"] = "1"  # For the processes that tests start.
torch.set_num_threads(1)

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=40,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_collection_finish():
    gc.freeze()  # Each wrapper searches the collector's objects once, and the trainers bring many.


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _no_old_cuda_graphs():
    if torch.cuda.is_initialized():
        gc.collect()  # On torch 2.11, collecting one during a capture would break that.


@pytest.fixture(autouse=True)
def _fresh_accelerate():
    yield
    if state := sys.modules.get("accelerate.state"):
        state.AcceleratorState._reset_state(reset_partial_state=True)
