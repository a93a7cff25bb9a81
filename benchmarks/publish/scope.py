"""The tables on where the term helps."""

from benchmarks.paper import scope
from benchmarks.paper.catalogue import WORKLOADS
from benchmarks.publish.gains import exists, gain_cell, load, plain_cell
from benchmarks.publish.markdown import table


def tables() -> dict[str, str]:
    return {
        "controls": _controls(),
        "map": _map(),
        "variants": _variants(),
        "held-out": _held_out(),
        "risks": _risks(),
    }


def _controls() -> str:
    """The planned arm's gain on the test nodes is in the table of verdicts."""

    def column(name: str) -> list[str]:
        test, present = load(name), "paper, present"
        spare, last = (
            test.on(metric, "max") for metric in ("spare_accuracy", "latest_test_accuracy")
        )
        control = [gain_cell(row) for row in test.rows if row.arm == "paper, control"] or ["-"]
        others = (r.row(arm) for r in (spare, last) for arm in ("paper, mean", present))
        return [*control, gain_cell(test.row(present)), *map(gain_cell, others)]

    names = "cora-gcn", "cora-gcn-again", "citeseer-gcn"
    labels = ["test nodes: target half", "test nodes: no past"] + [
        f"{where}: {arm}" for where in ("spare nodes", "last epoch") for arm in ("paper", "no past")
    ]
    return table(["gain", *names], zip(labels, *map(column, names), strict=True))


def _map() -> str:
    result, arms = load("cora-map"), [f"period {period}" for period in scope.PERIODS]

    def cells(dropout: float) -> list[object]:
        rows = [result.row(arm, dropout=dropout) for arm in arms]
        return [dropout, plain_cell(result, rows[0]), *map(gain_cell, rows)]

    return table(["dropout", "plain", *arms], map(cells, scope.DROPOUTS))


def _variants() -> str:
    rows = (row for row in load("cora-variants").rows if row.arm not in ("plain", "period 2"))
    return table(["change", "gain"], ([row.arm, gain_cell(row)] for row in rows))


def _held_out() -> str:
    def cells(name: str) -> list[object]:
        if not exists(name):
            return [name, WORKLOADS[name].seeds, "-", "not run", "-"]
        result, row = load(name), load(name).row(scope.ADVICE)
        spare = [r for r in result.other_rows.get("spare_accuracy", []) if r.arm == row.arm]
        on_spare = gain_cell(spare[0]) if spare else "-"
        return [name, row.seeds, plain_cell(result, row), gain_cell(row), on_spare]

    names = [*scope.HELD_OUT, "cora-gcn-tuned"]
    return table(
        ["workload", "seeds", "plain accuracy", "gain", "on the spare nodes"], map(cells, names)
    )


def _risks() -> str:
    settings = [(0.0, "period 1"), (0.0, "period 10"), (0.5, "period 10")]
    return table(
        ["workload", *(f"dropout {dropout:g}, {arm}" for dropout, arm in settings)],
        (
            [name, *(gain_cell(load(name).row(arm, dropout=dropout)) for dropout, arm in settings)]
            for name in scope.WORKLOADS
            if name.endswith("-risks") and exists(name)
        ),
    )
