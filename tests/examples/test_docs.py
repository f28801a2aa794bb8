"""The manual's code runs, and its links lead somewhere."""

import json
import re
import shutil
import sys

import diffusers
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

import ddpm_prep
from tests.support import models
from tests.support.harness import ROOT, Server, run

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
HUB_IDS = {
    "sd": "stable-diffusion-v1-5/stable-diffusion-v1-5",
    "sdxl": "stabilityai/stable-diffusion-xl-base-1.0",
    "sd3": "stabilityai/stable-diffusion-3-medium-diffusers",
    "cifar10": models.CIFAR,
}
MADE_SMALL = {
    '"cuda"': '"cpu"',
    "size=512": "size=16",
    "1024, 64": "16, 4",
    r"steps=\d\d+": "steps=2",
    "% 200": "% 2",
}
# What a page does not show, but should be true once its code has run.
CHECKS = {
    "README.md": "",
    "docs/guides/one-gpu.md": """
adapter = peft.get_peft_model_state_dict(accelerator.unwrap_model(unet))
loaded = peft.get_peft_model_state_dict(pipeline.unet, adapter_name="default_0")
assert all(torch.equal(loaded[name], weight) for name, weight in adapter.items())
""",
    "docs/guides/gpu-server.md": "",
    "docs/guides/dreambooth.md": """
assert any(w.grad is not None and w.grad.any() for w in pipeline.text_encoder.parameters())
assert torch.allclose(states, batch.conditions["encoder_hidden_states"], atol=1e-4)
pipeline = StableDiffusionXLPipeline.from_pretrained(model)
pipeline.load_lora_weights("runs/lora")
loaded = peft.get_peft_model_state_dict(pipeline.unet, adapter_name="default_0")
assert all(torch.equal(loaded[name], weight) for name, weight in adapter.items())
""",
    "docs/guides/pixel-models.md": "",
    "docs/client.md": "",
    "docs/streams.md": "",
    "docs/frameworks.md": "",
}
# Importing torch, diffusers and Lightning takes longer than any page, so one process runs them all.
RUNNER = """
import os, pathlib, traceback
for script in sorted(pathlib.Path.cwd().glob("*/page.py")):
    os.chdir(script.parent)
    try:
        exec(compile(script.read_text(), script, "exec"), {"__name__": "__main__"})
        outcome = "ran"
    except Exception:
        outcome = traceback.format_exc()
    script.with_name("outcome").write_text(outcome)
"""


def snippets(page):
    text = (ROOT / page).read_text().partition("The tests do not run the code from here on")[0]
    blocks = re.findall(r"```python\n(.*?)```", text, re.DOTALL)
    return "\n".join(blocks)


@pytest.fixture(scope="module")
def small_models(pipeline_folders, tmp_path_factory):
    folder = tmp_path_factory.mktemp("cifar10")
    unet = models.small_unet(sample_size=32)
    diffusers.DDPMPipeline(unet, diffusers.DDPMScheduler()).save_pretrained(folder)
    unet.save_pretrained(folder)  # The real repository's UNet loads with no subfolder.
    return {name: pipeline_folders.get(name, folder) for name in HUB_IDS}


def script_of(page, small_models):
    """The page's code as it is, but for small models, small pictures and few steps."""
    code = snippets(page)
    if page in ("docs/streams.md", "docs/frameworks.md"):  # They use its client and images.
        code = snippets("docs/client.md") + code
    for pattern, small in MADE_SMALL.items():
        code = re.sub(pattern, small, code)
    for name, hub_id in HUB_IDS.items():
        code = code.replace(hub_id, str(small_models[name]))
    return code + CHECKS[page]


def run_scripts(scripts, root, env=None):
    """Runs each page's script in a folder of its own, and returns those folders."""
    folders = {page: root / page.replace("/", "-") for page in scripts}
    for page, folder in folders.items():
        (folder / "photos").mkdir(parents=True)
        for photo in models.photo_files():
            shutil.copy(photo, folder / "photos")
            (folder / "photos" / photo.name).with_suffix(".txt").write_text(f"a {photo.stem}\n")
        shutil.copytree(folder / "photos", folder / "priors")
        (folder / "page.py").write_text(scripts[page])
    shutil.copy(ROOT / "examples/losses.py", root)
    result = run([sys.executable, "-c", f"import losses\n{RUNNER}"], env, root)
    assert result.returncode == 0, result.stderr
    return folders


@pytest.fixture(scope="module")
def folders(small_models, tmp_path_factory):
    """Where each page ran. One server stands in for the private ones that host a model."""
    private = r"ddpm_prep_server\.embedded\(models=.*\)"
    scripts = {
        page: re.sub(private, "ddpm_prep.Client()", script_of(page, small_models))
        for page in CHECKS
    }
    specs = [f"--model={name}={folder}" for name, folder in small_models.items()]
    with Server(*specs, "--device=cpu") as server:
        env = {"DDPM_PREP_ADDRESS": server.address, "ACCELERATE_USE_CPU": "true"}
        return run_scripts(scripts, tmp_path_factory.mktemp("pages"), env)


@pytest.mark.extended
@pytest.mark.parametrize("page", CHECKS)
def test_the_code_runs(folders, page):
    assert "ddpm_prep" in (folders[page] / "page.py").read_text()
    outcome = (folders[page] / "outcome").read_text()
    assert outcome == "ran", outcome


@pytest.mark.extended
def test_the_one_gpu_guide_trains_saves_and_draws(folders):
    folder = folders["docs/guides/one-gpu.md"]
    adapter = load_file(folder / "runs/lora/pytorch_lora_weights.safetensors")
    # An adapter's B matrices start at zero.
    assert any(weight.any() for name, weight in adapter.items() if "lora_B" in name)
    assert torch.load(folder / "runs/checkpoint/custom_checkpoint_0.pkl")["step"] == 2
    with Image.open(folder / "house.png") as picture:
        assert picture.size == (16, 16)


@pytest.mark.extended
def test_the_dreambooth_guide_records_crops_and_priors(folders):
    folder = folders["docs/guides/dreambooth.md"]
    batch = next(ddpm_prep.replay(folder / "runs/frozen", device="cpu"))
    original, corner, target = batch.conditions["time_ids"].split(2, dim=1)
    assert (original.unique().tolist(), target.unique().tolist()) == ([20], [16])
    assert 0 < corner.max() <= 4
    assert ["sks" in prompt for prompt in batch.item["prompts"]] == [True, True, False, False]
    assert (folder / "validation.png").exists()
    state = json.loads((folder / "runs/frozen-sd3/recording.json").read_text())["state"]
    assert state["timestep_weights"]


@pytest.mark.slow
@pytest.mark.parametrize("page", ["docs/guides/one-gpu.md", "docs/guides/dreambooth.md"])
def test_a_guide_runs_with_its_own_servers(small_models, tmp_path, page):
    env = {"CUDA_VISIBLE_DEVICES": ""}
    folder = run_scripts({page: script_of(page, small_models)}, tmp_path, env)[page]
    outcome = (folder / "outcome").read_text()
    assert outcome == "ran", outcome


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    broken = []
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / (path or page.name)
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(f"{path}#{anchor}")
    assert broken == []
