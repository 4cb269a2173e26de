//! Images in each API.

use serde_json::{Value, json};
use soliton_cpu::Cpu;
use soliton_engine::{Error, OpenDevice, Towers};
use soliton_models::{Checkpoint, Image};

use crate::rig::*;

const SEEING: Setup = Setup { model: "../images/qwen3_5", context: 1024, ..PLAIN };

fn url(name: &str) -> String {
    Image::new(std::fs::read(fixture("images").join(name)).unwrap()).unwrap().data_url()
}

/// An image and then a text, as `path` takes them.
fn parts(path: &str, url: &str, text: &str) -> Value {
    let source = match url.split_once(";base64,") {
        Some((_, data)) => json!({ "type": "base64", "media_type": "image/jpeg", "data": data }),
        None => json!({ "type": "url", "url": url }),
    };
    let image = match path {
        CHAT => json!({ "type": "image_url", "image_url": { "url": url, "detail": "auto" } }),
        RESPONSES => json!({ "type": "input_image", "image_url": url }),
        _ => json!({ "type": "image", "source": source }),
    };
    json!([image, { "type": if path == RESPONSES { "input_text" } else { "text" }, "text": text }])
}

fn asking(path: &str, messages: Value) -> Value {
    ask(path, 6, json!({ "messages": messages, "input": messages }))
}

/// The text, and the prompt's tokens with those that were cached.
fn reply(rig: &Rig, path: &str, messages: Value) -> (String, u64) {
    let answer = rig.post(path, &asking(path, messages));
    let counts = ["prompt_tokens", "input_tokens", "cache_read_input_tokens"].map(|key| answer["usage"][key].as_u64());
    let texts = ["/choices/0/message/content", "/output/0/content/0/text", "/content/0/text"];
    (texts.map(|pointer| joined([&answer], pointer)).concat(), counts.into_iter().flatten().sum())
}

#[test]
fn each_api_gives_transformers_prompt_and_encodes_an_image_once() {
    let rig = Rig::new(SEEING, config());
    let messages = |path| {
        json!([
            { "role": "user", "content": parts(path, &url("0.png"), "What is this?") },
            { "role": "assistant", "content": "A wave." },
            { "role": "user", "content": parts(path, &url("1.png"), "And this?") },
        ])
    };
    let expected = std::fs::read(fixture("images/qwen3_5/expected.json")).unwrap();
    let expected: Value = serde_json::from_slice(&expected).unwrap();
    assert_eq!(rig.post("/tokenize", &json!({ "messages": messages(CHAT) }))["tokens"], expected["prompt_tokens"]);
    assert_eq!(rig.engine.towers().stats().images, 0);

    let mut body = asking(CHAT, messages(CHAT));
    (body["n"], body["logprobs"]) = (2.into(), true.into());
    for choice in items(&rig.post(CHAT, &body)["choices"]) {
        let logprob = choice["logprobs"]["content"][0]["logprob"].as_f64().unwrap();
        assert!((logprob - expected["logprobs"][0].as_f64().unwrap()).abs() < 0.05, "{logprob}");
    }
    let [chat, responses, anthropic] = [CHAT, RESPONSES, MESSAGES].map(|path| reply(&rig, path, messages(path)));
    assert!(chat == responses && chat == anthropic, "{chat:?} {responses:?} {anthropic:?}");
    assert_eq!(rig.engine.towers().stats().images, 2);
}

#[test]
fn a_tools_result_may_be_an_image_in_each_api() {
    let rig = Rig::new(SEEING, config());
    let messages = |path, name| {
        let (user, content) = (json!({ "role": "user", "content": "Look." }), parts(path, &url(name), "A screen."));
        let function = json!({ "name": "look", "arguments": "{}" });
        match path {
            CHAT => json!([user, { "role": "assistant", "tool_calls": [{ "id": "a", "function": function }] },
                { "role": "tool", "tool_call_id": "a", "content": content }]),
            RESPONSES => json!([user, { "type": "function_call", "call_id": "a", "name": "look", "arguments": "{}" },
                { "type": "function_call_output", "call_id": "a", "output": content }]),
            _ => json!([user, { "role": "assistant", "content": [{ "type": "tool_use", "id": "a", "name": "look" }] },
                { "role": "user", "content": [{ "type": "tool_result", "tool_use_id": "a", "content": content }] }]),
        }
    };
    let replies = [CHAT, RESPONSES, MESSAGES].map(|path| reply(&rig, path, messages(path, "0.png")));
    assert!(replies.iter().all(|other| *other == replies[0]), "{replies:?}");
    // Their grids are 5 by 7 and 8 by 2.
    assert_eq!(reply(&rig, CHAT, messages(CHAT, "1.png")).1 + 35 - 16, replies[0].1);
}

#[test]
fn a_tower_takes_the_first_device_that_has_room_and_encodes_nothing_unwanted() {
    let checkpoint = Checkpoint::open(fixture("images/qwen3_5"), &mut |_| ()).unwrap();
    let (tokenizer, image) = (checkpoint.tokenizer().unwrap(), Image::from_data(&url("0.png")).unwrap());
    let placeholder = tokenizer.token_id("<|image_pad|>").unwrap();
    let (_, shown) = checkpoint.vision.open().unwrap().expand(tokenizer, &[placeholder], &[image]).unwrap();
    let rows = |devices: Vec<OpenDevice>, wanted: bool| {
        let towers = Towers::default();
        towers.offer(devices);
        towers.pictures(&shown, &|| wanted).map(|placed| placed[0].picture.rows())
    };
    let failing = |error: Error| -> OpenDevice { Box::new(move || Err(error.clone())) };
    let cpu = || -> OpenDevice { Box::new(|| Ok(Box::new(Cpu::new(Default::default())?))) };
    let (full, broken) = (Error::OutOfMemory("full".into()), Error::Device("broken".into()));
    assert_eq!(rows(vec![failing(full.clone()), cpu()], true), Ok(35));
    assert_eq!(rows(vec![failing(full.clone())], true), Err(full));
    assert_eq!(rows(vec![failing(broken.clone()), cpu()], true), Err(broken));
    assert!(rows(vec![cpu()], false).is_err());
}

#[test]
fn an_unfit_image_gets_a_400_before_any_stream_and_loads_no_tower() {
    let (rig, whole) = (Rig::new(Setup { context: 64, ..SEEING }, config()), url("0.png"));
    let mut huge = std::fs::read(fixture("images/files/animated.gif")).unwrap();
    huge[6..10].copy_from_slice(&[0x28, 0x23, 0x28, 0x23]);
    let huge = format!("data:image/gif;base64,{}", base64::Engine::encode(&base64::prelude::BASE64_STANDARD, huge));
    let (address, file) = (format!("http://{}/health", rig.address), fixture("images/0.png").display().to_string());
    for path in [CHAT, RESPONSES, MESSAGES] {
        for (url, count, words) in [
            (&*address, 1, "fetches no URL"),
            (&file, 1, "opens no path"),
            (&whole[..422], 1, "damaged"),
            (&huge, 1, "9000 by 9000"),
            (&whole, 101, "101 images"),
            (&whole, 2, "prompt is too long"),
        ] {
            let mut body =
                asking(path, vec![json!({ "role": "user", "content": parts(path, url, "?") }); count].into());
            body["stream"] = true.into();
            let message = rig.begin(path, &body).answer().refusal(path, 400);
            assert!(message.contains(words), "{path}: {message}");
        }
    }
    assert_eq!(rig.engine.towers().stats().images, 0);
    let body = asking(CHAT, json!([{ "role": "user", "content": parts(CHAT, &whole, "?") }]));
    assert!(Rig::plain().begin(CHAT, &body).answer().refusal(CHAT, 400).contains("reads only text"));
}
