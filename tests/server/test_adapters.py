"""Adapters for each request, and the three official clients against one server with everything."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import anthropic
import ollama
import openai
import pytest
from harness import DEVICE, FIXTURES, Server, events, eventually, serve
from test_models import COMPLETIONS, MODELS, SMALL, answer, listed, named, question, soliton

ADAPTERS = FIXTURES / "adapters"
LOAD, UNLOAD = "/v1/load_lora_adapter", "/v1/unload_lora_adapter"


def scores(server: Server, model: str) -> list[float]:
    """Of a prompt that fills a page of the prefix cache, and of the token after it."""
    body = {"model": model, "prompt": "word " * 20, "max_tokens": 1, "logprobs": 0, "temperature": 0}
    echoed, cached = (server.call(COMPLETIONS, body | {"echo": echo})["choices"][0] for echo in [True, False])
    return echoed["logprobs"]["token_logprobs"][1:] + cached["logprobs"]["token_logprobs"]


@pytest.fixture
def runs(tmp_path: Path) -> Path:
    """Adapters of `qwen3`. `strong` is `mild` at four times the scale, with one more end token."""
    for name, fixture in {"mild": "qwen3", "strong": "qwen3", "tokens": "qwen3+tokens", "foreign": "qwen2"}.items():
        shutil.copytree(ADAPTERS / fixture, tmp_path / name)
    config = tmp_path / "strong/adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"lora_alpha": 16}))
    (tmp_path / "strong/generation_config.json").write_text('{"eos_token_id": 64}')
    return tmp_path


def test_each_name_gets_its_own_adapter_alone_or_among_others(runs: Path) -> None:
    merged = {}
    for name in ["mild", "strong"]:
        with serve(MODELS / "qwen3", *SMALL, "--adapter", runs / name) as server:
            merged[name] = scores(server, "any")
    flags = [f"--adapter={name}={runs / name}" for name in merged]
    with serve(MODELS / "qwen3", "--name", "base", *SMALL, *flags) as server:
        assert listed(server, "parent") == {"base": None, "mild": "base", "strong": "base"}
        base = scores(server, "base")
        for name, expected in merged.items():
            assert scores(server, name) == pytest.approx(expected, abs=0.1) != base
        names = ["base", "mild", "strong"]
        alone = [answer(server, name) for name in names]
        with ThreadPoolExecutor(12) as pool:
            assert list(pool.map(lambda name: answer(server, name), names * 20)) == alone * 20
        ending = {"ignore_eos": False, "logit_bias": {"64": 100}}
        replies = [server.call(COMPLETIONS, question(name) | ending) for name in names]
        assert [reply["choices"][0]["finish_reason"] for reply in replies] == ["length", "length", "stop"]
        assert (replies[1]["model"], replies[1]["system_fingerprint"]) == ("mild", f"{MODELS}/qwen3+{runs}/mild")
        server.call(COMPLETIONS, question("mlid"), status=404)
        server.call(UNLOAD, {"lora_name": "mild"}, status=403)


def test_adapters_come_and_go_and_outlast_an_unload_and_a_restart(runs: Path) -> None:
    with serve(MODELS / "qwen3", "--name", "base", *SMALL, "--weights-dir", runs, "--drills") as server:
        base = answer(server, "any")
        for name in ["mild", "strong"]:
            assert server.call(LOAD, {"lora_name": name, "lora_path": name})["system_fingerprint"].endswith(f"+{name}")
        mild, strong = answer(server, "mild"), answer(server, "strong")
        assert base != mild != strong
        for fields, words in [
            ({"lora_name": "mild"}, "load_inplace"),
            ({"lora_name": "base"}, "a model's name"),
            ({"lora_name": ""}, "from 1 to 256 bytes"),
            ({"lora_path": str(ADAPTERS / "qwen3")}, "leads out"),
            ({"lora_path": "tokens"}, "only a merged adapter"),
            ({"lora_path": "foreign"}, "trained on"),
            ({"model": "mild"}, "name its base"),
        ]:
            refusal = server.call(LOAD, {"lora_name": "new", "lora_path": "mild"} | fields, status=400)
            assert words in refusal["error"]["message"]

        long = question("mild") | {"max_tokens": 200, "n": 8, "stream": True}
        with server.open(COMPLETIONS, long) as stream:
            server.call(UNLOAD, {"lora_name": "mild"})
            assert sum(event["choices"][0]["finish_reason"] == "length" for event in events(stream)) == 8
        server.call(COMPLETIONS, question("mild"), status=404)
        server.call(UNLOAD, {"lora_name": "mild"}, status=404)
        server.call(LOAD, {"lora_name": "strong", "lora_path": "mild", "load_inplace": True})
        server.call(LOAD, {"lora_name": "pruned", "lora_path": "strong"})
        shutil.rmtree(runs / "strong")

        server.call("/api/generate", {"keep_alive": 0})
        assert server.call("/health")["loaded"] is False
        assert (answer(server, "strong"), answer(server, "pruned")) == (mild, strong)
        server.call("/drills/lose-device", {})
        server.call(COMPLETIONS, question("base"), status=503)
        eventually(lambda: server.log.read_text().count(server.url) == 2)
        assert answer(server, "strong") == mild and list(listed(server, "parent")) == ["base", "strong"]
        assert "dropping the adapter pruned" in server.log.read_text()


def test_adapters_get_no_more_than_the_memory_that_is_kept_for_them(runs: Path) -> None:
    models = named(a=MODELS / "llama", b=MODELS / "qwen3")
    for memory, status in [([], 200), (["--adapter-memory=1B"], 400)]:
        with serve(None, *models, *SMALL, "--weights-dir", runs, *memory) as server:
            reply = server.call(LOAD, {"model": "b", "lora_name": "mild", "lora_path": "mild"}, status=status)
            assert ("--adapter-memory" in str(reply)) == bool(memory) != ("mild" in listed(server, "parent"))


def test_an_adapter_that_cannot_serve_stops_the_start(runs: Path) -> None:
    for flags, words in [
        ([f"a={runs}/tokens"], "the adapter a: "),
        ([f"a={runs}/absent"], "absent"),
        ([f"a={runs}/mild", f"{runs}/mild"], "give each as NAME=DIR"),
    ]:
        adapters = [f"--adapter={flag}" for flag in flags]
        result = soliton("serve", MODELS / "qwen3", "--port", 0, "--device", DEVICE, *SMALL, *adapters)
        assert result.returncode == 1 and words in result.stderr.splitlines()[-1], result.stderr


def test_three_clients_and_a_rag_job_share_one_server() -> None:
    encoders = FIXTURES / "encoders"
    models = named(one=MODELS / "qwen3", two=MODELS / "llama", embed=encoders / "bert", rank=encoders / "bert-reranker")
    adapters = [f"--adapter=tuned-{name}={ADAPTERS / base}" for name, base in [("one", "qwen3"), ("two", "llama")]]
    chatters = ["one", "two", "tuned-one", "tuned-two"]
    with serve(None, *models, *adapters, *SMALL) as server:
        llama = ollama.Client(server.url)
        gpt = openai.OpenAI(base_url=f"{server.url}/v1", api_key="any", _strict_response_validation=True)
        claude = anthropic.Anthropic(base_url=server.url, api_key="any")
        names = ["one", "two", "embed", "rank", "tuned-one", "tuned-two"]
        assert [model.id for model in gpt.models.list()] == [model.id for model in claude.models.list()] == names
        assert [model.details.parent_model for model in llama.list().models] == [""] * 4 + ["one", "two"]

        def reply(model: str, text: str) -> float:
            messages: Any = [{"role": "user", "content": text}]
            first = llama.chat(model, messages, options={"temperature": 0, "num_predict": 16}, logprobs=True)
            second = gpt.chat.completions.create(model=model, messages=messages, temperature=0, max_tokens=16)
            third = claude.messages.create(model=model, messages=messages, max_tokens=16, extra_body={"temperature": 0})
            assert first.model == second.model == third.model == model
            assert second.system_fingerprint == third.system_fingerprint == listed(server, "system_fingerprint")[model]
            assert first.message.content == second.choices[0].message.content == third.content[0].text
            return first.logprobs[0].logprob

        # Index with one client and ask with another. sentence-transformers' vectors say what must be found.
        expected = json.loads((encoders / "bert/expected.json").read_text())
        texts = expected["texts"]
        index = llama.embed("embed", texts).embeddings
        query = gpt.embeddings.create(model="embed", input=texts[1], encoding_format="float").data[0].embedding

        def nearest(query: list[float], vectors: list[list[float]]) -> list[str]:
            likeness = [sum(a * b for a, b in zip(query, vector, strict=True)) for vector in vectors]
            return [text for _, text in sorted(zip(likeness, texts, strict=True), reverse=True)[:3]]

        found = nearest(query, index)
        assert found == nearest(expected["embeddings"][1], expected["embeddings"])
        [best] = server.call("/v1/rerank", {"model": "rank", "query": "sky", "documents": found, "top_n": 1})["results"]
        with ThreadPoolExecutor(4) as pool:
            answers = pool.map(lambda model: reply(model, f"{found[best['index']]}\n\nWhat of the sky?"), chatters)
        assert len(set(answers)) == 4
        assert sorted(model.model for model in llama.ps().models) == sorted(names[:4])
        for call, error in [
            (gpt.models.retrieve, openai.NotFoundError),
            (claude.models.retrieve, anthropic.NotFoundError),
        ]:
            with pytest.raises(error, match=", ".join(names)):
                call("three")
