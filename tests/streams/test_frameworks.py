"""Both kinds of stream under Lightning, Accelerate and torchrun."""

import itertools
import json

import lightning
import pytest
import torch
from accelerate import Accelerator, DataLoaderConfiguration
from accelerate.state import AcceleratorState, GradientState
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loops import _FitLoop
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset
from torchdata.stateful_dataloader import StatefulDataLoader

from ddpm_prep import Error
from tests.support.harness import ROOT, pixels, run, torchrun
from tests.support.loaders import SETTINGS, Numbered, ids, images_of, trace

pytestmark = pytest.mark.filterwarnings("ignore:::lightning")


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.conv, self.seen = torch.nn.Conv2d(3, 3, 1), []

    def training_step(self, batch):
        self.seen.append(batch)
        loss = torch.nn.functional.mse_loss(self.conv(batch.x_t), batch.target)
        self.log("loss", loss)
        self.log("mean", loss, on_step=False, on_epoch=True, batch_size=len(batch))
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def fit(stream, resume=None, callbacks=(), module=Module, **limits):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(
        accelerator="cpu",
        callbacks=list(callbacks),
        enable_checkpointing=bool(callbacks),
        **quiet | limits,
    )
    trainer.fit(module(), stream, ckpt_path=resume)
    return trainer


class Unsized(IterableDataset):
    def __iter__(self):
        return (Numbered(7)[index] for index in range(7))


def drawn(client, **settings):
    photos = client.upload(torch.from_numpy(pixels(5, 3, 4, 4)))
    return client.batches(photos, batch_size=2, **SETTINGS | settings)


def loaded(client, dataset=None, kind=DataLoader, **options):
    loader = kind(dataset or Numbered(7), 2, **options)
    return client.prepare_each(loader, arguments=images_of, **SETTINGS)


def seeded():
    return {"shuffle": True, "generator": torch.Generator().manual_seed(0)}


def by_epoch():
    return {"sampler": DistributedSampler(Numbered(7), 1, 0)}


STREAMS = {
    "finite": (lambda c: drawn(c, steps=8), {"max_epochs": 1}),
    "endless": (drawn, {"max_steps": 8}),
    "endless in epochs": (drawn, {"max_epochs": 2, "limit_train_batches": 4}),
    "loader": (lambda c: loaded(c, **seeded()), {"max_epochs": 2}),
    "set_epoch": (lambda c: loaded(c, **by_epoch()), {"max_epochs": 2}),
    "cut short": (lambda c: loaded(c, Numbered(20)), {"max_epochs": 2, "limit_train_batches": 4}),
    "unsized": (lambda c: loaded(c, Unsized()), {"max_epochs": 2}),
    "torchdata": (lambda c: loaded(c, kind=StatefulDataLoader, shuffle=True), {"max_epochs": 2}),
}


@pytest.mark.parametrize("name", STREAMS)
def test_a_lightning_checkpoint_resumes_at_the_next_batch(client, tmp_path, name):
    make, limits = STREAMS[name]
    savers = [
        ModelCheckpoint(tmp_path, "{step}", save_top_k=-1, every_n_train_steps=1),
        ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1),
    ]
    whole = fit(make(client), callbacks=savers, **limits)
    expected = trace(whole.model.seen)
    assert [step for step, _ in expected] == list(range(8))
    assert whole.callback_metrics.keys() == {"loss", "mean"}
    saved = {f"step={step}": step for step in (1, 3, 4, 6)}
    for file, step in (saved | ({"epoch=0": 4} if whole.current_epoch == 2 else {})).items():
        resumed = fit(make(client), tmp_path / f"{file}.ckpt", **limits)
        assert trace(resumed.model.seen) == expected[step:], file


@pytest.mark.parametrize("name", ["endless", "loader", "unsized"])
def test_a_checkpoint_saved_after_fit_resumes_at_the_next_batch(client, tmp_path, name):
    make, _ = STREAMS[name]
    fit(make(client), max_steps=2).save_checkpoint(tmp_path / "last.ckpt")
    resumed = fit(make(client), tmp_path / "last.ckpt", max_steps=6)
    assert trace(resumed.model.seen) == trace(fit(make(client), max_steps=6).model.seen)[2:]


def test_two_streams_in_one_fit_each_resume_from_their_own_state(client, tmp_path):
    def streams():
        return {"target": loaded(client), "prior": drawn(client, start_step=50, steps=99)}

    class Two(Module):
        def training_step(self, batch):
            super().training_step(batch["target"])
            return super().training_step(batch["prior"])

    limits = {"limit_train_batches": 4, "module": Two, "reload_dataloaders_every_n_epochs": 1}
    saver = ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1)
    whole = fit(streams(), callbacks=[saver], max_epochs=3, **limits)
    resumed = fit(streams(), tmp_path / "epoch=0.ckpt", max_epochs=3, **limits)
    assert [batch.step for batch in resumed.model.seen[:2]] == [4, 54]
    assert trace(resumed.model.seen) == trace(whole.model.seen)[8:]


class Scheduled(Module):
    """Asking for the number of steps makes Lightning begin its loop before it resumes."""

    def configure_optimizers(self):
        optimizer, steps = super().configure_optimizers(), self.trainer.estimated_stepping_batches
        return [optimizer], [torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)]


class RestoresLate(lightning.pytorch.strategies.SingleDeviceStrategy):
    restore_checkpoint_after_setup = True  # as DeepSpeed's strategy does


@pytest.mark.parametrize("name", ["finite", "loader", "unsized"])
@pytest.mark.parametrize("reload", [0, 1])
def test_a_checkpoint_resumes_under_a_schedule_that_counts_the_steps(
    client, tmp_path, name, reload
):
    make, limits = STREAMS[name]
    limits = limits | {"module": Scheduled, "reload_dataloaders_every_n_epochs": reload}
    savers = [
        ModelCheckpoint(tmp_path, "{step}", save_top_k=-1, every_n_train_steps=3),
        ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1),
    ]
    expected = trace(fit(make(client), callbacks=savers, **limits).model.seen)
    assert [step for step, _ in expected] == list(range(8))
    for file, step in (
        {"step=3": 3, "step=6": 6} | ({} if name == "finite" else {"epoch=0": 4})
    ).items():
        resumed = fit(make(client), tmp_path / f"{file}.ckpt", **limits)
        assert trace(resumed.model.seen) == expected[step:], file

    limits |= {"strategy": RestoresLate("cpu")}
    if name == "unsized":
        with pytest.raises(Error, match="before it read the checkpoint"):
            fit(make(client), tmp_path / "step=3.ckpt", **limits)
    else:
        assert (
            trace(fit(make(client), tmp_path / "step=3.ckpt", **limits).model.seen) == expected[3:]
        )


@pytest.mark.parametrize("change", ["attribute gone", "state kept elsewhere"])
def test_a_lightning_that_hides_its_state_gives_an_error_and_not_a_restart(
    client, tmp_path, monkeypatch, change
):
    fit(loaded(client), max_epochs=1).save_checkpoint(tmp_path / "last.ckpt")

    def on_load_checkpoint(loop, _):
        if change == "attribute gone":
            del loop._combined_loader_states_to_load

    monkeypatch.setattr(_FitLoop, "on_load_checkpoint", on_load_checkpoint)
    monkeypatch.setattr(_FitLoop, "_load_combined_loader_states", lambda _: None)
    with pytest.raises(Error, match=r"this version of Lightning|no state for this stream"):
        fit(loaded(client), tmp_path / "last.ckpt", max_epochs=2)


@pytest.mark.parametrize("make", [loaded, drawn])
def test_a_new_stream_for_each_epoch_goes_on_from_the_last(client, tmp_path, make):
    class Reloading(Module):
        def train_dataloader(self):
            return make(client)

    limits = {"max_epochs": 3, "limit_train_batches": 4, "reload_dataloaders_every_n_epochs": 1}
    saver = ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1)
    whole = trace(fit(None, callbacks=[saver], module=Reloading, **limits).model.seen)
    assert [step for step, _ in whole] == list(range(12))
    resumed = fit(None, tmp_path / "epoch=0.ckpt", module=Reloading, **limits)
    assert trace(resumed.model.seen) == whole[4:]


def test_lightning_reshuffles_a_distributed_sampler_each_epoch(client):
    order = ids(fit(loaded(client, **by_epoch()), max_epochs=2).model.seen)
    assert order[:7] != order[7:]
    assert sorted(order[:7]) == sorted(order[7:])


@pytest.fixture
def accelerated(client):
    def make(**configuration):
        accelerator = Accelerator(
            cpu=True,
            gradient_accumulation_steps=4,
            dataloader_config=DataLoaderConfiguration(**configuration),
        )
        loader = accelerator.prepare(DataLoader(Numbered(19), 2, shuffle=True))
        stream = client.prepare_each(loader, arguments=images_of, **SETTINGS)
        assert accelerator.prepare(stream) is stream
        accelerator.register_for_checkpointing(stream)
        return accelerator, stream

    yield make
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()


@pytest.mark.parametrize(
    "configuration",
    [
        {},
        {"use_seedable_sampler": True},
        {"use_stateful_dataloader": True},
        {"dispatch_batches": True},
    ],
    ids=str,
)
@pytest.mark.parametrize("saved_at", [7, 9, 13])
def test_accelerate_accumulates_and_resumes_as_without_us(
    accelerated, tmp_path, configuration, saved_at
):
    def train(accelerator, stream, saved_at=None):
        batches, stepped = [], []
        for _ in range(stream.epoch, 2):
            for batch in stream:
                with accelerator.accumulate():
                    batches.append(batch)
                    stepped += [batch.step] * accelerator.sync_gradients
                if batch.step == saved_at:
                    accelerator.save_state(tmp_path)
            assert not accelerator.gradient_state.in_dataloader
        return trace(batches), stepped

    expected, stepped = train(*accelerated(**configuration), saved_at)
    assert stepped == [3, 7, 9, 13, 17, 19]
    accelerator, stream = accelerated(**configuration)
    accelerator.load_state(tmp_path)
    later = [step for step in stepped if step > saved_at]
    assert train(accelerator, stream) == (expected[saved_at + 1 :], later)


@pytest.mark.extended
def test_two_accelerate_ranks_under_torchrun_resume_from_one_checkpoint(server, tmp_path):
    code = """
import json, sys
import torch
from accelerate import Accelerator
import ddpm_prep
from tests.support.loaders import SETTINGS, Numbered, ids, images_of, noises

client, folder, batches = ddpm_prep.Client(sys.argv[1]), sys.argv[2], []
for resumes in False, True:
    accelerator = Accelerator(cpu=True)
    loader = accelerator.prepare(torch.utils.data.DataLoader(Numbered(16), 2, shuffle=True))
    stream = client.prepare_each(loader, arguments=images_of, **SETTINGS)
    accelerator.register_for_checkpointing(stream)
    if resumes:
        accelerator.load_state(folder)
    for batch in (batch for _ in range(stream.epoch, 3) for batch in stream):
        batches.append(batch)
        if batch.step == 5:
            accelerator.save_state(folder)
            accelerator.wait_for_everyone()
            break
with open(f"{folder}/{accelerator.process_index}.json", "w") as file:
    json.dump([ids(batches), [noise.hex() for noise in noises(batches)]], file)
accelerator.end_training()
"""
    (tmp_path / "train.py").write_text(f"import sys; sys.path.append({str(ROOT)!r})" + code)
    result = run([*torchrun(), tmp_path / "train.py", server.address, tmp_path])
    assert result.returncode == 0, result.stderr
    (left, its), (right, other) = (json.loads((tmp_path / f"{r}.json").read_text()) for r in (0, 1))
    for epoch in slice(0, 8), slice(8, 16), slice(16, None):
        assert sorted(left[epoch] + right[epoch]) == list(range(16))
    assert len(set(its + other)) == 48


@pytest.mark.slow
def test_ranks_that_cannot_all_resume_exactly_stay_in_step(server, tmp_path):
    """Only rank 0 can tell that its order has changed, and its state is the only one."""
    code = """
import json, random, sys
import torch.distributed as dist
from torch.utils.data import DataLoader
import ddpm_prep
from tests.support.loaders import SETTINGS, Numbered, Streamed, ids, images_of, train

client, found = ddpm_prep.Client(sys.argv[1]), {}
dist.init_process_group("gloo")
rank = dist.get_rank()

class Wrapped:
    def __init__(self, loader):
        self.loader = loader

    def __iter__(self):
        return iter(self.loader)

def make(kind, seed):
    loader = DataLoader(Numbered(16), 2, sampler=random.Random(seed).sample(range(16), 16)[rank::2])
    loader = Wrapped(loader) if kind == "iterable" else loader
    return client.prepare_each(loader, arguments=images_of, **SETTINGS)

for kind in "sampler", "iterable":
    for seed in 0, 1:
        first, second = make(kind, 0), make(kind, seed)
        before, states = ids(train(first, stop=1)), [first.state_dict()]
        dist.broadcast_object_list(states)
        second.load_state_dict(states[0])
        found[f"{kind} {seed}"] = before, ids(second)
for seed in 0, rank:
    def shuffled():
        random.seed(seed)
        return client.prepare_each(DataLoader(Streamed(8), 2), arguments=images_of, **SETTINGS)

    first = shuffled()
    before, states = ids(train(first, stop=1)), [first.state_dict()]
    dist.broadcast_object_list(states)
    second = shuffled()
    second.load_state_dict(states[0])
    found.setdefault("seeded", []).append((before, ids(second)))
with open(f"{sys.argv[2]}/{rank}.json", "w") as file:
    json.dump(found, file)
dist.destroy_process_group()
"""
    (tmp_path / "train.py").write_text(f"import sys; sys.path.append({str(ROOT)!r})" + code)
    result = run([*torchrun(), tmp_path / "train.py", server.address, tmp_path])
    assert result.returncode == 0, result.stderr
    left, right = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in (0, 1))
    for kind in "sampler", "iterable":
        same_order, (_, on_left), (_, on_right) = f"{kind} 0", left[f"{kind} 1"], right[f"{kind} 1"]
        assert sorted(itertools.chain(*left[same_order], *right[same_order])) == list(range(16))
        assert sorted(on_left + on_right) == list(range(16))
    for (before, after), (_, seeded_by_rank) in left["seeded"], right["seeded"]:
        assert sorted(before + after) == sorted(seeded_by_rank) == list(range(8))
