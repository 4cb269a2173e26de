"""Starts `soliton serve` on loopback, and talks to it without a client library."""

import http.client
import json
import os
import re
import shutil
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]
FIXTURES = ROOT / "tests/fixtures"
BINARY = os.environ.get("SOLITON_BIN", str(ROOT / "target/debug/soliton"))
DEVICE = os.environ.get("SOLITON_DEVICE", "cpu")
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
PATIENCE = 300  # seconds; it bounds a hang, and measures nothing


def eventually(condition: Callable[[], Any]) -> Any:
    """Waits until `condition` returns something true, and returns that."""
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return result


@dataclass
class Endpoint:
    port: int

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.port}"

    @contextmanager
    def open(self, path: str, body: Any = None) -> Iterator[http.client.HTTPResponse]:
        """GET, or POST if there is a body. Leaving the block hangs up."""
        with closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE)) as connection:
            data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
            connection.request("GET" if body is None else "POST", path, data, {"Content-Type": "application/json"})
            with connection.getresponse() as response:
                yield response

    def call(self, path: str, body: Any = None, status: int = 200) -> Any:
        with self.open(path, body) as response:
            text = response.read()
            assert response.status == status, text
            return json.loads(text)

    def metric(self, name: str) -> float:
        with self.open("/metrics") as response:
            found = re.search(rf"^soliton_{re.escape(name)} (\S+)$", response.read().decode(), re.MULTILINE)
        assert found, f"no metric {name}"
        return float(found[1])


@dataclass
class Server(Endpoint):
    process: subprocess.Popen[bytes]
    log: Path


def events(response: http.client.HTTPResponse) -> Iterator[Any]:
    """The JSON of each server-sent event."""
    return (json.loads(line[6:]) for line in response if line.startswith(b"data: {"))


@contextmanager
def serve(model: str | Path | None, *flags: str | Path, env: dict[str, str] | None = None) -> Iterator[Server]:
    with tempfile.NamedTemporaryFile(suffix=".log") as file:
        log = Path(file.name)
        command = [BINARY, "serve", *([model] if model else []), "--device", DEVICE, "--port", "0", *flags]
        if DEVICE == "cpu" and model != SMOLLM2:
            command += ["--workers", "1"]  # A tiny model gains nothing from more, and the client needs a core.
        process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stderr=file, env=os.environ | (env or {}))

        def listening() -> re.Match[str] | None:
            assert process.poll() is None, log.read_text()
            return re.search(r"http://127\.0\.0\.1:(\d+)\s", log.read_text())

        try:
            yield Server(int(eventually(listening)[1]), process, log)
            assert "panicked" not in log.read_text(), log.read_text()
        finally:
            process.kill()
            process.wait()


def tiny(folder: Path, name: str = "qwen3", context: int = 16384) -> Path:
    """A copy of a fixture, with a longer context. Its weights are random, and each byte is a token."""
    shutil.copytree(FIXTURES / "models" / name, folder)
    config = json.loads((folder / "config.json").read_text())
    config.get("text_config", config)["max_position_embeddings"] = context
    (folder / "config.json").write_text(json.dumps(config))
    return folder
