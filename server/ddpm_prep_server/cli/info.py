"""`ddpm-prep info`."""

import json
from pathlib import Path
from typing import Any

import click

from ddpm_prep._recordings.summary import summarise
from ddpm_prep.errors import printable
from ddpm_prep_server.cli.options import connect, connecting, hosting, option


@click.command()
@click.argument("folder", type=click.Path(path_type=Path), required=False)
@option("--json", "as_json", is_flag=True, help="Print JSON.")
@connecting
@hosting
def info(folder: Path | None, as_json: bool, **options: Any) -> None:
    """Show a server's version, device, models and limits, or else the recording in FOLDER.

    Every step of a recording is read. The exit status is 1 if it is unfinished or damaged.
    """
    report = _of_server(options) if folder is None else summarise(folder)
    lines = map(printable, _outline(report))
    click.echo(json.dumps(report, indent=2) if as_json else "\n".join(lines))
    if folder is not None and report["status"] != "whole":
        raise SystemExit(1)


def _of_server(options: dict[str, Any]) -> dict[str, Any]:
    if not options["address"]:
        click.echo("This is a private server. For a running one, pass --address.", err=True)
    with connect(**options) as client:
        found = client.info()
    models = {
        name: {key: value for key, value in vars(model).items() if "name" not in key}
        | {"schedule": repr(model.schedule), "prediction_type": model.schedule.prediction_type}
        for name, model in found.models.items()
    }
    return vars(found) | {"models": models, "limits": vars(found.limits)}


def _outline(report: dict[str, Any], indent: str = "") -> list[str]:
    lines = []
    for key, value in report.items():
        if isinstance(value, dict) and value:
            lines += [f"{indent}{key}:", *_outline(value, indent + "  ")]
        else:
            text = ", ".join(map(str, value)) if isinstance(value, tuple | list | dict) else value
            lines.append(f"{indent}{key}: {'any' if text is None else str(text) or 'none'}")
    return lines
