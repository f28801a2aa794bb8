import grpc
import numpy as np
import pytest
import torch

from ddpm_prep import InvalidInput, Schedule, load_images
from ddpm_prep.v1 import prep_pb2
from tests.support.harness import array, normal, tensor

LINEAR = Schedule.linear()
X = normal(3, 3, 4, 4)
GOOD = {"images": X, "noise": X, "alpha_bar_t": 0.5}
BY_TIMESTEP = {"alpha_bar_t": None, "schedule": LINEAR}
SEEDED = {"noise": None, "seed": 0}


def spoiled(value, original=X, sample=2):
    copy = original.copy()
    copy[sample, 1, 2, 3] = value
    return copy


def cases(*rows):
    return pytest.mark.parametrize(("change", "message"), rows, ids=[row[1] for row in rows])


@cases(
    ({"alpha_bar_t": 0}, r"alpha_bar_t is 0.0 .*epsilon"),
    ({"alpha_bar_t": -0.1}, "alpha_bar_t is -0.1 .*from 0 to 1"),
    ({"alpha_bar_t": [1, 1.0001, 1]}, "alpha_bar_t is 1.0001 for sample 1"),
    ({"alpha_bar_t": np.nan}, "alpha_bar_t is nan"),
    ({"alpha_bar_t": "0.5"}, "alpha_bar_t holds text"),
    ({"alpha_bar_t": 1e-85, "source": -X}, "source_x0_hat overflows float32 .*1e-85"),
    ({"alpha_bar_t": 1e-300, "adapted": lambda x, t: -x}, "adapted_x0_hat overflows float32"),
    ({"alpha_bar_t": 1e-12, "source": -X, "dtype": "float16"}, "source_x0_hat overflows float16"),
    ({"alpha_bar_t": [0.5, 0.5]}, r"alpha_bar_t has shape \[2\] for 3 samples"),
    ({"alpha_bar_t": None}, "alpha_bar_t and timesteps; got neither"),
    ({"timesteps": 5, "schedule": LINEAR}, "alpha_bar_t and timesteps; got both"),
    (BY_TIMESTEP | {"timesteps": -1}, "timesteps is -1 .*0 to 999"),
    (BY_TIMESTEP | {"timesteps": [0, 1, 1000]}, "timesteps is 1000 for sample 2"),
    (BY_TIMESTEP | {"timesteps": 2.5}, "timesteps is 2.5 .*integer"),
    (BY_TIMESTEP | {"timesteps": 2**70}, "timesteps holds"),
    (BY_TIMESTEP | {"timesteps": True}, "timesteps holds booleans"),
    ({"alpha_bar_t": None, "timesteps": 5}, "timesteps need a schedule"),
    (SEEDED | {"alpha_bar_t": None}, "no default schedule"),
    ({"schedule": "linear"}, "schedule is a str"),
    ({"seed": 0}, "noise and seed; got both"),
    ({"noise": None}, "noise and seed; got neither"),
    (SEEDED | {"seed": -1}, "seed is -1"),
    (SEEDED | {"seed": 2**64}, "seed is 18446744073709551616"),
    (SEEDED | {"seed": 1.5}, "seed is 1.5"),
    (SEEDED | {"step": -1}, "step is -1"),
    (SEEDED | {"step": 2**62}, r"below 2\*\*63"),
    (SEEDED | {"rank": 2, "world_size": 2}, "rank is 2"),
    (SEEDED | {"world_size": 2}, "rank is None"),
    ({"noise": X[:1]}, r"noise has shape \[1, 3, 4, 4\] but images has \[3, 3, 4, 4\]"),
    ({"source": X[:, :, :1]}, r"source has shape \[3, 3, 1, 4\]"),
    ({"adapted": X[0]}, r"adapted has shape \[3, 4, 4\]"),
    ({"adapted": lambda x, t: None}, "adapted holds NoneType"),
    ({"adapted": "cifar10"}, "only source can name a model"),
    ({"source": "cifar10"}, "hosts no model"),
    ({"images": X[0]}, r"images has shape \[3, 4, 4\]"),
    ({"images": X[:0]}, r"images has shape \[0, 3, 4, 4\]"),
    ({"images": []}, r"images has shape \[0\]"),
    ({"images": [[[[1, 2], [3]]]]}, "images is not a rectangular array"),
    ({"images": X.astype(np.complex64)}, "images holds complex64"),
    ({"images": torch.ones(3, 3, 4, 4, dtype=torch.complex128)}, "images holds complex128"),
    ({"images": [[[["1"]]]]}, "images holds text"),
    ({"images": spoiled(np.nan)}, "images has nan in sample 2"),
    ({"noise": spoiled(np.inf), "alpha_bar_t": 1}, "noise has inf in sample 2"),
    ({"images": spoiled(np.nan).astype("f2")}, "images has nan"),
    ({"noise": torch.tensor(spoiled(-np.inf)).bfloat16()}, "noise has -inf in sample 2"),
    ({"images": spoiled(65520), "alpha_bar_t": 1, "dtype": "float16"}, "x_t overflows float16"),
    ({"images": spoiled(1e39, X.astype("f8")), "dtype": "bfloat16"}, "x_t overflows bfloat16"),
    ({"source": spoiled(-np.inf)}, "source_prediction has -inf in sample 2"),
    ({"adapted": spoiled(np.nan), "outputs": ["x_t"]}, "adapted_prediction has nan"),
    ({"adapted": torch.tensor(spoiled(np.nan), requires_grad=True)}, "adapted has nan in sample 2"),
    ({"images": spoiled(1e6), "dtype": "float16"}, "x_t overflows float16 in sample 2"),
    ({"prediction_type": "v"}, "prediction_type is 'v'"),
    ({"dtype": "int8"}, "dtype is int8"),
    ({"outputs": ["source_x0_hat"]}, "outputs has 'source_x0_hat'"),
    ({"outputs": []}, "at least one"),
    ({"conditions": {"y": [1, 2]}}, r"conditions\['y'\] has shape \[2\]"),
    ({"conditions": {"not a name": [1, 2, 3]}}, "identifiers"),
    ({"conditions": [1, 2, 3]}, "conditions is a list"),
)
def test_bad_argument_is_named_and_the_next_call_works(client, change, message):
    arguments = GOOD | change
    with pytest.raises(InvalidInput, match=message) as caught:
        client.prepare(arguments.pop("images"), **arguments)
    assert isinstance(caught.value, ValueError)
    assert np.array_equal(client.prepare(X, noise=X, alpha_bar_t=1).x_t, X)


@pytest.mark.parametrize("count", [3, 500])
@pytest.mark.parametrize(
    ("name", "value"),
    [
        *[("alpha_bar_t", value) for value in (np.nan, -0.5, 1.5, 0.0)],
        *[("timesteps", value) for value in (np.nan, np.inf, -1.0, 1000.0, 2.5)],
    ],
)
def test_a_bad_level_is_found_among_few_or_many(client, count, name, value):
    levels = np.ones(count)
    levels[-2] = value
    with pytest.raises(InvalidInput, match=f"{name} is {value} for sample {count - 2};"):
        client.prepare(normal(count, 1, 1, 1), seed=0, schedule=Schedule.linear(), **{name: levels})


def test_a_fault_in_a_late_piece_is_numbered_within_the_batch(client):
    images = spoiled(np.nan, normal(40, 3, 128, 128), sample=37)
    with pytest.raises(InvalidInput, match="images has nan in sample 37"):
        client.prepare(images, seed=0, alpha_bar_t=0.5)


@pytest.mark.parametrize("prediction_type", ["epsilon", "v_prediction", "sample"])
@pytest.mark.parametrize("source", [X, lambda *_: X], ids=["tensor", "callable"])
def test_reconstruct_refuses_a_bad_x_t(client, source, prediction_type):
    with pytest.raises(InvalidInput, match="x_t has inf in sample 2"):
        client.reconstruct(
            spoiled(np.inf), alpha_bar_t=0.5, source=source, prediction_type=prediction_type
        )


def test_reconstruct_needs_a_branch(client):
    with pytest.raises(InvalidInput, match="a source or an adapted prediction"):
        client.reconstruct(X, alpha_bar_t=0.5)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Schedule.from_betas([0.1, 1.5]), r"betas\[1\] is 1.5"),
        (lambda: Schedule.from_betas([-0.1]), r"betas\[0\] is -0.1"),
        (lambda: Schedule.from_betas([np.nan]), r"betas\[0\] is nan"),
        (lambda: Schedule.from_betas([]), "betas has shape"),
        (lambda: Schedule.scaled_linear(-1), "beta_start is -1"),
        (lambda: Schedule.cosine(0), "num_timesteps is 0"),
        (lambda: Schedule.from_betas([0.1], zero_terminal_snr=True), "falling"),
        (lambda: Schedule.from_diffusers({"beta_schedule": "cubic"}), "beta_schedule is 'cubic'"),
    ],
)
def test_bad_schedule_is_named(make, message):
    with pytest.raises(InvalidInput, match=message):
        make()


def raw(shape, dtype=1, data=b"", **more):
    return {"images": {"shape": shape, "dtype": dtype, "data": data, **more}}


RAW_TIMESTEP = {"alpha_bar_t": [], "timesteps": [0]}


@cases(
    (raw([-1, 3, 4, 4], data=X.tobytes()), r"images has shape \[-1, 3, 4, 4\]"),
    (raw([2**32, 2**32, 1, 1]), "images has 0 bytes .*needs 73786976294838206464"),
    (raw([3, 3, 4, 4], data=X.tobytes()[:-1]), "images has 575 bytes .*needs 576"),
    (raw([3, 3, 4, 4], 99, X.tobytes()), "images has dtype 99"),
    (raw([3, 3, 4, 4], 0, X.tobytes()), "images has dtype 0"),
    (raw([9, 4, 4], data=X.tobytes()), r"images has shape \[9, 4, 4\]"),
    (raw([1] * 100, data=b"1234"), "1 to 8 axes"),
    (raw([1] * 4, data=b"1234", values=[1]), "both data and values"),
    (raw([1] * 4, values=[1, 2]), "images has 2 values"),
    (raw([1] * 4, 5, values=[256]), "256.0, which is no uint8"),
    ({"images": None}, "images is missing"),
    ({"noise": None}, "got neither"),
    ({"seed": 0}, "got both"),
    ({"noise": tensor(X[:1])}, "noise has shape"),
    ({"source_prediction": tensor(X[:, :1])}, "source_prediction has shape"),
    ({"alpha_bar_t": [0]}, "alpha_bar_t is 0.0"),
    ({"alpha_bar_t": [1, 2, 1], "first_index": 10}, "alpha_bar_t is 2.0 for sample 11"),
    ({"alpha_bar_t": [0.5, 0.5]}, "for 3 samples"),
    (RAW_TIMESTEP, "need a schedule"),
    (RAW_TIMESTEP | {"timesteps": [1000], "schedule": {"preset": 1}}, "timesteps is 1000"),
    (RAW_TIMESTEP | {"schedule": {"betas": [2]}}, r"betas\[0\] is 2.0"),
    (RAW_TIMESTEP | {"schedule": {}}, "schedule has preset 0"),
    (RAW_TIMESTEP | {"schedule": {"preset": 1, "betas": [0.1]}}, "betas alone"),
    ({"noise": None, "seed": 0, "first_position": 2**64 - 1}, "positions reach"),
    ({"prediction_type": 9}, "prediction_type is 9"),
    ({"reply": {"outputs": [2]}}, "outputs has 'noise'"),
    ({"reply": {"dtype": 5}}, "dtype is uint8"),
    ({"conditions": {"y": tensor(X)}}, "without a model"),
)
def test_bad_message_is_named_and_the_next_call_works(stub, change, message):
    good = {"images": tensor(X), "noise": tensor(X), "alpha_bar_t": [1]}
    with pytest.raises(grpc.RpcError, match=message) as caught:
        stub.Prepare(prep_pb2.PrepareRequest(**good | change))
    assert caught.value.code() == grpc.StatusCode.INVALID_ARGUMENT
    assert np.array_equal(array(stub.Prepare(prep_pb2.PrepareRequest(**good)).batch.x_t), X)


def test_a_token_in_bytes_and_a_number_among_paths_are_refused_by_name(server):
    with pytest.raises(InvalidInput, match="the token is a bytes"):
        server.client(token=b"secret")
    with pytest.raises(InvalidInput, match=r"path\[1\] is 7"):
        load_images([__file__, 7])
