"""The tables and the picture of ``docs/performance.md``, and the timings on other pages."""

import json
from collections.abc import Iterable
from statistics import median
from typing import Any

from matplotlib.figure import Figure

from benchmarks.options import RESULTS
from benchmarks.publish.markdown import span, table, with_interval
from benchmarks.publish.panels import OURS, RIVAL, legend_above, side_by_side
from benchmarks.speed.workloads import HELD_OUT, WORKLOADS

Timings = dict[str, Any]

_PICTURED = {
    "RetroWrapper\nsnapshot": ("retro loss()", "retro by hand"),
    "DistillWrapper\nsnapshot": ("distill loss()", "distill by hand"),
    "DistillWrapper\nclass memory": ("class memory loss()", None),
    "DistillWrapper\nsample memory": ("distill memory loss()", "memory by hand"),
}
_SCALE = 100  # In percent. The quickest model's bars would flatten all the others.
_LONG_STEP = 0.01


def tables() -> dict[str, str]:
    results, timed = _read(), _timed()
    tool, runs = results["compare"], results["long-run"].values()
    return {
        "hardware": f"Measured on: {results['hardware']}.",
        "milliseconds": _milliseconds(timed),
        "by-hand": _against_hand(timed),
        "compiled": _compiled(timed),
        "logits": _logits(results["logits"]),
        "smoothness": _smoothness(results["smoothness"]),
        "upkeep": (
            f"- `import retroopt` adds {1000 * results['import']:.0f} ms to importing torch.\n"
            f"- `compare` adds {tool['seconds'] / tool['training_seconds'] - 1:.1%} to "
            f"{tool['runs']} runs that train for {tool['training_seconds']:.1f} s in all.\n"
            f"- Over {min(run['steps'] for run in runs):,} steps of the MLP, with a snapshot and "
            f"with a sample memory, a late step took "
            f"{span((run['time_ratio'] for run in runs), '.2f')} times as long as an early one. "
            f"The process grew by {_megabytes(max(run['grown_bytes'] for run in runs))}."
        ),
    }


def headlines() -> dict[str, str]:
    timed = _timed().values()
    long = [result for result in timed if result["plain_seconds"] >= _LONG_STEP]
    snapshots = (_overhead(r, f"{term} loss()") for r in long for term in ("retro", "distill"))
    classes = (_overhead(result, "class memory loss()") for result in long)
    return {
        "long-step": f"{1000 * min(result['plain_seconds'] for result in long):.0f} ms",
        "snapshot-cost": span(snapshots, ".0%"),
        "class-cost": span(classes, ".0%"),
    }


def averages() -> dict[str, str]:
    results = _read()["average"]
    rows = (
        [name, f"{1000 * result['seconds']:.2f} ms"]
        + [with_interval(ratio[0], ratio[1:], ".2f") for ratio in result["to"].values()]
        for name, result in results.items()
    )
    others = (f"ours / {other}" for other in results["lenet"]["to"])
    return {"average": table(["model", "one update", *others], rows)}


def figures() -> dict[str, Figure]:
    def clipped(values: list[float]) -> list[float]:
        return [min(value, _SCALE) for value in values]

    timed = _timed()
    labels = [f"{name}, {1000 * r['plain_seconds']:.3g} ms" for name, r in timed.items()]
    figure, panels = side_by_side(list(_PICTURED), labels, row_height=0.3)
    rows = range(len(timed))
    for axes, (arm, by_hand) in zip(panels, _PICTURED.values(), strict=True):
        overheads = [100 * _overhead(result, arm) for result in timed.values()]
        axes.barh(rows, clipped(overheads), 0.66, color=OURS, alpha=0.3, label="retroopt")
        for row, result in enumerate(timed.values()):
            middle, low, high = (100 * (ratio - 1) for ratio in result["arms"][arm]["to_plain"])
            label = "95% interval" if row == 0 else None
            axes.plot(clipped([low, high]), [row, row], color=OURS, linewidth=1.5, label=label)
            axes.text(1.5 * _SCALE, row, f"{middle:.0f}%", ha="right", va="center")
        if by_hand:
            theirs = [100 * _overhead(result, by_hand) for result in timed.values()]
            axes.plot(
                clipped(theirs), rows, "D", color=RIVAL, markersize=4, label="written by hand"
            )
        axes.set(xlim=(0, 1.6 * _SCALE), xticks=[0, _SCALE / 2, _SCALE])
        axes.spines["bottom"].set_bounds(0, _SCALE)
        axes.grid(False, axis="y")
    panels[0].set_ylabel("model, and the time of its plain step")
    figure.supxlabel(
        f"time added to a step, % (anything over {_SCALE} is drawn at {_SCALE})", fontsize=10
    )
    legend_above(figure, panels[0])
    return {"overheads": figure}


def _read() -> Any:
    return json.loads((RESULTS / "speed-cpu.json").read_text())


def _timed() -> Timings:
    """The models, from the slowest step to the quickest."""
    results = _read()
    names = sorted(WORKLOADS.keys() & results.keys(), key=lambda n: -results[n]["plain_seconds"])
    return {name + " †" * (name in HELD_OUT): results[name] for name in names}


def _overhead(result: Timings, arm: str) -> float:
    return float(result["arms"][arm]["to_plain"][0] - 1)


def _percent(ratio: list[float]) -> str:
    middle, *bounds = (round(100 * (value - 1)) for value in ratio)
    return with_interval(middle, bounds, "+d")


def _megabytes(size: int) -> str:
    return f"{size / 1e6:,.1f} MB" if abs(size) < 1e7 else f"{size / 1e6:,.0f} MB"


def _milliseconds(timed: Timings) -> str:
    arms = {
        "class memory": "class memory loss()",
        "sample memory, in `loss()`": "distill memory loss()",
        "sample memory, in `step()`": "distill memory",
        "the same, with 10 million samples": "distill memory 10M",
        "a sample memory by hand, with no checks": "memory by hand",
        "`RetroWrapper` in warm-up": "retro warm-up",
        "`DistillWrapper` in warm-up, which averages the weights": "distill warm-up",
    }

    def added(arm: str) -> list[str]:
        having = (result for result in timed.values() if arm in result["arms"])
        times = [1000 * result["plain_seconds"] * _overhead(result, arm) for result in having]
        return [f"{median(times):.1f} ms", f"{max(times):.1f} ms"]

    header = ["with no second forward pass", "median over the models", "highest"]
    return table(header, ([name, *added(arm)] for name, arm in arms.items()))


def _against_hand(timed: Timings) -> str:
    def cells(result: Timings) -> Iterable[str]:
        for arm in ("retro loss()", "retro step()", "distill loss()"):
            yield _percent(result["arms"][arm]["to_hand"])
        peaks = (
            result["arms"][a]["peak_bytes"] for a in ("plain", "retro by hand", "retro step()")
        )
        yield " / ".join(map(_megabytes, peaks)).replace(" MB", "")

    header = ["model", "retro `loss()`, %", "retro `step()`, %", "distill `loss()`, %"]
    return table(
        [*header, "peak MB: plain / by hand / ours"],
        ([name, *cells(result)] for name, result in timed.items()),
    )


def _compiled(timed: Timings) -> str:
    return table(
        ["model", "not compiled", "compiled", "by hand", "floor", "compile time"],
        (
            [
                name,
                *(
                    f"{_overhead(r, f'retro {arm}'):.0%}"
                    for arm in ("step()", "compiled", "by hand")
                ),
                f"{r['floor_seconds'] / r['plain_seconds']:.0%}",
                f"{r['arms']['retro compiled']['start_up_seconds']:.0f} s",
            ]
            for name, r in timed.items()
        ),
    )


def _logits(results: Timings) -> str:
    def extra(arm: str, key: str) -> Any:
        return results[arm][key] - results["plain"][key]

    return table(
        ["term", "extra memory", "extra time"],
        (
            [arm, _megabytes(extra(arm, "peak_bytes")), f"{extra(arm, 'seconds'):.1f} s"]
            for arm in results
            if arm != "plain"
        ),
    )


def _smoothness(results: Timings) -> str:
    def cells(forms: Timings) -> Iterable[str]:
        own = forms["random-walk"], forms["combinatorial"]
        yield " / ".join(f"{1000 * form['seconds']:,.1f}" for form in own)
        for other in ("cdist", "supcon"):
            yield " / ".join(f"{form[other][0]:.1f}" for form in own if form.get(other)) or "-"
        yield " / ".join(_megabytes(form["peak_bytes"]) for form in own).replace(" MB", "")

    return table(
        ["rows x dimensions", "ms", "speed-up over `cdist`", "over `SupConLoss`", "peak MB"],
        ([shape, *cells(forms)] for shape, forms in results.items()),
    )
