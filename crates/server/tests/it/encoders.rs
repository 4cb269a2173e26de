//! Embeddings and reranking. Expected values came from sentence-transformers.

use std::fs;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};
use soliton_cpu::Cpu;
use soliton_engine::Batcher;
use soliton_models::EncoderCheckpoint;
use soliton_server::{Config, Ending, Server};

use crate::rig::{CHAT, Rig, config, fixture, items};

const EMBEDDINGS: &str = "/v1/embeddings";
const RERANK: &str = "/v1/rerank";

fn serve(name: &str, config: Config) -> (Rig<()>, Value) {
    let folder = fixture("encoders").join(name);
    let checkpoint = EncoderCheckpoint::open(&folder, &mut |_| ()).unwrap();
    let cpu = Box::new(Cpu::new(soliton_cpu::Options { workers: Some(1), ..Default::default() }).unwrap());
    let batcher = Batcher::start(cpu, &checkpoint.graph, &*checkpoint.weights, checkpoint.context(), None).unwrap();
    let expected = serde_json::from_slice(&fs::read(folder.join("expected.json")).unwrap()).unwrap();
    (Rig::serving(Server::for_encoder(checkpoint, batcher, config), ()), expected)
}

fn numbers(list: &Value) -> Vec<f32> {
    items(list).map(|number| number.as_f64().unwrap() as f32).collect()
}

fn embed(rig: &Rig<()>, body: Value) -> Vec<Vec<f32>> {
    items(&rig.post(EMBEDDINGS, &body)["data"]).map(|entry| numbers(&entry["embedding"])).collect()
}

#[track_caller]
fn assert_close(got: &[f32], expected: &[f32]) {
    let is_close = got.len() == expected.len() && got.iter().zip(expected).all(|(a, b)| (a - b).abs() < 1e-5);
    assert!(is_close, "{got:?} is not {expected:?}");
}

#[test]
fn texts_and_ids_give_the_same_embeddings_alone_or_together_in_either_format() {
    let (rig, expected) = serve("bert", config());
    let together = embed(&rig, json!({ "input": expected["texts"] }));
    assert_close(&together.concat(), &items(&expected["embeddings"]).flat_map(numbers).collect::<Vec<_>>());
    assert_eq!(embed(&rig, json!({ "input": expected["tokens"] })), together);
    for input in [&expected["texts"][4], &expected["tokens"][4]] {
        assert_eq!(embed(&rig, json!({ "input": input })), together[4..]);
    }

    let reply =
        rig.post(EMBEDDINGS, &json!({ "model": "any", "input": expected["texts"], "encoding_format": "base64" }));
    let bytes = BASE64_STANDARD.decode(reply["data"][2]["embedding"].as_str().unwrap()).unwrap();
    assert_eq!(Vec::from_iter(bytes.as_chunks().0.iter().copied().map(f32::from_le_bytes)), together[2]);
    let tokens = items(&expected["tokens"]).flat_map(items).count();
    assert_eq!(reply["usage"], json!({ "prompt_tokens": tokens, "total_tokens": tokens }));
    assert_eq!(json!([reply["object"], reply["model"], reply["data"][2]["index"]]), json!(["list", "tiny", 2]));

    let start = &together[0][..8];
    let length = start.iter().map(|x| x * x).sum::<f32>().sqrt();
    let short = embed(&rig, json!({ "input": expected["texts"][0], "dimensions": 8 }));
    assert_close(&short[0], &start.iter().map(|x| x / length).collect::<Vec<_>>());
}

#[test]
fn a_prompt_is_chosen_by_name_and_a_long_text_is_cut_only_on_request() {
    let (rig, expected) = serve("xlm-roberta", config());
    let query = embed(&rig, json!({ "input": expected["texts"][0], "prompt_name": "query" }));
    assert_close(&query[0], &numbers(&expected["as_queries"][0]));
    let error = &rig.begin(EMBEDDINGS, &json!({ "input": ["a", expected["long"]] })).answer().json(400)["error"];
    let sizes = format!("has {} tokens, and this model's maximum context length is 48", expected["long_tokens"]);
    assert!(error["message"].as_str().unwrap().contains(&sizes), "{error}");
    assert_eq!([&error["code"], &error["param"]], ["context_length_exceeded", "input[1]"]);
    for (key, value) in [("truncate", json!(true)), ("truncate_prompt_tokens", json!(-1))] {
        assert_close(
            &embed(&rig, json!({ "input": expected["long"], key: value }))[0],
            &numbers(&expected["truncated"]),
        );
    }
    let reply = rig.post(EMBEDDINGS, &json!({ "input": expected["long"], "truncate_prompt_tokens": 20 }));
    assert_eq!(reply["usage"]["prompt_tokens"], 20);
}

#[test]
fn a_bad_request_for_embeddings_is_refused_by_its_field() {
    let (rig, _) = serve("bert", config());
    for (body, words) in [
        (json!({}), "input: this field is required"),
        (json!({ "input": [] }), "0 entries"),
        (json!({ "input": vec!["a"; 2049] }), "from 1 to 2048"),
        (json!({ "input": ["a", 1] }), "expected a string"),
        (json!({ "input": [-1] }), "expected a string"),
        (json!({ "input": [[9, 10]] }), "check_embedding_ctx_length=False"),
        (json!({ "input": [2, 999, 3] }), "outside the vocabulary"),
        (json!({ "input": [2, 3], "prompt_name": "query" }), "ids get no prompt"),
        (json!({ "input": "a", "dimensions": 33 }), "dimensions: expected a whole number from 1 to 32"),
        (json!({ "input": "a", "encoding_format": "int8" }), "encoding_format"),
        (json!({ "input": "a", "prompt_name": "title" }), "it has document, query"),
        (json!({ "input": "a", "truncation_direction": "Left" }), "only a text's end"),
        (json!({ "input": "a", "truncate_prompt_tokens": 2 }), "cannot be cut to 2"),
    ] {
        let message = rig.begin(EMBEDDINGS, &body).answer().refusal(EMBEDDINGS, 400);
        assert!(message.contains(words), "{message}");
    }
    for (path, status) in [(RERANK, 400), (CHAT, 404)] {
        assert!(rig.begin(path, &json!({})).answer().refusal(path, status).contains(EMBEDDINGS));
    }
}

#[test]
fn documents_come_back_best_first_with_sentence_transformers_scores() {
    for name in ["bert-reranker", "xlm-roberta-reranker"] {
        let (rig, expected) = serve(name, config());
        let reply = rig.post(RERANK, &json!({ "query": expected["query"], "documents": expected["texts"] }));
        let mut ranked: Vec<_> = numbers(&expected["scores"]).into_iter().enumerate().collect();
        ranked.sort_by(|a, b| b.1.total_cmp(&a.1));
        assert_eq!(items(&reply["results"]).count(), ranked.len());
        for (result, &(index, score)) in items(&reply["results"]).zip(&ranked) {
            assert!(result["index"] == index && result["document"]["text"] == expected["texts"][index], "{result}");
            assert_close(&[result["relevance_score"].as_f64().unwrap() as f32], &[score]);
        }

        let documents: Vec<_> = items(&expected["texts"]).map(|text| json!({ "text": text })).collect();
        let body = json!({ "query": expected["query"], "documents": documents, "top_n": 1, "return_documents": false });
        let best = json!([{ "index": ranked[0].0, "relevance_score": reply["results"][0]["relevance_score"] }]);
        assert_eq!(rig.post("/v2/rerank", &body)["results"], best);

        let mut long = json!({ "query": "the sky", "documents": ["sea", "sea ".repeat(99)] });
        assert!(rig.begin(RERANK, &long).answer().refusal(RERANK, 400).starts_with("documents[1]: it and the query"));
        long["max_tokens_per_doc"] = 1.into();
        let results = &rig.post(RERANK, &long)["results"];
        assert_eq!(results[0]["relevance_score"], results[1]["relevance_score"]);
    }
}

#[test]
fn an_encoders_server_has_the_key_the_status_routes_and_the_drain() {
    let (mut rig, _) = serve("bert", Config { api_key: Some("secret".into()), ..config() });
    let with_key = |line, body| rig.send(line, "x-api-key: secret\r\n", body).answer();
    rig.begin(EMBEDDINGS, &json!({ "input": "a" })).answer().refusal(EMBEDDINGS, 401);
    assert_eq!(rig.get("/health").json(200)["status"], "ok");
    with_key("POST /v1/embeddings", r#"{"input": "a"}"#).json(200);
    assert_eq!(with_key("GET /v1/models", "").json(200)["data"][0]["max_model_len"], 40);
    assert!(with_key("GET /metrics", "").body.contains("soliton_prefill_tokens_total 3\n"));
    rig.stop = None;
    assert!(matches!(rig.thread.join().unwrap(), Ending::Drained));

    let (full, _) = serve("bert", Config { max_sequences: 0, ..config() });
    assert!(full.begin(EMBEDDINGS, &json!({ "input": "a" })).answer().refusal(EMBEDDINGS, 429).contains("--max-queue"));
}
