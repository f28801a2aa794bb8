"""Correct steps pass, reports say what they rest on, and steps of any size get through."""

import re

import grpc
import numpy as np
import pytest
import torch
from diffusers import DDIMScheduler, DDPMScheduler

import ddpm_prep
from ddpm_prep import Schedule
from ddpm_prep.v1 import audit_pb2, tensor_pb2
from tests.support.harness import PeakMemory, Server, normal, pixels, tensor
from tests.support.steps import DTYPES, LINEAR, make_step, named, only, roots

KINDS = ["epsilon", "v_prediction", "sample"]
CONFIGS = [
    {},
    {"num_train_timesteps": 4000, "beta_start": 2.5e-5, "beta_end": 0.005},
    {"beta_schedule": "scaled_linear", "beta_start": 0.00085, "beta_end": 0.012},
    {"beta_schedule": "squaredcos_cap_v2"},
    {"beta_schedule": "sigmoid"},
    {"rescale_betas_zero_snr": True},
]
BATCH_TENSORS = ["images", "noise", "x_t", "target", "source_x0_hat", "adapted_x0_hat"]


def diffusers_step(scheduler, t, seed):
    """float32 throughout, with every formula and table diffusers' own."""
    images, noise, *predictions = torch.from_numpy(normal(4, len(t), 3, 8, 8, seed=seed))
    t = torch.from_numpy(t)
    step = {"images": images, "noise": noise, "x_t": scheduler.add_noise(images, noise, t)}
    if scheduler.config.prediction_type == "v_prediction":
        step["target"] = scheduler.get_velocity(images, noise, t)
    for branch, prediction in zip(["source", "adapted"], predictions, strict=True):
        rows = map(scheduler.step, prediction.split(1), t, step["x_t"].split(1))
        step[branch] = prediction
        step[f"{branch}_x0_hat"] = torch.cat([row.pred_original_sample for row in rows])
    return step


def served_step(client, schedule, t, dtype, seed):
    source, adapted = normal(2, len(t), 3, 8, 8, seed=seed, dtype=DTYPES[dtype])
    options = {"source": source, "adapted": adapted, "timesteps": t, "schedule": schedule}
    images = pixels(len(t), 3, 8, 8, seed=seed)
    batch = client.prepare(images, seed=seed, dtype=dtype, outputs=BATCH_TENSORS, **options)
    step = {name: getattr(batch, name) for name in BATCH_TENSORS} | options
    return step | {"images": images} if seed % 2 else step


@pytest.mark.extended
def test_a_thousand_correct_steps_raise_no_finding(client):
    schedulers = [
        DDPMScheduler(**config, prediction_type=kind, clip_sample=False)
        for config in CONFIGS
        for kind in KINDS
    ]
    schedules = [Schedule.from_diffusers(scheduler) for scheduler in schedulers]
    for seed in range(1000):
        rng = np.random.default_rng(seed)
        which, dtype = rng.integers(len(schedules)), rng.choice(list(DTYPES))
        schedule, maker = schedules[which], seed % 3
        kind = schedule.prediction_type
        # Up to the last timestep at which Equation 15 is defined, and fits the type.
        floor = 1e-7 if dtype == "float16" and maker else 0
        last = np.flatnonzero((schedule.alpha_bar > floor) | (kind != "epsilon"))[-1]
        t = np.array([0, rng.integers(20), *rng.integers(last, size=3), last - 1, last])
        if maker == 0:
            step = diffusers_step(schedulers[which], t, seed)
        elif maker == 1:
            step = served_step(client, schedule, t, dtype, seed)
        else:
            step = make_step(t, kind, DTYPES[dtype], schedule, (3, 8, 8), seed)
        step |= {"timesteps": t, "schedule": schedule}
        if seed % 5 == 0:
            step |= {"timesteps": None, "alpha_bar_t": schedule.alpha_bar[t].astype(np.float32)}
        report = client.audit(**step)
        assert report.ok, f"seed {seed}, {schedule}, {dtype}, t = {t}: {report}"
        assert {"x_t", "source_x0_hat", "adapted_x0_hat"} <= set(report.checked)


@pytest.mark.parametrize("config", CONFIGS)
def test_diffusers_passes_at_every_timestep(client, config):
    scheduler = DDPMScheduler(**config, prediction_type="v_prediction")
    t = torch.arange(len(scheduler))
    images, noise = torch.from_numpy(normal(2, len(t), 1, 8, 8))
    x_t, v = scheduler.add_noise(images, noise, t), scheduler.get_velocity(images, noise, t)
    schedule = Schedule.from_diffusers(scheduler)
    report = client.audit(images, noise=noise, x_t=x_t, target=v, timesteps=t, schedule=schedule)
    assert report.checked == ("x_t", "target")
    assert report.ok, report


def test_the_default_clipping_of_diffusers_is_named(client):
    scheduler = DDIMScheduler()
    scheduler.set_timesteps(10)
    report = client.audit(
        **diffusers_step(scheduler, np.array([300, 600]), 0), timesteps=[300, 600], schedule=LINEAR
    )
    assert {mistake for mistake, _ in named(report)} == {"clipped_x0_hat"}


@pytest.mark.parametrize("half", ["float16", "bfloat16"])
def test_half_precision_saved_as_float32_keeps_its_tolerance(client, half):
    step = make_step([5, 300], dtype=DTYPES[half])
    widened = {k: v.astype(np.float32) for k, v in step.items() if getattr(v, "ndim", 0) == 4}
    assert client.audit(**step | widened).ok


@pytest.mark.parametrize(
    ("kind", "names", "missed", "needs"),
    [
        ("epsilon", "images noise x_t source_x0_hat", "source_x0_hat", "source_prediction"),
        ("epsilon", "images x_t source_prediction source_x0_hat", "x_t", "noise"),
        ("epsilon", "source_x_t adapted_x_t", "source_x_t", "images and noise"),
        ("epsilon", "noise target x_t", "x_t", "images"),
        ("v_prediction", "images x_t source_x_t target", "target", "noise"),
    ],
)
def test_a_tensor_without_its_inputs_is_no_pass(client, kind, names, missed, needs):
    report = client.audit(**only(make_step([100, 200], kind), *names.split()))
    assert report.checked
    assert not report.findings
    assert not report.ok
    assert re.match(f"INCONCLUSIVE: .*{missed} could not be checked", str(report))
    assert f"  {missed}: needs {needs}\n" in str(report)


def test_timesteps_without_a_schedule_are_no_pass(client):
    step = make_step([100, 200]) | {"schedule": None, "alpha_bar_t": LINEAR.alpha_bar[[100, 200]]}
    assert client.audit(**step | {"timesteps": None}).ok
    report = client.audit(**step | {"timesteps": [7, 8]})
    assert not report.ok
    assert "timesteps: needs schedule" in str(report)


@pytest.mark.parametrize(("kind", "other"), [("epsilon", "images"), ("sample", "noise")])
def test_a_target_that_stands_in_for_an_input_is_checked_through_x_t(client, kind, other):
    step = only(make_step([100, 200], kind), "target", other, "x_t")
    report = client.audit(**step)
    assert report.ok, report
    assert "adapted_x_t: not given" in str(report)
    step["target"][1] *= -1
    assert named(client.audit(**step)) == {("mismatch", "x_t"): [1]}


def test_a_report_that_checked_nothing_is_no_pass(client):
    step = make_step([100, 200])
    report = client.audit(step["images"], noise=step["noise"], x_t=step["x_t"])
    assert not report.ok
    assert not report
    assert not report.findings
    assert "nothing could be checked" in str(report)
    assert "x_t: needs alpha_bar_t or timesteps" in str(report)


def test_samples_that_rounding_drowns_are_not_counted_as_checked(client):
    names = "x_t", "source_prediction", "source_x0_hat", "images", "noise"
    step = make_step([100, 999], dtype=DTYPES["bfloat16"])
    step["source_prediction"] = step["noise"]
    s, n = roots(LINEAR.alpha_bar[[100, 999]])
    step["source_x0_hat"][:] = (step["x_t"].astype(float) - n * step["noise"].astype(float)) / s
    report = client.audit(**only(step, *names))
    assert [(u.tensor, u.samples) for u in report.unchecked if u.samples] == [(names[2], (1,))]
    assert report.ok
    last = {name: step[name][1:] for name in names}
    report = client.audit(**last, timesteps=999, schedule=LINEAR)
    assert (report.checked, report.ok) == (("x_t",), False)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("value", [np.nan, -np.inf])
def test_nan_is_a_finding_and_the_other_samples_are_still_checked(client, dtype, value):
    step = make_step([100, 200, 300], dtype=DTYPES[dtype])
    step["source_prediction"][1, 0, 0, 0] = value
    step["source_x0_hat"][2] = step["source_prediction"][2]
    report = client.audit(**step)
    assert named(report) == {
        ("not_finite", "source_prediction"): [1],
        ("raw_prediction", "source_x0_hat"): [2],
    }
    assert [(u.tensor, u.samples) for u in report.unchecked] == [("source_x0_hat", (1,))]


def test_a_prediction_with_learned_variance_is_read_by_its_first_half(client):
    step = make_step([100, 200])
    step["source_prediction"] = np.concatenate([step["source_prediction"], step["noise"]], axis=1)
    assert client.audit(**step).ok


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"noise": normal(2, 3, 16, 1)}, r"noise has shape \[2, 3, 16, 1\] but images"),
        ({"images": normal(3, 16, 16)}, r"images has shape \[3, 16, 16\]"),
        ({"schedule": None}, "timesteps need a schedule"),
        ({"timesteps": [0, 1000]}, "timesteps is 1000 for sample 1"),
        ({"x0": normal(2, 3, 16, 16)}, "audit got 'x0'"),
        ({"source": normal(2, 3, 16, 16)}, "source_prediction was given under two names"),
        ({"source_prediction": torch.nn.Identity()}, "audit_models"),
    ],
)
def test_bad_input_is_refused(client, change, message):
    with pytest.raises(ddpm_prep.InvalidInput, match=message):
        client.audit(**make_step([100, 200]) | change)


def test_a_stock_stub_can_audit_with_plain_values(stub):
    def values(x):
        return tensor_pb2.Tensor(shape=[1, 1, 1, 2], values=x)

    request = audit_pb2.AuditRequest(
        images=values([0.5, 0.25]), noise=values([-1, 1]), x_t=values([-0.2, 0.8]), first_index=7
    )
    request.alpha_bar_t.append(0.64)
    reply = stub.Audit(request)
    assert (reply.ok, reply.checked, reply.findings) == (True, ["x_t"], [])
    request.source_x0_hat.CopyFrom(request.images)
    reply = stub.Audit(request)
    assert (reply.ok, reply.checked, reply.findings) == (False, ["x_t"], [])
    given = [(entry.tensor, entry.reason) for entry in reply.unchecked if entry.given]
    assert given == [("source_x0_hat", "needs source_prediction")]
    request.x_t.values[:] = [0.64 * 0.5 - 0.36, 0.64 * 0.25 + 0.36]
    (finding,) = stub.Audit(request).findings
    assert (finding.mistake, finding.samples) == (audit_pb2.MISTAKE_MISSING_SQUARE_ROOT, [7])
    assert finding.error == pytest.approx(0.28)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({}, "the step has no tensor"),
        ({"x_t": tensor(normal(2, 4))}, "x_t has shape [2, 4]"),
        ({"x_t": tensor(normal(2, 1, 2, 2)), "alpha_bar_t": [0.1, 0.2, 0.3]}, "alpha_bar_t has"),
        ({"x_t": tensor(normal(1, 1, 2, 2)), "batch_alpha_bar_t": [0.1, 2]}, "alpha_bar_t is 2"),
        ({"x_t": tensor(normal(2, 1, 2, 2)), "first_index": 2**64 - 1}, "first_index is"),
    ],
)
def test_a_malformed_request_is_refused(stub, fields, message):
    with pytest.raises(grpc.RpcError) as failure:
        stub.Audit(audit_pb2.AuditRequest(**fields))
    assert failure.value.code() == grpc.StatusCode.INVALID_ARGUMENT
    assert message in failure.value.details()


def test_findings_from_pieces_are_joined_and_counted_in_the_whole_batch():
    t = np.arange(24) * 20 + 100
    step = make_step(t, sample=(3, 256, 24))
    turned = [root.swapaxes(0, 3) for root in roots(LINEAR.alpha_bar[t])]
    wrong = make_step(t, sample=(3, 256, 24), reconstructing=turned)
    step["adapted_x0_hat"] = wrong["adapted_x0_hat"]
    step["source_x0_hat"][[2, 22]] += np.reshape([1, 3], (2, 1, 1, 1))
    step["noise"][23] = step["target"][23] = step["noise"][0]
    with Server("--max-bytes-in-flight", 64 << 20) as server, server.client() as client:
        report = client.audit(**step)
        assert server.metric("calls_total", method="Audit") > 8
    assert named(report) == {
        ("wrong_axis", "adapted_x0_hat"): list(range(24)),
        ("mismatch", "source_x0_hat"): [2, 22],
        ("repeated_noise", "noise"): [0, 23],
        ("mismatch", "x_t"): [23],
    }
    errors = {finding.tensor: finding.error for finding in report.findings}
    assert errors["source_x0_hat"] == pytest.approx(3, abs=1e-3)


def test_a_step_past_the_message_limit_needs_no_settings(server, client):
    shape = 32, 3, 512, 512
    images = np.broadcast_to(np.tanh(normal(*shape[1:])), shape)
    noise = normal(*shape[1:], seed=1) + np.arange(32, dtype=np.float32).reshape(-1, 1, 1, 1) / 99
    x_t = 0.8 * images + 0.6 * noise
    x_t[31, 2, 511, 511] += 0.01
    assert 3 * x_t.nbytes > client.info().limits.max_message_bytes
    with PeakMemory(server.process.pid) as memory:
        report = client.audit(images, noise=noise, x_t=x_t, alpha_bar_t=0.64)
    assert named(report) == {("mismatch", "x_t"): [31]}
    assert memory.growth < 600 << 20


def test_tensors_are_taken_in_the_shapes_that_trainers_broadcast(client):
    images, noise = np.tanh(normal(4, 3, 16, 16)), normal(1, 3, 16, 16, seed=1)
    alpha_bar_t = np.float32([0.2, 0.4, 0.6, 0.8]).reshape(4, 1, 1, 1)
    x_t = np.sqrt(alpha_bar_t) * images + np.sqrt(1 - alpha_bar_t) * noise
    report = client.audit(images, noise=noise, x_t=x_t, alpha_bar_t=alpha_bar_t)
    assert [finding.mistake for finding in report.findings] == ["repeated_noise"]
