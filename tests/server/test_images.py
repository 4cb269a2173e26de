"""Images through Ollama's client, and across a restart."""

import base64
import json
import shutil
from pathlib import Path
from typing import Any

import ollama
from harness import FIXTURES, eventually, serve

MODEL = FIXTURES / "images/qwen3_5"
CHAT = "/v1/chat/completions"


def asking(*images: bytes) -> dict[str, Any]:
    urls = [f"data:image/png;base64,{base64.b64encode(image).decode()}" for image in images]
    parts = [*({"type": "image_url", "image_url": {"url": url}} for url in urls), {"type": "text", "text": "What?"}]
    return {"messages": [{"role": "user", "content": parts}], "temperature": 0, "max_tokens": 4, "logprobs": True}


def test_ollamas_images_give_what_chat_completions_does() -> None:
    image = (FIXTURES / "images/0.png").read_bytes()
    with serve(MODEL, "--name", "eyes", f"--model=text={FIXTURES}/models/llama") as server:
        client, theirs = ollama.Client(server.url), server.call(CHAT, asking(image) | {"model": "eyes"})
        assert ["vision" in (client.show(name).capabilities or []) for name in ["eyes", "text"]] == [True, False]
        logprobs = [token["logprob"] for token in theirs["choices"][0]["logprobs"]["content"]]
        fields: Any = {"options": {"temperature": 0, "num_predict": 4}, "logprobs": True}
        for reply in [
            client.chat("eyes", [{"role": "user", "content": "What?", "images": [image]}], **fields),
            client.generate("eyes", "What?", images=[image], **fields),
        ]:
            assert [token.logprob for token in reply.logprobs or []] == logprobs
            assert reply.prompt_eval_count == theirs["usage"]["prompt_tokens"]


def test_a_restart_keeps_the_tower_that_was_swapped_in(tmp_path: Path) -> None:
    weights = shutil.copytree(MODEL, tmp_path / "tuned") / "model.safetensors"
    data = bytearray(weights.read_bytes())
    start = 8 + int.from_bytes(data[:8], "little")
    first, last = json.loads(data[8:start])["model.visual.merger.linear_fc2.weight"]["data_offsets"]
    data[start + first : start + last] = bytes(last - first)
    weights.write_bytes(data)
    body = asking((FIXTURES / "images/0.png").read_bytes())
    with serve(MODEL, "--weights-dir", tmp_path, "--drills") as server:
        old = server.call(CHAT, body)["choices"]
        server.call("/v1/weights", {"path": "tuned"})
        new = server.call(CHAT, body)["choices"]
        server.call("/drills/lose-device", {})
        server.call(CHAT, body, 503)
        eventually(lambda: server.log.read_text().count(server.url) == 2)
        assert server.call(CHAT, body)["choices"] == new != old
