"""Two gloo processes on loopback, against one process on the joined batch."""

import gc
import traceback
from datetime import timedelta
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

from retroopt import graph_smoothness_loss
from tests import helpers as h
from tests.wrappers.test_checkpoints import entry

BATCHES = h.make_batches(8)


def own_half(batches):
    return [[tensor.chunk(2)[dist.get_rank()] for tensor in batch] for batch in batches]


def sharded(model, **options):
    mesh = init_device_mesh("cpu", (2,))
    fully_shard(model[0], mesh=mesh, **options)
    return fully_shard(model, mesh=mesh, **options)


PARALLEL = {
    "ddp": DistributedDataParallel,
    "fsdp2": sharded,
    "fsdp2 kept gathered": partial(sharded, reshard_after_forward=False),
}


def assert_follows_one_process(kind, model, accumulate=1):
    expected = h.train_reference(h.reference(kind, h.make_model()), BATCHES, accumulate)
    whole = [p.full_tensor() if hasattr(p, "full_tensor") else p for p in model.parameters()]
    torch.testing.assert_close(whole, list(expected.parameters()), atol=1e-10, rtol=0)


def trains(kind, scheme, form, folder):
    model = PARALLEL[scheme](h.make_model())
    h.train(h.wrap(kind, model), model, own_half(BATCHES), form)
    assert_follows_one_process(kind, model)


def the_whole_step_on_the_bare_module_syncs(kind, wrapped, folder):
    model = h.make_model()
    opt = h.wrap(kind, model) if wrapped == "first" else None
    parallel = DistributedDataParallel(model)
    gc.freeze()  # It hides the parallel module from a plain search.
    h.train(opt or h.wrap(kind, model), model, own_half(BATCHES), h.whole_step)
    assert_follows_one_process(kind, parallel)


def ddp_may_be_built_after_a_step(folder):
    model = h.make_model()
    opt = h.wrap("retro", model)
    h.train(opt, model, BATCHES[:2], h.whole_step)
    parallel = DistributedDataParallel(model)
    h.train(opt, model, own_half(BATCHES[2:]), h.whole_step)
    assert_follows_one_process("retro", parallel)


def ddp_may_be_rebuilt_to_sync_unfrozen_weights(given, folder):
    def trained(parallel, batches):
        model = h.make_model()
        model[0].requires_grad_(False)
        first = parallel(model)
        opt = h.wrap("retro", first if given == "the first" else model)
        h.train(opt, model, batches[:4], h.whole_step)
        second = parallel(model.requires_grad_())
        return h.train(opt, second, batches[4:], h.whole_step)

    expected = trained(lambda model: model, BATCHES)
    h.assert_same(trained(DistributedDataParallel, own_half(BATCHES)).module, expected)


def the_newest_ddp_is_used_or_refused(folder):
    model = h.make_model()
    first, second = (DistributedDataParallel(model) for _ in range(2))
    first.forward = None  # A step through it would fail.
    opt = h.wrap("retro", model)
    h.train(opt, second, own_half(BATCHES), h.whole_step)
    assert_follows_one_process("retro", model)
    larger = DistributedDataParallel(torch.nn.Sequential(model))
    with pytest.raises(ValueError, match="only a part"):
        h.whole_step(opt, larger, BATCHES[0])


def a_discarded_batch_is_forgotten(scheme, folder):
    model = PARALLEL[scheme](h.make_model())
    opt = h.wrap("distill-memory", model)
    for batch, discarded in zip(own_half(BATCHES), own_half(BATCHES[::-1]), strict=True):
        h.total_loss(opt, model, discarded).backward()
        model.zero_grad()
        h.total_loss(opt, model, batch).backward()
        opt.step()
    assert_follows_one_process("distill-memory", model)


def zero_redundancy_resumes(kind, folder):
    model, state = DistributedDataParallel(h.make_model()), [None]
    for batches in (BATCHES[:4], BATCHES[4:]):
        zero = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=0.1, momentum=0.5)
        opt = h.wrap(kind, model, zero)
        if state[0]:
            opt.load_state_dict(state[0])
        h.train(opt, model, own_half(batches))
        opt.consolidate_state_dict()
        state = [opt.state_dict() if dist.get_rank() == 0 else None]
        dist.broadcast_object_list(state)
    assert_follows_one_process(kind, model)


def accumulates_without_syncing(kind, scheme, folder):
    model = PARALLEL[scheme](h.make_model())
    opt = h.wrap(kind, model)
    for number, batch in enumerate(own_half(BATCHES)):
        last = number % 2 == 1
        if scheme == "ddp":
            model.require_backward_grad_sync = last
        else:
            model.set_requires_gradient_sync(last)
        (h.total_loss(opt, model, batch) / 2).backward()
        if last:
            opt.step()
            model.zero_grad()
    assert_follows_one_process(kind, model, accumulate=2)


def resumes(kind, scheme, folder):
    for batches in (BATCHES[:4], BATCHES[4:]):
        model = PARALLEL[scheme](h.make_model())
        opt = h.wrap(kind, model)
        if folder.exists():
            state = dict(zip(("model", "opt"), get_state_dict(model, opt), strict=True))
            dcp.load(state, checkpoint_id=folder)
            set_state_dict(
                model, opt, model_state_dict=state["model"], optim_state_dict=state["opt"]
            )
        h.train(opt, model, own_half(batches))
        state = dict(zip(("model", "opt"), get_state_dict(model, opt), strict=True))
        dcp.save(state, checkpoint_id=folder)
    assert_follows_one_process(kind, model)


def uneven_batches_give_every_rank_the_same_memory(kind, folder):
    model = h.make_model()
    parallel, opt = DistributedDataParallel(model), h.wrap(kind, model)
    for batch in BATCHES:
        share = [tensor.split([3, 5])[dist.get_rank()] for tensor in batch]
        opt.zero_grad()
        (h.total_loss(opt, parallel, share) * len(share[0]) / 4).backward()
        opt.step()
    assert_follows_one_process(kind, model)
    assert_same_on_both_ranks(entry(opt.state_dict())["past"]["tables"])


def assert_same_on_both_ranks(tensors):
    for tensor in tensors:
        first = tensor.clone()
        dist.broadcast(first, 0)
        assert torch.equal(tensor, first)


def ddp_keeps_syncing_buffers(through, folder):
    model = DistributedDataParallel(h.make_model(batch_norm=True))
    opt = h.wrap("retro", model, warmup=0)
    for _, x, y in own_half(BATCHES):
        closure = (lambda net, x=x: net(x)) if through == "net" else (lambda _, x=x: model(x))
        opt.step(closure, target=y, criterion=F.cross_entropy)
    model.eval()(x)  # It starts with the broadcast, and in eval mode changes nothing.
    assert_same_on_both_ranks(model.buffers())
    assert entry(opt.state_dict())["past"]["names"][0] == "0.weight"


def the_past_weights_are_lent_and_copied(scheme, folder):
    model, other = (PARALLEL[scheme](h.make_model()) for _ in range(2))
    opt, literal = h.wrap("distill", model), h.reference("distill", h.make_model())
    x = BATCHES[0][1]
    for batch, half in zip(BATCHES, own_half(BATCHES), strict=True):
        h.own_loop(opt, model, half), literal.train_on(batch)
        with torch.no_grad():
            model(x)  # It may leave the live weights gathered.
            with opt.past_weights():
                torch.testing.assert_close(model(x), literal.past(x))
    other.load_state_dict(opt.past_state_dict())
    with torch.no_grad():
        torch.testing.assert_close(other(x), literal.past(x))
    assert_follows_one_process("distill", model)


def the_snapshot_is_sharded(folder):
    model = sharded(h.make_model())
    opt = h.wrap("retro", model)
    h.train(opt, model, own_half(BATCHES))
    assert entry(opt.state_dict())["past"]["tensors"]["0.weight"].to_local().shape == (4, 5)


def what_cannot_work_is_refused(folder):
    parallel = DistributedDataParallel(h.make_model())
    with pytest.raises(ValueError, match="only a part"):
        h.whole_step(h.wrap("retro", parallel.module[0]), None, BATCHES[0])
    with pytest.raises(TypeError, match="FSDP1"):
        h.wrap("retro", FullyShardedDataParallel(h.make_model(), device_id=torch.device("cpu")))
    with pytest.raises(TypeError, match="outermost module"):
        h.wrap("retro", sharded(h.make_model())[-1])
    with pytest.raises(ValueError, match="compile=True"):
        h.wrap("retro", sharded(h.make_model()), compile=True)


def smoothness_takes_pairs_across_ranks(laplacian, neighbors, folder):
    model, twin, (_, x, _) = DistributedDataParallel(h.make_model()), h.make_model(), BATCHES[0]
    y = torch.tensor([0, 1, 1, 0, 2, 1, 2, 3])  # Kin on one rank, kin on the other, and none.
    own_x, own_y = (tensor.split([3, 5])[dist.get_rank()] for tensor in (x, y))
    loss = partial(graph_smoothness_loss, laplacian=laplacian, neighbors=neighbors, alpha=2)
    losses = loss(model(own_x), own_y, across_ranks=True), loss(twin(x), y)
    torch.testing.assert_close(*losses)
    assert losses[0] > 0
    sum(losses).backward()
    torch.testing.assert_close(*([p.grad for p in m.parameters()] for m in (model, twin)))


CASES = {
    " ".join([check.__name__, *(getattr(a, "__name__", str(a)) for a in arguments)]): partial(
        check, *arguments
    )
    for check, *arguments in [
        *((trains, k, s, f) for k in h.KINDS for s in PARALLEL for f in (h.own_loop, h.whole_step)),
        *(
            (the_whole_step_on_the_bare_module_syncs, k, w)
            for k in h.KINDS
            for w in ("first", "last")
        ),
        (ddp_may_be_built_after_a_step,),
        (the_newest_ddp_is_used_or_refused,),
        *((ddp_may_be_rebuilt_to_sync_unfrozen_weights, g) for g in ("the first", "the model")),
        *((a_discarded_batch_is_forgotten, scheme) for scheme in ("ddp", "fsdp2")),
        *((zero_redundancy_resumes, k) for k in h.KINDS),
        *((accumulates_without_syncing, k, s) for k in h.KINDS for s in ("ddp", "fsdp2")),
        *((resumes, k, s) for k in h.KINDS for s in ("ddp", "fsdp2")),
        *((uneven_batches_give_every_rank_the_same_memory, k) for k in h.KINDS if "memory" in k),
        *((ddp_keeps_syncing_buffers, through) for through in ("net", "wrapper")),
        *(
            (smoothness_takes_pairs_across_ranks, laplacian, neighbors)
            for laplacian in ("combinatorial", "random-walk")
            for neighbors in (None, 2)
        ),
        *((the_past_weights_are_lent_and_copied, scheme) for scheme in PARALLEL),
        (the_snapshot_is_sharded,),
        (what_cannot_work_is_refused,),
    ]
}


def run_all(rank, folder):
    store, timeout = f"file://{folder}/store", timedelta(seconds=60)
    dist.init_process_group("gloo", store, timeout, world_size=2, rank=rank)
    outcomes = {}
    for number, (name, check) in enumerate(CASES.items()):
        try:
            check(folder / str(number))
            outcomes[name] = "passed"
        except BaseException:
            outcomes[name] = traceback.format_exc()
    torch.save(outcomes, folder / f"{rank}.pt")
    dist.barrier()
    dist.destroy_process_group()


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    """Starting processes is slow, so one pair runs all the cases."""
    folder = tmp_path_factory.mktemp("ranks")
    torch.multiprocessing.spawn(run_all, (folder,), nprocs=2)
    return [torch.load(folder / f"{rank}.pt") for rank in range(2)]


@pytest.mark.parametrize("case", CASES)
def test_on_two_ranks(case, outcomes):
    for of_rank in outcomes:
        assert of_rank[case] == "passed", of_rank[case]
