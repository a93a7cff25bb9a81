"""The trainers and the parallel modules on one GPU, against a plain loop on the CPU."""

import lightning
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from accelerate import Accelerator
from lightning.fabric import Fabric
from lightning.fabric.plugins.environments import LightningEnvironment
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel

from tests import helpers as h
from tests.setups.test_cuda import on_gpu
from tests.setups.test_trainers import BATCHES, QUIET, example, loader, two_epochs_by_the_reference
from tests.trainer import tasks as t
from tests.trainer.test_loss import expected

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"),
    pytest.mark.filterwarnings("ignore"),
]
PARALLEL = {
    "ddp": DistributedDataParallel,
    "fsdp2": fully_shard,
    "fsdp2 offloaded": lambda model: fully_shard(model, offload_policy=CPUOffloadPolicy()),
}


@h.each_kind
@pytest.mark.parametrize("precision", ["32-true", "16-mixed"])
def test_lightning(kind, precision, tmp_path):
    """Autocast leaves float64 alone, so this tests the scaler and not the rounding."""
    for epochs, resume_from in ((1, None), (2, tmp_path / "last.ckpt")):
        net = h.make_model()
        module = example("lightning")["Classifier"](net, lambda o, m: h.wrap(kind, m, o))
        options = {"accumulate_grad_batches": 2, "devices": 1, "precision": precision}
        options["plugins"] = [LightningEnvironment()]  # So that it does not look for MPI.
        trainer = lightning.Trainer(max_epochs=epochs, accelerator="cuda", **options, **QUIET)
        trainer.fit(module, loader(), ckpt_path=resume_from, weights_only=True)
        trainer.save_checkpoint(tmp_path / "last.ckpt")
    h.assert_same(net, two_epochs_by_the_reference(kind))


@h.each_kind
def test_fabric(kind, tmp_path):
    for resuming in (False, True):
        fabric = Fabric("cuda", devices=1, precision="64-true", plugins=[LightningEnvironment()])
        net = h.make_model()
        model, optimizer = fabric.setup(net, h.wrap(kind, net))
        state = {"model": model, "optimizer": optimizer}
        if resuming:
            fabric.load(tmp_path / "last.ckpt", state)
        example("fabric")["train_epoch"](fabric, model, optimizer, fabric.to_device(list(loader())))
        fabric.save(tmp_path / "last.ckpt", state)
    h.assert_same(net, two_epochs_by_the_reference(kind), 1e-6)


@h.each_kind
@pytest.mark.parametrize("precision", ["no", "fp16"])
def test_accelerate(kind, precision, tmp_path):
    for resuming in (False, True):
        accelerator = Accelerator(gradient_accumulation_steps=2, mixed_precision=precision)
        model = h.make_model()
        wrapper = h.wrap(kind, model)
        model, optimizer, batches = accelerator.prepare(model, wrapper, loader())
        if resuming:
            accelerator.load_state(tmp_path)
        example("accelerate")["train_epoch"](accelerator, model, optimizer, wrapper, batches)
        accelerator.save_state(tmp_path)
    assert next(model.parameters()).is_cuda
    h.assert_same(model, two_epochs_by_the_reference(kind))


@pytest.mark.parametrize(
    ("name", "kind"), [*(("single-label", kind) for kind in h.KINDS), ("causal", "distill")]
)
@pytest.mark.parametrize(("half", "share"), [(None, 0.01), ("fp16", 0.1), ("bf16", 0.5)])
def test_the_transformers_trainer(name, kind, half, share, tmp_path):
    """Rounding may move the term by this share of its largest value."""
    task = t.TASKS[name].for_kind(kind)
    plain, _, terms = expected(task, kind, tmp_path)
    settings = {"use_cpu": False, "save_strategy": "steps", "save_steps": 4}
    settings |= {half: True} if half else {}
    whole, resumed = (t.trainer(task, tmp_path, kind, settings) for _ in range(2))
    whole.train()
    resumed.train(str(tmp_path / "checkpoint-4"))
    assert whole.model.device.type == "cuda"
    h.assert_same(resumed.model, whole.model, 1e-6)
    if half == "fp16" and whole.accelerator.scaler.get_scale() < 2**16:
        pytest.skip("the scaler has skipped a step, which the plain loop took")
    assert whole.wrapper.steps == t.STEPS
    h.assert_same(whole.model, plain, 1e-2 if half else 2e-5)
    tolerance = share * terms.abs().max().item()
    torch.testing.assert_close(t.logged(whole, "term"), terms, atol=tolerance, rtol=0)


@pytest.fixture
def one_rank(tmp_path, monkeypatch):
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    torch.cuda.set_device(0)
    store = dist.FileStore(str(tmp_path / "store"), 1)
    dist.init_process_group("cpu:gloo,cuda:nccl", store=store, rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@h.each_kind
@pytest.mark.parametrize("scheme", PARALLEL)
def test_nccl_with_a_distributed_checkpoint(kind, scheme, one_rank, tmp_path):
    for part in (BATCHES[:4], BATCHES[4:]):
        model = PARALLEL[scheme](h.make_model().cuda())
        opt = h.wrap(kind, model)
        # The host must not write a shard that a lagging GPU has yet to read.
        model.register_forward_pre_hook(lambda *_: torch.cuda._sleep(10**7), prepend=True)
        if resuming := (tmp_path / "saved").exists():
            state = dict(zip(("model", "opt"), get_state_dict(model, opt), strict=True))
            dcp.load(state, checkpoint_id=tmp_path / "saved")
            set_state_dict(
                model, opt, model_state_dict=state["model"], optim_state_dict=state["opt"]
            )
        h.train(opt, model, on_gpu(part), h.whole_step)
        if not resuming:
            state = dict(zip(("model", "opt"), get_state_dict(model, opt), strict=True))
            dcp.save(state, checkpoint_id=tmp_path / "saved")
    literal = h.train_reference(h.reference(kind, h.make_model()), BATCHES)
    whole = [p.to_local() if hasattr(p, "to_local") else p for p in model.parameters()]
    torch.testing.assert_close(whole, list(literal.parameters()), check_device=False)
