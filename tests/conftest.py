import os

# Ranks are forked from this process, which therefore must start neither OpenMP threads nor CUDA.
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["TOKENIZERS_PARALLELISM"] = "false"
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
os.environ.setdefault("DS_ACCELERATOR", "cpu")
if os.environ["DS_ACCELERATOR"] == "cpu":
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # Where it sees a GPU, any backward() starts CUDA.
os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")

import pytest
from hypothesis import HealthCheck, settings

# The deadline and the check for slow generation both read the clock, so a busy machine would fail them.
settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("seeded")


@pytest.fixture(params=["auto", "torch"])
def transport(request, monkeypatch):
    """Runs a test once on the default transport and once on torch.distributed."""
    monkeypatch.setenv("DS_TRANSPORT", request.param)


def is_redundant(item):
    return item.get_closest_marker("default_transport_only") and item.callspec.params.get("transport") == "torch"


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    items[:] = [item for item in items if not is_redundant(item)]
