//! `soliton train` beside what `tests/make_training.py` recorded of PyTorch and PEFT.

use std::fs;

use serde_json::Value;
use tempfile::TempDir;

use crate::{copy_of, fixture, json, numbers, on, read_json, soliton};

on_each_device!(ten_steps_of_llama_and_the_dense_qwens_follow_pytorch, ten_steps_of_each_other_family_follow_pytorch);

fn ten_steps_of_llama_and_the_dense_qwens_follow_pytorch(device: &str) {
    assert_follows(device, "expected.json");
}

fn ten_steps_of_each_other_family_follow_pytorch(device: &str) {
    assert_follows(device, "families.json");
}

fn assert_follows(device: &str, cases: &str) {
    let (recorded, tolerance) = (fixture("../training"), if device == "cpu" { 1e-3 } else { 2e-2 });
    let mut misses = Vec::new();
    for case in read_json(&recorded.join(cases)).as_array().unwrap() {
        if case["needs_f32"] == true && device != "cpu" {
            continue;
        }
        let [model, flags] = ["model", "flags"].map(|key| case[key].as_str().unwrap());
        let (copy, out) = (copy_of(model), TempDir::new().unwrap());
        for (key, value) in case["config"].as_object().unwrap() {
            let mut config = read_json(&copy.path().join("config.json"));
            let text = if config["text_config"].is_object() { &mut config["text_config"] } else { &mut config };
            text[key] = value.clone();
            fs::write(copy.path().join("config.json"), config.to_string()).unwrap();
        }

        let mut command = on(copy.path(), &format!("train --device {device} {flags}"));
        command.arg("--data").arg(recorded.join("samples.jsonl")).arg("--out").arg(out.path()).assert().success();

        let metrics = fs::read_to_string(out.path().join("metrics.jsonl")).unwrap();
        let steps: Vec<Value> = metrics.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
        for key in ["loss", "grad_norm"] {
            let found: Vec<_> = steps.iter().map(|step| step[key].as_f64().unwrap()).collect();
            let expected = numbers(&case[key]);
            let follows =
                found.iter().zip(&expected).all(|(found, expected)| (found / expected - 1.0).abs() < tolerance);
            if !follows || found.len() != expected.len() {
                misses.push(format!("{model} {flags}: {key} is {found:?}, not {expected:?}"));
            }
        }
    }
    assert!(misses.is_empty(), "{}", misses.join("\n"));
}

#[test]
fn the_self_test_covers_training() {
    let report = json(&mut soliton("doctor --device cpu --self-test --only train_update/lora"));
    assert_eq!(report["self_test"]["cases"], serde_json::json!([{"name": "train_update/lora", "error": null}]));
}
