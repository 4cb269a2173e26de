//! Guards, limits, clients that misbehave, and the ways that the server ends.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::time::Duration;

use serde_json::json;
use soliton_engine::Request;
use soliton_graph::{Sampling, TokenId};
use soliton_server::{Config, Ending};

use crate::rig::*;

/// More tokens than any test waits for.
const ENDLESS: usize = 1 << 20;
const ROOMY: Setup = Setup { context: ENDLESS, ..PLAIN };

#[test]
fn a_key_guards_everything_but_health_and_the_page() {
    let rig = Rig::new(PLAIN, Config { api_key: Some("secret".into()), ..config() });
    assert_eq!((rig.get("/health").status, rig.get("/").status), (200, 200));
    let others =
        ["/v1/messages/count_tokens", "/tokenize", "/detokenize", "/v1/weights", "/v1/models", "/metrics", "/x"];
    for path in APIS.into_iter().chain(others) {
        for method in ["GET", "POST"] {
            for header in ["", "Authorization: Bearer secre\r\n", "x-api-key: secret2\r\n", "Authorization: secret\r\n"]
            {
                rig.send(&format!("{method} {path}"), header, "{}").answer().refusal(path, 401);
            }
        }
    }
    for header in ["Authorization: bearer secret\r\n", "x-api-key: secret\r\nAuthorization: Bearer other\r\n"] {
        assert_eq!(rig.send("GET /v1/models", header, "").answer().status, 200);
    }
}

#[test]
fn other_origins_get_nothing_unless_they_are_named() {
    let allows = |rig: &Rig, origin: &str| {
        let headers = format!("Origin: {origin}\r\nAccess-Control-Request-Method: POST\r\n");
        rig.send(&format!("OPTIONS {CHAT}"), &headers, "").answer().head.contains("access-control-allow-origin")
    };
    let closed = Rig::plain();
    assert!(!allows(&closed, "http://a.example"));
    let form = "Origin: http://a.example\r\nContent-Type: text/plain\r\n";
    closed.send(&format!("POST {CHAT}"), form, &hello(1, json!({})).to_string()).answer().refusal(CHAT, 415);

    let cors = vec!["http://a.example".into()];
    let open = Rig::new(PLAIN, Config { cors, api_key: Some("secret".into()), ..config() });
    assert!(allows(&open, "http://a.example") && !allows(&open, "http://b.example"));
}

#[test]
fn on_loopback_a_foreign_host_gets_nothing_unless_it_is_allowed() {
    let status = |rig: &Rig, path: &str, host: &str| {
        rig.send(&format!("GET {path}"), &format!("Host: {host}\r\n"), "").answer().status
    };
    let rig = Rig::new(PLAIN, Config { allowed_hosts: vec!["llm.example".into()], ..config() });
    for host in ["localhost", "LocalHost.:80", "a.localhost", "127.0.0.1:8000", "[::1]:8000", "LLM.example:443"] {
        assert_eq!(status(&rig, "/v1/models", host), 200, "{host}");
    }
    for host in ["a.example", "localhost.a.example", "127.0.0.1.a.example:80", "a.llm.example", "a@localhost", "é"] {
        assert!(["/", "/health", "/v1/models"].iter().all(|path| status(&rig, path, host) == 403), "{host}");
    }
    let answer = Rig::plain().send(&format!("POST {MESSAGES}"), "Host: a.example:80\r\n", "{}").answer();
    assert!(answer.refusal(MESSAGES, 403).ends_with("--allow-host a.example"));
    assert_eq!(status(&Rig::new(PLAIN, Config { allowed_hosts: vec!["*".into()], ..config() }), "/", "a.example"), 200);
}

#[test]
fn a_body_that_is_broken_or_past_a_limit_is_refused_in_the_format_of_its_api() {
    let rig = Rig::plain();
    let bodies = [
        (String::new(), 400, "not valid JSON"),
        ("{\"messages\": [".into(), 400, "not valid JSON"),
        ("[]".into(), 400, "JSON object"),
        ("[".repeat(100_000), 400, "limit of 64"),
        (format!("[{}", "0,".repeat(1 << 20)), 400, "more values"),
        (format!("[{}", "[],".repeat(100_000)), 400, "more values"),
        (" ".repeat((16 << 20) + 1), 413, "16 MiB"),
    ];
    for path in [CHAT, MESSAGES] {
        for (body, status, words) in &bodies {
            let message = rig.send(&format!("POST {path}"), "", body).answer().refusal(path, *status);
            assert!(message.contains(words), "{message}");
        }
        rig.get(path).refusal(path, 405);
        rig.get(&format!("{path}/batches")).refusal(path, 404);
    }
    let schema = json!({ "type": "json_schema", "json_schema": { "schema": { "const": "x".repeat(300_000) } } });
    rig.begin(CHAT, &hello(1, json!({ "response_format": schema }))).answer().refusal(CHAT, 400);
    let call = json!({ "name": "f", "arguments": format!("[{}0]", "0,".repeat(400_000)) });
    let hidden = json!({ "messages": [{ "role": "assistant", "tool_calls": [call] }] });
    assert!(rig.begin(CHAT, &hidden).answer().refusal(CHAT, 400).contains("more values"));
    let brackets = hello(1, json!({ "prompt": "\"[{".repeat(100) }));
    rig.send(&format!("POST {COMPLETIONS}"), "", &format!("\u{feff}{brackets}\r\n")).answer().json(200);
}

#[test]
fn a_full_queue_gets_429_and_a_client_that_leaves_it_makes_room() {
    let rig = Rig::new(Setup { max_batch: 1, ..PLAIN }, Config { max_sequences: 2, ..config() });
    let hold = rig.engine.hold();
    let [stays, leaves] = [false, true].map(|stream| rig.begin(CHAT, &hello(3, json!({ "stream": stream }))));
    rig.await_metric("places_taken", 2);
    for path in APIS {
        let answer = rig.begin(path, &ask(path, 3, json!({}))).answer();
        assert!(answer.refusal(path, 429).contains("queue") && answer.head.contains("retry-after"));
    }
    drop(leaves);
    rig.await_metric("places_taken", 1);
    let next = rig.begin(CHAT, &hello(3, json!({})));
    drop(hold);
    assert_eq!(stays.answer().json(200)["choices"], next.answer().json(200)["choices"]);
    assert_eq!(rig.metric("generated_tokens_total"), 6.0);
}

#[test]
fn a_client_that_leaves_frees_its_pages_in_prefill_and_while_decoding() {
    let rig = Rig::new(ROOMY, config());
    let mut left = 0;
    for (prompt, progress) in [("x".repeat(100_000), "prefill_tokens_total"), ("x".into(), "generated_tokens_total")] {
        for stream in [false, true] {
            let before = rig.metric(progress);
            let client = rig.begin(COMPLETIONS, &hello(ENDLESS, json!({ "prompt": prompt, "stream": stream })));
            eventually(|| rig.metric(progress) > before);
            drop(client);
            left += 1;
            rig.await_metric("requests_cancelled_total", left);
            for gauge in ["places_taken", "sequences_running", "pages_in_use"] {
                rig.await_metric(gauge, 0);
            }
        }
    }
    assert!(rig.metric("prefill_tokens_total") < 100_000.0);
}

#[test]
fn a_stalled_reader_holds_nobody_up_and_loses_nothing() {
    let rig = Rig::new(Setup { max_batch: 1, ..PLAIN }, config());
    // About 10 MB, which is more than the sockets hold.
    let stalled = rig.begin(CHAT, &hello(400, json!({ "n": 16, "stream": true, "top_logprobs": 20 })));
    rig.await_metric("generated_tokens_total", 6400);
    rig.await_metric("places_taken", 0);
    assert_eq!(rig.post(CHAT, &hello(3, json!({})))["usage"]["completion_tokens"], 3);
    assert_eq!(stalled.rest().matches("\"top_logprobs\"").count(), 6400);
}

#[test]
fn a_stream_that_waits_gets_keep_alives() {
    let rig = Rig::plain();
    let hold = rig.engine.hold();
    let signs = [(CHAT, ": keep-alive"), (MESSAGES, "event: ping"), (RESPONSES, "\"sequence_number\":2")];
    let mut streams = signs.map(|(path, sign)| (rig.begin(path, &ask(path, 2, json!({ "stream": true }))), sign));
    streams.iter_mut().for_each(|(stream, sign)| stream.until(sign));
    drop(hold);
    for ((mut stream, _), end) in streams.into_iter().zip(["[DONE]", "message_stop", "response.incomplete"]) {
        stream.until(end);
    }
}

#[test]
fn a_drain_takes_no_new_request_and_finishes_the_open_ones() {
    let mut rig = Rig::plain();
    let (hold, _idle) = (rig.engine.hold(), TcpStream::connect(rig.address).unwrap());
    let open = rig.begin(CHAT, &hello(30, json!({})));
    rig.await_metric("places_taken", 1);
    rig.stop = None;
    eventually(|| TcpStream::connect(rig.address).is_err());
    drop(hold);
    assert_eq!(open.answer().json(200)["usage"]["completion_tokens"], 30);
    assert!(matches!(rig.thread.join().unwrap(), Ending::Drained));
}

#[test]
fn half_a_request_does_not_hold_up_a_drain() {
    let mut rig = Rig::plain();
    let half_header = "POST /tokenize HTTP/1.1\r\nHost: local";
    let after_another = format!("GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n{half_header}");
    let half_body = format!("{half_header}host\r\nContent-Length: 9\r\n\r\n{{");
    let streams = [half_header, &after_another, &half_body].map(|sent| {
        let mut stream = TcpStream::connect(rig.address).unwrap();
        stream.write_all(sent.as_bytes()).unwrap();
        stream
    });
    // The server takes connections in order, so it has read those by the time it answers this.
    assert_eq!(rig.get("/health").status, 200);
    rig.stop = None;
    let replies = streams.map(|mut stream| {
        // Well short of the limits on headers and bodies, which would close these too.
        stream.set_read_timeout(Some(Duration::from_secs(50))).unwrap();
        let mut reply = String::new();
        stream.read_to_string(&mut reply).unwrap();
        reply.chars().take(12).collect::<String>()
    });
    assert_eq!(replies, ["", "HTTP/1.1 200", "HTTP/1.1 503"]);
    assert!(matches!(rig.thread.join().unwrap(), Ending::Drained));
}

#[test]
fn health_notices_a_loss_that_no_request_saw() {
    let rig = Rig::plain();
    rig.engine.inject_loss();
    let mut unseen = rig.engine.generate(&[TokenId(1)], Request::new(Sampling::GREEDY, Vec::new(), 1)).unwrap();
    assert!(unseen.next().unwrap().is_err());
    eventually(|| rig.engine.lost().is_some());
    rig.get("/health").refusal("/health", 503);
    assert!(matches!(rig.thread.join().unwrap(), Ending::Lost { .. }));
}

#[test]
fn a_lost_device_fails_what_is_running_and_ends_the_server() {
    let rig = Rig::new(ROOMY, config());
    let whole = rig.begin(CHAT, &hello(ENDLESS, json!({})));
    let signs = [(CHAT, "data: {\"error\""), (MESSAGES, "event: error"), (RESPONSES, "event: response.failed")];
    let streams = signs.map(|(path, sign)| (rig.begin(path, &ask(path, ENDLESS, json!({ "stream": true }))), sign));
    rig.await_metric("sequences_running", 4);
    rig.engine.inject_loss();
    for (mut stream, sign) in streams {
        stream.until(sign);
    }
    whole.answer().refusal(CHAT, 503);
    assert!(matches!(rig.thread.join().unwrap(), Ending::Lost { swapped, .. } if swapped.is_empty()));
}

#[test]
fn a_reply_with_too_many_logprobs_for_one_object_is_refused() {
    let rig = Rig::new(ROOMY, config());
    let cases = [
        (CHAT, 781, json!({ "n": 64, "top_logprobs": 20 })),
        (COMPLETIONS, 776, json!({ "n": 64, "logprobs": 20, "echo": true })),
        (COMPLETIONS, 781, json!({ "n": 32, "logprobs": 20, "prompt": ["a", "b"] })),
        (RESPONSES, 50_000, json!({ "top_logprobs": 20, "stream": true })),
    ];
    for (path, tokens, more) in cases {
        let message = rig.begin(path, &ask(path, tokens, more)).answer().refusal(path, 400);
        assert!(message.contains("1048576 log-probabilities"), "{message}");
    }
    // These end at their first token.
    for (tokens, stream) in [(json!(780), false), (json!(null), false), (json!(ENDLESS), true)] {
        let more = json!({
            "n": 64, "top_logprobs": 20, "logit_bias": { "257": 100 }, "ignore_eos": false,
            "max_tokens": tokens, "stream": stream,
        });
        assert_eq!(rig.begin(CHAT, &hello(1, more)).answer().status, 200);
    }
}

#[test]
fn a_huge_prompt_is_refused_with_an_estimate_and_endless_messages_by_their_number() {
    let (rig, text) = (Rig::plain(), "word ".repeat(220_000));
    let messages = json!([{ "role": "user", "content": text }]);
    for (path, more) in [(COMPLETIONS, json!({ "prompt": text })), (MESSAGES, json!({ "messages": messages }))] {
        let answer = rig.begin(path, &hello(1, more)).answer();
        let message = answer.refusal(path, 400);
        assert_eq!(answer.json(400)["error"]["code"], "context_length_exceeded");
        let estimate: usize = message.split_once("about ").unwrap().1.split(' ').next().unwrap().parse().unwrap();
        assert!(estimate.abs_diff(text.len()) < 1000 && message.contains("4096"), "{message}");
    }
    let many = json!({ "messages": vec![json!({ "role": "tool" }); 32_769] });
    assert!(rig.begin(CHAT, &many).answer().refusal(CHAT, 400).contains("limit of 32768"));
}

#[test]
fn bodies_that_wait_take_bounded_memory_and_give_it_back() {
    let (rig, part) = (Rig::plain(), vec![b' '; (8 << 20) - 1]);
    let unfinished = |_| {
        let mut stream = TcpStream::connect(rig.address).unwrap();
        write!(stream, "POST {CHAT} HTTP/1.0\r\nContent-Length: {}\r\n\r\n", part.len() + 1).unwrap();
        stream.write_all(&part).unwrap();
        stream
    };
    let senders: Vec<_> = (0..33).map(unfinished).collect();
    eventually(|| rig.get("/metrics").body.contains(r#"status="429""#));
    drop(senders);
    eventually(|| rig.begin(CHAT, &hello(1, json!({}))).answer().status == 200);
}

#[test]
fn a_chunked_body_has_the_same_limit() {
    let (rig, size) = (Rig::plain(), (16 << 20) + 1);
    let mut stream = TcpStream::connect(rig.address).unwrap();
    let head = format!("POST {CHAT} HTTP/1.1\r\nHost: localhost\r\nTransfer-Encoding: chunked\r\n\r\n{size:x}\r\n");
    stream.write_all(format!("{head}{}\r\n0\r\n\r\n", " ".repeat(size)).as_bytes()).unwrap();
    let mut line = [0; 12];
    stream.read_exact(&mut line).unwrap();
    assert_eq!(&line, b"HTTP/1.1 413");
}
