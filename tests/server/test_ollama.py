"""Ollama's API through its official client. Chat Completions on the same server says what is right."""

import json
import math
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Any

import ollama
import pytest
from harness import FIXTURES, Server, eventually, serve, tiny

HELLO: Any = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hello"}]
OPTIONS: Any = {"temperature": 0.9, "seed": 7, "top_k": 30, "repeat_penalty": 1.3, "num_predict": 12, "num_ctx": 99}
SAME: Any = {"temperature": 0.9, "seed": 7, "top_k": 30, "repetition_penalty": 1.3, "max_tokens": 12}
# It has one valid value, so a model with random weights must write that.
SCHEMA: Any = {"type": "object", "properties": {"city": {"enum": ["Oslo"]}}, "required": ["city"]}
FIM = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"]
CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'
EMBEDDER = FIXTURES / "encoders/bert"


@pytest.fixture(scope="module")
def server(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Server]:
    folder = tmp_path_factory.mktemp("ollama")
    chat, base = tiny(folder / "chat", context=2048), tiny(folder / "base", "llama", 2048)

    (chat / "chat_template.jinja").write_text((FIXTURES / "templates/qwen3.jinja").read_text())
    added = {259 + index: {"content": text} for index, text in enumerate([*FIM, "<think>", "</think>", CALL])}
    (chat / "tokenizer_config.json").write_text(json.dumps({"added_tokens_decoder": added}))
    settings = json.loads((base / "tokenizer_config.json").read_text())
    (base / "tokenizer_config.json").write_text(json.dumps(settings | {"chat_template": None}))
    models = [f"--model=base={base}", f"--model=embed={EMBEDDER}", f"--model=q8={FIXTURES}/gguf/llama-q8_0.gguf"]
    with serve(chat, "--name", "chat", *models, "--max-batch", "2") as server:
        yield server


@pytest.fixture
def client(server: Server) -> ollama.Client:
    return ollama.Client(server.url)


def refusal(call: Any, *args: Any, **fields: Any) -> tuple[int, str]:
    with pytest.raises(ollama.ResponseError) as caught:
        call(*args, **fields)
    return caught.value.status_code, caught.value.error


def test_chat_and_generate_give_what_chat_completions_does(server: Server, client: ollama.Client) -> None:
    theirs = server.call("/v1/chat/completions", {"model": "chat", "messages": HELLO, "logprobs": True, **SAME})
    [choice], usage = theirs["choices"], theirs["usage"]
    text, logprobs = choice["message"]["content"], [token["logprob"] for token in choice["logprobs"]["content"]]
    fields: Any = {"options": OPTIONS, "logprobs": True}
    for parts, said in [
        ([client.chat("chat:latest", HELLO, **fields)], lambda part: part.message.content),
        (list(client.chat("chat", HELLO, stream=True, **fields)), lambda part: part.message.content),
        ([client.generate("chat", "Hello", system="Be brief.", **fields)], lambda part: part.response),
        (list(client.generate("chat", "Hello", system="Be brief.", stream=True, **fields)), lambda part: part.response),
    ]:
        last = parts[-1]
        assert "".join(map(said, parts)) == text != ""
        assert [token.logprob for part in parts for token in part.logprobs or []] == logprobs
        assert [part.done for part in parts] == [False] * (len(parts) - 1) + [True]
        assert (last.model, last.done_reason) == ("chat", choice["finish_reason"])
        assert (last.prompt_eval_count, last.eval_count) == (usage["prompt_tokens"], usage["completion_tokens"])
        assert last.total_duration == last.load_duration + last.prompt_eval_duration + last.eval_duration
    stop = next(letter for letter in text[2:] if letter.isascii())
    stopped = client.chat("chat", HELLO, options=OPTIONS | {"stop": [stop]})
    assert (stopped.message.content, stopped.done_reason) == (text.split(stop)[0], "stop")


def test_a_reply_streams_unless_it_is_told_not_to(server: Server) -> None:
    with server.open("/api/chat", {"model": "chat", "messages": HELLO, "options": OPTIONS}) as response:
        assert response.headers["Content-Type"] == "application/x-ndjson"
        assert [json.loads(line)["done"] for line in response][-2:] == [False, True]


def test_raw_prompts_and_suffixes_are_completions(server: Server, client: ollama.Client) -> None:
    for model, fields in [("base", {"raw": True}), ("chat", {"suffix": "b"})]:
        theirs = server.call("/v1/completions", {"model": model, "prompt": "a", **SAME, **fields})
        ours = client.generate(model, "a", options=OPTIONS, **fields)
        assert (ours.response, ours.prompt_eval_count) == (
            theirs["choices"][0]["text"],
            theirs["usage"]["prompt_tokens"],
        )


def test_think_and_format(client: ollama.Client) -> None:
    # It thinks `aaa` until the penalty lets it stop.
    bias = {"262": 40, "64": 100, "263": 70, "220": -100, "198": -100}
    options: Any = {"temperature": 0, "frequency_penalty": 2, "logit_bias": bias, "num_predict": 200}
    for think in [True, "high", False]:
        fields: Any = {"think": think, "format": SCHEMA, "options": options}
        whole, parts = client.chat("chat", HELLO, **fields), list(client.generate("chat", "Hi", stream=True, **fields))
        streamed = ["".join(getattr(part, key) or "" for part in parts) for key in ("thinking", "response")]
        for thinking, text in [(whole.message.thinking or "", whole.message.content), streamed]:
            assert (set(thinking), json.loads(text)) == ({"a"} if think else set(), {"city": "Oslo"})
    assert client.generate("base", "a", raw=True, format="json", options={"num_predict": 1}).response == "{"


def test_a_tool_call_makes_the_round_trip(server: Server, client: ollama.Client) -> None:
    def weather(city: str) -> str:
        """Get the weather.

        Args:
            city: The name of a city
        """
        return f"Sunny in {city}"

    # It writes the call until the penalty lets it stop.
    options = {"temperature": 0, "frequency_penalty": 2, "logit_bias": {"264": 100, "257": 85}, "num_predict": 40}
    fields: Any = {"tools": [weather], "options": options, "think": False}
    whole, parts = client.chat("chat", HELLO, **fields), client.chat("chat", HELLO, stream=True, **fields)
    calls = [call for part in parts for call in part.message.tool_calls or []]
    assert whole.message.tool_calls == calls and whole.done_reason == "stop"
    assert {weather(**call.function.arguments) for call in calls if call.function.name == "weather"} == {
        "Sunny in Oslo"
    }

    result = {"role": "tool", "tool_name": "weather", "content": "Sunny"}
    after = client.chat("chat", [*HELLO, whole.message, *[result] * len(calls)], **fields)
    assert after.prompt_eval_count > whole.prompt_eval_count + len(calls) * len('{"city": "Oslo"}Sunny')


def test_embeddings_are_those_of_sentence_transformers(client: ollama.Client) -> None:
    expected = json.loads((EMBEDDER / "expected.json").read_text())
    for ours, theirs in zip(client.embed("embed", expected["texts"]).embeddings, expected["embeddings"], strict=True):
        assert ours == pytest.approx(theirs, abs=1e-5)
    assert client.embeddings("embed", expected["texts"][0]).embedding == pytest.approx(
        expected["embeddings"][0], abs=1e-5
    )
    [short] = client.embed("embed", "sea " * 99, dimensions=8).embeddings
    assert (len(short), math.hypot(*short)) == (8, pytest.approx(1))
    assert "context length" in refusal(client.embed, "embed", "sea " * 99, truncate=False)[1]


def test_tags_show_and_version(server: Server, client: ollama.Client) -> None:
    models = {model.model: model for model in client.list().models}
    assert list(models) == ["chat", "base", "embed", "q8"]
    details = models["q8"].details
    assert (details.format, details.family, details.quantization_level) == ("gguf", "llama", "Q8_0")
    assert models["embed"].size == (EMBEDDER / "model.safetensors").stat().st_size
    assert len({model.digest for model in models.values()}) == 4
    abilities = [client.show(name).capabilities for name in ["chat", "base", "embed"]]
    assert abilities == [["completion", "tools", "insert", "thinking"], ["completion"], ["embedding"]]
    assert client.show("chat").modelinfo["qwen3.context_length"] == 2048
    assert server.call("/api/show", {"name": "embed"})["model_info"]["bert.embedding_length"] == 32
    assert server.call("/api/version")["version"].count(".") == 2


def test_keep_alive_loads_keeps_and_unloads(client: ollama.Client) -> None:
    def stay(name: str) -> float | None:
        times = [model.expires_at for model in client.ps().models if model.model == name]
        return (times[0] - datetime.now(UTC)).total_seconds() if times else None

    assert client.generate("q8", keep_alive="1.5h60m").done_reason == "load"
    assert 7200 < stay("q8") <= 9000
    client.chat("q8", keep_alive=-1)
    assert stay("q8") > 1e9
    assert client.chat("q8", keep_alive=0).done_reason == "unload" and stay("q8") is None
    for keep_alive in ["0s", 0.05]:
        assert client.generate("q8", "a", raw=True, options=OPTIONS, keep_alive=keep_alive).eval_count > 0
        eventually(lambda: stay("q8") is None)
    assert client.embed("embed", keep_alive="-1m").embeddings == [] and stay("embed") > 1e9
    client.generate("embed", keep_alive=0)
    assert stay("embed") is None


def test_refusals_become_the_clients_exception(client: ollama.Client) -> None:
    assert refusal(client.show, "absent") == (404, 'model "absent" not found; this server has chat, base, embed, q8')
    assert refusal(lambda: list(client.chat("absent", HELLO, stream=True)))[0] == 404
    assert "soliton pull" in refusal(client.pull, "org/name")[1]
    for model, fields, start in [
        ("embed", {}, "model: embed embeds"),
        ("base", {}, "raw: set it"),
        ("base", {"suffix": "b"}, "suffix: this model has no"),
        ("chat", {"template": "{{ .Prompt }}"}, "template: it is not supported"),
        ("chat", {"context": [1]}, "context: it is not supported"),
        ("chat", {"raw": True, "system": "a"}, "system: it needs the chat template"),
        ("chat", {"format": {"type": "nonsense"}}, "format: "),
        ("chat", {"options": {"top_p": 2}}, "options.top_p: "),
        ("chat", {"keep_alive": "soon"}, "keep_alive: "),
        ("chat", {"images": [b"no picture, whatever its name"]}, "images[0]: "),
        ("chat", {"images": [b"\x89PNG\r\n\x1a\n" + bytes(40)]}, "messages[0]"),
    ]:
        status, message = refusal(client.generate, model, "a", **fields)
        assert status == 400 and message.startswith(start), message
