"""The tables of ``docs/performance.md`` and ``docs/averaging.md``."""

import json
from typing import Any

from benchmarks.options import RESULTS
from benchmarks.publish.markdown import table, with_interval
from benchmarks.speed.workloads import HELD_OUT, WORKLOADS


def tables() -> dict[str, str]:
    results = json.loads((RESULTS / "speed-cpu.json").read_text())
    timed = {
        name + " *" * (name in HELD_OUT): results[name] for name in WORKLOADS if name in results
    }
    tool = results["compare"]
    return {
        "hardware": f"Measured on: {results['hardware']}.",
        "retro": _against_hand(timed, "retro"),
        "distill": _against_hand(timed, "distill"),
        "compiled": _compiled(timed),
        "no-past": _without_a_past_pass(timed),
        "peak": _peaks(timed),
        "logits": _logits(results["logits"]),
        "smoothness": _smoothness(results["smoothness"]),
        "long-run": table(
            ["arm", "steps", "step time, last tenth over second tenth", "growth of the process"],
            (
                [
                    arm,
                    f"{run['steps']:,}",
                    f"{run['time_ratio']:.3f}",
                    _megabytes(run["grown_bytes"]),
                ]
                for arm, run in results["long-run"].items()
            ),
        ),
        "upkeep": (
            f"`import retroopt` adds {1000 * results['import']:.0f} ms to importing torch. On "
            f"{tool['runs']} runs that train for {tool['training_seconds']:.1f} s, `compare` "
            f"adds {tool['seconds'] / tool['training_seconds'] - 1:.1%}."
        ),
    }


def averages() -> dict[str, str]:
    results = json.loads((RESULTS / "speed-cpu.json").read_text())["average"]
    rows = (
        [name, f"{1000 * result['seconds']:.2f} ms"]
        + [with_interval(ratio[0], ratio[1:], ".2f") for ratio in result["to"].values()]
        for name, result in results.items()
    )
    others = (f"over {other}" for other in results["lenet"]["to"])
    return {"average": table(["model", "one update", *others], rows)}


def _overhead(result: dict[str, Any], arm: str) -> float:
    return float(result["arms"][arm]["to_plain"][0] - 1)


def _percent(ratio: list[float]) -> str:
    middle, *bounds = (100 * (value - 1) for value in ratio)
    return with_interval(middle, bounds, "+.1f")


def _megabytes(size: int) -> str:
    return f"{size / 1e6:,.2f} MB" if abs(size) < 1e7 else f"{size / 1e6:,.0f} MB"


def _against_hand(timed: dict[str, Any], term: str) -> str:
    forms = ("step()", "loss()")
    return table(
        [
            "workload",
            "plain step",
            "overhead by hand",
            *(f"`{f}` beside by hand, %" for f in forms),
        ],
        (
            [
                name,
                f"{1000 * result['plain_seconds']:.1f} ms",
                f"{_overhead(result, f'{term} by hand'):.0%}",
                *(_percent(result["arms"][f"{term} {form}"]["to_hand"]) for form in forms),
            ]
            for name, result in timed.items()
        ),
    )


def _compiled(timed: dict[str, Any]) -> str:
    def cell(result: dict[str, Any], term: str) -> str:
        ours = _overhead(result, f"{term} compiled")
        return f"{ours:.0%} ({ours / _overhead(result, f'{term} by hand'):.2f})"

    return table(
        ["workload", "retrospective", "distillation", "floor", "eager kernels", "compile time"],
        (
            [
                name,
                cell(result, "retro"),
                cell(result, "distill"),
                f"{result['floor_seconds'] / result['plain_seconds']:.0%}",
                f"{result['kernel_seconds'] / result['plain_seconds']:.0%}",
                f"{result['arms']['retro compiled']['start_up_seconds']:.0f} s",
            ]
            for name, result in timed.items()
        ),
    )


def _without_a_past_pass(timed: dict[str, Any]) -> str:
    arms = ["class memory loss()", "retro memory", "distill memory", "distill memory loss()"]
    arms += ["distill memory 10M", "retro warm-up", "weight=0 loss()", "distill warm-up"]
    return table(
        ["workload", *arms],
        (
            [name, *(_percent(r["arms"][a]["to_plain"]) if a in r["arms"] else "-" for a in arms)]
            for name, r in timed.items()
        ),
    )


def _peaks(timed: dict[str, Any]) -> str:
    arms = ("plain", "retro by hand", "retro step()")
    rows = (
        [name, *(_megabytes(r["arms"][a]["peak_bytes"]) for a in arms)] for name, r in timed.items()
    )
    return table(["workload", *arms], rows)


def _logits(results: dict[str, Any]) -> str:
    def extra(arm: str, key: str) -> Any:
        return results[arm][key] - results["plain"][key]

    return table(
        ["term", "extra peak", "extra time"],
        (
            [arm, _megabytes(extra(arm, "peak_bytes")), f"{extra(arm, 'seconds'):.1f} s"]
            for arm in results
            if arm != "plain"
        ),
    )


def _smoothness(results: dict[str, Any]) -> str:
    def speedup(ratio: list[float] | None) -> str:
        return with_interval(ratio[0], ratio[1:], ".2f") if ratio else "-"

    rows = {
        f"{shape} {form}": own for shape, forms in results.items() for form, own in forms.items()
    }
    others = {"cdist": "speed-up over `cdist`", "supcon": "over `SupConLoss`"}
    return table(
        ["rows x dimensions", "time", *others.values(), "peak"],
        (
            [
                name,
                f"{1000 * result['seconds']:,.1f} ms",
                *(speedup(result.get(other)) for other in others),
                _megabytes(result["peak_bytes"]),
            ]
            for name, result in rows.items()
        ),
    )
