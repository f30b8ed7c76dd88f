import json
from typing import Annotated

from typer import Option

from foveate.cli import options
from foveate.cli.tables import print_table


def data(
    clips: options.Clips,
    model: options.Preset = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON instead of a table.")] = False,
) -> None:
    """Show which clips training would use, and why any is skipped."""
    from foveate.data.clips import read_clips
    from foveate.data.manifest import read_manifest
    from foveate.devices import best_device
    from foveate.train.presets import PRESETS, find_preset

    size = PRESETS[find_preset(model, best_device())].schedule.size
    used = [
        {"path": str(clip.path), "caption": clip.caption, "frames": len(video), "trimmed": trimmed}
        for clip, video, trimmed in read_clips(read_manifest(clips), size, "Reading")
    ]
    if as_json:
        print(json.dumps({"format": "foveate-data", "version": 1, "clips": used}, indent=1))
        return
    rows = (
        (
            f"{row['path']}\n{row['caption']}",
            f"{'first' if row['trimmed'] else 'all'} {row['frames']}",
        )
        for row in used
    )
    print_table(f"Clips at {size.height}×{size.width}", ("clip and caption", "frames"), rows)
