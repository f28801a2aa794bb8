"""PrepService: one method for each RPC, from request bytes to reply bytes."""

import secrets
from itertools import chain
from typing import Any

from ddpm_prep import __version__
from ddpm_prep._core.conditioning import Prompts
from ddpm_prep._core.formulas import Tensors
from ddpm_prep._core.image_set import ImageSet
from ddpm_prep._core.info import Info, Limits, ModelInfo
from ddpm_prep._wire import channel, codec, framing
from ddpm_prep._wire.framing import Payloads
from ddpm_prep._wire.info import write_info
from ddpm_prep.errors import InvalidInput, TooLarge
from ddpm_prep.v1 import prep_pb2
from ddpm_prep_server.compute.job import Job
from ddpm_prep_server.models.host import ModelHost
from ddpm_prep_server.rpc import audits, fields, regions, replies, uploads
from ddpm_prep_server.rpc.gate import Incoming, Serve
from ddpm_prep_server.rpc.image_store import ImageStore
from ddpm_prep_server.rpc.jobs import JobReader
from ddpm_prep_server.sharing.cache import OutputCache
from ddpm_prep_server.sharing.source import SharedSource
from ddpm_prep_server.sharing.turns import Place, Turns


class Service:
    def __init__(self, host: ModelHost, turns: Turns | None, limits: Limits, name: str) -> None:
        self._host, self._turns, self._limits = host, turns, limits
        models = {name: model.info for name, model in host.models.items()}
        self._read = JobReader(models, limits)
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
        if call.largest > channel.LINE_BYTES:
            raise TooLarge(
                f"the message has {call.largest} bytes; on a call that is kept open the most is "
                f"{channel.LINE_BYTES}, so send it as a unary call"
            )
        envelope, lifted = framing.decode(prep_pb2.KeepOpenRequest, call.only_message())
        response, field = prep_pb2.KeepOpenResponse(), envelope.WhichOneof("call")
        if field is None:
            raise InvalidInput("the message has none of prepare, reconstruct, draw and share")
        if field == "share":
            call.is_last = False  # The message that it is for comes next.
            response.server_id = self._server_id
            if region := self.regions.create(envelope.share.size):
                response.region.CopyFrom(region)
            return response.SerializeToString()
        call.method, request = field.capitalize(), getattr(envelope, field)
        response.last = call.is_last
        payloads = {path.removeprefix(f"{field}."): data for path, data in lifted.items()}
        if not (envelope.region or envelope.spans):
            job = self._job(call, request, payloads)
            if job.price.reply_bytes > 2 * channel.LINE_BYTES:
                call.is_last = response.last = True  # gRPC holds on to it while the call is idle.
            return self._answer(call, request, job, response)
        with self.regions.using(envelope.region) as memory:
            spans = regions.read_spans(envelope.spans, memory)
            job = self._job(call, request, payloads | spans)
            return self._answer(call, request, job, response, replies.places(job, spans))

    def _batch(self, call: Incoming) -> bytes:
        request_type = getattr(prep_pb2, f"{call.method}Request")
        request, payloads = framing.decode(request_type, call.only_message())
        response = getattr(prep_pb2, f"{call.method}Response")()
        return self._answer(call, request, self._job(call, request, payloads), response)

    def _job(self, call: Incoming, request: Any, payloads: Payloads) -> Job:
        if call.method == "Draw":
            return self._read.draw(request, self._store.get(request.image_set_id), call.ticket)
        if call.method == "Prepare":
            return self._read.prepare(request, payloads)
        return self._read.reconstruct(request, payloads)

    def _answer(
        self, call: Incoming, request: Any, job: Job, response: Any, places: Tensors | None = None
    ) -> bytes:
        """Wait for memory, and for a turn if the job needs a model, and then run it."""
        needed, source = job.price.working_bytes, None
        if model := job.denoising.model:
            prompts = job.conditioning.prompts or ()
            needed += 2 * job.conditioning.nbytes + _embedding_bytes(model, prompts)
            self._host.models[model.name].check(job.layout.shape, job.conditioning)
            source = self._wait_for_model(call, request.model, needed, job)
            response.batch.server_name = self._info.server_name
            response.batch.prompt_cut = source.cuts_any(prompts)
        call.ticket.reserve(needed)
        return replies.write(job, source, response, request.reply, places)

    def _wait_for_model(
        self, call: Incoming, named: prep_pb2.ModelCall, needed: int, job: Job | None
    ) -> SharedSource:
        assert self._turns
        ticket = call.ticket
        ticket.check_room(needed)
        place = Place(fields.read_caller(named, call.peer()), ticket.nbytes, needed)
        ticket.keep(self._turns.holding(place, ticket.when_ended))
        return SharedSource(self._host.models[named.name], job, place, self._turns, self._cache)

    def _embed(self, call: Incoming) -> bytes:
        request, _ = framing.decode(prep_pb2.EmbedRequest, call.only_message())
        model, prompts = self._read.embed(request)
        needed = _embedding_bytes(model, prompts)
        source = self._wait_for_model(call, request.model, needed, None)
        call.ticket.reserve(needed)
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
        job = self._read.draw(header.draw, image_set, call.ticket)
        del image_set  # It may be evicted while the job waits for its turn.
        return self._answer(call, header.draw, job, response)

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


def _embedding_bytes(model: ModelInfo, prompts: Prompts) -> int:
    """Embeddings are copied on their way from the device, into the cache and out again."""
    return 5 * len(prompts) * model.embedding_bytes
