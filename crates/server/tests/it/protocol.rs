//! The fields of requests and replies.

use serde_json::{Value, json};

use crate::rig::*;

/// Where an API's text is: in a whole reply, and in a stream's events.
fn text_pointers(path: &str) -> (&'static str, &'static str) {
    match path {
        CHAT => ("/choices/0/message/content", "/choices/0/delta/content"),
        COMPLETIONS => ("/choices/0/text", "/choices/0/text"),
        RESPONSES => ("/output/0/content/0/text", "/delta"),
        _ => ("/content/0/text", "/delta/text"),
    }
}

#[test]
fn a_prompt_of_ids_gives_the_tokens_and_logprobs_of_transformers() {
    let (rig, expected) = (Rig::plain(), expected());
    let more = json!({ "prompt": expected["prompt_tokens"], "return_token_ids": true, "echo": true, "logprobs": 2 });
    let reply = rig.post(COMPLETIONS, &hello(items(&expected["tokens"]).count(), more));
    let (choice, logprobs) = (&reply["choices"][0], &reply["choices"][0]["logprobs"]["token_logprobs"]);
    assert_eq!((&choice["token_ids"], &choice["prompt_token_ids"]), (&expected["tokens"], &expected["prompt_tokens"]));
    assert!(choice["text"].as_str().unwrap().starts_with(expected["prompt"].as_str().unwrap()));
    let wanted: Vec<_> = items(&expected["prompt_logprobs"]).chain(items(&expected["logprobs"])).collect();
    assert_eq!((&logprobs[0], items(logprobs).count()), (&Value::Null, wanted.len() + 1));
    for (got, wanted) in items(logprobs).skip(1).zip(wanted) {
        assert!((got.as_f64().unwrap() - wanted.as_f64().unwrap()).abs() < 0.05, "{got} is not {wanted}");
    }
}

#[test]
fn streamed_text_equals_unstreamed_text_whatever_the_stop_strings() {
    let rig = Rig::plain();
    for path in APIS {
        let (whole, delta) = text_pointers(path);
        let seeded = |stop: &[String]| {
            ask(path, 48, json!({ "temperature": 1, "seed": 7, "stop": stop, "stop_sequences": stop }))
        };
        let full = joined([&rig.post(path, &seeded(&[]))], whole);
        let letters: Vec<char> = full.chars().collect();
        for (start, length) in [(0, 1), (3, 1), (5, 4), (letters.len() - 2, 2)] {
            let stop = String::from_iter(&letters[start..start + length]);
            let almost = String::from_iter(&letters[1..3]) + "never";
            let (body, wanted) = (seeded(&[almost, stop.clone()]), &full[..full.find(&stop).unwrap()]);
            assert_eq!(joined([&rig.post(path, &body)], whole), wanted, "{path}");
            assert_eq!(joined(&rig.stream(path, &body), delta), wanted, "{path}");
        }
    }
}

#[test]
fn each_choice_has_a_finish_reason_only_in_its_last_chunk_and_usage_comes_after() {
    let rig = Rig::plain();
    for path in [CHAT, COMPLETIONS] {
        let body = hello(9, json!({ "n": 3, "temperature": 1, "stream_options": { "include_usage": true } }));
        let mut chunks = rig.stream(path, &body);
        let last = chunks.pop().unwrap();
        assert_eq!((&last["choices"], &last["usage"]["completion_tokens"]), (&json!([]), &json!(27)));
        assert_eq!(last["usage"]["prompt_tokens"], rig.post(path, &hello(1, json!({})))["usage"]["prompt_tokens"]);
        for index in 0..3 {
            let own = chunks.iter().map(|chunk| &chunk["choices"][0]).filter(|choice| choice["index"] == index);
            let mut reasons: Vec<_> = own.map(|choice| choice.get("finish_reason").unwrap()).collect();
            assert_eq!(reasons.pop().unwrap(), "length");
            assert!(reasons.iter().all(|reason| reason.is_null()));
        }
    }
}

#[test]
fn choice_i_is_the_reply_of_seed_plus_i() {
    let rig = Rig::plain();
    let seeded = |seed, n| hello(12, json!({ "temperature": 1, "seed": seed, "n": n, "return_token_ids": true }));
    let both = rig.post(CHAT, &seeded(-5, 2))["choices"].take();
    assert_ne!(both[0]["token_ids"], both[1]["token_ids"]);
    assert_eq!(both[1]["token_ids"], rig.post(CHAT, &seeded(-4, 1))["choices"][0]["token_ids"]);
}

#[test]
fn a_stream_has_the_logprobs_of_the_whole_reply() {
    let rig = Rig::plain();
    let body = hello(20, json!({ "logprobs": true, "top_logprobs": 3 }));
    let whole = rig.post(CHAT, &body)["choices"][0]["logprobs"]["content"].take();
    let chunks = rig.stream(CHAT, &body);
    let streamed = chunks.iter().filter_map(|chunk| chunk.pointer("/choices/0/logprobs/content")).flat_map(items);
    assert_eq!(whole, Value::from_iter(streamed.cloned()));
    assert_eq!(items(&whole).count(), 20);
    for entry in items(&whole) {
        let top = &entry["top_logprobs"];
        assert_eq!((items(top).count(), &top[0]["bytes"], &top[0]["logprob"]), (3, &entry["bytes"], &entry["logprob"]));
    }
}

#[test]
fn a_bias_forces_a_token_and_a_penalty_wears_it_down() {
    let rig = Rig::plain();
    let id = rig.post("/tokenize", &json!({ "prompt": "x" }))["tokens"][0].to_string();
    let text = |more| joined([&rig.post(COMPLETIONS, &hello(80, more))], "/choices/0/text");
    assert_eq!(text(json!({ "logit_bias": { &id: 100 } })), "x".repeat(80));
    let worn = text(json!({ "logit_bias": { &id: 100 }, "frequency_penalty": 2 }));
    assert!(worn.starts_with(&"x".repeat(40)) && worn.matches('x').count() < 60, "{worn}");
}

#[test]
fn an_end_token_stops_a_reply_and_has_no_text() {
    let rig = Rig::plain();
    let body = hello(9, json!({ "logit_bias": { "257": 100 }, "ignore_eos": false }));
    let chat = rig.post(CHAT, &body);
    assert_eq!(chat["choices"][0]["message"]["content"], "");
    assert_eq!(
        (&chat["choices"][0]["finish_reason"], &chat["usage"]["completion_tokens"]),
        (&json!("stop"), &json!(1))
    );
    assert_eq!(rig.post(MESSAGES, &body)["stop_reason"], "end_turn");
}

#[test]
fn max_tokens_is_clamped_and_an_overlong_prompt_gets_both_counts() {
    let rig = Rig::new(Setup { context: 100, ..PLAIN }, config());
    assert_eq!(rig.get("/v1/models").json(200)["data"][0]["max_model_len"], 100);
    let reply = rig.post(CHAT, &hello(1, json!({ "max_completion_tokens": 1_000_000_000_000_u64 })));
    assert_eq!(
        (&reply["usage"]["total_tokens"], &reply["choices"][0]["finish_reason"]),
        (&json!(100), &json!("length"))
    );

    let stop_reason = |tokens| rig.post(MESSAGES, &hello(tokens, json!({})))["stop_reason"].take();
    let room = reply["usage"]["completion_tokens"].as_u64().unwrap() as usize;
    assert_eq!([room, room + 1].map(stop_reason), ["max_tokens", "model_context_window_exceeded"]);
    let events = rig.stream(MESSAGES, &hello(100, json!({})));
    assert_eq!(joined(&events, "/delta/stop_reason"), "model_context_window_exceeded");

    let text = "a".repeat(150);
    for path in APIS {
        let more =
            json!({ "prompt": text, "input": text, "messages": [{ "role": "user", "content": text }], "stream": true });
        let answer = rig.begin(path, &ask(path, 1, more)).answer();
        let (message, count) = (answer.refusal(path, 400), if path == COMPLETIONS { "150" } else { "169" });
        assert!(message.contains(count) && message.contains("100"), "{message}");
        assert_eq!(answer.json(400)["error"]["code"], "context_length_exceeded");
    }
}

#[test]
fn a_repeated_prefix_is_reported_as_cached_by_each_api() {
    let rig = Rig::plain();
    let text = "word ".repeat(60);
    let more = json!({ "input": text, "messages": [{ "role": "user", "content": text }] });
    let usage = |path| rig.post(path, &ask(path, 2, more.clone()))["usage"].take();
    assert_eq!(usage(CHAT)["prompt_tokens_details"]["cached_tokens"], 0);
    let cached = usage(CHAT)["prompt_tokens_details"]["cached_tokens"].as_u64().unwrap();
    assert!((256..319).contains(&cached), "{cached}");
    assert_eq!(usage(RESPONSES)["input_tokens_details"]["cached_tokens"], cached);
    let anthropic = usage(MESSAGES);
    assert_eq!(
        (&anthropic["cache_read_input_tokens"], &anthropic["input_tokens"]),
        (&json!(cached), &json!(319 - cached))
    );
    assert_eq!(rig.post("/v1/messages/count_tokens?beta=true", &more)["input_tokens"], 319);
    assert_eq!(rig.metric("time_to_first_token_seconds_count"), 4.0);
    assert_eq!(rig.metric("time_between_tokens_seconds_count"), 4.0);
}

#[test]
fn tokenising_matches_transformers_and_can_be_undone() {
    let (rig, expected) = (Rig::plain(), expected());
    assert_eq!(rig.post("/tokenize", &json!({ "prompt": expected["prompt"] }))["tokens"], expected["prompt_tokens"]);
    let text = "<|im_start|>孤立子 🌊<|im_end|>";
    assert_eq!(rig.post("/detokenize", &rig.post("/tokenize", &json!({ "content": text })))["prompt"], text);
}

#[test]
fn a_client_can_leave_out_the_first_token_and_the_assistants_turn() {
    let rig = Rig::new(Setup { model: "llama", ..PLAIN }, config());
    for (text, special, expected) in [
        ("hi", true, json!([258, 71, 72])),
        ("hi", false, json!([71, 72])),
        ("<|endoftext|>hi", false, json!([258, 71, 72])),
    ] {
        let more = json!({ "prompt": text, "add_special_tokens": special, "return_token_ids": true });
        assert_eq!(rig.post("/tokenize", &more)["tokens"], expected);
        assert_eq!(rig.post(COMPLETIONS, &hello(1, more))["choices"][0]["prompt_token_ids"], expected);
    }
    let rendered = |mut body: Value| {
        body["messages"] = json!([{ "role": "user", "content": "hi" }, { "role": "assistant", "content": "Oh" }]);
        rig.post("/detokenize", &rig.post("/tokenize", &body))["prompt"].as_str().unwrap().to_owned()
    };
    let bare = rendered(json!({ "add_generation_prompt": false }));
    assert_eq!(rendered(json!({})), format!("{bare}<|im_start|>assistant\n"));
    let continued = rendered(json!({ "add_generation_prompt": false, "continue_final_message": true }));
    assert_eq!(bare, format!("{continued}<|im_end|>\n"));
}

#[test]
fn what_would_make_the_answer_wrong_is_refused_by_name() {
    let rig = Rig::plain();
    let user = |part: Value| json!([{ "role": "user", "content": [part] }]);
    let cases = [
        (CHAT, "temperature", json!(-0.1)),
        (CHAT, "temperature", json!("hot")),
        (CHAT, "top_p", json!(1.5)),
        (CHAT, "n", json!(0)),
        (CHAT, "max_tokens", json!(-1)),
        (CHAT, "top_logprobs", json!(21)),
        (CHAT, "presence_penalty", json!(3)),
        (CHAT, "logit_bias", json!({ "320": 1 })),
        (CHAT, "logit_bias", json!({ "cat": 1 })),
        (CHAT, "stop", json!(["x".repeat(2000)])),
        (CHAT, "modalities", json!(["audio"])),
        (CHAT, "tool_choice", json!("sometimes")),
        (CHAT, "response_format", json!({ "type": "json_schema", "json_schema": { "name": "no schema" } })),
        (CHAT, "messages", json!([])),
        (CHAT, "messages", user(json!({ "type": "image_url", "image_url": { "url": "data:," } }))),
        (CHAT, "messages", user(json!({ "type": "input_audio", "input_audio": {} }))),
        (CHAT, "response_format", json!({ "type": "structural_tag" })),
        (CHAT, "response_format", json!({ "schema": {} })),
        (CHAT, "structured_outputs", json!({ "structural_tag": "{}" })),
        (CHAT, "structured_outputs", json!({ "regex": "a", "choice": ["b"] })),
        (CHAT, "guided_json", json!("{")),
        (CHAT, "guided_regex", json!("(")),
        (CHAT, "guided_other", json!("42")),
        (CHAT, "min_tokens", json!(5)),
        (MESSAGES, "grammar", json!("root ::= other")),
        (COMPLETIONS, "json_schema", json!({ "not": {} })),
        (COMPLETIONS, "grammar_lazy", json!(true)),
        (COMPLETIONS, "allowed_token_ids", json!([1])),
        (RESPONSES, "bad_words", json!(["a"])),
        (COMPLETIONS, "prompt", json!([1, 320])),
        (COMPLETIONS, "prompt", json!([])),
        (COMPLETIONS, "suffix", json!("}")),
        (RESPONSES, "previous_response_id", json!("resp_1")),
        (RESPONSES, "input", json!([{ "type": "item_reference", "id": "msg_1" }])),
        (RESPONSES, "input", user(json!({ "type": "input_image", "image_url": "data:," }))),
        (MESSAGES, "messages", user(json!({ "type": "image", "source": {} }))),
        (
            MESSAGES,
            "messages",
            user(json!({ "type": "tool_result", "tool_use_id": "a", "content": [{ "type": "image" }] })),
        ),
        (MESSAGES, "thinking", json!("yes")),
        (MESSAGES, "messages", json!([{ "role": "user" }])),
    ];
    for (path, field, value) in cases {
        let message =
            rig.begin(path, &ask(path, 1, json!({ field: value, "ignore_eos": false }))).answer().refusal(path, 400);
        assert!(message.starts_with(field), "{field}: {message}");
    }
}

#[test]
fn an_echoed_prompt_has_the_alternatives_that_a_reply_would() {
    let rig = Rig::plain();
    let complete = |tokens, more| rig.post(COMPLETIONS, &hello(tokens, more))["choices"][0].take();
    // The prompt takes three chunks.
    let ids: Vec<_> = (0..150).map(|position| 32 + position * 7 % 60).collect();
    let echo = json!({ "prompt": ids, "echo": true, "logprobs": 2 });
    let scored = complete(0, echo.clone())["logprobs"].take();
    assert_eq!((&scored["top_logprobs"][0], items(&scored["top_logprobs"]).count()), (&Value::Null, 150));
    for at in [1, 63, 64, 65, 149] {
        let top = scored["top_logprobs"][at].as_object().unwrap();
        assert_eq!(top[scored["tokens"][at].as_str().unwrap()], scored["token_logprobs"][at]);
        let next = complete(1, json!({ "prompt": ids[..at], "logprobs": 2 }));
        for (token, logprob) in next["logprobs"]["top_logprobs"][0].as_object().unwrap() {
            assert!((top[token].as_f64().unwrap() - logprob.as_f64().unwrap()).abs() < 1e-3, "{at}: {top:?}");
        }
    }
    let chunks = rig.stream(COMPLETIONS, &hello(3, echo.clone()));
    let streamed = chunks.iter().flat_map(|chunk| items(&chunk["choices"][0]["logprobs"]["top_logprobs"]));
    assert_eq!(Value::from_iter(streamed.cloned()), complete(3, echo)["logprobs"]["top_logprobs"]);
}

#[test]
fn a_scored_prompt_gives_the_usual_reply_and_only_a_recurrent_model_reads_it_twice() {
    let ids: Vec<_> = (0..300).map(|position| 32 + position * 7 % 60).collect();
    let body = |echo| hello(4, json!({ "prompt": ids, "echo": echo, "logprobs": 0, "return_token_ids": true }));
    let logprobs = |reply: &Value| reply["choices"][0]["logprobs"]["token_logprobs"].as_array().unwrap().clone();
    for (model, rows) in [("qwen3", 300.0), ("qwen3_5-ratio3", 599.0)] {
        let [rig, other] = [(); 2].map(|()| Rig::new(Setup { model, ..PLAIN }, config()));
        let (scored, plain) = (rig.post(COMPLETIONS, &body(true)), other.post(COMPLETIONS, &body(false)));
        assert_eq!(rig.metric("prefill_tokens_total"), rows, "{model}");
        assert_eq!(logprobs(&scored)[300..], logprobs(&plain), "{model}");
        assert_eq!(scored["choices"][0]["token_ids"], plain["choices"][0]["token_ids"], "{model}");
        assert_eq!(rig.post(COMPLETIONS, &body(true))["usage"]["prompt_tokens_details"]["cached_tokens"], 0);
    }
}

#[test]
fn an_echo_lists_the_token_that_the_tokenizer_adds_but_does_not_say_it() {
    let rig = Rig::new(Setup { model: "llama", ..PLAIN }, config());
    let echo = &rig.post(COMPLETIONS, &hello(0, json!({ "prompt": "a", "echo": true, "logprobs": 0 })))["choices"][0];
    assert_eq!(echo["text"], "a");
    assert_eq!(echo["logprobs"]["tokens"], json!(["<|endoftext|>", "a"]));
    assert_eq!(echo["logprobs"]["text_offset"], json!([0, 0]));
}

#[test]
fn an_echo_keeps_special_tokens_and_parts_of_characters() {
    let rig = Rig::plain();
    let echo = |tokens, mut more: Value| {
        (more["echo"], more["logprobs"]) = (true.into(), 0.into());
        rig.post(COMPLETIONS, &hello(tokens, more))["choices"][0].take()
    };
    let special = echo(0, json!({ "prompt": "a<|im_end|>b" }));
    assert_eq!((&special["text"], &special["logprobs"]["text_offset"]), (&json!("a<|im_end|>b"), &json!([0, 1, 11])));

    let ids = rig.post("/tokenize", &json!({ "prompt": "aé" }))["tokens"].take();
    let cut = json!({ "prompt": [ids[0], ids[1]], "logit_bias": { ids[2].to_string(): 100 } });
    assert_eq!(echo(0, cut.clone())["text"], "a\u{FFFD}");
    let whole = echo(1, cut);
    assert_eq!(whole["text"], "aé");
    assert_eq!(whole["logprobs"]["tokens"], json!(["a", r"bytes:\xc3", r"bytes:\xa9"]));
}

#[test]
fn a_response_takes_max_tokens_and_repeats_its_settings_as_they_were_written() {
    let more = json!({ "max_output_tokens": null, "temperature": 0.7, "top_p": 0.9 });
    let response = Rig::plain().post(RESPONSES, &ask(RESPONSES, 2, more));
    assert_eq!(response["usage"]["output_tokens"], 2);
    assert_eq!((&response["temperature"], &response["top_p"]), (&json!(0.7), &json!(0.9)));
}

#[test]
fn each_servers_name_for_a_constraint_is_enforced_in_each_api() {
    let (rig, schema, gbnf) = (Rig::plain(), json!({ "const": 42 }), r#"root ::= "4" [2]"#);
    let constraints = [
        json!({ "structured_outputs": { "json": schema, "regex": null, "json_object": false } }),
        json!({ "structured_outputs": { "regex": "42" } }),
        json!({ "structured_outputs": { "choice": ["42"] } }),
        json!({ "structured_outputs": { "grammar": gbnf } }),
        json!({ "guided_json": schema.to_string(), "json_schema": schema }),
        json!({ "guided_regex": "42", "grammar": "", "min_tokens": 0 }),
        json!({ "json_schema": { "name": "answer", "schema": schema } }),
        json!({ "guided_choice": ["42"], "guided_decoding_backend": "xgrammar" }),
        json!({ "guided_grammar": "start: \"42\"" }),
        json!({ "grammar": gbnf }),
        json!({ "response_format": { "type": "json_schema", "schema": schema } }),
    ];
    for (path, constraint) in APIS.into_iter().flat_map(|path| constraints.iter().map(move |it| (path, it))) {
        let mut body = ask(path, 9, constraint.clone());
        body["ignore_eos"] = false.into();
        assert_eq!(joined([&rig.post(path, &body)], text_pointers(path).0).trim(), "42", "{path}: {constraint}");
    }
}

#[test]
fn advice_is_given_only_where_it_would_work() {
    let rig = Rig::new(Setup { context: 30, ..PLAIN }, config());
    for (path, advice) in [
        ("/chat/completions", "base URL"),
        ("/v1/v1/messages", "base URL"),
        ("/v1/chat/completions/chat/completions", "base URL"),
        ("/v1/models-of-mine", "no such route"),
        ("/v1/embeddings", "no such route"),
        ("/v1/threads/1/messages", "no such route"),
        ("/v1/completions/", "no / at its end"),
        ("/v1/responses/resp_1", "stores no responses"),
    ] {
        let message = rig.begin(path, &json!({})).answer().refusal(path, 404);
        assert!(message.contains(advice) && message.contains("base URL") == (advice == "base URL"), "{message}");
    }
    for (tokens, helps) in [(31, true), (30_000, false)] {
        let answer = rig.begin(COMPLETIONS, &hello(1, json!({ "prompt": vec![1; tokens] }))).answer();
        assert_eq!(answer.refusal(COMPLETIONS, 400).contains("--context"), helps);
    }
}

#[test]
fn draft_tokens_change_no_reply_that_follows_a_grammar() {
    let rig = Rig::plain();
    let more = json!({
        "guided_regex": "([a-c]{3}[x-z]{2}){16}", "ignore_eos": false, "temperature": 2, "top_k": 2, "seed": 1, "logprobs": 2,
    });
    let body = hello(100, more);
    let plain = rig.post(COMPLETIONS, &body);
    rig.engine.fix_draft_tokens(Some(3));
    assert_eq!(rig.post(COMPLETIONS, &body)["choices"], plain["choices"]);
    let stats = rig.engine.stats().unwrap();
    assert!(stats.accepted_tokens > 0 && stats.guessed_tokens > stats.accepted_tokens, "{stats:?}");
}
