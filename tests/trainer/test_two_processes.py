"""Two gloo processes on loopback, against one process on the joined batches."""

import multiprocessing
import os
import warnings
from datetime import timedelta
from functools import partial

import pytest
import torch
import torch.distributed as dist

from tests import helpers as h
from tests.trainer import tasks as t
from tests.trainer.tasks import CLASSIFY, TASKS


def follows_a_plain_loop(folder, name, kind, across_devices):
    task = TASKS[name].for_kind(kind)
    settings = {"per_device_train_batch_size": 2, "average_tokens_across_devices": across_devices}
    own = torch.tensor(t.worth_in_a_plain_trainer(task, folder, settings))
    both = [torch.empty_like(own) for _ in range(2)]
    dist.all_gather(both, own)
    worths = torch.stack(both, 1).flatten() / 2  # The ranks take turns, and DDP averages them.
    trainer = t.trainer(task, folder, kind, settings)
    trainer.train()
    assert trainer.args.world_size == 2
    return partial(check, task, kind, worths, trainer)


def check(task, kind, worths, trainer):
    plain = t.plain_loop(task, kind, lambda _, index, __: worths[index[0] // 2], size=2, count=4)
    t.assert_follows(trainer, *plain)


def resumes_with_audit_and_average(folder):
    settings = {"per_device_train_batch_size": 2, "save_strategy": "steps", "save_steps": 4}
    runs = []
    for checkpoint in (None, str(folder / "checkpoint-4")):
        options = {"audit": True, "averaged": True}
        runs.append(t.trainer(CLASSIFY, folder, "distill-memory", settings, **options))
        runs[-1].train(checkpoint)
        dist.barrier()
    whole, resumed = (run.audit.compute() for run in runs)
    h.assert_same(runs[0].model, runs[1].model, 0)
    assert torch.equal(whole.labels, t.LABELS)
    assert (resumed.visits == 2).all()
    torch.testing.assert_close(resumed.score, whole.score)


def on_a_rank(rank, folder):
    warnings.simplefilter("ignore")
    places = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 2}
    os.environ.update({name: str(x) for name, x in places.items()}, MASTER_ADDR="127.0.0.1")
    os.environ["ACCELERATE_TORCH_DEVICE"] = "cpu"  # Transformers 5.17 cannot resume on "cpu:0".
    store, timeout = f"file://{folder}/store", timedelta(seconds=120)
    dist.init_process_group("gloo", store, timeout, world_size=2, rank=rank)
    cases = [("single-label", "class-memory"), ("images", "retro-memory"), ("causal", "retro")]
    checks = [follows_a_plain_loop(folder, *case, x) for case in cases for x in (False, True)]
    resumes_with_audit_and_average(folder)
    dist.destroy_process_group()  # The plain loops must not share their memories.
    for finish in checks[rank::2]:
        finish()


@pytest.mark.skipif("forkserver" not in multiprocessing.get_all_start_methods(), reason="Unix only")
def test_the_trainer_on_two_processes(tmp_path):
    multiprocessing.set_forkserver_preload([__name__])  # One import of Transformers serves both.
    torch.multiprocessing.start_processes(on_a_rank, (tmp_path,), 2, start_method="forkserver")
    assert (tmp_path / "checkpoint-6" / "retroopt.pt").exists()
