"""Loading by hub id, from a small hub on the loopback that notes what it is asked for."""

import hashlib
import json
import shutil
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.support import original_layouts, pipelines
from tests.support.harness import run_python
from tests.support.hosting import edit_json

COMMIT = "c" * 40


@contextmanager
def hub(folder, token=None):
    """Serves `folder` as a/b. Gives the address, and the names of the files downloaded so far.

    With a token it is gated: anyone may list its files, and only that token may read them.
    """
    paths = filter(lambda path: path.is_file(), folder.rglob("*"))
    files = {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}
    digests = {name: hashlib.sha1(body).hexdigest() for name, body in files.items()}
    tree = [{"type": "file", "path": n, "size": len(files[n]), "oid": digests[n]} for n in files]
    about = {"id": "a/b", "sha": COMMIT, "siblings": [{"rfilename": name} for name in files]}
    downloaded = set()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            name = self.path.partition("/resolve/")[2].partition("/")[2]
            body = files.get(name)
            if not name:
                body = json.dumps(tree if "/tree/" in self.path else about).encode()
            is_refused = name and token and self.headers["Authorization"] != f"Bearer {token}"
            body = None if is_refused else body
            self.send_response(200 if body else 401 if is_refused else 404)
            if not body:
                self.send_header("X-Error-Code", "GatedRepo" if is_refused else "EntryNotFound")
            self.send_header("X-Repo-Commit", COMMIT)
            self.send_header("ETag", digests.get(name, ""))
            self.send_header("Content-Length", len(body or b""))
            self.end_headers()
            if body and self.command == "GET":
                downloaded.update({name} & files.keys())
                self.wfile.write(body)

        do_HEAD = do_GET

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", downloaded
        server.shutdown()


def load(spec, address, cache, **settings):
    """The full fingerprint, or the error. The hub's client reads its settings only on import."""
    code = (
        f"from tests.support.hosting import Hosted; print(Hosted({spec!r}).info.full_fingerprint)"
    )
    settings |= {"HF_ENDPOINT": address, "HF_HOME": str(cache), "no_proxy": "127.0.0.1"}
    result = run_python(code, env={"HF_HUB_OFFLINE": "0", "HF_TOKEN": "", **settings})
    return result.stdout.strip() or result.stderr.splitlines()[-1]


@pytest.mark.slow
def test_a_pipeline_downloads_what_it_needs_and_then_loads_offline(whole, copied, tmp_path):
    shutil.rmtree((folder := copied("sd")) / "unet")
    pipelines.build("sd").unet.save_pretrained(folder / "unet", max_shard_size="100KB")
    checker = ["stable_diffusion", "StableDiffusionSafetyChecker"]
    edit_json(folder / "model_index.json", safety_checker=checker)
    needed = {path.relative_to(folder).as_posix() for path in folder.rglob("*.*")}
    (folder / "safety_checker").mkdir()
    for name in (
        "whole.ckpt",
        "safety_checker/config.json",
        "safety_checker/model.safetensors",
        "text_encoder/pytorch_model.bin",
        "unet/diffusion_pytorch_model.fp16.safetensors",
    ):
        (folder / name).write_text("not needed")

    expected, cache = whole("sd").info.full_fingerprint, tmp_path / "cache"
    with hub(folder) as (address, downloaded):
        assert load("a/b", address, cache) == expected
        assert load("a/b", address, cache, HF_HUB_OFFLINE="1") == expected
    assert downloaded == needed
    assert load("a/b", address, cache) == expected  # The hub is down.


@pytest.mark.slow
def test_a_gated_repository_asks_for_a_token_and_then_gives_a_single_file(whole, copied, tmp_path):
    folder, cache = copied("sd"), tmp_path / "cache"
    tensors = original_layouts.tensors_of(pipelines.build("sd"))
    original_layouts.save(tensors, folder / "whole.safetensors")
    single = "a/b/whole.safetensors,config=a/b"
    with hub(folder, token="secret") as (address, downloaded):
        assert "accept its terms on the hub and set HF_TOKEN" in load("a/b", address, cache)
        assert load(single, address, cache, HF_TOKEN="secret") == whole("sd").info.full_fingerprint
    assert [name for name in downloaded if name.endswith(".safetensors")] == ["whole.safetensors"]
