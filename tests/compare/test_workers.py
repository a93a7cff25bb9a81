"""Every way of running in parallel gives the results of ``n_jobs=1``."""

import json
import os
import pickle
import signal
import sys
import threading
from functools import partial

import joblib
import pytest
import torch
from dask.distributed import Client

from tests import helpers as h
from tests.compare.test_runner import compare, histories, train

CONFIG = """
import threading

LR, WIDTH, EPOCHS = 0.01, 4, 1
LOCK = threading.Lock()
augmentation = {"noise": 0.0}

class Schedule:
    gamma = 1.0

class Log:
    scale = 1.0
    def __init__(self):
        self.file = open(__file__)

log = Log()

def activation():
    return "Tanh"
"""

# What else modules hold. All of it must still work in a worker.
ODDS_AND_ENDS = """
import abc, contextlib, dataclasses, enum, functools, logging, re, sys, typing, torch

T = typing.TypeVar("T")
MISSING, OUT, LOG, WORD = object(), sys.stderr, logging.getLogger("mine"), re.compile("a")
TABLE, REGISTRY, STREAM = torch.ones(300_000), {}, (i for i in range(3))

class Colour(enum.Enum):
    RED = 1

class Bits(enum.IntFlag):
    A = 1
    B = 2

class Point(typing.NamedTuple):
    x: int = 1

class Options(typing.TypedDict):
    x: int

@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    x: int = 1
    colour: Colour = Colour.RED

@dataclasses.dataclass
class Settings:
    x: int = 1
    names: list = dataclasses.field(default_factory=list)

class Base(abc.ABC, typing.Generic[T]):
    @abc.abstractmethod
    def f(self): ...

class Box[U]:
    size: int = 1
    def same[V](self, value: V) -> V: return value

type Number = int | float

class Child(Base[int]):
    def __init__(self):
        super().__init__()
    def f(self): return 1
    @property
    def p(self): return 1
    @functools.cached_property
    def c(self): return 1
    @classmethod
    def k(cls): return 1
    @staticmethod
    def s(): return 1

settings, frozen, net = Settings(), Frozen(), torch.nn.Linear(1, 1)
REGISTRY["child"] = Child

@functools.cache
def cached(): return 1

@contextlib.contextmanager
def context(): yield 1

@torch.no_grad()
def total(given=MISSING, held=settings):
    assert given is MISSING and held is settings and frozen.colour is Colour(1) and Bits(3)
    assert Settings().names == [] and dataclasses.asdict(Frozen()) and OUT is sys.stderr
    child = REGISTRY["child"]()
    with context() as one:
        ones = [one, child.f(), child.p, child.c, child.k(), child.s(), cached(), Point().x]
    return sum(ones) * held.x * TABLE[0].item() * net.bias.abs().item()
"""

DATA = """
import torch
from config import augmentation

class Noisy(torch.utils.data.Dataset):
    x = torch.linspace(-9, 9, 160).view(32, 5).sin()

    def __len__(self):
        return 32

    def __getitem__(self, i):
        x = self.x[i].to(torch.get_default_dtype())
        return x + augmentation["noise"] * torch.randn(5), x.argmax()

loader = torch.utils.data.DataLoader(
    Noisy(), 8, shuffle=True, num_workers=2, generator=torch.Generator().manual_seed(0)
)
"""

SCRIPT = """
import argparse, importlib, json, multiprocessing, os, pathlib
from random import uniform

import joblib, torch
import torch.nn.functional as F

import config, data, late, odds, retroopt
from config import augmentation

def train(seed, wrap, noise):
    augmentation["noise"] = noise
    tf32 = torch.backends.cuda.matmul.allow_tf32 + 2 * torch.backends.cudnn.allow_tf32
    act = getattr(torch.nn, config.activation())()
    width = config.WIDTH + importlib.import_module("late").EXTRA
    model = torch.nn.Sequential(torch.nn.Linear(5, width), act, torch.nn.Linear(width, 5))
    lr = config.LR * config.log.scale * uniform(1, 2) * float(os.environ.get("BOOST", 1))
    opt = wrap(torch.optim.SGD(model.parameters(), lr, args.momentum), model)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(opt, config.Schedule.gamma)
    for _ in range(config.EPOCHS):
        for x, y in data.loader:
            opt.step(lambda net: net(x), target=y, criterion=F.cross_entropy)
        scheduler.step()
        yield {"loss": F.cross_entropy(model(x), y) + odds.total() + tf32}

def table(n_jobs):
    result = retroopt.compare(
        train, metric="loss", goal="min", seeds=2, grid={"noise": [0.1]}, n_jobs=n_jobs,
        arms={"retro": retroopt.RetroWrapper}, directory=None, progress=False,
    )
    return [[row.arm, row.mean, row.interval, row.failed, row.verdict] for row in result.rows]

def edit(old, new):
    file = pathlib.Path(config.__file__)
    file.write_text(file.read_text().replace(old, new))

if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--lr", type=float)
    parser.add_argument("--momentum", type=float)
    parser.add_argument("--backend")
    parser.add_argument("--start")
    args = parser.parse_args()
    multiprocessing.set_start_method(args.start)
    config.LR, config.EPOCHS, config.Schedule.gamma, config.log.scale = args.lr, 2, 0.5, 0.7
    late.EXTRA, odds.settings.x, odds.TABLE[0] = 3, 2, 5
    with joblib.parallel_config(args.backend):
        tables = [table(2), table(1)]
        if (args.backend, args.start) == ("loky", "fork"):  # Only forked loaders see the dtype.
            edit("Tanh", "Softsign")
            importlib.reload(config)
            edit("Softsign", "Sigmoid")  # Edited and not reloaded: this process has Softsign.
            torch.set_default_dtype(torch.float64)
            torch.set_float32_matmul_precision("high")
            torch.backends.cudnn.allow_tf32 = False
            os.environ["BOOST"] = "3"
            tables += [table(2), table(1)]
    print(json.dumps(tables))
"""


@pytest.mark.parametrize("start", ["fork", "forkserver"])
@pytest.mark.parametrize("backend", ["loky", "multiprocessing"])
def test_an_ordinary_script_gives_the_same_table_in_parallel(tmp_path, backend, start):
    files = {"config": CONFIG, "data": DATA, "odds": ODDS_AND_ENDS, "late": "EXTRA = 0"}
    for name, source in (files | {"script": SCRIPT}).items():
        (tmp_path / f"{name}.py").write_text(source)
    options = "--lr=0.5", "--momentum=0.9", "--backend", backend, "--start", start
    done = h.python("script.py", *options, cwd=tmp_path)
    tables = json.loads(done.stdout)
    assert tables[::2] == tables[1::2]
    assert len(set(map(str, tables))) == len(tables) // 2
    assert not any(failed for table in tables for *_, failed, _ in table)


ONE_FILE = """
import json, multiprocessing, sys, typing
import torch, retroopt

SCALE = 1

class Batch(typing.NamedTuple):
    x: torch.Tensor

class Rows(torch.utils.data.Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, i):
        return SCALE * (i + torch.rand(1))

def collate(rows):
    return Batch(torch.stack(rows))

def train(seed, wrap):
    model = torch.nn.Linear(1, 1)
    opt = wrap(torch.optim.SGD(model.parameters(), 0.1), model)
    for batch in torch.utils.data.DataLoader(Rows(), 4, num_workers=1, collate_fn=collate):
        assert type(batch) is Batch
        model(batch.x).sum().backward()
        opt.step()
    return model.weight.item()

if __name__ == "__main__":
    multiprocessing.set_start_method(sys.argv[1])
    SCALE = 2  # Only a forked loader sees this.
    options = {"goal": "min", "seeds": 1, "arms": {"twin": retroopt.Arm()}, "directory": None}
    results = [retroopt.compare(train, n_jobs=n_jobs, **options) for n_jobs in (1, 2)]
    print(json.dumps([[run.history for run in result.runs] for result in results]))
"""


@pytest.mark.parametrize("command", ["script.py fork", "script.py forkserver", "-m script spawn"])
def test_a_loaders_workers_find_a_data_set_that_the_script_defines(command, tmp_path):
    (tmp_path / "script.py").write_text(ONE_FILE)
    serial, parallel = json.loads(h.python(*command.split(), cwd=tmp_path).stdout)
    assert all(serial)
    assert parallel == serial


ANNOTATED = """
import dataclasses, torch, retroopt

@dataclasses.dataclass
class Settings:
    lr: Unknown = 0.1

class Net(torch.nn.Linear):
    size: Unknown

    def train(self, mode: Unknown = True) -> Net:
        return super().train(mode)

class Own(retroopt.RetroWrapper):
    def __init__(self, optimizer: Unknown, model: Net):
        super().__init__(optimizer, model, warmup=0)

def train(seed: int, wrap: Unknown) -> Unknown:
    def forward(net: Unknown) -> Unknown:
        return net(torch.ones(2, 1))

    model, target = Net(1, 2), torch.tensor([0, 1])
    opt = wrap(torch.optim.SGD(model.parameters(), Settings().lr), model)
    for _ in range(3):
        yield opt.step(forward, target=target, criterion=torch.nn.functional.cross_entropy)

annotate = train.__annotate__
result = retroopt.compare(train, goal="min", seeds=1, arms={"own": Own}, n_jobs=2, directory=None)
assert [run.error for run in result.runs] == [None, None], result.runs
assert train.__annotate__ is annotate
"""


@pytest.mark.skipif(sys.version_info < (3, 14), reason="needs deferred annotations")
def test_annotations_may_name_what_only_a_type_checker_imports():
    h.python("-c", ANNOTATED)


NEWER_SYNTAX = """
lazy import torch.nn.functional as F
import torch, retroopt, config

type Pair[T] = tuple[T, T]
type Tree = list[Tree] | int

class Rows(torch.utils.data.Dataset):
    def __len__(self):
        return 2

    def __getitem__(self, i):
        return torch.ones(1)

def train(seed: Tree, wrap) -> Pair[float]:
    model = torch.nn.Linear(1, 1)
    wrap(torch.optim.SGD(model.parameters()), model)
    return F.tanh(model(*torch.utils.data.DataLoader(config.ROWS, 2, num_workers=1))).sum()

if __name__ == "__main__":
    config.ROWS = Rows()
    arms = {"twin": retroopt.Arm()}
    result = retroopt.compare(train, goal="min", seeds=1, arms=arms, n_jobs=2, directory=None)
    assert [run.error for run in result.runs] == [None, None], result.runs
"""


@pytest.mark.skipif(sys.version_info < (3, 15), reason="needs lazy imports")
def test_lazy_imports_aliases_and_the_scripts_data_set_in_a_module(tmp_path):
    (tmp_path / "script.py").write_text(NEWER_SYNTAX)
    (tmp_path / "config.py").write_text("lazy import not_installed")
    h.python("script.py", cwd=tmp_path)


COPIED_NAMES = """
import torch, retroopt, helper, config

def train(seed, wrap):
    model = torch.nn.Linear(1, 1)
    wrap(torch.optim.SGD(model.parameters()), model)
    return helper.rate()

if __name__ == "__main__":
    config.LR = 0.5
    arms = {"twin": retroopt.Arm()}
    result = retroopt.compare(train, goal="min", seeds=2, arms=arms, n_jobs=2, directory=None)
    assert [row.mean for row in result.rows] == [0.5, 0.5], result.runs
"""
HELPERS = {
    "late": "def rate():\n    import late\n    return late.LR",
    "file": "import pkgutil\ndef rate():\n    return float(pkgutil.get_data('config', 'lr.txt'))",
    "lazy": "lazy from config import LR\ndef rate():\n    return LR",
}


@pytest.mark.parametrize("how", HELPERS if sys.version_info >= (3, 15) else ["late", "file"])
def test_a_name_that_is_imported_during_a_run_has_its_present_value(how, tmp_path):
    files = {"config": "LR = 0.1", "late": "from config import LR", "helper": HELPERS[how]}
    (tmp_path / "lr.txt").write_text("0.5")
    for name, source in (files | {"script": COPIED_NAMES}).items():
        (tmp_path / f"{name}.py").write_text(source)
    h.python("script.py", cwd=tmp_path)


FORKED = """
import joblib, multiprocessing, signal, torch, retroopt

multiprocessing.set_start_method("fork")

def train(seed, wrap):
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    model = torch.nn.Linear(1, 1)
    wrap(torch.optim.SGD(model.parameters()), model).step()
    return model.bias.item()

arms = {"twin": retroopt.Arm()}
with joblib.parallel_config("multiprocessing"):
    result = retroopt.compare(train, goal="min", seeds=2, arms=arms, n_jobs=2, directory=None)
assert [run.status for run in result.runs] == ["finished"] * 4
"""


def test_a_forked_worker_ends_at_once_when_it_is_told_to():
    h.python("-c", FORKED)


@pytest.mark.parametrize("backend", ["loky", "threading"])
def test_parallel_and_serial_runs_agree(backend):
    with joblib.parallel_config(backend):
        assert histories(compare(train, n_jobs=2)) == histories(compare(train))


def test_a_worker_that_the_system_kills_is_no_loss_for_its_arm(tmp_path, capsys):
    def doomed(seed, wrap):
        if seed == 3 and os.getpid() != parent:
            os.kill(os.getpid(), signal.SIGKILL)
        return train(seed, wrap)

    parent, run = os.getpid(), partial(compare, doomed, seeds=4, directory=tmp_path)
    with pytest.raises(RuntimeError, match="terminated"):
        run(n_jobs=2)
    assert "run it again with resume=True" in capsys.readouterr().err
    assert {run.status for run in run(resume=True).runs} == {"finished"}


def test_an_object_that_cannot_reach_a_worker_is_named(tmp_path):
    with open(tmp_path / "log", "w") as log, pytest.raises(pickle.PicklingError, match="n_jobs=1"):
        compare(lambda seed, wrap: print(file=log), n_jobs=2)


def test_a_dask_cluster():
    cluster = {"n_workers": 1, "threads_per_worker": 2, "host": "127.0.0.1"}
    with Client(**cluster, dashboard_address=None), joblib.parallel_config("dask"):
        on_dask = compare(train, n_jobs=-1)
    assert histories(on_dask) == histories(compare(train))


class OwnOptimizer(torch.optim.Optimizer):
    def step(self):
        """torch wraps this when it makes the first instance, which no worker has."""


def test_an_optimizer_class_that_was_used_here_alone_travels():
    OwnOptimizer(h.make_model().parameters(), {})
    assert histories(compare(train, n_jobs=2)) == histories(compare(train))


def test_what_the_compiler_leaves_in_a_module_does_not_travel(monkeypatch):
    def compiled(lock=threading.Lock()):  # noqa: B008
        """Like torch's, it cannot be pickled, although its attributes can."""

    compiled.marker = True
    monkeypatch.setattr(h, "__compiled_fn_1", compiled, raising=False)
    assert histories(compare(train, n_jobs=2)) == histories(compare(train))
