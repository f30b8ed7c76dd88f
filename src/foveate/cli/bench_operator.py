"""Prints the results of the operator benchmark."""

from typing import Any

from foveate.cli.tables import print_table

_COLUMNS = {
    "share": ("keys", "{:.1%}"),
    "error": ("error", "{:.3f}"),
    "forward_ms": ("fwd ms", "{:.2f}"),
    "backward_ms": ("bwd ms", "{:.2f}"),
    "host_ms": ("CPU ms", "{:.2f}"),
    "forward_tflops": ("fwd TF/s", "{:.0f}"),
    "backward_tflops": ("bwd TF/s", "{:.0f}"),
    "forward_ratio": ("fwd", "{:.2f}×"),
    "both_ratio": ("both", "{:.2f}×"),
    "peak_gib": ("GiB", "{:.1f}"),
}


def print_results(results: dict[str, Any]) -> None:
    for case in results["cases"]:
        title = (
            f"{results['device']}, {results['dtype']}, grid {'×'.join(map(str, case['grid']))}, "
            f"{case['heads']} heads of {case['head_dim']}, {case['inputs']} inputs"
        )
        cells = [
            [row["name"]]
            + [
                "-" if row.get(k) is None else form.format(row[k])
                for k, (_, form) in _COLUMNS.items()
            ]
            for row in case["rows"]
        ]
        print_table(title, ["", *(name for name, _ in _COLUMNS.values())], cells)
        for row in case["rows"]:
            if "failed" in row:
                print(f"{row['name']} failed: {row['failed']}")
            for direction, stages in row.get("stages", {}).items():
                parts = ", ".join(f"{stage} {ms:.2f}" for stage, ms in stages.items())
                print(f"{row['name']}, keep {row['keep']:g}, {direction} ms: {parts}")
        for name, times in case.get("selection", {}).items():
            parts = ", ".join(f"{ms:.2f} {unit.replace('_', ' ')}" for unit, ms in times.items())
            print(f"Selecting with {name} scores: {parts}")
    for step in results["steps"]:
        print(
            "\nA training step of {blocks} blocks, {heads} heads of {head_dim}, {tokens} tokens, "
            "keep {keep:g}: dense {dense_ms:.0f} ms, Foveate ({backend}) {ms:.0f} ms, "
            "{ratio:.2f}×; the gradient differs from dense by {gradient_error:.3f}".format(**step)
        )
        for stage, ms in enumerate(step.get("stages_ms", []), 1):
            ratio = step["dense_ms"] / ms
            print(f"With learned predictors, in stage {stage}: {ms:.0f} ms, {ratio:.3f}×")
        if ms := step.get("distilling_ms"):
            print(f"Distilling, with the dense teacher: {ms:.0f} ms, {step['dense_ms'] / ms:.2f}×")
