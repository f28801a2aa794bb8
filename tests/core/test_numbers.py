import grpc
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from ddpm_prep import InvalidInput, Schedule
from ddpm_prep.v1 import prep_pb2, prep_pb2_grpc, schedule_pb2
from ddpm_prep_server.compute import native
from tests.support.harness import Server, array, normal, pixels, tensor

LINEAR = Schedule.linear()


def full(value, dtype=np.float32, shape=(1, 1, 2, 2)):
    return np.full(shape, value, dtype)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("linear", [0.9999, 0.07858724, 4.03583e-5]),
        ("scaled_linear", [0.99915, 0.2776697, 4.660099e-3]),
        ("cosine", [0.9999587, 0.4938436, 2.428767e-9]),
    ],
)
def test_schedule_values_in_python_and_by_preset(client, stub, name, expected):
    x = full(0, shape=(3, 1, 1, 1))
    batch = client.prepare(x, noise=x, timesteps=[0, 499, 999], schedule=getattr(Schedule, name)())
    np.testing.assert_allclose(batch.alpha_bar_t, expected, rtol=1e-6)
    np.testing.assert_allclose(batch.snr, batch.alpha_bar_t / (1 - batch.alpha_bar_t), rtol=1e-7)
    request = prep_pb2.PrepareRequest(
        images=tensor(x),
        noise=tensor(x),
        timesteps=[0, 499, 999],
        schedule=schedule_pb2.Schedule(preset=f"PRESET_{name.upper()}"),
    )
    reply = stub.Prepare(request).batch
    assert list(reply.alpha_bar_t) == batch.alpha_bar_t.tolist()
    assert list(reply.signal_scale) == np.sqrt(batch.alpha_bar_t).tolist()
    assert list(reply.noise_scale) == np.sqrt(1 - batch.alpha_bar_t).tolist()


def test_worked_example_from_nested_lists(client):
    batch = client.prepare(
        [[[[0.5]]]], noise=[[[[-1]]]], alpha_bar_t=0.64, source=[[[[-1]]]], adapted=[[[[0]]]]
    )
    assert batch.x_t.dtype == np.float64
    assert batch.x_t.item() == pytest.approx(-0.2, abs=1e-15)
    assert batch.source_x0_hat.item() == pytest.approx(0.5, abs=1e-15)
    assert batch.adapted_x0_hat.item() == pytest.approx(-0.25, abs=1e-15)
    assert (batch.shape, batch.alpha_bar_t.tolist(), batch.timesteps) == ((1,) * 4, [0.64], None)


def test_alpha_bar_of_one_changes_nothing(client):
    images, noise, prediction = normal(3, 2, 3, 4, 4)
    batch = client.prepare(images, noise=noise, alpha_bar_t=1, source=prediction)
    assert np.array_equal(batch.x_t, images)
    assert np.array_equal(batch.source_x0_hat, images)


@pytest.mark.parametrize("half", [torch.bfloat16, torch.float16])
def test_half_precision_input_is_noised_and_degrades_no_later_call(client, half):
    ones = torch.ones(1, 1, 2, 2)
    x_t = client.prepare(ones.to(half) * 0, noise=ones.to(half), timesteps=0, schedule=LINEAR).x_t
    assert x_t.dtype == torch.float32
    torch.testing.assert_close(x_t, ones * 0.01, rtol=1e-6, atol=0)
    x_t = client.prepare(ones / 2, noise=ones, timesteps=0, schedule=LINEAR).x_t
    torch.testing.assert_close(x_t, ones * 0.509975, rtol=1e-6, atol=0)


def test_levels_follow_the_batch_axis_when_all_axes_are_equal(client):
    ones = full(1, shape=(3, 3, 3, 3))
    batch = client.prepare(ones / 2, noise=ones, timesteps=[0, 499, 999], schedule=LINEAR)
    expected = np.array([0.509975, 1.100070, 1.003156]).reshape(3, 1, 1, 1) * ones
    np.testing.assert_allclose(batch.x_t, expected, rtol=1e-6)


def test_zero_terminal_snr_needs_another_prediction_type(client):
    schedule = Schedule.linear(zero_terminal_snr=True)
    call = {"noise": full(1), "timesteps": 999, "schedule": schedule, "source": full(0.25)}
    with pytest.raises(InvalidInput, match=r"timesteps is 999.*epsilon"):
        client.prepare(full(0.5), **call)
    with pytest.raises(InvalidInput, match="alpha_bar 0 at timestep 999"):
        client.prepare(full(0.5), seed=0, schedule=schedule)
    for prediction_type, x0_hat in ("v_prediction", -0.25), ("sample", 0.25):
        batch = client.prepare(full(0.5), prediction_type=prediction_type, **call)
        assert (batch.source_x0_hat == x0_hat).all()
        assert (batch.x_t == 1).all()


@pytest.mark.parametrize("half", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("wide", [torch.float32, torch.float64])
def test_narrow_results_are_the_wide_ones_rounded(client, half, wide):
    images = torch.from_numpy(normal(4, 3, 32, 32)).to(wide)
    call = {"seed": 7, "schedule": LINEAR, "outputs": ["x_t", "noise"]}
    expected, narrow = client.prepare(images, **call), client.prepare(images, dtype=half, **call)
    assert torch.equal(narrow.noise, expected.noise.to(half))
    assert torch.equal(narrow.x_t, expected.x_t.float().to(half))


@pytest.mark.parametrize("half", [torch.bfloat16, torch.float16])
def test_every_half_value_and_tie_converts_as_in_torch(client, half):
    every = torch.arange(-(2**15), 2**15).to(torch.int16).view(half)
    every = every[every.isfinite()].sort().values.view(1, 1, 1, -1)
    assert torch.equal(client.prepare(every, seed=0, alpha_bar_t=1).x_t, every.float())
    ties = every.float()[..., :-1] / 2 + every.float()[..., 1:] / 2
    near = torch.cat([ties, ties.nextafter(ties * 0), ties.nextafter(ties * 2)])
    assert torch.equal(client.prepare(near, seed=0, alpha_bar_t=1, dtype=half).x_t, near.to(half))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_pixels_map_with_the_same_bits_on_every_path(client, dtype):
    every = np.arange(256, dtype=np.uint8).reshape(1, 1, 16, 16)
    expected = every.astype(dtype) / 127.5 - 1
    batch = client.prepare(every, seed=0, alpha_bar_t=1, dtype=dtype)
    noiseless = Schedule.from_betas([0.0])
    [drawn] = client.batches(
        client.upload(every), batch_size=1, seed=0, steps=1, schedule=noiseless, dtype=dtype
    )
    for found in batch.x_t, batch.images, drawn.x_t, drawn.images:
        assert found.tobytes() == expected.tobytes()


def test_only_uint8_images_are_pixels(client):
    assert (client.prepare(full(255, np.int32), seed=0, alpha_bar_t=1).x_t == 255).all()
    assert client.prepare([[[[255]]]], seed=0, alpha_bar_t=1).x_t.item() == 255
    batch = client.prepare(full(0), noise=full(5, np.uint8), alpha_bar_t=0.64)
    np.testing.assert_allclose(batch.x_t, 3)
    listed = client.prepare(list(pixels(2, 3, 4, 4)), seed=0, alpha_bar_t=1)
    assert np.abs(listed.x_t).max() <= 1


@st.composite
def steps(draw):
    dtype = draw(st.sampled_from([np.float32, np.float64]))
    shape = draw(st.tuples(*[st.integers(1, 5)] * 4))
    values = arrays(dtype, shape, elements=st.floats(-8, 8, width=np.finfo(dtype).bits))
    alpha_bar_t = draw(arrays(np.float64, shape[0], elements=st.floats(1e-9, 1)))
    return draw(values), draw(values), alpha_bar_t


@given(steps())
def test_true_noise_brings_back_x0_within_the_documented_bound(client, step):
    x0, noise, alpha_bar_t = step
    batch = client.prepare(x0, noise=noise, alpha_bar_t=alpha_bar_t, source=noise)
    info, alpha_bar = np.finfo(x0.dtype), alpha_bar_t.reshape(-1, 1, 1, 1)
    s, n, u = np.sqrt(alpha_bar), np.sqrt(1 - alpha_bar), float(info.eps) / 2
    bound = 1.01 * u * (4 * np.abs(x0) + n / s * np.abs(noise)) + float(info.tiny) / s
    assert (np.abs(batch.source_x0_hat.astype(np.float64) - x0) <= bound).all()


@given(st.integers(0, 2**64 - 1), st.integers(1, 4), st.sampled_from([1, 7, 33, 161]))
def test_piece_size_changes_no_bit(client, stub, seed, size, side):
    images, prediction = normal(2, 9, 3, side, side)
    whole = client.prepare(images, seed=seed, schedule=LINEAR, source=prediction)
    for start in range(0, 9, size):
        rows = slice(start, start + size)
        request = prep_pb2.PrepareRequest(
            images=tensor(images[rows]),
            source_prediction=tensor(prediction[rows]),
            seed=seed,
            first_position=start,
            schedule={"preset": "PRESET_LINEAR"},
        )
        piece = stub.Prepare(request).batch
        assert list(piece.timesteps) == whole.timesteps[rows].tolist()
        for name in "x_t", "target", "source_x0_hat":
            assert np.array_equal(array(getattr(piece, name)), getattr(whole, name)[rows])


@pytest.mark.parametrize("dtype", [None, "bfloat16"])
def test_a_large_sample_crosses_the_wire_in_bands_with_the_same_bits(server, dtype):
    images, noise = pixels(2, 3, 701, 500), normal(2, 3, 701, 500)
    call = {"noise": noise, "timesteps": [3, 900], "schedule": LINEAR, "dtype": dtype}
    call["source"] = normal(2, 6, 701, 500, seed=1)
    request = prep_pb2.PrepareRequest(
        images=tensor(images),
        noise=tensor(noise),
        source_prediction=tensor(call["source"]),
        timesteps=[3, 900],
        schedule={"preset": "PRESET_LINEAR"},
        reply={"dtype": dtype and "D_TYPE_BFLOAT16"},
    )
    with grpc.insecure_channel(server.address, [("grpc.max_receive_message_length", -1)]) as roomy:
        whole = prep_pb2_grpc.PrepServiceStub(roomy).Prepare(request).batch
    with server.client(shared_memory=False) as client:
        before = server.metric("calls_total", method="Prepare")
        batch = client.prepare(images, **call)
        assert server.metric("calls_total", method="Prepare") - before > len(images)
        noise[1, 2, 700, 499] = np.inf
        with pytest.raises(InvalidInput, match="noise has inf in sample 1"):
            client.prepare(images, **call)
    assert batch.x_t.tobytes() == whole.x_t.data
    assert batch.source_x0_hat.tobytes() == whole.source_x0_hat.data
    assert np.array_equal(batch.source_prediction, call["source"][:, :3])


@pytest.mark.parametrize("count", [3, 500])
def test_the_scales_come_back_unless_they_are_omitted(stub, count):
    alpha_bar_t = np.linspace(0.1, 1, count)
    call = {"images": tensor(normal(count, 1, 1, 1)), "seed": 0, "alpha_bar_t": alpha_bar_t}
    full = stub.Prepare(prep_pb2.PrepareRequest(**call)).batch
    assert full.alpha_bar_t == alpha_bar_t.tolist()
    assert full.signal_scale == np.sqrt(alpha_bar_t).tolist()
    assert full.noise_scale == np.sqrt(1 - alpha_bar_t).tolist()
    for name in "alpha_bar_t", "signal_scale", "noise_scale":
        full.ClearField(name)
    assert stub.Prepare(prep_pb2.PrepareRequest(**call, reply={"omit_scales": True})).batch == full


@pytest.fixture(scope="module")
def one_thread():
    with Server(prefix=["taskset", "-c", "0"]) as server, server.client() as client:
        yield client


@pytest.mark.skipif(native.CORES < 2, reason="both servers would have one thread")
@given(st.integers(0, 2**64 - 1), st.integers(593, 640))
def test_thread_count_changes_no_bit(client, one_thread, seed, side):
    images = pixels(1, 3, side, side)  # large enough to be split, at any element
    call = {"seed": seed, "schedule": LINEAR, "prediction_type": "v_prediction"}
    many, one = client.prepare(images, **call), one_thread.prepare(images, **call)
    assert np.array_equal(many.x_t, one.x_t)
    assert np.array_equal(many.target, one.target)


@pytest.mark.parametrize("dtype", ["float32", "float64", "bfloat16"])
@pytest.mark.parametrize("prediction_type", ["epsilon", "v_prediction", "sample"])
@pytest.mark.parametrize("outputs", [["x_t", "noise"], ["target", "noise", "source_x0_hat"]])
def test_large_replies_hold_what_small_ones_do(client, dtype, prediction_type, outputs):
    images, source = pixels(16, 3, 37, 41), normal(16, 3, 37, 41)
    settings = {"seed": 1, "outputs": outputs, "dtype": dtype}
    settings["schedule"] = Schedule.linear(prediction_type=prediction_type)
    whole = client.prepare(images, source=source, **settings)
    for n in 0, 9, 15:
        one = client.prepare(images[n : n + 1], source=source[n : n + 1], step=n, **settings)
        assert all(getattr(one, o).tobytes() == getattr(whole, o)[n].tobytes() for o in outputs)
