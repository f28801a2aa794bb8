"""Damaged messages get a clear refusal or a finite answer, never INTERNAL."""

import math
from concurrent.futures import ThreadPoolExecutor
from functools import reduce

import grpc
import numpy as np
import pytest
from google.protobuf.message import DecodeError
from hypothesis import given, settings
from hypothesis import strategies as st

from ddpm_prep import InvalidInput, Schedule
from ddpm_prep._wire import codec, framing
from ddpm_prep.v1 import prep_pb2
from tests.support.harness import array, normal, run_cli, tensor
from tests.support.messages import valid_requests

SMALL, LARGE = valid_requests(), valid_requests(side=150)  # Only large ones are parsed in place.
REFUSALS = {"INVALID_ARGUMENT", "NOT_FOUND", "RESOURCE_EXHAUSTED"}


def send(server, method, raw):
    """The reply, or None after a proper refusal."""
    options = [("grpc.max_receive_message_length", -1)]
    with grpc.insecure_channel(server.address, options) as channel:
        try:
            return channel.unary_unary(f"/ddpm_prep.v1.PrepService/{method}")(raw, 30)
        except grpc.RpcError as error:
            failure = error
    is_expired = "region has expired" in failure.details()
    assert is_expired or failure.code().name in REFUSALS, server.events("call failed")[-1:]
    return None


@st.composite
def damaged(draw, raw):
    """`raw` with a few bytes changed, added or removed, mostly where the tags are."""
    near_tags = [i for i in range(len(raw) + 1) if i < 40 or i > len(raw) - 120]
    for _ in range(draw(st.integers(1, 3))):
        at = draw(st.sampled_from(near_tags) | st.integers(0, len(raw)))
        raw = raw[:at] + draw(st.binary(max_size=4)) + raw[at + draw(st.integers(0, 3)) :]
    return raw


def scalars(field):
    if field.type == field.TYPE_DOUBLE:
        return st.sampled_from([0, 1, 0.5, -1, 5e-324, 1e308, math.nan, math.inf])
    if field.type in (field.TYPE_STRING, field.TYPE_BYTES):
        names = st.sampled_from(["", "tiny", "learned_variance", "\n", "é" * 70])
        return names if field.type == field.TYPE_STRING else st.binary(max_size=8)
    if field.type == field.TYPE_BOOL:
        return st.booleans()
    edges = {
        field.TYPE_UINT32: [2**32 - 1],
        field.TYPE_UINT64: [2**63 - 1, 2**63, 2**64 - 1],
        field.TYPE_INT64: [-1, 2**63 - 1],
        field.TYPE_ENUM: [-1, 99],
    }
    return st.integers(0, 7) | st.sampled_from(edges[field.type])


def change_a_field(draw, message):
    field = draw(st.sampled_from(list(message.DESCRIPTOR.fields)))
    value = getattr(message, field.name)
    if draw(st.integers(0, 4)) == 0:
        message.ClearField(field.name)
    elif field.message_type and field.is_repeated and not field.message_type.GetOptions().map_entry:
        change_a_field(draw, value.add())
    elif field.message_type and field.is_repeated:
        change_a_field(draw, value[draw(st.sampled_from(["y", "", "a b"]))])
    elif field.message_type:
        change_a_field(draw, value)
    elif field.is_repeated:
        value[:] = draw(st.lists(scalars(field), max_size=4))
    else:
        setattr(message, field.name, draw(scalars(field)))


@pytest.fixture(scope="module", autouse=True)
def _valid_requests_are_valid(host):
    for requests in SMALL, LARGE:
        for method, request in requests.items():
            assert send(host, method, request.SerializeToString()) is not None, method


@pytest.mark.extended
@pytest.mark.parametrize("method", [name for name in SMALL if name != "GetInfo"])
@settings(max_examples=200)
@given(data=st.data())
def test_odd_field_values(host, method, data):
    request = type(SMALL[method])()
    request.CopyFrom(SMALL[method])
    for _ in range(data.draw(st.integers(1, 3))):
        change_a_field(data.draw, request)
    reply = send(host, method, request.SerializeToString())
    if reply and method in ("Prepare", "Reconstruct", "Draw"):
        for field, value in prep_pb2.PrepareResponse.FromString(reply).batch.ListFields():
            if field.message_type:
                assert np.isfinite(codec.read_tensor(field.name, value)).all()


@pytest.mark.extended
@pytest.mark.parametrize("method", SMALL)
@given(data=st.data())
def test_damaged_bytes(host, method, data):
    request = data.draw(st.sampled_from([SMALL[method], LARGE[method]]))
    send(host, method, data.draw(damaged(request.SerializeToString())))


def assert_parses_as_stock(message_type, raw):
    try:
        expected = message_type.FromString(raw)
    except DecodeError:
        with pytest.raises(InvalidInput, match="not a valid"):
            framing.decode(message_type, raw)
        return
    message, payloads = framing.decode(message_type, raw)
    for path, data in payloads.items():
        reduce(getattr, path.split("."), message).data = bytes(data)
    found, wanted = (m.SerializeToString(deterministic=True) for m in (message, expected))
    assert found == wanted


@pytest.mark.parametrize("method", ["Prepare", "UploadPieces", "KeepOpen"])
@settings(max_examples=300)
@given(data=st.data())
def test_parsing_in_place_agrees_with_the_stock_parser(method, data):
    raw = SMALL[method].SerializeToString() * data.draw(st.integers(1, 2))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(framing, "SMALL_BYTES", 0)
        assert_parses_as_stock(type(SMALL[method]), data.draw(damaged(raw)))


def test_large_tensors_are_parsed_in_place_and_written_as_stock():
    images = normal(2, 3, 128, 128)
    raw = codec.serialize(prep_pb2.UploadPiecesRequest(image_count=2), {"images": images}, "piece")
    assert prep_pb2.UploadPiecesRequest.FromString(raw).piece.images == tensor(images)
    assert framing.decode(prep_pb2.UploadPiecesRequest, raw)[1]["piece.images"].obj is raw


@pytest.mark.parametrize(
    ("config", "named"),
    [
        ({"trained_betas": [0.1, 0.2], "snr_shift_scale": "3"}, "snr_shift_scale is '3'"),
        ({"trained_betas": [0.1, 0.2], "snr_shift_scale": 10**400}, "snr_shift_scale is 1000"),
        ({"trained_betas": [[0.1, 0.2]], "snr_shift_scale": 3}, r"shape \[1, 2\]"),
        ({"trained_betas": [], "rescale_betas_zero_snr": True}, r"shape \[0\]"),
        ({"beta_schedule": "exp", "num_train_timesteps": 10**12}, "num_timesteps is 1000"),
    ],
)
def test_a_damaged_scheduler_config_is_refused_by_name(config, named):
    with pytest.raises(InvalidInput, match=named):
        Schedule.from_diffusers(config)


def test_a_step_file_with_an_unknown_compression_is_refused_by_name(tmp_path):
    path = tmp_path / "step.npz"
    np.savez(path, x_t=normal(1, 1, 2, 2))
    raw = bytearray(path.read_bytes())
    raw[raw.index(b"PK\1\2") + 10] = 99  # the method, in the zip file's directory
    path.write_bytes(raw)
    result = run_cli("audit", path)
    assert f"cannot read {path}: That compression method" in result.stderr
    assert "Traceback" not in result.stderr


def test_a_malformed_request_does_not_touch_its_neighbour(host):
    images = normal(8, 3, 16, 16)
    good = prep_pb2.PrepareRequest(images=tensor(images), seed=0, model={"name": "tiny"})
    bad = prep_pb2.PrepareRequest(images=tensor(images * np.nan), seed=0, model={"name": "tiny"})
    solo = host.stub().Prepare(good)
    assert np.isfinite(array(solo.batch.source_x0_hat)).all()
    raws = [good.SerializeToString(), bad.SerializeToString(), good.SerializeToString()[:-9]] * 20
    with ThreadPoolExecutor(6) as pool:
        replies = list(pool.map(lambda raw: send(host, "Prepare", raw), raws))
    assert all(prep_pb2.PrepareResponse.FromString(reply) == solo for reply in replies[::3])
    assert replies[1::3] == replies[2::3] == [None] * 20
