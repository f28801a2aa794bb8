"""The client of ddpm-prep, a service that prepares DDPM-PA training batches."""

from ddpm_prep._audit.live import audit_models
from ddpm_prep._audit.report import Finding, Report, Unchecked
from ddpm_prep._batches.batch import Batch, concatenate
from ddpm_prep._client.client import Client
from ddpm_prep._core.image_set import ImageSet
from ddpm_prep._core.info import Info, Limits, ModelInfo
from ddpm_prep._core.schedules.schedule import Schedule
from ddpm_prep._files.images import find_images, load_captions, load_images
from ddpm_prep._recordings.record import record
from ddpm_prep._recordings.replay import ReplayStream, replay
from ddpm_prep._streams.loader import LoaderStream
from ddpm_prep._streams.stats import Stats
from ddpm_prep._streams.stream import BatchStream
from ddpm_prep.errors import (
    Busy,
    Error,
    InvalidInput,
    MissingExtra,
    MissingOutput,
    ModelMismatch,
    TooLarge,
    Unauthenticated,
    Unavailable,
)

__version__ = "0.3.0"

__all__ = [
    "Batch",
    "BatchStream",
    "Busy",
    "Client",
    "Error",
    "Finding",
    "ImageSet",
    "Info",
    "InvalidInput",
    "Limits",
    "LoaderStream",
    "MissingExtra",
    "MissingOutput",
    "ModelInfo",
    "ModelMismatch",
    "ReplayStream",
    "Report",
    "Schedule",
    "Stats",
    "TooLarge",
    "Unauthenticated",
    "Unavailable",
    "Unchecked",
    "audit_models",
    "concatenate",
    "find_images",
    "load_captions",
    "load_images",
    "record",
    "replay",
]
