"""Two gloo processes on loopback, against one process that sees every batch."""

import copy
import pickle
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from retroopt import LabelAudit
from retroopt._audit import ranks, record
from tests.audit.runs import SAMPLES, WRONG, assert_same_state, batches, fed
from tests.audit.test_state import loaded

WEAK = batches(epochs=6, strength=2.0)  # So that samples are forgotten.


def on_a_rank(rank, folder, from_the_parent):
    def own(run):
        return [[tensor[rank::2] for tensor in batch] for batch in run]

    built_early, alone = loaded(fed(WEAK[:12]).state_dict()), fed(WEAK).compute()
    store, timeout = f"file://{folder}/store", timedelta(seconds=60)
    dist.init_process_group("gloo", store, timeout, world_size=2, rank=rank)
    record._SLICE = 128

    with mock.patch.object(ranks.Ranks, "gather", side_effect=AssertionError("an exchange")):
        audit = fed(own(batches(size=4)))
    assert torch.equal(audit.compute().flagged, WRONG)
    assert audit.compute().visits.unique().tolist() == [4]

    fed(own(batches()), from_the_parent)
    dist.barrier()
    assert from_the_parent.compute().visits.unique().tolist() == [4]

    of_rank_0 = [pickle.dumps(fed(own(batches())))]
    dist.broadcast_object_list(of_rank_0)
    with pytest.raises(RuntimeError, match="a pickle holds one rank's part"):
        pickle.loads(of_rank_0[0]).compute()

    audit = fed(own(WEAK[:15]))
    resumed = loaded(audit.state_dict())
    assert_same_state(fed(own(WEAK[15:]), resumed), fed(own(WEAK[15:]), audit))
    assert alone.forgotten.sum() > 100
    for result in (audit.compute(), fed(own(WEAK[12:]), built_early).compute()):
        assert torch.equal(result.forgotten, alone.forgotten)
        assert torch.equal(result.visits, alone.visits)
        assert torch.stack([result.score, alone.score]).corrcoef()[0, 1] > 0.9
    torch.save(audit.state_dict(), folder / f"{rank}.pt")

    assert torch.equal(fed(batches() if rank else []).compute().flagged, WRONG)
    groups = [dist.new_group([number]) for number in range(2)]
    apart = fed(batches(epochs=2 + rank), process_group=groups[rank])
    assert copy.deepcopy(apart).compute().visits.unique().tolist() == [2 + rank]

    with pytest.raises(ValueError, match="Sample 200 came with label 0 and with 1"):
        fed([(torch.zeros(1, 5), [rank], [200])]).compute()
    with pytest.raises(ValueError, match=r"for \[300, 301\] samples"):
        LabelAudit(SAMPLES + rank).compute()

    unjoined = fed(own(WEAK))
    dist.barrier()
    dist.destroy_process_group()
    assert audit.compute().visits.unique().tolist() == [6]
    with pytest.raises(RuntimeError, match="only its own part"):
        unjoined.compute()


def test_on_two_ranks(tmp_path):
    torch.multiprocessing.spawn(on_a_rank, (tmp_path, LabelAudit(SAMPLES)), nprocs=2)
    first, second = (loaded(torch.load(tmp_path / f"{rank}.pt")) for rank in range(2))
    assert_same_state(first, second)
    assert fed(WEAK[:6], first).compute().visits.unique().tolist() == [7]
