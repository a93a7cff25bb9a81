import copy
import io
import pickle
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp

from retroopt import LabelAudit
from tests.audit.runs import SAMPLES, WRONG, assert_same_state, batches, fed


def loaded(state, **options):
    audit = LabelAudit(SAMPLES, **options)
    audit.load_state_dict(state)
    return audit


@pytest.mark.parametrize("stop", [0, 1, 45])
def test_a_resumed_audit_is_the_same(stop):
    file, run = io.BytesIO(), batches(size=11)
    torch.save(fed(run[:stop]).state_dict(), file)
    audit = fed(run[5:50])  # What it held is dropped, waiting batches too.
    audit.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert_same_state(fed(run[stop:], audit), fed(run))


def test_a_state_and_a_copy_share_nothing_with_the_audit():
    audit = fed(batches()[:10])
    state, twin = audit.state_dict(), copy.deepcopy(audit)
    fed(batches()[10:], loaded(state))
    fed(batches()[10:], audit)
    assert_same_state(loaded(state), fed(batches()[:10]))
    assert_same_state(twin, fed(batches()[:10]))


@pytest.mark.parametrize(
    "duplicate", [copy.copy, copy.deepcopy, lambda a: pickle.loads(pickle.dumps(a))]
)
def test_a_copy_made_during_validation_goes_on_by_itself(duplicate):
    run = batches(size=11)
    audit = fed(run[:45])
    with torch.inference_mode():
        twin = duplicate(audit)
    assert_same_state(fed(run[45:], twin), fed(run))
    assert_same_state(audit, fed(run[:45]))


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_distributed_checkpoint(tmp_path):
    dcp.save({"audit": fed(batches())}, checkpoint_id=tmp_path)
    audit = LabelAudit(SAMPLES)
    dcp.load({"audit": audit}, checkpoint_id=tmp_path)
    assert_same_state(audit, fed(batches()))


def test_format_1_still_loads():
    """The file holds the state after the first 20 of the 24 batches."""
    state = torch.load(Path(__file__).parent / "states" / "format-1.pt", weights_only=True)
    result = fed(batches()[20:], loaded(state)).compute()
    assert torch.equal(result.flagged, WRONG)
    assert result.visits.unique().tolist() == [4]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda s: s | {"format": 2}, "format 2.*Upgrade"),
        (lambda s: LabelAudit(7).state_dict(), "for 7 samples, not 300"),
        (lambda s: {"state": {}}, "not from LabelAudit.state_dict"),
        (lambda s: s | {"pace": {}}, "damaged"),
        (lambda s: s | {"record": s["record"] | {"loss": torch.ones(3)}}, "'loss' was cast or cut"),
        (
            lambda s: fed([(torch.zeros(1, 9), [0], [0])]).state_dict(),
            "9 classes, but class_names has 5",
        ),
    ],
)
def test_a_bad_state_is_refused_and_changes_nothing(change, message):
    audit = fed(batches()[:9], class_names=list("abcde"))
    with pytest.raises(ValueError, match=message):
        audit.load_state_dict(change(fed(batches()).state_dict()))
    assert_same_state(audit, fed(batches()[:9]))
