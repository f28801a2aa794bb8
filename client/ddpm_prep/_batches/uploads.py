"""Sends an image set, and sends it again to any server that lacks it."""

import threading
from collections import defaultdict, deque
from collections.abc import Iterator

from ddpm_prep._batches import pieces
from ddpm_prep._core import layout
from ddpm_prep._core.conditioning import Conditioning
from ddpm_prep._core.image_set import ImageSet
from ddpm_prep._transport import background
from ddpm_prep._transport.calls import Sender, StreamedBody
from ddpm_prep._transport.connection import Connection
from ddpm_prep._wire import codec, framing
from ddpm_prep.errors import TooLarge
from ddpm_prep.v1 import prep_pb2

_HEADER_BYTES = 2 << 20  # more than the first message needs for its names, shapes and Draw
# If one server needs the set more often than this within this many steps, it keeps evicting it.
_MAX_UPLOADS, _UPLOAD_SPAN_STEPS = 4, 200


class Uploader:
    def __init__(self, image_set: ImageSet) -> None:
        self.image_set = image_set
        self._steps: dict[str, deque[int]] = defaultdict(lambda: deque(maxlen=_MAX_UPLOADS + 1))
        self._lock = threading.Lock()

    def upload(self, connection: Connection) -> None:
        background.run(connection, lambda sender: sender.call("UploadPieces", self._messages(None)))

    def upload_and_draw(self, sender: Sender, draw: prep_pb2.DrawRequest, step: int) -> bytes:
        """Send the set along with a draw that a server refused without it. Returns the reply."""
        with self._lock:  # The calls in flight all fail together, and the set need travel once.
            reply = sender.call("UploadPieces", self._messages(draw))
            # A load balancer may have sent that to a replica which had the set already, and with
            # round robin it might do so every time. So upload again until a replica stores the
            # set, or until one answers for the second time.
            latest, seen = self._read_reply(reply, step), set()
            while not latest.stored and latest.server_id not in seen:
                seen.add(latest.server_id)
                latest = self._read_reply(sender.call("UploadPieces", self._messages(None)), step)
        return reply

    def _read_reply(self, reply: bytes, step: int) -> prep_pb2.UploadPiecesResponse:
        """Read an upload's reply, and stop a stream that would upload for ever."""
        response, _ = framing.decode(prep_pb2.UploadPiecesResponse, reply)
        if response.stored:
            steps = self._steps[response.server_id]
            steps.append(step)
            if len(steps) > _MAX_UPLOADS and (span := max(steps) - min(steps)) < _UPLOAD_SPAN_STEPS:
                raise TooLarge(
                    f"the server evicted this {self.image_set.nbytes}-byte image set {len(steps)} "
                    f"times in {span + 1} steps: the sets in use exceed its "
                    "max_image_set_bytes, so raise that or stream fewer sets at once"
                )
        return response

    def _messages(self, draw: prep_pb2.DrawRequest | None) -> bytes | StreamedBody:
        image_set = self.image_set
        image_bytes = image_set.nbytes // len(image_set) + image_set.prompt_bytes
        size = pieces.max_samples_on_any_server(image_bytes)

        def make() -> Iterator[bytes]:
            request = prep_pb2.UploadPiecesRequest(
                image_count=len(image_set), image_set_id=image_set.id, draw=draw
            )
            for rows in layout.cut(len(image_set), size):
                _describe(request.piece, image_set, rows)
                yield codec.serialize(request, {"images": image_set.images[rows]}, "piece")
                request = prep_pb2.UploadPiecesRequest()

        if size >= len(image_set):  # gRPC sends a lone message without a thread.
            return next(make())
        return StreamedBody(make, size * image_bytes + _HEADER_BYTES)


def _describe(piece: prep_pb2.UploadRequest, image_set: ImageSet, rows: slice) -> None:
    """Fill in the conditions and prompts of these rows."""
    trainer = image_set.for_trainer[rows]
    codec.write_conditions(piece.conditions, trainer.arrays)
    piece.prompts.extend(trainer.prompts or ())
    piece.source_prompts.extend((image_set.source_prompts or ())[rows])
    if image_set.source_conditions is not None:
        piece.source_conditions.SetInParent()
        source = Conditioning(image_set.source_conditions)[rows]
        codec.write_conditions(piece.source_conditions.tensors, source.arrays)
