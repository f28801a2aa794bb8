"""How much of a batch goes into one message."""

from ddpm_prep._core.info import Limits, ModelInfo

# Request and reply together. Smaller pieces pay more for calls, and larger ones for page faults.
_PIECE_BYTES = 5 << 20
_ALWAYS_ALLOWED_SAMPLES = 4096  # the least max_piece_samples
_SAMPLE_METADATA_BYTES = 64


def safe_size(sample_bytes: int, most: int = _ALWAYS_ALLOWED_SAMPLES) -> int:
    """Samples in a piece whose bytes every server has room for."""
    return _fitting(sample_bytes, _PIECE_BYTES, most)


def safe_height(sample_bytes: int, height: int) -> int:
    """The same for the lines of one sample."""
    return _fitting(sample_bytes // height, _PIECE_BYTES, height)


def for_model(sample_bytes: int, model: ModelInfo, limits: Limits) -> int:
    """One forward pass, if a message holds it."""
    return min(largest_size(sample_bytes, limits), model.micro_batch)


def for_memory(count: int, sent: int, received: int, working: int, limits: Limits) -> int:
    """A whole batch if it fits, since the trainer then reads it where the kernels wrote it.

    The sizes are one sample's, and `working` is the most that the server needs for it.
    """
    whole = min(
        _fitting(max(sent, received), limits.max_message_bytes * 7 // 8, limits.max_piece_samples),
        limits.max_shared_bytes // 4 // (sent + received),
        limits.max_bytes_in_flight // 2 // working,
    )
    return count if count <= whole else safe_size(sent + received, limits.max_piece_samples)


def largest_size(sample_bytes: int, limits: Limits) -> int:
    """The most samples that a server's limits leave room for, with its working arrays."""
    room = min(limits.max_message_bytes // 2, limits.max_bytes_in_flight // 32)
    return _fitting(sample_bytes, room, limits.max_piece_samples)


def _fitting(sample_bytes: int, room: int, most: int) -> int:
    return max(1, min(room // (sample_bytes + _SAMPLE_METADATA_BYTES), most))
