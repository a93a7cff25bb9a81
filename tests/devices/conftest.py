import pytest

from tests.devices import pretend


@pytest.fixture(params=["cuda", "mps"])
def any_device(request):
    with pretend.accelerator(request.param):
        yield pretend.DEVICE


@pytest.fixture
def counts():
    """Of the work on a pretended CUDA device."""
    with pretend.accelerator("cuda") as counter:
        yield counter
