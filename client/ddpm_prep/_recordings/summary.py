"""What `ddpm-prep info` says of a recording."""

from pathlib import Path
from typing import Any

from ddpm_prep._recordings import files
from ddpm_prep._recordings.reading import Manifest, PartReader, find_parts

_OF_THE_STATE = (
    *("seed", "image_set", "global_batch_size", "flip"),
    *("timestep_range", "timestep_weights", "shared_timestep"),
)


def summarise(folder: Path) -> dict[str, Any]:
    """Reads every step, to find out whether the recording is whole, unfinished or damaged."""
    manifest = Manifest.read(folder)
    report: dict[str, Any] = {"status": "whole", "steps": manifest.steps, "samples": 0}
    parts = manifest.parts
    if manifest.steps is None:
        parts, _ = find_parts(folder)
        report |= {"status": "unfinished", "steps": sum(part.steps for part in parts)}
    reader, first = PartReader(folder, parts), None
    try:
        if manifest.steps:
            manifest.check_finished(folder)
        for index in range(report["steps"]):
            step = reader.read(index)
            report["samples"] += step.samples
            first = first or step
    except files.Damaged as error:
        report |= {"status": "damaged", "samples": None, "fault": str(error)}
    report["bytes"] = sum(path.lstat().st_size for path in folder.glob("*/*.safetensors"))
    report["run"] = manifest.run | {
        name: (manifest.state or {}).get(name) for name in _OF_THE_STATE
    }
    if first:
        schedule = first.noising().denoising.schedule
        report["first_batch"] = {
            "step": first.fields["step"],
            "shape": first.fields["shape"],
            "schedule": schedule and repr(schedule),
            "prediction_type": first.fields["prediction_type"],
            "tensors": sorted(first.tensors.keys() - {"betas"}),
        }
    return _without_none(report)


def _without_none(report: dict[str, Any]) -> dict[str, Any]:
    return {
        name: _without_none(value) if isinstance(value, dict) else value
        for name, value in report.items()
        if value is not None
    }
