"""Several models on one server: the command line's, the cache's and those of Ollama's store."""

import hashlib
import json
import random
import shutil
import socket
import subprocess
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

import pytest
from harness import BINARY, DEVICE, FIXTURES, Server, events, eventually, serve, tiny

COMPLETIONS = "/v1/completions"
MODELS = FIXTURES / "models"
COMMIT = "c" * 40
# Few programs, so that a load is quick.
SMALL = ["--max-batch", "4", "--context", "256", "--chunk", "64", "--speculate", "none"]


def question(model: str, index: int = 0) -> Any:
    sampling = {"temperature": index % 2, "seed": index, "ignore_eos": True}
    return {"model": model, "prompt": f"Topic {index}", "max_tokens": 3, "logprobs": 0, **sampling}


def answer(server: Server, model: str, index: int = 0) -> Any:
    return server.call(COMPLETIONS, question(model, index))["choices"]


def listed(server: Server, key: str) -> dict[str, Any]:
    return {model["id"]: model[key] for model in server.call("/v1/models")["data"]}


def loaded(server: Server) -> list[str]:
    return [name for name, is_loaded in listed(server, "loaded").items() if is_loaded]


def named(**models: Path) -> list[str]:
    return [f"--model={name}={path}" for name, path in models.items()]


def soliton(*words: str | Path | int, env: dict[str, str] | None = None) -> subprocess.CompletedProcess[str]:
    return subprocess.run([BINARY, *map(str, words)], capture_output=True, text=True, input="", env=env)


THREE = {"a": MODELS / "qwen3", "b": MODELS / "llama", "c": MODELS / "qwen3_5-ratio3"}


@pytest.fixture(scope="module")
def room_for_two() -> str:
    flag, ample = "--cpu-memory" if DEVICE == "cpu" else "--gpu-memory", 1 << (28 if DEVICE == "cpu" else 32)
    with serve(None, *named(**THREE), *SMALL, f"{flag}={ample}B") as server:
        for name in THREE:
            answer(server, name)
        least, *others = sorted(model["size"] for model in server.call("/api/ps")["models"])
        for_the_driver = ample - int(server.metric("memory_limit_bytes"))
    return f"{flag}={for_the_driver + sum(others) + least // 2}B"


def test_2000_requests_over_three_models_in_room_for_two_have_their_own_servers_bits(
    room_for_two: str, tmp_path: Path
) -> None:
    expected = {}
    for name, path in THREE.items():
        with serve(path, *SMALL) as alone:
            expected[name] = [answer(alone, "any", index) for index in range(8)]
    broken = tiny(tmp_path / "broken")
    (broken / "model.safetensors").write_bytes(b"cut short")

    with serve(None, *named(**THREE, broken=broken), *SMALL, room_for_two) as server:

        def ask(number: int) -> None:
            rng = random.Random(number)
            name, index = rng.choice(list(THREE)), rng.randrange(8)
            assert answer(server, name, index) == expected[name][index]
            if number % 50 == 0:
                refusal = server.call(COMPLETIONS, question("broken"), status=503)
                assert "model.safetensors" in refusal["error"]["message"]
                assert len(loaded(server)) <= 2
                assert server.metric("memory_reserved_bytes") <= server.metric("memory_limit_bytes")

        with ThreadPoolExecutor(64) as pool:
            list(pool.map(ask, range(2000)))
        print("loads:", server.metric("model_loads_total"))
        assert server.metric("model_loads_total") > 10
        assert server.metric("requests_failed_total") == 0
        assert server.metric("generated_tokens_total") == 6000
        assert server.metric("prefill_tokens_total") == server.metric("prompt_tokens_total")


def test_the_least_recently_used_model_makes_room_unless_it_is_answering(room_for_two: str) -> None:
    with serve(None, *named(**THREE), *SMALL, room_for_two) as server:
        assert loaded(server) == []
        for name in "abac":
            answer(server, name)
        assert loaded(server) == ["a", "c"]
        long = {**question("a"), "max_tokens": 200, "n": 8, "stream": True, "return_token_ids": True}
        with server.open(COMPLETIONS, long) as stream:
            for name in "cbcb":
                answer(server, name)
            assert sum(len(event["choices"][0]["token_ids"]) for event in events(stream)) == 1600


@pytest.mark.skipif(DEVICE != "cpu", reason="its sizes are the CPU's")
def test_a_model_that_is_too_large_for_its_cache_gets_all_the_memory_and_a_shorter_context(tmp_path: Path) -> None:
    models = named(long=tiny(tmp_path / "long", context=1 << 20), short=MODELS / "qwen3")
    with serve(None, *models, "--max-batch", "1") as server:
        answer(server, "long")
        [model] = server.call("/api/ps")["models"]
        assert model["context_length"] == 32768
    with serve(None, *models, "--max-batch", "1", f"--cpu-memory={model['size'] - 2_000_000}B") as server:
        for name in ["short", "long"]:
            answer(server, name)
            assert loaded(server) == [name]
        assert 64 < listed(server, "context_length")["long"] < 32768
    with serve(None, *models, "--cpu-memory=1kB") as server:
        assert "--cpu-memory allows" in server.call(COMPLETIONS, question("long"), status=503)["error"]["message"]


def test_swaps_idleness_and_a_restart_keep_each_models_own_weights(tmp_path: Path) -> None:
    weights = tiny(tmp_path / "step-1") / "model.safetensors"
    data = bytearray(weights.read_bytes())
    data[-1:-60000:-6] = bytes(byte ^ 0x80 for byte in data[-1:-60000:-6])
    weights.write_bytes(data)
    first = tiny(tmp_path / "step-0")
    flags = ["--weights-dir", str(tmp_path), "--drills", *SMALL]
    with serve(None, *named(a=first, b=first), *flags) as server:
        old = answer(server, "a")
        server.call("/v1/weights", {"model": "b", "path": "step-1"})
        new = answer(server, "b")
        server.call("/drills/lose-device", {})
        server.call(COMPLETIONS, question("a"), status=503)
        eventually(lambda: server.log.read_text().count(server.url) == 2)
        assert answer(server, "a") == old != new == answer(server, "b")
        assert listed(server, "system_fingerprint") == {"a": str(first), "b": "step-1"}
    with serve(None, *named(a=first, b=first), *flags, "--idle-unload", "100ms") as server:
        server.call("/v1/weights", {"model": "b", "path": "step-1"})
        answer(server, "a")
        eventually(lambda: server.metric("memory_reserved_bytes") == 0)
        assert answer(server, "b") == new


def cache_model(home: Path, name: str, source: Path) -> None:
    """As Hugging Face's client leaves it where there are no links."""
    repository = home / "hub" / f"models--{name.replace('/', '--')}"
    shutil.copytree(source, repository / "snapshots" / COMMIT)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(COMMIT)


def store_model(store: Path, name: str, **layers: bytes) -> None:
    """`name` is the manifest's path."""
    (store / "blobs").mkdir(parents=True, exist_ok=True)
    entries = []
    for kind, data in layers.items():
        digest = hashlib.sha256(data).hexdigest()
        if not (blob := store / f"blobs/sha256-{digest}").exists():
            blob.write_bytes(data)
        entries.append({"mediaType": f"application/vnd.ollama.image.{kind}", "digest": f"sha256:{digest}"})
    manifest = store / "manifests" / name
    manifest.parent.mkdir(parents=True, exist_ok=True)
    manifest.write_text(json.dumps({"schemaVersion": 2, "layers": entries}))


class Hub(BaseHTTPRequestHandler):
    """Has the `llama` fixture as org/new."""

    asked: list[str]

    def do_GET(self) -> None:
        self.asked.append(self.path)
        file = MODELS / "llama" / self.path.rsplit("/", 1)[1]
        siblings = [{"rfilename": path.name} for path in (MODELS / "llama").iterdir()]
        body = file.read_bytes() if file.is_file() else json.dumps({"sha": COMMIT, "siblings": siblings}).encode()
        self.send_response(200 if "org/new" in self.path else 404)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", f'"{hashlib.sha256(body).hexdigest()}"')
        self.send_header("X-Repo-Commit", COMMIT)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, format: str, *args: Any) -> None:
        pass


@pytest.fixture
def machine(tmp_path: Path) -> Iterator[dict[str, str]]:
    """The variables of a machine with models in both caches, and a hub of its own."""
    home, store, gguf = tmp_path / "hf", tmp_path / "ollama", (FIXTURES / "gguf/qwen3.gguf").read_bytes()
    cache_model(home, "org/chat", MODELS / "qwen3")
    cache_model(home, "org/foreign", MODELS / "qwen3")
    (home / f"hub/models--org--foreign/snapshots/{COMMIT}/config.json").write_text('{"model_type": "whisper"}')
    for name, fixture in [("org/embed", "bert"), ("org/rerank", "bert-reranker")]:
        cache_model(home, name, FIXTURES / "encoders" / fixture)
        absent = home / f"hub/models--{name.replace('/', '--')}/.no_exist/{COMMIT}"
        absent.mkdir(parents=True)
        for file in ["modules.json", "config_sentence_transformers.json", "sentence_bert_config.json"]:
            (absent / file).touch()
    store_model(store, "registry.ollama.ai/library/tiny/latest", model=gguf)
    store_model(store, "registry.ollama.ai/someone/tuned/v1", model=gguf, adapter=b"GGUF")
    store_model(store, "hf.co/org/Tiny-GGUF/Q8_0", model=(FIXTURES / "gguf/llama-q8_0.gguf").read_bytes())
    Hub.asked = []
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as hub:
        threading.Thread(target=hub.serve_forever, args=[0.02]).start()
        endpoint = f"http://127.0.0.1:{hub.server_port}"
        yield {"HF_HUB_CACHE": str(home / "hub"), "HF_HOME": str(home), "HF_ENDPOINT": endpoint} | {
            "HF_TOKEN": "",
            "HF_HUB_OFFLINE": "",
            "OLLAMA_MODELS": str(store),
        }
        hub.shutdown()


def test_with_no_model_the_caches_are_served_and_nothing_else(machine: dict[str, str]) -> None:
    with serve(None, *SMALL, env=machine) as server:
        tasks = {"org/chat": "generate", "org/embed": "embed", "org/rerank": "rerank", "tiny:latest": "generate"}
        assert listed(server, "task") == {"hf.co/org/Tiny-GGUF:Q8_0": "generate", **tasks}
        for name in ["org/chat", "org/chat:latest", "org/chat@main", f"org/chat@{COMMIT}"]:
            reply = server.call(COMPLETIONS, question(name))
            assert (reply["model"], reply["system_fingerprint"]) == ("org/chat", f"org/chat@{COMMIT}")
        assert server.call(COMPLETIONS, question("Tiny"))["system_fingerprint"].startswith("tiny:latest@sha256-")
        server.call("/v1/embeddings", {"model": "org/embed", "input": "a"})
        server.call("/v1/rerank", {"model": "org/rerank", "query": "a", "documents": ["b"]})
        assert loaded(server) == list(tasks) and server.metric("model_loads_total") == 4

        refusals = dict.fromkeys(["org/new", str(MODELS / "qwen3"), "../hub", "tests/fixtures"], "not found")
        for name, words in (
            refusals | {"": "names no", "org/foreign": "whisper", "someone/tuned:v1": "ADAPTER"}
        ).items():
            error = server.call(COMPLETIONS, question(name), status=404)["error"]
            assert words in error["message"] and error["message"].endswith(", ".join(tasks)), error
        for path, name in [(COMPLETIONS, "org/embed"), ("/v1/embeddings", "org/chat")]:
            assert server.call(path, question(name), status=400)["error"]["param"] == "model"
        assert Hub.asked == []

        cache_model(Path(machine["HF_HOME"]), "org/later", MODELS / "llama")
        assert server.call("/v1/models/org/later")["loaded"] is False
        answer(server, "org/later")


def test_a_request_downloads_only_if_that_is_allowed(machine: dict[str, str]) -> None:
    with serve(None, "--allow-download", *SMALL, env=machine) as server:
        server.call("/v1/models/org/new", status=404)
        assert Hub.asked == []
        server.call(COMPLETIONS, question("org/absent"), status=404)
        assert server.call(COMPLETIONS, question("org/new"))["system_fingerprint"] == f"org/new@{COMMIT}"
    with serve("org/new", *SMALL, env=machine) as server:
        assert listed(server, "system_fingerprint") == {"org/new": f"org/new@{COMMIT}"}


def test_a_substitute_in_the_cache_is_resolved_once(machine: dict[str, str]) -> None:
    (Path(machine["HF_HUB_CACHE"]) / f"models--org--chat/snapshots/{COMMIT}/generation_config.json").unlink()
    with serve("org/chat", *SMALL, env=machine) as server:
        assert server.log.read_text().count("may not be what the hub has") == len(Hub.asked) == 1


def test_run_takes_a_name_in_ollamas_store(machine: dict[str, str]) -> None:
    def run(model: str | Path) -> subprocess.CompletedProcess[str]:
        return soliton("run", model, "Hi", "--max-tokens=4", "--temperature=0", "--device", DEVICE, env=machine)

    expected = run(FIXTURES / "gguf/qwen3.gguf").stdout
    for name in ["tiny", "registry.ollama.ai/library/tiny:latest"]:
        result = run(name)
        assert (result.returncode, result.stdout) == (0, expected)
    manifest = Path(machine["OLLAMA_MODELS"]) / "manifests/registry.ollama.ai/library/tiny/latest"
    text = manifest.read_text()
    for damaged in [text[:20], text.replace("sha256:", "sha256:0"), text.replace("sha256:", "sha256:../")]:
        manifest.write_text(damaged)
        assert run("tiny").stderr.endswith("run `ollama pull tiny:latest` again\n")
    assert Hub.asked == []


SYSTEM: Any = {"role": "system", "content": "Be brief."}
EXAMPLE: Any = [{"role": "user", "content": "1+1"}, {"role": "assistant", "content": "2"}]
HI: Any = {"role": "user", "content": "Hi"}
SAMPLING: Any = {"temperature": 0.9, "top_k": 30, "top_p": 0.99, "min_p": 0.001, "seed": 7, "presence_penalty": 1}


def create(machine: dict[str, str], name: str, gguf: str = "qwen3", **layers: Any) -> None:
    """As `ollama create` does."""
    blobs = {kind: (it if isinstance(it, str) else json.dumps(it)).encode() for kind, it in layers.items()}
    weights = (FIXTURES / f"gguf/{gguf}.gguf").read_bytes()
    store_model(Path(machine["OLLAMA_MODELS"]), f"registry.ollama.ai/library/{name}/latest", model=weights, **blobs)


def test_a_modelfile_gives_the_defaults_in_run_and_in_either_kind_of_server(machine: dict[str, str]) -> None:
    def chat(server: Server, model: str, *messages: Any, **options: Any) -> tuple[str, int, int]:
        reply = server.call("/api/chat", {"model": model, "messages": messages, "options": options, "stream": False})
        return reply["message"]["content"], reply["prompt_eval_count"], reply["eval_count"]

    options, other = SAMPLING | {"repeat_penalty": 1.3, "num_predict": 20}, SYSTEM | {"content": "No."}
    with serve(None, *SMALL, env=machine) as server:
        whole = chat(server, "tiny", SYSTEM, *EXAMPLE, HI, **options)
        stop = next(letter for letter in whole[0][2:] if letter.isascii())
        expected = chat(server, "tiny", SYSTEM, *EXAMPLE, HI, **options, stop=[stop])
        assert expected[2] < whole[2] == 20
        params = options | {"stop": [stop, "<|im_start|>"], "num_ctx": 99}
        create(machine, "mine", system=SYSTEM["content"], messages=EXAMPLE, params=params)
        assert chat(server, "mine", HI) == expected
        assert chat(server, "mine", HI, stop=["never"]) == whole
        own = {"temperature": 1.5, "seed": 8, "num_predict": -1, "stop": ["never"], "logit_bias": {"256": -100}}
        assert chat(server, "mine", other, HI, **own) == chat(server, "tiny", other, *EXAMPLE, HI, **options | own)
        assert [chat(server, name, HI, num_predict=3, logit_bias={"256": 100})[2] for name in ["mine", "tiny"]] == [
            1,
            3,
        ]
        shown = server.call("/api/show", {"model": "", "name": "mine"})
        assert (shown["system"], shown["messages"]) == (SYSTEM["content"], EXAMPLE)
        assert "mine:latest: these PARAMETER lines are not applied: num_ctx 99\n" in server.log.read_text()
    for model, flags in [("mine", []), (None, ["--model=mine", "--model=tiny"])]:
        with serve(model, *flags, *SMALL, env=machine) as server:
            assert chat(server, "mine", HI) == expected
    reply = json.loads(soliton("run", "mine", "Hi", "--json", "--device", DEVICE, env=machine).stdout)
    assert (reply["text"], len(reply["prompt_tokens"]), len(reply["tokens"])) == expected
    create(machine, "mine", params="{")
    assert soliton("run", "mine", "Hi", env=machine).stderr.endswith("run `ollama pull mine:latest` again\n")


def test_a_name_that_has_changed_its_meaning_does_not_get_the_loaded_model(machine: dict[str, str]) -> None:
    with serve(None, *SMALL, env=machine) as server:
        old, new = answer(server, "tiny"), answer(server, "hf.co/org/Tiny-GGUF:Q8_0")
        create(machine, "tiny", "llama-q8_0")
        assert answer(server, "tiny") == new != old
        create(machine, "tiny", "llama-q8_0", system="New.")
        assert server.call("/api/show", {"model": "tiny"})["system"] == "New."
        (Path(machine["OLLAMA_MODELS"]) / "manifests/registry.ollama.ai/library/tiny/latest").unlink()
        assert "tiny:latest" not in listed(server, "task")
        server.call(COMPLETIONS, question("tiny"), status=404)

        old, newer, repository = (
            answer(server, "org/chat"),
            "d" * 40,
            Path(machine["HF_HUB_CACHE"], "models--org--chat"),
        )
        shutil.copytree(MODELS / "llama", repository / "snapshots" / newer)
        (repository / "refs/main").write_text(newer)
        assert server.call(COMPLETIONS, question(f"org/chat@{newer}"))["system_fingerprint"] == f"org/chat@{newer}"
        assert answer(server, f"org/chat@{COMMIT}") == old != answer(server, "org/chat")
        shares = sum(model["size"] for model in server.call("/api/ps")["models"])
        eventually(lambda: server.metric("memory_reserved_bytes") == shares)


def test_ps_lists_what_is_loaded() -> None:
    with serve(None, *named(**THREE), *SMALL, "--idle-unload", "2h") as server:
        assert soliton("ps", "--port", server.port).stdout == ""
        answer(server, "b")
        headings, row = (line.split() for line in soliton("ps", "--port", server.port).stdout.splitlines())
        assert (headings[0], row[0], row[4:7], row[-1]) == ("model", "b", ["256", "0", "in"], str(THREE["b"]))
        assert json.loads(soliton("ps", "--port", server.port, "--json").stdout)["models"][0]["name"] == "b"
    with serve(THREE["a"], *SMALL, "--api-key", "sesame") as server:
        assert "give --api-key" in soliton("ps", "--port", server.port).stderr
        assert "qwen3" in soliton("ps", "--port", server.port, "--api-key", "sesame").stdout
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        assert "no server answers" in soliton("ps", "--port", unheard.getsockname()[1]).stderr


def test_a_command_line_that_cannot_work_says_why_in_one_line(tmp_path: Path) -> None:
    two = named(a=THREE["a"], b=THREE["b"])
    for flags, words in [
        ([*two, f"--model=a={THREE['c']}"], "two models are named a"),
        ([*two, f"--model=a:latest={THREE['c']}"], "two models are named a"),
        ([*two, f"--model=c={tmp_path}/absent"], "does not exist"),
        ([*two, "--draft", THREE["a"]], "--draft is for a server of one model"),
        ([*two, "--adapter", tmp_path], "--adapter DIR is for a server of one model"),
        ([THREE["a"], "--cpu-memory", "1GB"], "several models"),
    ]:
        result = soliton("serve", "--port", 0, "--device", DEVICE, *flags)
        assert (result.returncode, result.stderr.count("\n"), words in result.stderr) == (1, 1, True), result.stderr
