"""The client: the one entry point to a ddpm-prep server."""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from typing import Any

from ddpm_prep._audit.report import Report
from ddpm_prep._batches.batch import Batch
from ddpm_prep._batches.download import fetch_now
from ddpm_prep._batches.uploads import Uploader
from ddpm_prep._client import audits
from ddpm_prep._client.arguments import Arguments, choose_layout, read_request, start_and_stop
from ddpm_prep._client.catalog import Catalog
from ddpm_prep._client.items import MAX_BATCH_SIZE, ItemReader
from ddpm_prep._core import arrays, dtypes, rules
from ddpm_prep._core.conditioning import read_conditions, read_prompts
from ddpm_prep._core.denoising import Denoising
from ddpm_prep._core.formulas import PredictionType
from ddpm_prep._core.image_set import ImageSet
from ddpm_prep._core.info import Info
from ddpm_prep._core.layout import read_outputs
from ddpm_prep._core.schedules.schedule import Schedule
from ddpm_prep._streams.cursor import Cursor
from ddpm_prep._streams.loader import LoaderStream
from ddpm_prep._streams.plan import Plan
from ddpm_prep._streams.prefetch import Prefetcher
from ddpm_prep._streams.ranks import StepHistory, find_share
from ddpm_prep._streams.stream import BatchStream
from ddpm_prep._transport import background
from ddpm_prep._transport.connection import Connection, check_process, tls_credentials
from ddpm_prep._wire import channel
from ddpm_prep._wire.channel import PathLike
from ddpm_prep.errors import InvalidInput

DEFAULT_TIMEOUT_S = 120.0


class Client:
    """A connection to one server or its replicas. Threads may share it; processes may not.

    Args:
        address: host:port, unix:PATH or any gRPC target. The default is $DDPM_PREP_ADDRESS, else
            127.0.0.1:50051.
        token: The server's bearer token. The default is $DDPM_PREP_TOKEN.
        timeout: The most seconds to wait without any progress, retries included.
        tls: Use TLS with the system's roots. Each of the next four settings implies it.
        tls_ca: A PEM file of roots to trust instead.
        tls_server_name: The name on the server's certificate, if it is not the address's host.
        client_cert, client_key: PEM files for mutual TLS.
        plaintext_token: Allow the token to leave this machine without TLS.
        shared_memory: Pass tensors through it if the server is on this host. False forces the wire.
    """

    def __init__(
        self,
        address: str | None = None,
        *,
        token: str | None = None,
        timeout: float = DEFAULT_TIMEOUT_S,
        tls: bool = False,
        tls_ca: PathLike | None = None,
        tls_server_name: str | None = None,
        client_cert: PathLike | None = None,
        client_key: PathLike | None = None,
        plaintext_token: bool = False,
        shared_memory: bool = True,
    ) -> None:
        check_process()
        secure = tls or tls_ca or tls_server_name or client_cert or client_key
        self._connection = Connection(
            address or os.environ.get("DDPM_PREP_ADDRESS") or channel.DEFAULT_ADDRESS,
            os.environ.get("DDPM_PREP_TOKEN") if token is None else token,
            timeout,
            tls_credentials(tls_ca, client_cert, client_key) if secure else None,
            tls_server_name,
            plaintext_token,
            shared_memory,
        )
        self._caller_id = os.urandom(16).hex()
        self._history = StepHistory()
        self._catalog = Catalog(self._connection)
        self._streams: weakref.WeakSet[Cursor] = weakref.WeakSet()

    @property
    def address(self) -> str:
        return self._connection.address

    def prepare(
        self,
        images: Any,
        *,
        noise: Any = None,
        seed: int | None = None,
        step: int = 0,
        batch_size: int | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        alpha_bar_t: Any = None,
        timesteps: Any = None,
        timestep_weights: Any = None,
        timestep_range: Sequence[int] | None = None,
        schedule: Schedule | None = None,
        source: Any = None,
        adapted: Any = None,
        prediction_type: PredictionType | None = None,
        conditions: Mapping[str, Any] | None = None,
        source_conditions: Mapping[str, Any] | None = None,
        prompts: str | Iterable[str] | None = None,
        source_prompts: str | Iterable[str] | None = None,
        outputs: Iterable[str] | None = None,
        dtype: Any = None,
        device: Any = None,
    ) -> Batch:
        """Noise `images`, and reconstruct them from each branch given.

        Args:
            images: [batch, channels, height, width]. uint8 is pixels, and maps to -1..1. A hosted
                pipeline encodes pixels, and takes anything else as scaled latents.
            noise, seed: Exactly one. Seeded noise also depends on `step`, `rank` and `world_size`.
            batch_size: The size that steps count in, if this batch is shorter.
            alpha_bar_t, timesteps: One of them, with one value or one per sample. With a seed and
                neither, the timesteps are drawn.
            timestep_weights: The relative chance of drawing each entry of the schedule.
            timestep_range: The entries to draw from, as (start, stop) with stop excluded.
            schedule: What timesteps mean. A hosted model brings its own.
            source, adapted: A prediction, or a callable `f(x_t, timesteps, **conditions)`.
                `source` may also name a hosted model.
            prediction_type: The default is the schedule's, else "epsilon".
            conditions: Keyword arguments for the denoisers. Each is an array with one row per
                sample, or a number for all samples.
            prompts: One string or one per sample, which a hosted pipeline embeds as conditions.
            source_conditions, source_prompts: What the source gets in place of those two.
            outputs: The tensors to fetch. The default is x_t, each branch's x0_hat, and the
                target if the noise is seeded.
            dtype: The results' type. The default is float32, or float64 if an input is.
            device: Return torch tensors there. The default is the kind that `images` is.
        """
        return self._fetch(
            Arguments(
                images=images,
                noise=noise,
                seed=seed,
                step=step,
                batch_size=batch_size,
                rank=rank,
                world_size=world_size,
                alpha_bar_t=alpha_bar_t,
                timesteps=timesteps,
                timestep_weights=timestep_weights,
                timestep_range=timestep_range,
                schedule=schedule,
                source=source,
                adapted=adapted,
                prediction_type=prediction_type,
                conditions=conditions,
                source_conditions=source_conditions,
                prompts=prompts,
                source_prompts=source_prompts,
                outputs=outputs,
                dtype=dtype,
                device=device,
            )
        )

    def prepare_each(
        self,
        items: Iterable[Any],
        *,
        arguments: Callable[[Any], Mapping[str, Any]] | None = None,
        prefetch: int | None = None,
        seed: int | None = None,
        batch_size: int | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        **keywords: Any,
    ) -> LoaderStream:
        """`prepare` each item of a loader, in order and ahead of the trainer. One loop an epoch.

        Args:
            items: This rank's DataLoader, or any iterable. Only the thread that loops advances it.
            arguments: Gives the keywords of `prepare` that vary. Without it an item is `images`.
            prefetch: How many items to pull ahead of the one that the trainer has. The default is
                2, or two blocks if the model has `look_ahead`. A block has at most this many.
            seed: The same on every rank. Leave it out if the items bring their noise.
            batch_size: The most samples in an item, which positions count in. 65536 by default.
            rank, world_size: The default is torch.distributed's, else RANK and WORLD_SIZE.
            keywords: Those of `prepare` that are the same for all items, except `step`.
        """
        if isinstance(items, str | bytes) or not (
            isinstance(items, Iterable) or hasattr(items, "__getitem__")
        ):
            raise InvalidInput(f"items is a {type(items).__name__}; it must be iterable, by batch")
        ahead = Prefetcher(self._connection, prefetch, equal_steps=False)
        seed = None if seed is None else rules.seed(seed)
        size = MAX_BATCH_SIZE if batch_size is None else batch_size
        share = find_share(rules.integer("batch_size", size, 1, MAX_BATCH_SIZE), rank, world_size)
        reader = ItemReader(self._catalog, arguments, keywords, seed, share.batch_size, share.rank)
        stream = LoaderStream(ahead, items, share, reader)
        self._streams.add(stream)
        return stream

    def reconstruct(
        self,
        x_t: Any,
        *,
        alpha_bar_t: Any = None,
        timesteps: Any = None,
        schedule: Schedule | None = None,
        source: Any = None,
        adapted: Any = None,
        prediction_type: PredictionType | None = None,
        conditions: Mapping[str, Any] | None = None,
        source_conditions: Mapping[str, Any] | None = None,
        prompts: str | Iterable[str] | None = None,
        source_prompts: str | Iterable[str] | None = None,
        outputs: Iterable[str] | None = None,
    ) -> Batch:
        """Reconstruct the clean images from a noised batch. The arguments are as in `prepare`."""
        rules.check_some_branch(source is not None or adapted is not None)
        return self._fetch(
            Arguments(
                x_t=x_t,
                alpha_bar_t=alpha_bar_t,
                timesteps=timesteps,
                schedule=schedule,
                source=source,
                adapted=adapted,
                prediction_type=prediction_type,
                conditions=conditions,
                source_conditions=source_conditions,
                prompts=prompts,
                source_prompts=source_prompts,
                outputs=outputs,
            )
        )

    def upload(
        self,
        images: Any,
        *,
        conditions: Mapping[str, Any] | None = None,
        source_conditions: Mapping[str, Any] | None = None,
        prompts: str | Iterable[str] | None = None,
        source_prompts: str | Iterable[str] | None = None,
    ) -> ImageSet:
        """Send pixels or latents for `batches` to draw from. The arguments are as in `prepare`."""
        host = self._catalog.read_batch("images", images)
        self._catalog.check_set(host)
        count = len(host)
        image_set = ImageSet(
            host,
            read_conditions("conditions", conditions, count),
            arrays.kind_of(images),
            None
            if source_conditions is None
            else read_conditions("source_conditions", source_conditions, count),
            read_prompts("prompts", prompts, count),
            read_prompts("source_prompts", source_prompts, count),
        )
        Uploader(image_set).upload(self._connection)
        return image_set

    def batches(
        self,
        image_set: ImageSet,
        *,
        batch_size: int,
        seed: int,
        start_step: int = 0,
        steps: int | None = None,
        schedule: Schedule | None = None,
        source: str | None = None,
        flip: bool = False,
        timestep_range: Sequence[int] | None = None,
        timestep_weights: Any = None,
        shared_timestep: bool = False,
        rank: int | None = None,
        world_size: int | None = None,
        prefetch: int | None = None,
        device: Any = None,
        outputs: Iterable[str] | None = None,
        dtype: Any = None,
    ) -> BatchStream:
        """Stream shuffled, noised batches. Iterate the result directly, with no DataLoader.

        Args:
            batch_size: Samples per step on this rank.
            seed: The same on every rank. It fixes each sample's image, flip, timestep and noise.
            start_step, steps: The first step and the exclusive end. None is endless.
            source: The name of a hosted model, which the server runs ahead of the trainer.
            flip: Mirror each image with probability one half.
            timestep_range: (start, stop), with stop excluded. The default is the whole schedule.
            shared_timestep: One timestep for each global batch, not for each sample.
            rank, world_size: The default is torch.distributed's, else RANK and WORLD_SIZE.
            prefetch: How many finished batches to keep ready. The default is as in `prepare_each`.
            device: Yield torch tensors there. The default is the kind that was uploaded.
            schedule, timestep_weights, outputs, dtype: As in `prepare`.
        """
        if not isinstance(image_set, ImageSet):
            raise InvalidInput(
                f"image_set is a {type(image_set).__name__}; it must come from client.upload"
            )
        if not isinstance(source, str | None):
            raise InvalidInput(
                f"source is a {type(source).__name__}; a stream takes the name of a hosted model. "
                "For a local one, call batch.reconstruct on its prediction"
            )
        if flip:
            rules.check_can_flip(image_set.shape)
        model, embeddings = self._catalog.model(source)
        denoising = Denoising.read(schedule, None, model)
        denoising.for_source(
            image_set.for_trainer, image_set.source_conditions, image_set.source_prompts
        )
        share = find_share(batch_size, rank, world_size)
        shape = share.batch_size, *image_set.shape[1:]
        self._catalog.check_samples("images", shape)
        layout, remote = choose_layout(
            (("images", shape, image_set.images.dtype),),
            model,
            denoising.prediction_type,
            True,
            read_outputs(outputs),
            None if dtype is None else dtypes.float_dtype(dtype),
        )
        if flip:
            layout.check_can_flip(model)
        plan = Plan(
            image_set=image_set,
            share=share,
            seed=rules.seed(seed),
            denoising=denoising,
            flip=bool(flip),
            choices=denoising.choices(*start_and_stop(timestep_range), timestep_weights),
            shared_timestep=bool(shared_timestep),
            layout=layout,
            remote=remote,
            kind=image_set.kind if device is None else arrays.kind_on(device),
            embeddings=embeddings,
        )
        stream = BatchStream(
            Prefetcher(self._connection, prefetch, equal_steps=True),
            plan,
            rules.integer("start_step", start_step),
            None if steps is None else rules.integer("steps", steps),
        )
        self._streams.add(stream)
        return stream

    def embed(
        self, prompts: str | Iterable[str], *, source: str, device: Any = None
    ) -> dict[str, Any]:
        """A hosted pipeline's embeddings, named as in `batch.conditions`, with a row per prompt.

        They are NumPy arrays, or torch tensors if `device` is given.
        """
        model, embeddings = self._catalog.model(str(source))
        Denoising.read(None, None, model).check_takes_prompts(True)
        given = list(prompts) if isinstance(prompts, Iterator) else prompts
        count = len(given) if isinstance(given, Sized) and not isinstance(given, str) else 1
        texts = read_prompts("prompts", given, count) if count else None
        if not (texts and embeddings):
            raise InvalidInput("prompts is empty; give at least one")
        fetched = background.run(
            self._connection, lambda sender: embeddings.fetch(sender, self._caller_id, texts)
        )
        embeddings.warn_if_cut()
        kind = arrays.NUMPY if device is None else arrays.kind_on(device)
        with kind.lasting():
            return embeddings.stack(texts, fetched, kind)

    def audit(
        self,
        images: Any = None,
        *,
        alpha_bar_t: Any = None,
        timesteps: Any = None,
        schedule: Schedule | None = None,
        prediction_type: PredictionType | None = None,
        **tensors: Any,
    ) -> Report:
        """Check a step that other code computed, and name its mistakes.

        `tensors` are any of those of a `Batch`, and `source_x_t` and `adapted_x_t` for what each
        denoiser was fed. The other arguments are as in `prepare`, and all are optional.
        """
        noise_levels = alpha_bar_t, timesteps, schedule, prediction_type
        return audits.audit(
            self._connection, self.info, tensors | {"images": images}, *noise_levels
        )

    def info(self) -> Info:
        """The server's version, device, hosted models and limits."""
        return self._catalog.info()

    def close(self) -> None:
        """Close this client's streams and its connection."""
        for stream in list(self._streams):
            stream.close()
        self._connection.close()

    def __enter__(self) -> Client:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"Client({self.address!r})"

    def _fetch(self, arguments: Arguments) -> Batch:
        request = read_request(arguments, self._catalog, self._history)
        # Each thread takes its own turns at a model, as each stream does.
        caller_id = (
            f"{self._caller_id}-{threading.get_ident():x}" if request.denoising.model else ""
        )
        return fetch_now(self._connection, request, caller_id)
