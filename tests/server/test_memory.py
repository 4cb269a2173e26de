"""What a large body costs. `pytest -s` prints each peak."""

import json
import re
import resource
import struct
import zlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pytest
from harness import FIXTURES, Server, serve, tiny
from test_images import MODEL, asking

MB = 10**6
COUNT, CHAT, RESPONSES = "/v1/messages/count_tokens", "/v1/chat/completions", "/v1/responses"
# Each byte is a token of the tiny model, which is the dearest case.
TEXT = "Some words, and 12 more. " * 400_000
# About as many values as a conversation may have.
MANY = 385_000

pytestmark = pytest.mark.skipif(not Path("/proc/self/status").exists(), reason="needs Linux's /proc")


def user(text: str) -> Any:
    return [{"role": "user", "content": text}]


def strings(count: int) -> list[str]:
    """They take 10 MB in all."""
    return [f"{index:0{10 * MB // count - 3}}" for index in range(count)]


def call(arguments: Any) -> Any:
    return [*user("a"), {"role": "assistant", "tool_calls": [{"name": "f", "arguments": arguments}]}]


def tool(parameters: Any) -> Any:
    return [{"type": "function", "name": "f", "parameters": parameters}]


# Each gives the path, the body, and the status or the words of its refusal.
BODIES: dict[str, Any] = {
    "one text, counted": lambda: (COUNT, {"messages": user(TEXT)}, 200),
    "one text, tokenised": lambda: ("/tokenize", {"prompt": TEXT}, 200),
    "one word, tokenised": lambda: ("/tokenize", {"prompt": "a" * 10 * MB}, 200),
    "one text, in chat": lambda: (CHAT, {"messages": user(TEXT)}, "too long"),
    "one text, completed": lambda: ("/v1/completions", {"prompt": TEXT}, "too long"),
    "one text, as instructions": lambda: (RESPONSES, {"instructions": TEXT, "input": "a"}, "too long"),
    "one text, as a field of another type": lambda: (CHAT, {"messages": "\x7f" * 10 * MB}, "expected"),
    "special tokens": lambda: (CHAT, {"messages": user("<|im_end|>" * MB)}, "too long"),
    "many messages": lambda: (CHAT, {"messages": [user(text)[0] for text in strings(32_000)]}, "too long"),
    "many strings in a tool": lambda: (RESPONSES, {"input": "a", "tools": tool({"a": strings(MANY)})}, "too long"),
    "many keys in a tool": lambda: (
        RESPONSES,
        {"input": "a", "tools": tool(dict.fromkeys(strings(MANY // 2), "a"))},
        "too long",
    ),
    "many strings in arguments": lambda: (CHAT, {"messages": call(json.dumps({"a": strings(MANY)}))}, "too long"),
    "many strings to repeat": lambda: (
        RESPONSES,
        {"input": "a", "metadata": {"a": strings(MANY)}, "max_output_tokens": 1, "stream": True},
        200,
    ),
    "many keys beside a prompt": lambda: (
        "/v1/completions",
        {"prompt": "a", "other": dict.fromkeys(strings(520_000), "a")},
        200,
    ),
    "many token ids": lambda: ("/detokenize", {"tokens": [257] * MB, "other": "a" * 6 * MB}, 200),
    "too many numbers": lambda: (COUNT, {"messages": [0] * 5 * MB}, "more values"),
    "too many objects": lambda: ("/v1/completions", {"prompt": [{}] * 3 * MB}, "more values"),
    "100 MB": lambda: (COUNT, {"messages": user(TEXT * 10)}, "16 MiB"),
}


def status_bytes(server: Server, key: str) -> int:
    found = re.search(rf"{key}:\s*(\d+)", Path(f"/proc/{server.process.pid}/status").read_text())
    assert found
    return int(found[1]) * 1024


def cap(server: Server, more: int) -> None:
    """Makes the server abort if it allocates `more` bytes than it has now."""
    limit = status_bytes(server, "VmData") + more
    resource.prlimit(server.process.pid, resource.RLIMIT_DATA, (limit, limit))


@contextmanager
def capped(folder: Path, more: int) -> Iterator[Server]:
    with serve(tiny(folder / "model"), "--chat-template", FIXTURES / "templates/qwen3.jinja") as server:
        cap(server, more)
        yield server


def send(server: Server, name: str) -> None:
    path, body, expected = BODIES[name]()
    with server.open(path, json.dumps(body, separators=(",", ":"), ensure_ascii=False).encode()) as response:
        text = response.read()
        assert response.status == 200 if expected == 200 else expected.encode() in text, text[:300]


@pytest.mark.parametrize("name", BODIES)
def test_a_body_of_10_mb_takes_under_300(tmp_path: Path, name: str) -> None:
    with capped(tmp_path, 500 * MB) as server:
        before = status_bytes(server, "VmRSS")
        send(server, name)
        peak = status_bytes(server, "VmHWM")
        print(f"{name}: {before // MB} MB before, {peak // MB} MB at the peak")
        assert peak - before < 300 * MB


def test_four_counts_of_8_mb_at_once_all_succeed(tmp_path: Path) -> None:
    with capped(tmp_path, 1000 * MB) as server, ThreadPoolExecutor(4) as pool:
        replies = pool.map(lambda text: server.call(COUNT, {"messages": user(text)}), [TEXT[: 8 * MB]] * 4)
        around = server.call(COUNT, {"messages": user("")})["input_tokens"]
        assert [reply["input_tokens"] for reply in replies] == [8 * MB + around] * 4
        print(f"4 at once: {status_bytes(server, 'VmHWM') // MB} MB at the peak")


def test_many_large_bodies_at_once_take_no_more_than_a_few(tmp_path: Path) -> None:
    with capped(tmp_path, 2000 * MB) as server, ThreadPoolExecutor(16) as pool:
        list(pool.map(lambda name: send(server, name), ["many strings in arguments", "one text, in chat"] * 8))
        print(f"16 at once: {status_bytes(server, 'VmHWM') // MB} MB at the peak")
        assert server.call("/health")["status"] == "ok"


@pytest.mark.parametrize("name", ["bert", "bert-reranker"])
def test_a_text_far_past_an_encoders_context_is_refused_with_its_size_or_cut_on_request(name: str) -> None:
    with serve(FIXTURES / "encoders" / name) as server:
        cap(server, 200 * MB)
        path, key = ("/v1/embeddings", "input") if name == "bert" else ("/v1/rerank", "documents")
        body = {"query": "why", key: [TEXT], "return_documents": False}
        message = server.call(path, body, 400)["error"]["message"]
        assert re.search(r"about \d{7} tokens, and this model's maximum context length is 4[08] tokens", message)
        assert server.call(path, {**body, "truncate": True})["usage"]["prompt_tokens"] in (40, 48)
        print(f"{name}: {status_bytes(server, 'VmHWM') // MB} MB at the peak")


def png(side: int, *more: tuple[bytes, bytes]) -> bytes:
    """It is a grey square, but has the data of only one pixel."""
    header = struct.pack(">IIBBBBB", side, side, 8, 0, 0, 0, 0)
    chunks = [(b"IHDR", header), *more, (b"IDAT", zlib.compress(b"\0\0")), (b"IEND", b"")]
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data)) for kind, data in chunks
    )


def test_unfit_images_are_refused_with_their_sizes_and_small_files_stay_small() -> None:
    # A screen of one pixel, with a frame of 11,000 by 11,000.
    gif = b"GIF89a\1\0\1\0\x80\0\0" + bytes(6) + b"," + struct.pack("<4HB", 0, 0, 11000, 11000, 0) + b"\2\2D\1\0;"
    with serve(MODEL) as server:
        server.call(CHAT, asking(png(1)))
        cap(server, 200 * MB)
        for images, words in [
            ([png(64)], "damaged"),
            ([png(8192)], "8192 by 8192 pixels, and decoding it takes"),
            ([gif], "damaged"),
            ([png(60000)], "60000 by 60000 pixels"),
            ([png(1)] * 101, "101 images"),
            ([png(8192)] * 100, "100 images of 6710886400 pixels"),
        ]:
            assert words in server.call(CHAT, asking(*images), 400)["error"]["message"]
        server.call(CHAT, asking(png(1, (b"iCCP", b"a\0\0" + zlib.compress(bytes(250 * MB), 1)))))
        print(f"images: {status_bytes(server, 'VmHWM') // MB} MB at the peak")
