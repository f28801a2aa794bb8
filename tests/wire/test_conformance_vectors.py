"""The vectors' expected replies follow from the formulas, with none of the product's code."""

import base64
import hashlib
import json

import ml_dtypes  # noqa: F401 (teaches NumPy the name bfloat16)
import numpy as np
import pytest

from ddpm_prep.v1 import schedule_pb2, tensor_pb2
from tests.support import seed_reference
from tests.support.harness import ROOT

VECTORS = json.loads((ROOT / "conformance/vectors.json").read_bytes())
PLAIN, OMITTING = VECTORS[:2]
BATCHES = [v for v in VECTORS if "batch" in v.get("response", {}) and v is not OMITTING]
UPLOADS = [vector for vector in VECTORS if "image_set_id" in vector.get("response", {})]
FLOWS = [vector for vector in BATCHES if "PRESET_FLOW" in json.dumps(vector["requests"])]
TENSORS = {"x_t", "noise", "target", "source_x0_hat", "adapted_x0_hat"}


def request_of(vector):
    return vector["requests"][0].get("draw", vector["requests"][0])


def each(vectors):
    return pytest.mark.parametrize("vector", vectors, ids=lambda vector: vector["name"])


def dtype_of(name):
    return np.dtype(name.removeprefix("D_TYPE_").lower())


def decode(tensor):
    dtype = dtype_of(tensor.get("dtype", "float64"))
    if "values" in tensor:
        flat = np.array(tensor["values"], dtype)
    else:
        flat = np.frombuffer(base64.b64decode(tensor["data"]), dtype)
    return flat.reshape([int(size) for size in tensor["shape"]])


def uploaded(vector):
    pieces = [request.get("piece", request) for request in vector["requests"]]
    images = np.concatenate([decode(piece["images"]) for piece in pieces])
    return images, {name: decode(rows) for name, rows in pieces[0].get("conditions", {}).items()}


def alpha_bar_table(schedule):
    steps = schedule.get("num_timesteps", 1000)
    match schedule.get("preset"):
        case "PRESET_LINEAR":
            ends = schedule.get("beta_start", 1e-4), schedule.get("beta_end", 0.02)
            betas = np.linspace(*ends, steps)
        case "PRESET_SCALED_LINEAR":
            betas = np.linspace(0.00085**0.5, 0.012**0.5, steps) ** 2
        case "PRESET_COSINE":
            curve = np.cos((np.arange(steps + 1) / steps + 0.008) / 1.008 * np.pi / 2) ** 2
            betas = np.minimum(1 - curve[1:] / curve[:-1], 0.999)
        case None:
            betas = np.array(schedule["betas"])
    root = np.sqrt(np.cumprod(1 - betas))
    if schedule.get("zero_terminal_snr"):
        root = (root - root[-1]) * root[0] / (root[0] - root[-1])
    return root**2


def flow_table(schedule):
    steps, shift = schedule.get("num_timesteps", 1000), schedule.get("shift", 1)
    shares = [(i + 1) / steps for i in range(steps)]
    return [float(np.float32(1000 * (shift * u / (1 + (shift - 1) * u)))) for u in shares]


def drawn_set(vector):
    """The id and the images of the set that a Draw reads."""
    set_id = (request_of(vector) | vector["response"])["image_set_id"]
    upload = next(v for v in UPLOADS if v["response"]["image_set_id"] == set_id)
    return set_id, uploaded(upload)[0]


def inputs_of(vector, request):
    """The request's tensors. A Draw's images are those that its reply names."""
    names = "images", "noise", "x_t", "source_prediction", "adapted_prediction"
    inputs = {name: decode(request[name]) for name in names if name in request}
    batch = vector["response"]["batch"]
    if "image_indices" in batch:
        images = drawn_set(vector)[1][np.array(batch["image_indices"], int)]
        flipped = np.reshape(batch["flipped"], (-1, 1, 1, 1))
        inputs["images"] = np.where(flipped, images[..., ::-1], images)
    return inputs


@each(FLOWS)
def test_a_flows_coefficients_follow_from_its_timesteps(vector):
    request, batch = request_of(vector), vector["response"]["batch"]
    given = request.get("flow_timesteps") or request.get("timesteps") or batch["flow_timesteps"]
    timesteps = np.broadcast_to(np.array(given, float), len(batch["noise_scale"]))
    assert batch["flow_timesteps"] == timesteps.tolist()
    assert batch["noise_scale"] == (timesteps / 1000).tolist()
    assert batch["signal_scale"] == (1 - timesteps / 1000).tolist()
    assert batch["prediction_type"] == "PREDICTION_TYPE_FLOW_PREDICTION"
    assert not batch.keys() & {"alpha_bar_t", "timesteps"}


@each([vector for vector in BATCHES if vector not in FLOWS])
def test_coefficients_follow_from_the_schedule(vector):
    request, batch = request_of(vector), vector["response"]["batch"]
    alpha_bar_t = request.get("alpha_bar_t")
    if alpha_bar_t is None:
        timesteps = np.array(request.get("timesteps", batch["timesteps"]), int)
        assert (np.array(batch["timesteps"], int) == timesteps).all()
        alpha_bar_t = alpha_bar_table(request["schedule"])[timesteps]
    alpha_bar_t = np.broadcast_to(alpha_bar_t, len(batch["alpha_bar_t"]))
    np.testing.assert_allclose(batch["alpha_bar_t"], alpha_bar_t, rtol=1e-11)
    np.testing.assert_allclose(batch["signal_scale"], np.sqrt(alpha_bar_t), rtol=1e-11)
    np.testing.assert_allclose(batch["noise_scale"], np.sqrt(1 - alpha_bar_t), rtol=1e-11)


def test_omitting_the_scales_changes_nothing_else():
    assert request_of(OMITTING) == request_of(PLAIN) | {"reply": {"omit_scales": True}}
    full, rest = (vector["response"]["batch"] for vector in (PLAIN, OMITTING))
    assert full.keys() - rest.keys() == {"alpha_bar_t", "signal_scale", "noise_scale"}
    assert rest.items() <= full.items()


@each(BATCHES)
def test_tensors_equal_numpy_bit_for_bit(vector):
    request, batch = request_of(vector), vector["response"]["batch"]
    inputs = inputs_of(vector, request)
    asked = request.get("reply", {}).get("dtype")
    wide = asked == "D_TYPE_FLOAT64" or any(a.dtype == np.float64 for a in inputs.values())
    working = np.float64 if wide else np.float32
    result = dtype_of(asked) if asked else working
    given = {name: array.astype(working) for name, array in inputs.items()}
    s, n = (
        np.array(batch[k], working).reshape(-1, 1, 1, 1) for k in ("signal_scale", "noise_scale")
    )
    default = "FLOW_PREDICTION" if vector in FLOWS else "EPSILON"
    kind = request.get("prediction_type", default).removeprefix("PREDICTION_TYPE_")

    expected = {}
    if "images" in given:
        x0 = given["images"] / 127.5 - 1 if inputs["images"].dtype == np.uint8 else given["images"]
        noise = given["noise"] if "noise" in given else decode(batch["noise"])
        target = {
            "EPSILON": noise,
            "V_PREDICTION": s * noise - n * x0,
            "SAMPLE": x0,
            "FLOW_PREDICTION": noise - x0,
        }[kind]
        expected = {"x_t": (s * x0 + n * noise).astype(result), "noise": noise, "target": target}
    x_t = (given | expected)["x_t"].astype(working)
    for branch in "source", "adapted":
        if f"{branch}_prediction" in given:
            x0_hat = prediction = given[f"{branch}_prediction"][:, : x_t.shape[1]]
            if kind == "EPSILON":
                x0_hat = (x_t - n * prediction) / s
            elif kind == "V_PREDICTION":
                x0_hat = s * x_t - n * prediction
            elif kind == "FLOW_PREDICTION":
                x0_hat = x_t - n * prediction
            expected[f"{branch}_x0_hat"] = x0_hat

    assert TENSORS & batch.keys()
    for name in TENSORS & batch.keys():
        actual = decode(batch[name])
        np.testing.assert_array_equal(actual, expected[name].astype(result), name, strict=True)
        assert actual.tobytes() == expected[name].astype(result).tobytes(), name  # -0 is not 0


@each([vector for vector in BATCHES if "seed" in request_of(vector)])
def test_seeded_choices_follow_the_specification(vector):
    request, batch = request_of(vector), vector["response"]["batch"]
    noise, key = decode(batch["noise"]), int(request["seed"])
    first = int(request.get("first_position", 0))
    positions = [int(p) for p in request.get("positions", range(first, first + len(noise)))]
    counters = [(position, 1) for position in positions]
    if "count" in request:
        set_id, images = drawn_set(vector)
        key, size = seed_reference.stream_key(key, set_id), int(request["global_batch_size"])
        indices = [seed_reference.image_index(key, p, len(images), size) for p in positions]
        assert batch["image_indices"] == list(map(str, indices))
        flips = [seed_reference.draw(key, 0, p, 3) % 2 for p in positions]
        assert batch["flipped"] == [request.get("flip", False) and flip for flip in flips]
        if request.get("shared_timestep"):
            counters = [(position // size, 2) for position in positions]
    if "schedule" in request:
        schedule = request["schedule"]
        field, table = "timesteps", list(map(str, range(1000)))
        if vector in FLOWS:
            field, table = "flow_timesteps", flow_table(schedule)
        choices = table[request.get("timestep_start") : request.get("timestep_stop")]
        draws = [seed_reference.draw(key, 0, *counter) for counter in counters]
        entries = [draw % len(choices) for draw in draws]
        if weights := request.get("timestep_weights"):
            weights = weights[request.get("timestep_start") : request.get("timestep_stop")]
            draws = [seed_reference.draw(key, 0, at, purpose + 4) for at, purpose in counters]
            entries = [seed_reference.weighted(draw, weights) for draw in draws]
        assert batch[field] == [choices[entry] for entry in entries]
    expected = [seed_reference.noise(key, position, noise[0].size) for position in positions]
    np.testing.assert_array_equal(noise, np.reshape(expected, noise.shape))


@each(UPLOADS)
def test_upload_id_is_the_hash_of_the_content(vector):
    images, conditions = uploaded(vector)
    first = vector["requests"][0]

    def hashed(arrays):
        return b"".join(
            f'["{name}","{array.dtype}",{list(array.shape)}]'.replace(" ", "").encode()
            + array.tobytes()
            for name, array in sorted(arrays.items())
        )

    content = hashed({"": images, **conditions})
    if "source_conditions" in first:
        tensors = first["source_conditions"].get("tensors", {})
        content += b'["source_conditions"]' + hashed({n: decode(t) for n, t in tensors.items()})
    for name in sorted(first.keys() & {"prompts", "source_prompts"}):
        texts = [text.encode() for text in first[name]] * (len(images) // len(first[name]))
        content += f'["{name}"]'.encode() + b"".join(
            len(t).to_bytes(4, "little") + t for t in texts
        )
    assert vector["response"]["image_set_id"] == hashlib.sha256(content).hexdigest()


@pytest.mark.parametrize(
    "enum",
    [tensor_pb2.DType, schedule_pb2.PredictionType, schedule_pb2.Preset],
    ids=lambda enum: enum.DESCRIPTOR.name,
)
def test_every_value_of_the_enum_is_in_a_successful_request(enum):
    requests = json.dumps([vector["requests"] for vector in VECTORS if vector["code"] == "OK"])
    assert [name for name in enum.keys()[1:] if f'"{name}"' not in requests] == []
