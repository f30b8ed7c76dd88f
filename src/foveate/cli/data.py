import json
from typing import Annotated

from typer import Option

from foveate.cli import options
from foveate.cli.tables import print_table


def data(
    clips: options.Clips,
    model: options.Start = None,
    config: options.Toml = None,
    size: options.Sizes = None,
    frames: options.Lengths = None,
    fps: options.Fps = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON instead of a table.")] = False,
) -> None:
    """Show what training would take from each clip, and why any is skipped."""
    from foveate.data.manifest import read_manifest

    listed = read_manifest(clips)
    given = options.training_settings(config, size, frames, fps, model=model)
    from foveate.data.clips import survey
    from foveate.train.settings import new_job

    found = survey(listed, new_job(given).settings.data)
    later = {piece.clip for piece in found.held_out if piece.start}
    uses = {p.clip: (p, "validation") for p in found.held_out if not p.start}
    uses |= {p.clip: (p, "both" if p.clip in later else "training") for p in found.training}
    used = [
        {
            "path": str(piece.clip.path),
            "caption": piece.clip.caption,
            "bucket": piece.bucket,
            "frames": piece.frames,
            "trimmed": piece.trimmed,
            "use": use,
        }
        for piece, use in (uses[clip] for clip in listed if clip in uses)
    ]
    if as_json:
        skipped = [{"path": str(clip.path), "reason": why} for clip, why in found.skipped]
        document = {"format": "foveate-data", "version": 1, "clips": used, "skipped": skipped}
        print(json.dumps(document, indent=1))
        return
    rows = (
        (
            f"{row['path']}\n{row['caption']}",
            str(row["bucket"]),
            f"{'first' if row['trimmed'] else 'all'} {row['frames']}",
            str(row["use"]),
        )
        for row in used
    )
    print_table("Clips", ("clip and caption", "bucket", "frames", "use"), rows)
