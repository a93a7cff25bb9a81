"""Away from the CPU, each feature gives the CPU's numbers."""

import pytest
import torch
from torch import nn

from benchmarks.device import checks
from tests.devices.pretend import DEVICE


@pytest.mark.parametrize("name", checks.CHECKS)
def test_the_checks(name, any_device):
    checks.assert_as_on_cpu(name, any_device)


@pytest.mark.parametrize("form", checks.FORMS.values())
@pytest.mark.parametrize("name", ["retro snapshot", "distill average"])
@pytest.mark.usefixtures("counts")
def test_inputs_that_a_parallel_wrapper_moves(name, form):
    class Moving(nn.DataParallel):
        def forward(self, x):
            return self.module(x.to(DEVICE))

    model = Moving(checks.network(torch.device("cpu"))).to(DEVICE)
    model.device_ids, twin = [0], checks.network(DEVICE)
    opt, reference = checks.wrapped(name, model), checks.wrapped(name, twin)
    for index, x, y in checks.batches(DEVICE, 5):
        form(opt, model, (index, x.cpu(), y))
        form(reference, twin, (index, x, y))
    assert opt.last_term.item() == reference.last_term.item() != 0
    assert "forward" not in vars(model.module)


def test_the_pretended_device_refuses_and_counts(counts):
    there = torch.arange(3.0).to(DEVICE)
    with pytest.raises(RuntimeError, match="same device"):
        there + torch.ones(3)
    with pytest.raises(RuntimeError, match="same device"):
        torch.ones(3)[there.long()]
    counts.clear()
    assert there[there > 0].sum().item() + there[torch.tensor([1])].tolist()[0] == 4
    assert (counts["reads"], counts["uploads"]) == (3, 1)


@pytest.mark.usefixtures("counts")
def test_past_weights_reach_the_memory_that_a_cuda_graph_reads():
    def values(state):
        return [tensor.cpu() for tensor in state.values()]

    model = checks.network(DEVICE)
    opt = checks.wrapped("retro snapshot", model)
    for batch in checks.batches(DEVICE, 5):
        checks.own_loop(opt, model, batch)
    captured = model.state_dict()
    live = values(captured)
    with opt.past_weights():
        torch.testing.assert_close(values(captured), values(model.state_dict()))
        assert not any(map(torch.equal, values(captured), live))
    torch.testing.assert_close(values(captured), live)
