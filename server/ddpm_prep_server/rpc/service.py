"""PrepService: one method for each RPC, from request bytes to reply bytes."""

import secrets
from itertools import chain
from typing import Any

from ddpm_prep import __version__
from ddpm_prep._core import price
from ddpm_prep._core.image_set import ImageSet
from ddpm_prep._core.info import Info, Limits, ModelInfo
from ddpm_prep._wire import channel, codec, framing
from ddpm_prep._wire.framing import Payloads
from ddpm_prep._wire.info import write_info
from ddpm_prep.errors import InvalidInput, TooLarge
from ddpm_prep.v1 import prep_pb2
from ddpm_prep_server.compute import pipeline
from ddpm_prep_server.compute.job import Job
from ddpm_prep_server.models.host import ModelHost
from ddpm_prep_server.rpc import audits, fields, regions, uploads
from ddpm_prep_server.rpc.gate import Incoming, Serve
from ddpm_prep_server.rpc.image_store import ImageStore
from ddpm_prep_server.rpc.jobs import JobReader
from ddpm_prep_server.rpc.replies import ReplyWriter
from ddpm_prep_server.sharing.cache import OutputCache
from ddpm_prep_server.sharing.source import SharedSource
from ddpm_prep_server.sharing.turns import QueuedCall, Turns


class Service:
    def __init__(self, host: ModelHost, turns: Turns | None, limits: Limits, name: str) -> None:
        self._host, self._turns, self._limits = host, turns, limits
        models = {name: model.info for name, model in host.models.items()}
        self._read = JobReader(models, limits, name)
        self._store = ImageStore(limits.max_image_set_bytes)
        self._cache = OutputCache(limits.max_cache_bytes)
        self.regions = regions.Regions(limits.max_shared_bytes)
        self._server_id = secrets.token_hex(8)
        self._info = Info(__version__, host.device_name, models, limits, name)

    def unary_methods(self) -> dict[str, Serve]:
        return {
            "Prepare": self._batch,
            "Reconstruct": self._batch,
            "Draw": self._batch,
            "Upload": self._upload,
            "UploadPieces": self._upload_pieces,
            "Embed": self._embed,
            "Audit": self._audit,
            "GetInfo": self._get_info,
        }

    def keep_open(self, call: Incoming) -> bytes:
        """Answer one message of a KeepOpen call."""
        if call.max_request_bytes > channel.KEPT_OPEN_BYTES:
            raise TooLarge(
                f"the message has {call.max_request_bytes} bytes; on a call that is kept open the "
                f"most is {channel.KEPT_OPEN_BYTES}, so send it as a unary call"
            )
        envelope, by_path = framing.decode(prep_pb2.KeepOpenRequest, call.only_message())
        response, field = prep_pb2.KeepOpenResponse(), envelope.WhichOneof("call")
        if field is None:
            raise InvalidInput("the message has none of prepare, reconstruct, draw and share")
        if field == "share":
            call.is_last = False  # The message that will use the region comes next.
            response.server_id = self._server_id
            if region := self.regions.create(envelope.share.size):
                response.region.CopyFrom(region)
            return response.SerializeToString()
        call.method, request = field.capitalize(), getattr(envelope, field)
        response.last = call.is_last
        payloads = {path.removeprefix(f"{field}."): data for path, data in by_path.items()}
        if not (envelope.region or envelope.spans):
            job = self._job(call, request, payloads)
            if job.price.reply_bytes > 2 * channel.KEPT_OPEN_BYTES:
                # gRPC keeps the last reply in memory for as long as the call stays open.
                call.is_last = response.last = True
            return self._run(call, request, job, response)
        with self.regions.using(envelope.region) as memory:
            spans = regions.read_spans(envelope.spans, memory)
            job = self._job(call, request, payloads | spans)
            return self._run(call, request, job, response, spans)

    def _batch(self, call: Incoming) -> bytes:
        request_type = getattr(prep_pb2, f"{call.method}Request")
        request, payloads = framing.decode(request_type, call.only_message())
        response = getattr(prep_pb2, f"{call.method}Response")()
        return self._run(call, request, self._job(call, request, payloads), response)

    def _job(self, call: Incoming, request: Any, payloads: Payloads) -> Job:
        if call.method == "Draw":
            return self._read.draw(
                request, self._store.get(request.image_set_id), call.reserve_inputs
            )
        if call.method == "Prepare":
            return self._read.prepare(request, payloads)
        return self._read.reconstruct(request, payloads)

    def _run(
        self, call: Incoming, request: Any, job: Job, response: Any, spans: Payloads | None = None
    ) -> bytes:
        """Wait for memory, run the job, and return its reply. `spans` are in shared memory."""
        source = None
        if model := job.denoising.model:
            if job.layout.has_source_output:
                self._host.models[model.name].check(job.layout.shape, job.conditioning)
            source = self._queue_for_model(call, request.model, _bytes_with_model(job, model))
            response.batch.server_name = self._info.server_name
            response.batch.prompt_cut = source.cuts_any(job.conditioning.prompts or ())
        else:
            call.reserve(job.price.working_bytes)
        reply = ReplyWriter(job, response, request.reply, spans)
        pipeline.run(job, source, into=reply.tensors)
        return reply.serialize()

    def _queue_for_model(
        self, call: Incoming, wanted: prep_pb2.ModelCall, working_bytes: int
    ) -> SharedSource:
        """Returns once the call has its memory. It stays in the queue until it ends."""
        turns, caller = self._turns, fields.read_caller(wanted, call.peer())
        assert turns
        queued = QueuedCall(caller, wanted.sequence, call.reservation, working_bytes)
        turns.join(queued)
        call.ended.add_done_callback(lambda _: turns.leave(queued))
        queued.admitted.result()
        return SharedSource(self._host.models[wanted.name], queued, turns, self._cache)

    def _embed(self, call: Incoming) -> bytes:
        request, _ = framing.decode(prep_pb2.EmbedRequest, call.only_message())
        model, prompts = self._read.embed(request)
        working_bytes = price.of_conditions(model, 0, len(prompts))
        source = self._queue_for_model(call, request.model, working_bytes)
        response = prep_pb2.EmbedResponse(
            prompt_cut=source.cuts_any(prompts),
            model_full_fingerprint=model.full_fingerprint,
            model_precision=model.precision,
            server_name=self._info.server_name,
        )
        codec.write_conditions(response.conditions, source.embed(prompts))
        return response.SerializeToString()

    def _upload(self, call: Incoming) -> bytes:
        request, payloads = framing.decode(prep_pb2.UploadRequest, call.only_message())
        pieces = iter([(request, payloads.get("images"))])
        image_set = uploads.receive(pieces, None, "", self._store, self._limits)
        return prep_pb2.UploadResponse(image_set_id=image_set.id).SerializeToString()

    def _upload_pieces(self, call: Incoming) -> bytes:
        response = prep_pb2.UploadPiecesResponse(server_id=self._server_id)
        header, image_set, response.stored = self._receive(call)
        response.image_set_id = image_set.id
        if not header.HasField("draw"):
            return response.SerializeToString()
        job = self._read.draw(header.draw, image_set, call.reserve_inputs)
        del image_set  # It may be evicted while the job waits for its turn.
        return self._run(call, header.draw, job, response)

    def _receive(self, call: Incoming) -> tuple[prep_pb2.UploadPiecesRequest, ImageSet, bool]:
        """The first message, the set, and whether it had to be sent."""
        messages = (framing.decode(prep_pb2.UploadPiecesRequest, raw) for raw in call.messages())
        first = next(messages, None)
        if first is None:
            raise InvalidInput("the call has no request message")
        header = first[0]
        if known := self._store.find(header.image_set_id):
            return header, known, False
        pieces = ((m.piece, data.get("piece.images")) for m, data in chain([first], messages))
        claim = header.image_count, header.image_set_id
        return header, uploads.receive(pieces, *claim, self._store, self._limits), True

    def _audit(self, call: Incoming) -> bytes:
        return audits.answer(call, self._limits)

    def _get_info(self, call: Incoming) -> bytes:
        framing.decode(prep_pb2.GetInfoRequest, call.only_message())
        response = write_info(self._info)
        if self.regions.probe:
            response.probe.CopyFrom(self.regions.probe)
        if self._turns:
            load = response.load
            load.callers, load.pass_seconds, load.running_seconds = self._turns.load()
        return response.SerializeToString()


def _bytes_with_model(job: Job, model: ModelInfo) -> int:
    """The most that a job allocates. A row of padding is priced like a sample."""
    count, given = job.layout.shape[0], job.conditioning
    for_conditions = price.of_conditions(model, given.nbytes, len(given.prompts or ()))
    return (job.price.working_bytes + for_conditions) * (count + sum(job.padding)) // count
