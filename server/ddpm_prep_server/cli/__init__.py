"""The `ddpm-prep` command."""

import gc
from typing import Any

import click

import ddpm_prep
from ddpm_prep_server.cli import audit, info, preview, record, serve, smoke


class _Failure(click.ClickException):
    exit_code = 2  # 1 is for a check that ran and found something wrong


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except ddpm_prep.Error as error:
            raise _Failure(str(error)) from error


@click.group(
    cls=_Commands,
    commands=[serve.serve, smoke.smoke, info.info, preview.preview, record.record, audit.audit],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(ddpm_prep.__version__, prog_name="ddpm-prep")
def main() -> None:
    """Prepare DDPM-PA training batches over gRPC. The token, if any, is $DDPM_PREP_TOKEN."""
    gc.freeze()  # or Python would walk all that was imported again, on its way out
