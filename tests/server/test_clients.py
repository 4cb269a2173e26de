"""The official clients, against a real model. They check every reply against their own types."""

import json
from pathlib import Path
from typing import Any, Literal

import anthropic
import openai
import pydantic
import pytest
from harness import FIXTURES, Server, serve, tiny

QUESTION: Any = [{"role": "user", "content": "What is the capital of France?"}]
COUNT: Any = [{"role": "user", "content": "Count from 1 to 10, separated by commas."}]
GREEDY: Any = {"temperature": 0}


class Weather(pydantic.BaseModel):
    city: Literal["Paris", "Oslo"]
    celsius: bool


@pytest.fixture
def gpt(smollm2: Server) -> openai.OpenAI:
    return openai.OpenAI(base_url=f"{smollm2.url}/v1", api_key="any", max_retries=0, _strict_response_validation=True)


@pytest.fixture
def claude(smollm2: Server) -> anthropic.Anthropic:
    return anthropic.Anthropic(base_url=smollm2.url, api_key="any", max_retries=0, _strict_response_validation=True)


def test_both_clients_list_the_model(gpt: openai.OpenAI, claude: anthropic.Anthropic) -> None:
    (model,) = gpt.models.list()
    assert model.to_dict()["max_model_len"] == 8192
    assert gpt.models.retrieve(model.id).id == model.id
    assert [info.id for info in claude.models.list()] == [model.id]


def test_three_apis_give_one_answer(gpt: openai.OpenAI, claude: anthropic.Anthropic) -> None:
    chat = gpt.chat.completions.create(model="gpt-4o", messages=QUESTION, temperature=0, logprobs=True, top_logprobs=2)
    (choice,) = chat.choices
    assert choice.message.content == "The capital of France is Paris."
    assert choice.finish_reason == "stop"
    assert chat.usage and choice.logprobs and choice.logprobs.content
    assert len(choice.logprobs.content) == chat.usage.completion_tokens

    response = gpt.responses.create(model="gpt-5", input=QUESTION, temperature=0, store=False)
    assert (response.output_text, response.status) == (choice.message.content, "completed")

    message = claude.messages.create(model="claude", messages=QUESTION, max_tokens=64, extra_body=GREEDY)
    assert [block.to_dict() for block in message.content] == [{"type": "text", "text": choice.message.content}]
    assert message.stop_reason == "end_turn"
    assert claude.messages.count_tokens(model="claude", messages=QUESTION).input_tokens == chat.usage.prompt_tokens


@pytest.mark.parametrize("stop", [[], [" 3"], [", 2, 4", "4, "], ["1"], [", 3,", "2, 3, 4"]])
def test_a_chat_stream_equals_the_whole_reply(gpt: openai.OpenAI, stop: list[str]) -> None:
    request: Any = {"model": "m", "messages": COUNT, "temperature": 0, "max_completion_tokens": 16, "stop": stop}
    whole = gpt.chat.completions.create(**request)
    *chunks, last = gpt.chat.completions.create(**request, stream=True, stream_options={"include_usage": True})
    text = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    assert text == whole.choices[0].message.content
    assert not any(string in text for string in stop)
    reasons = [chunk.choices[0].finish_reason for chunk in chunks]
    assert reasons == [None] * (len(chunks) - 1) + ["stop" if stop else "length"]
    assert (last.choices, last.usage.total_tokens) == ([], whole.usage.total_tokens)


def test_a_message_stream_equals_the_whole_reply(claude: anthropic.Anthropic) -> None:
    request: Any = {"model": "m", "messages": QUESTION, "max_tokens": 32, "stop_sequences": ["ce is P"]}
    whole = claude.messages.create(**request, extra_body=GREEDY)
    with claude.messages.stream(**request, extra_body=GREEDY) as stream:
        text, streamed = "".join(stream.text_stream), stream.get_final_message()
    assert text == whole.content[0].text == "The capital of Fran"
    assert (streamed.stop_reason, streamed.stop_sequence) == ("stop_sequence", "ce is P")
    assert streamed.usage.output_tokens == whole.usage.output_tokens


def test_a_last_assistant_message_is_continued(claude: anthropic.Anthropic) -> None:
    messages: Any = [*QUESTION, {"role": "assistant", "content": "The capital of France is"}]
    message = claude.beta.messages.create(model="m", messages=messages, max_tokens=2, extra_body=GREEDY)
    assert message.content[0].to_dict()["text"] == " Paris."


def test_a_response_stream_equals_the_whole_reply(gpt: openai.OpenAI) -> None:
    with gpt.responses.stream(model="m", input=QUESTION, temperature=0, top_logprobs=1) as stream:
        events, final = list(stream), stream.get_final_response()
    text = "".join(event.delta for event in events if event.type == "response.output_text.delta")
    assert text == final.output_text == "The capital of France is Paris."
    assert [event.sequence_number for event in events] == list(range(len(events)))


def test_completions_take_text_ids_and_batches(gpt: openai.OpenAI, smollm2: Server) -> None:
    prompt, other = "The capital of France is", "1, 2, 3,"
    request: Any = {"model": "m", "temperature": 0, "max_tokens": 3}
    batch = gpt.completions.create(**request, prompt=[prompt, other], logprobs=1)
    assert [choice.text[:2] for choice in batch.choices] == [" P", " 4"]
    assert batch.choices[0].logprobs.text_offset[:2] == [0, len(" Paris")]
    ids = smollm2.call("/tokenize", {"prompt": prompt})["tokens"]
    # The client's type for these chunks forbids the null finish_reason that OpenAI itself sends.
    lenient = openai.OpenAI(base_url=gpt.base_url, api_key="any")
    chunks = lenient.completions.create(**request, prompt=ids, stream=True)
    assert "".join(chunk.choices[0].text for chunk in chunks) == batch.choices[0].text


def test_a_schema_is_enforced_in_each_api(gpt: openai.OpenAI, claude: anthropic.Anthropic) -> None:
    request: Any = {"model": "m", "extra_body": GREEDY}
    chat = gpt.chat.completions.parse(**request, messages=QUESTION, response_format=Weather, max_tokens=64)
    response = gpt.responses.parse(**request, input=QUESTION, text_format=Weather, max_output_tokens=64)
    message = claude.messages.parse(**request, messages=QUESTION, output_format=Weather, max_tokens=64)
    assert isinstance(chat.choices[0].message.parsed, Weather)
    assert chat.choices[0].message.parsed == response.output_parsed
    assert isinstance(message.parsed_output, Weather)


def test_a_chat_tool_call_makes_the_round_trip(gpt: openai.OpenAI) -> None:
    request: Any = {"model": "m", "temperature": 0, "tools": [openai.pydantic_function_tool(Weather)]}
    forced: Any = {"tool_choice": "required", "parallel_tool_calls": False, "max_tokens": 64}
    with gpt.chat.completions.stream(**request, **forced, messages=QUESTION) as stream:
        (choice,) = stream.get_final_completion().choices
    assert choice.finish_reason == "tool_calls" and choice.message.tool_calls
    (call,) = choice.message.tool_calls
    assert isinstance(call.function.parsed_arguments, Weather)
    messages: Any = [*QUESTION, choice.message, {"role": "tool", "tool_call_id": call.id, "content": "Sunny"}]
    after = gpt.chat.completions.create(**request, messages=messages, tool_choice="none", max_tokens=4)
    assert after.choices[0].message.content and after.usage.prompt_tokens_details.cached_tokens > 0


def test_a_response_tool_call_makes_the_round_trip(gpt: openai.OpenAI) -> None:
    tool = {"type": "function", "name": "weather", "parameters": Weather.model_json_schema(), "strict": True}
    request: Any = {"model": "m", "temperature": 0, "tools": [tool, {"type": "web_search"}]}
    with gpt.responses.stream(**request, input=QUESTION, tool_choice={"type": "function", "name": "weather"}) as stream:
        (call,) = stream.get_final_response().output
    assert call.type == "function_call"
    Weather(**json.loads(call.arguments))
    items: Any = [*QUESTION, call, {"type": "function_call_output", "call_id": call.call_id, "output": "Sunny"}]
    assert gpt.responses.create(**request, input=items, tool_choice="none", max_output_tokens=4).output_text


def test_a_message_tool_call_makes_the_round_trip(claude: anthropic.Anthropic) -> None:
    tools = [{"name": "weather", "input_schema": Weather.model_json_schema()}]
    request: Any = {"model": "m", "tools": tools, "extra_body": GREEDY}
    forced: Any = {"type": "tool", "name": "weather"}
    with claude.messages.stream(**request, messages=QUESTION, tool_choice=forced, max_tokens=64) as stream:
        message = stream.get_final_message()
    (call,) = message.content
    assert message.stop_reason == "tool_use" and call.type == "tool_use"
    Weather.model_validate(call.input)
    result = {"type": "tool_result", "tool_use_id": call.id, "content": "Sunny"}
    messages: Any = [
        *QUESTION,
        {"role": "assistant", "content": message.content},
        {"role": "user", "content": [result]},
    ]
    after = claude.messages.create(**request, messages=messages, tool_choice={"type": "none"}, max_tokens=4)
    assert after.content[0].text


def test_the_tools_that_an_api_defines_make_the_round_trip(tmp_path: Path) -> None:
    with serve(tiny(tmp_path / "model"), "--chat-template", FIXTURES / "templates/qwen3.jinja") as server:
        gpt = openai.OpenAI(base_url=f"{server.url}/v1", api_key="any", _strict_response_validation=True)
        claude = anthropic.Anthropic(base_url=server.url, api_key="any", _strict_response_validation=True)
        # The weights are random, so these keep a call short. `d` chooses to delete a file.
        ids = server.call("/tokenize", {"prompt": '"]}d'})["tokens"]
        extra: Any = {**GREEDY, "thinking": False, "logit_bias": dict(zip(ids, [50, 40, 30, 20], strict=True))}

        exited = {"stdout": "a", "stderr": "", "outcome": {"type": "exit", "exit_code": 0}}
        results: Any = {
            "shell": {"output": [exited]},
            "apply_patch": {"status": "completed"},
            "local_shell": {"output": "a"},
        }
        for kind, result in results.items():
            request: Any = {"model": "m", "tools": [{"type": kind}], "max_output_tokens": 200, "extra_body": extra}
            choice: Any = "required" if kind == "local_shell" else {"type": kind}
            with gpt.responses.stream(**request, input=QUESTION, tool_choice=choice, parallel_tool_calls=False) as s:
                first = s.get_final_response()
            call: Any = first.output[0]
            assert (call.type, call.status) == (f"{kind}_call", "completed")
            items: Any = [*QUESTION, call, {"type": f"{kind}_call_output", "call_id": call.call_id, **result}]
            second = gpt.responses.create(**request | {"max_output_tokens": 1}, input=items)
            assert second.usage.input_tokens > first.usage.total_tokens

        request = {"model": "m", "tools": [{"type": "bash_20250124", "name": "bash"}], "extra_body": extra}
        with claude.messages.stream(
            **request, messages=QUESTION, tool_choice={"type": "tool", "name": "bash"}, max_tokens=200
        ) as stream:
            message = stream.get_final_message()
        assert message.stop_reason == "tool_use" and message.content[0].to_dict()["name"] == "bash"


def test_a_full_context_has_anthropics_stop_reason(tmp_path: Path) -> None:
    with serve(tiny(tmp_path / "model"), "--context", "64") as server:
        claude = anthropic.Anthropic(base_url=server.url, api_key="any", _strict_response_validation=True)
        message = claude.messages.create(model="m", messages=QUESTION, max_tokens=99, extra_body={"ignore_eos": True})
        assert message.stop_reason == "model_context_window_exceeded"


def test_refusals_become_the_clients_own_exceptions(gpt: openai.OpenAI, claude: anthropic.Anthropic) -> None:
    long: Any = [{"role": "user", "content": "word " * 9000}]
    with pytest.raises(openai.BadRequestError, match=r"90\d\d tokens.*8192 tokens") as refusal:
        gpt.chat.completions.create(model="m", messages=long, stream=True)
    assert refusal.value.code == "context_length_exceeded"
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long"):
        claude.messages.create(model="m", messages=long, max_tokens=1)
    with pytest.raises(openai.BadRequestError, match="stores no responses"):
        gpt.responses.create(model="m", input="Hello", previous_response_id="resp_1")
    with pytest.raises(anthropic.APIStatusError, match="request_too_large"):
        claude.messages.create(model="m", messages=[{"role": "user", "content": "x" * (20 << 20)}], max_tokens=1)


def test_each_client_sends_the_key_and_reads_reasoning(tmp_path: Path) -> None:
    template = FIXTURES / "templates/qwen3_5_think.jinja"
    with serve(tiny(tmp_path / "model"), "--api-key", "secret", "--chat-template", template) as server:
        gpt = openai.OpenAI(base_url=f"{server.url}/v1", api_key="secret", _strict_response_validation=True)
        claude = anthropic.Anthropic(base_url=server.url, api_key="secret", _strict_response_validation=True)
        with pytest.raises(openai.AuthenticationError):
            gpt.with_options(api_key="wrong").models.list()
        with pytest.raises(anthropic.AuthenticationError):
            claude.with_options(api_key="wrong").models.list()

        events = list(gpt.responses.create(model="m", input=QUESTION, max_output_tokens=12, stream=True))
        reasoning = "".join(event.delta for event in events if event.type == "response.reasoning_text.delta")
        with claude.messages.stream(model="m", messages=QUESTION, max_tokens=12, thinking={"type": "adaptive"}) as s:
            (block,) = s.get_final_message().content
        assert block.type == "thinking" and block.signature and block.thinking == reasoning


def test_openai_embeds_with_a_real_encoder() -> None:
    texts = ["Why is the sky blue?", "Air scatters blue light the most.", "The invoice is due on Friday."]
    with serve("sentence-transformers/all-MiniLM-L6-v2") as server:
        client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="any", max_retries=0)
        # The client asks for base64 unless it is told otherwise.
        question, *others = (entry.embedding for entry in client.embeddings.create(model="any", input=texts).data)
        alone = client.embeddings.create(model="any", input=texts[0], encoding_format="float").data[0].embedding
        assert alone == pytest.approx(question, rel=1e-7)
        cosines = [sum(a * b for a, b in zip(question, other, strict=True)) for other in others]
        assert cosines == pytest.approx([0.65, 0.022], abs=0.002)  # sentence-transformers' own
        with pytest.raises(openai.BadRequestError, match="has 302 tokens, .* is 256 tokens"):
            client.embeddings.create(model="any", input="sky " * 300)
