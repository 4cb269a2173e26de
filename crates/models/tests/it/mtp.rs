//! Qwen3.5's MTP layer, wherever files hold it.

use std::fs;

use soliton_graph::eval::Exact;
use soliton_graph::{Evaluator, Format, Recipe, TokenId};
use soliton_models::{Checkpoint, Error};
use tempfile::TempDir;

use crate::convert::{copies, model};
use crate::support::{Scratch, assert_refused, fixture, ids, items, logits, open, read_json};

fn with_layer(path: &str) -> Checkpoint {
    let mut checkpoint = open(&fixture(path)).unwrap();
    checkpoint.include_mtp().unwrap();
    checkpoint
}

#[track_caller]
fn assert_guesses_as_pytorch(checkpoint: &Checkpoint, name: &str) {
    let expected = read_json(&fixture(&format!("mtp/{name}/expected.json")));
    let mut prompt = ids(&expected["prompt_tokens"]);
    let mut token = prompt.pop().unwrap();
    let mut evaluator = Evaluator::new(&checkpoint.graph, &*checkpoint.weights).unwrap();
    prompt.into_iter().for_each(|token| drop(evaluator.step(token)));
    for row in items(&expected["guess_logits"]) {
        let logits = evaluator.guess(token, &Exact);
        for (got, expected) in logits.iter().zip(items(row)) {
            assert!((f64::from(*got) - expected.as_f64().unwrap()).abs() < 2e-4, "{name}: {got} for {expected}");
        }
        token = TokenId::from_index((0..logits.len()).max_by(|&a, &b| logits[a].total_cmp(&logits[b])).unwrap());
    }
}

#[test]
fn three_guesses_have_pytorchs_logits_from_safetensors_a_gguf_and_the_file_beside_one() {
    for name in ["dense", "moe"] {
        for path in [format!("mtp/{name}"), format!("mtp/{name}.gguf")] {
            let checkpoint = with_layer(&path);
            assert_guesses_as_pytorch(&checkpoint, name);
            let alone = open(&fixture(&path)).unwrap();
            assert_eq!((logits(&checkpoint), checkpoint.graph.without_mtp()), (logits(&alone), alone.graph));
        }
    }
}

#[test]
fn conversions_keep_the_layer() {
    for (path, name) in [("mtp/dense", "dense"), ("mtp/moe.gguf", "moe")] {
        let (_folder, copies) = copies(&open(&fixture(path)).unwrap());
        for mut copy in copies {
            copy.include_mtp().unwrap();
            assert_guesses_as_pytorch(&copy, name);
        }
    }
}

#[test]
fn a_recipe_takes_the_layer_too_and_gives_the_model_the_same_formats() {
    let graph = with_layer("../../bench/shapes/qwen3.5-9b.json").graph;
    let (mut all, own) = (Recipe::Q4KM.formats(&graph), Recipe::Q4KM.formats(&graph.without_mtp()));
    assert_eq!(all["mtp.fc.weight"], Format::Q4K);
    all.retain(|name, _| !name.starts_with("mtp."));
    assert_eq!(all, own);
}

#[test]
fn a_layer_that_is_absent_damaged_or_another_models_leaves_the_model_as_it_is() {
    for name in ["llama", "qwen3_5-ratio1"] {
        assert!(matches!(model(name).include_mtp(), Err(Error::NotFound(why)) if why.contains("no MTP layer")));
    }
    let damaged = Scratch::of_folder("mtp/dense");
    damaged.edit_tensors("model.safetensors", |tensors| drop(tensors.remove("mtp.norm.weight")));
    let folder = TempDir::new().unwrap();
    let beside = |name| folder.path().join(name);
    fs::copy(fixture("mtp/moe.gguf"), beside("moe.gguf")).unwrap();
    assert_refused(open(&beside("moe.gguf")).unwrap().include_mtp(), &["no mtp-* file"]);
    fs::copy(fixture("mtp/dense.gguf"), beside("mtp-other.gguf")).unwrap();

    for (checkpoint, words) in [(damaged.open(), "mtp.norm.weight"), (open(&beside("moe.gguf")), "does not fit")] {
        let mut checkpoint = checkpoint.unwrap();
        let before = logits(&checkpoint);
        assert_refused(checkpoint.include_mtp(), &[words]);
        assert_eq!((checkpoint.graph.has_mtp(), logits(&checkpoint)), (false, before));
    }
    fs::copy(fixture("mtp/mtp-moe.gguf"), beside("mtp-moe.gguf")).unwrap();
    open(&beside("moe.gguf")).unwrap().include_mtp().unwrap();
}
