"""A private server for one program.

It is a child process, so it neither competes for the trainer's GIL nor changes the trainer's
allocator and torch settings. It listens on loopback with a random token, and ends with its parent.
"""

import importlib.util
import io
import json
import logging
import os
import secrets
import select
import signal
import subprocess
import sys
import threading
import weakref
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from ddpm_prep import Client, errors
from ddpm_prep._client.client import DEFAULT_TIMEOUT_S
from ddpm_prep._transport.connection import check_process
from ddpm_prep_server.models import spec
from ddpm_prep_server.runtime import process
from ddpm_prep_server.runtime.settings import Settings

# The child sees the parent's import path, so it finds the same packages and model factories.
_CHILD = (
    "import json, sys; orders = json.loads(input()); sys.path[:] = orders['path']; "
    f"import {__name__} as module; module._serve(orders)"
)
_LOG_LINES = 20  # that an error quotes
_PARENT_CHECK_S = 0.2


def embedded(
    *,
    models: Mapping[str, str | os.PathLike[str]] | None = None,
    device: Any = "auto",
    timeout: float = DEFAULT_TIMEOUT_S,
) -> Client:
    """Start a real server, and return a client connected to it.

    The server ends when the client is closed, leaves its `with` block or is garbage collected.

    Args:
        models: Names and specs, as for `ddpm-prep serve --model NAME=SPEC`.
        device: Where the models run: "auto", "cpu", "cuda" or "cuda:N". Under torchrun, "auto" and
            "cuda" take the rank's own GPU.
        timeout: As for `Client`.
    """
    check_process()
    orders: dict[str, Any] = {
        "models": [f"{name}={location}" for name, location in (models or {}).items()],
        "device": _device_of_rank(str(device)) if models else str(device),
        "token": secrets.token_hex(16),
        "path": [str(entry) for entry in sys.path],
        "parent": os.getpid(),
    }
    child = _Child()
    try:
        return _EmbeddedClient(child, child.start(orders), orders["token"], timeout)
    except BaseException:
        child.stop()
        raise


def _device_of_rank(device: str) -> str:
    rank = os.environ.get("LOCAL_RANK", "")
    if (
        device not in ("auto", "cuda")
        or not rank.isdecimal()
        or not importlib.util.find_spec("torch")
    ):
        return device
    import torch

    count = torch.cuda.device_count()
    # Some launchers show each rank its own GPU alone, and some put several ranks on each.
    return f"cuda:{int(rank) % count}" if count else device


class _Child:
    """The server's process. Its log goes on to our stderr, and the last lines are kept."""

    def __init__(self) -> None:
        self._owner = os.getpid()
        self._process = subprocess.Popen(
            [sys.executable, "-c", _CHILD],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            env={"OMP_WAIT_POLICY": "PASSIVE", **os.environ},  # Idle threads yield to the trainer.
            start_new_session=True,  # Ctrl-C is for the parent, which may want to save and go on.
        )
        self._last_lines: deque[str] = deque(maxlen=_LOG_LINES)
        self._relay = threading.Thread(target=self._relay_log, name="ddpm-prep log", daemon=True)
        self._relay.start()

    def start(self, orders: dict[str, Any]) -> str:
        """Returns the server's address once it serves."""
        assert self._process.stdin is not None
        assert self._process.stdout is not None
        with self._process.stdout as reports:
            self._process.stdin.write(json.dumps(orders).encode() + b"\n")
            self._process.stdin.flush()
            line = reports.readline()
        if not line:
            raise self._exit_error(" during start-up")
        kind, text = json.loads(line)
        if kind != "address":
            raise getattr(errors, kind, errors.Error)(text)
        return str(text)

    def check_alive(self) -> None:
        if self._process.poll() is not None:
            raise self._exit_error()

    def stop(self) -> None:
        if os.getpid() != self._owner:  # A fork that exits leaves its parent's server alone.
            return
        self._process.kill()  # It holds nothing, and its one client is gone.
        self._process.wait()
        assert self._process.stdin is not None
        self._process.stdin.close()

    def _exit_error(self, when: str = "") -> errors.Error:
        status = self._process.wait()
        self._relay.join(1)  # The log stays open if the server left a process behind.
        text = f"the embedded server exited with status {status}{when}"
        if status == -signal.SIGKILL:
            text += " (killed, as by the system when memory runs out)"
        log = "".join(self._last_lines).rstrip().splitlines()
        return errors.Error(f"{text}; its last log lines:", *log) if log else errors.Error(text)

    def _relay_log(self) -> None:
        assert self._process.stderr is not None
        # With newline="" a progress bar's carriage returns arrive as they were written.
        with io.TextIOWrapper(self._process.stderr, errors="replace", newline="") as log:
            for line in log:
                self._last_lines.append(line)
                with suppress(OSError, ValueError):  # Left unread, the pipe would block the server.
                    print(line, end="", file=sys.stderr, flush=True)


class _EmbeddedClient(Client):
    def __init__(self, child: _Child, address: str, token: str, timeout: float) -> None:
        super().__init__(address, token=token, timeout=timeout)
        self._connection.on_failure = child.check_alive
        # Streams share the connection, and keep the server for as long as they need it.
        self._stop_child = weakref.finalize(self._connection, child.stop)

    def close(self) -> None:
        """Close this client's streams and its connection, and end its server."""
        try:
            super().close()
        finally:
            self._stop_child()


def _serve(orders: dict[str, Any]) -> None:
    """The child's side."""
    to_parent = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # Whatever a model factory prints must not pass for our report.

    def report(kind: str, text: str) -> None:
        print(json.dumps([kind, text]), file=to_parent, flush=True)

    def end_with_parent() -> None:
        # The parent's death closes our stdin, unless a process that it forked holds it open.
        while (
            os.getppid() == orders["parent"] and not select.select([0], [], [], _PARENT_CHECK_S)[0]
        ):
            pass
        os._exit(0)

    def on_ready(address: str) -> None:
        logging.getLogger("ddpm_prep_server").setLevel(logging.ERROR)
        report("address", address)

    threading.Thread(target=end_with_parent, daemon=True).start()
    try:
        settings = Settings(
            listen="127.0.0.1:0",
            models=tuple(map(spec.parse, orders["models"])),
            device=orders["device"],
            token=orders["token"],
        )
        # Models can take minutes to load, so their progress is shown. After that, only errors are.
        process.serve(settings, logging.INFO if settings.models else logging.ERROR, on_ready)
    except errors.Error as error:
        report(type(error).__name__, str(error))
