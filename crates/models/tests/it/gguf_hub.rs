//! `org/name:QUANT`, against a mock hub.

use std::fs;
use std::path::PathBuf;

use soliton_models::Result;
use soliton_models::hub::Hub;

use crate::gguf_file::{Gguf, QWEN2_PARTS, Raw};
use crate::mock_hub::{Fault, ID, Mock};
use crate::support::{assert_refused, fixture, open};

const SPLIT: [&str; 3] =
    ["Q8_0/t-Q8_0-00001-of-00003.gguf", "Q8_0/t-Q8_0-00002-of-00003.gguf", "Q8_0/t-Q8_0-00003-of-00003.gguf"];
const SINGLE: [&str; 6] =
    ["t.q4_k_m.gguf", "t-UD-Q4_K_M.gguf", "t-UD-Q2_K_XL.gguf", "t-Q4_K.gguf", "t-bf16.gguf", "t_fp16.gguf"];

/// Each file has bytes of its own, and only [`SPLIT`] is a Qwen2.
fn start() -> Mock {
    let mock = Mock::start("llama");
    let mut state = mock.state();
    state.files.retain(|name, _| name == "config.json");
    for name in SINGLE.into_iter().chain(["mmproj-F16.gguf", "mmproj-Q6_K.gguf", "../Q5_0.gguf"]) {
        state.files.insert(name.into(), Gguf::of("llama").set("general.name", name).bytes());
    }
    for (name, part) in SPLIT.into_iter().zip(QWEN2_PARTS) {
        state.files.insert(name.into(), fs::read(fixture("gguf").join(part)).unwrap());
    }
    drop(state);
    mock
}

fn resolve(hub: &Hub, suffix: &str) -> Result<PathBuf> {
    hub.resolve(&format!("{ID}{suffix}"), &mut |_| {})
}

fn listed(mock: &Mock) -> Vec<(String, bool)> {
    mock.hub.list().unwrap().into_iter().map(|model| (model.id.replace(ID, ""), model.complete)).collect()
}

#[test]
fn a_quant_in_any_case_takes_its_own_files_and_no_others() {
    let mock = start();
    let tags = [":Q4_K_M", ":ud-q4_k_m", ":Q2_K_XL", ":q4_k", ":t-bf16.gguf", ":F16"];
    for (tag, files) in tags.into_iter().zip(SINGLE.chunks(1)).chain([(":q8_0", &SPLIT[..])]) {
        let path = resolve(&mock.hub, tag).unwrap();
        assert!(path.ends_with(files[0]), "{tag} gave {path:?}");
        assert_eq!(open(&path).unwrap().family, if files.len() > 1 { "qwen2" } else { "llama" });
        assert!(mock.downloads().iter().all(|(file, _)| files.contains(&file.as_str())));
    }
}

#[test]
fn a_missing_or_ambiguous_quant_lists_those_that_exist() {
    let mock = start();
    for tag in [":Q6_K", ":Q5_0", ":Q4"] {
        assert_refused(resolve(&mock.hub, tag), &["it has Q8_0, Q4_K, UD-Q2_K_XL, UD-Q4_K_M, BF16, Q4_K_M, F16"]);
    }
    mock.state().files.insert("other-Q4_K.gguf".into(), Vec::new());
    assert_refused(resolve(&mock.hub, ":Q4_K"), &["several", "other-Q4_K.gguf, t-Q4_K.gguf"]);
    mock.state().files.remove(SPLIT[2]);
    assert_refused(resolve(&mock.hub, ":Q8_0"), &["lacks", SPLIT[2]]);
    assert_refused(resolve(&Mock::start("llama").hub, ":Q8_0"), &["no GGUF model"]);
    assert!(mock.downloads().is_empty() && !mock.hub.cache.exists());
}

#[test]
fn the_default_is_safetensors_then_q4_k_m_whatever_is_cached() {
    let mock = start();
    resolve(&mock.hub, ":Q8_0").unwrap();
    assert!(resolve(&mock.hub, "").unwrap().ends_with(SINGLE[0]));

    let both = Mock::start("llama");
    both.state().files.insert(SINGLE[0].into(), Gguf::of("llama").bytes());
    resolve(&both.hub, ":Q4_K_M").unwrap();
    assert!(resolve(&both.hub, "").unwrap().is_dir());
    assert_eq!(listed(&both), [("".into(), true), (":Q4_K_M".into(), true)]);
}

#[test]
fn cached_quants_ask_nothing_of_the_network_even_after_a_newer_revision() {
    let mock = start();
    let default = resolve(&mock.hub, "").unwrap();
    mock.state().revision += 1;
    let split = resolve(&mock.hub, ":Q8_0").unwrap();
    mock.state().requests.clear();
    let offline = Hub { offline: true, ..mock.hub.clone() };
    for hub in [&mock.hub, &offline] {
        assert_eq!(
            ["", ":q4_k_m", ":Q8_0"].map(|tag| resolve(hub, tag).unwrap()),
            [&default, &default, &split].map(PathBuf::clone)
        );
    }
    assert_refused(resolve(&offline, ":F16"), &[":F16", "HF_HUB_OFFLINE"]);
    assert!(mock.state().requests.is_empty());
}

#[test]
fn offline_with_no_quant_the_cached_one_is_used() {
    let mock = start();
    let path = resolve(&mock.hub, ":Q8_0").unwrap();
    assert_eq!(resolve(&Hub { offline: true, ..mock.hub.clone() }, "").unwrap(), path);
}

#[test]
fn what_cannot_run_is_refused_from_ranged_reads_of_its_header() {
    let large = || {
        let file = Gguf::of("llama").set("general.description", &*"long ".repeat(40_000));
        file.edit("output_norm.weight", |norm| norm.data.resize(4 << 20, 0))
    };
    let mock = start();
    for (file, words) in [
        (large().set("general.architecture", "gemma3"), "gemma3"),
        (large().set("llama.expert_count", 8), "experts"),
        (large().set("tokenizer.ggml.pre", "falcon"), "falcon"),
        (large().edit("blk.1.ffn_up.weight", |tensor| tensor.kind = 34), "TQ1_0"),
    ] {
        mock.state().files.insert(SINGLE[0].into(), file.bytes());
        assert_refused(resolve(&mock.hub, ":Q4_K_M"), &[SINGLE[0], words]);
        assert!(mock.state().requests.iter().all(|request| request.end.is_none_or(|end| end <= 1 << 18)));
        let whole = |request: &crate::mock_hub::Request| request.path.starts_with("/bytes/") && request.end.is_none();
        assert!(!mock.state().requests.iter().any(whole));
    }
    let later = Gguf::of("qwen2-00003-of-00003").edit("output_norm.weight", |tensor| tensor.kind = 41);
    mock.state().files.insert(SPLIT[2].into(), later.bytes());
    assert_refused(resolve(&mock.hub, ":Q8_0"), &[SPLIT[2], "Q1_0"]);
    assert!(!mock.hub.cache.exists());

    mock.state().files.insert(SINGLE[0].into(), large().bytes());
    mock.state().fault = Some(Fault::IgnoreRange);
    open(&resolve(&mock.hub, ":Q4_K_M").unwrap()).unwrap();
}

#[test]
fn an_interrupted_pull_is_listed_as_incomplete_and_resumes() {
    let mock = start();
    mock.state().fault = Some(Fault::CutAt(1000));
    assert_refused(resolve(&mock.hub, ":F16"), &["cut off", "again"]);
    mock.state().fault = Some(Fault::CutAt(100_000));
    assert_refused(resolve(&mock.hub, ":F16"), &["resume"]);
    assert_eq!(listed(&mock), [("".into(), false)]);
    mock.state().fault = None;
    open(&resolve(&mock.hub, ":F16").unwrap()).unwrap();
    assert_eq!(mock.downloads().last().unwrap().1, 100_000);
}

#[test]
fn each_quant_is_listed_and_removed_on_its_own() {
    let mock = start();
    let [single, split, _] = [":Q4_K_M", ":Q8_0", ":F16"].map(|tag| resolve(&mock.hub, tag).unwrap());
    assert_eq!(listed(&mock), [":F16", ":Q4_K_M", ":Q8_0"].map(|tag| (tag.into(), true)));
    let bytes: usize = SPLIT.iter().map(|&name| mock.state().files[name].len()).sum();
    assert_eq!(mock.hub.list().unwrap()[2].bytes, bytes as u64);

    assert_refused(mock.hub.remove(&format!("{ID}:Q6_K")), &["soliton list"]);
    assert_eq!(mock.hub.remove(&format!("{ID}:q8_0")).unwrap(), bytes as u64);
    assert!(!split.exists() && open(&single).is_ok());
    for tag in [":F16", ":Q4_K_M"] {
        mock.hub.remove(&format!("{ID}{tag}")).unwrap();
    }
    assert!(listed(&mock).is_empty());
}

#[test]
fn drafters_are_not_models_and_an_id_alone_finds_a_dynamic_quant() {
    let mock = start();
    mock.state().files.clear();
    let drafters =
        ["mtp-t-Q4_K_M.gguf", "dflash-t-Q4_0.gguf", "eagle3-t.gguf", "dspark-t-Q8_0.gguf", "MTP/t-BF16.gguf"];
    for name in drafters.into_iter().chain(["t-MTP-UD-Q4_K_M.gguf", "t-MTP-Q8_0.gguf"]) {
        mock.state().files.insert(name.into(), Gguf::of("llama").bytes());
    }
    assert!(resolve(&mock.hub, "").unwrap().ends_with("t-MTP-UD-Q4_K_M.gguf"));
    assert_refused(resolve(&mock.hub, ":Q4_0"), &["it has Q8_0, UD-Q4_K_M"]);
}

#[test]
fn one_mtp_file_comes_with_a_model_that_lacks_the_layer_and_goes_with_the_last() {
    let mock = start();
    mock.state().files.clear();
    for (name, file) in [
        ("t-Q4_K_M.gguf", "moe"),
        ("BF16/t-BF16.gguf", "moe"),
        ("t-Q8_0.gguf", "dense"),
        ("MTP/mtp-t-Q8_0.gguf", "mtp-moe"),
        ("MTP/mtp-t-Q4_0.gguf", "mtp-moe"),
    ] {
        mock.state().files.insert(name.into(), Gguf::of(&format!("../mtp/{file}")).set("general.name", name).bytes());
    }
    let fetched = |tag| {
        open(&resolve(&mock.hub, tag).unwrap()).unwrap().include_mtp().unwrap();
        let mut files: Vec<_> = mock.downloads().into_iter().map(|(file, _)| file).collect();
        files.dedup();
        files
    };
    assert_eq!(fetched(":Q8_0"), ["t-Q8_0.gguf"]);
    assert_eq!(fetched(":Q4_K_M"), ["t-Q4_K_M.gguf", "MTP/mtp-t-Q4_0.gguf"]);
    assert_eq!(fetched(":BF16"), ["BF16/t-BF16.gguf"]);
    assert_eq!(listed(&mock).len(), 3);
    for tag in [":BF16", ":Q8_0"] {
        mock.hub.remove(&format!("{ID}{tag}")).unwrap();
    }
    assert_eq!(fetched(":Q4_K_M"), [""; 0]);
    mock.hub.remove(&format!("{ID}:Q4_K_M")).unwrap();
    assert!(listed(&mock).is_empty());
}

#[test]
fn one_mmproj_file_comes_with_a_model_that_can_see_and_goes_with_the_last() {
    let mock = start();
    mock.state().files.clear();
    let seeing = Gguf::of("qwen35").set("tokenizer.ggml.tokens", Raw::list(&["a", "<|image_pad|>"]));
    let mut seeing = seeing.set("tokenizer.ggml.token_type", Raw::list(&[1, 3]));
    seeing.keys.retain(|(key, _)| !key.ends_with("_token_id"));
    for (name, file) in [
        ("t-Q4_K_M.gguf", seeing.set("tokenizer.ggml.merges", Raw::array(8, 0, &[]))),
        ("t-Q8_0.gguf", Gguf::of("qwen3")),
        ("mmproj-t-Q8_0.gguf", Gguf::of("../images/mmproj-qwen3_5-q8_0")),
        ("mmproj-t-BF16.gguf", Gguf::of("../images/mmproj-qwen3_5-bf16")),
    ] {
        mock.state().files.insert(name.into(), file.bytes());
    }
    let fetched = |tag| {
        let sees = open(&resolve(&mock.hub, tag).unwrap()).unwrap().vision.open().is_ok();
        let mut files: Vec<_> = mock.downloads().into_iter().map(|(file, _)| file).collect();
        files.dedup();
        (sees, files.join(" "))
    };
    assert_eq!(fetched(":Q8_0"), (false, "t-Q8_0.gguf".into()));
    assert_eq!(fetched(":Q4_K_M"), (true, "t-Q4_K_M.gguf mmproj-t-BF16.gguf".into()));
    for tag in [":Q4_K_M", ":Q8_0"] {
        mock.hub.remove(&format!("{ID}{tag}")).unwrap();
    }
    assert!(listed(&mock).is_empty());
}

#[test]
fn the_advice_for_a_damaged_quant_removes_that_one_alone() {
    let mock = start();
    let [single, split] = [":Q4_K_M", ":Q8_0"].map(|tag| resolve(&mock.hub, tag).unwrap());
    fs::write(split.with_file_name("t-Q8_0-00002-of-00003.gguf"), "GGUF").unwrap();
    let id = format!("{ID}:{}", SPLIT[0]);
    assert_refused(open(&split), &[&format!("`soliton rm {id}`")]);
    mock.hub.remove(&id).unwrap();
    assert!(open(&single).is_ok() && open(&resolve(&mock.hub, ":Q8_0").unwrap()).is_ok());
}

/// Moves a file's blob to the shared store, as `huggingface_hub` 2.8 does. Returns where it is then.
#[cfg(unix)]
fn share(mock: &Mock, file: &std::path::Path) -> PathBuf {
    let blob = file.canonicalize().unwrap();
    let hash = blob.file_name().unwrap().to_str().unwrap();
    let name = format!("blobs/{}/{hash}", &hash[..2]);
    let shared = mock.hub.cache.join(&name);
    fs::create_dir_all(shared.parent().unwrap()).unwrap();
    fs::write(mock.hub.cache.join("blobs/.huggingface-shared-blobs"), "1\n").unwrap();
    let references = format!("models--org--tiny/blobs/{hash}\nmodels--org--other/blobs/{hash}\n");
    fs::write(shared.with_extension("refs"), references).unwrap();
    fs::rename(&blob, &shared).unwrap();
    std::os::unix::fs::symlink(format!("../../{name}"), &blob).unwrap();
    shared
}

#[cfg(unix)]
#[test]
fn removing_from_the_shared_store_frees_only_what_nothing_else_uses() {
    let mock = start();
    let tags = [":Q4_K_M", ":Q4_K", ":BF16", ":F16"];
    let files = tags.map(|tag| resolve(&mock.hub, tag).unwrap());
    let [own, common, unlisted, last] = files.each_ref().map(|file| share(&mock, file));
    let size = |file: &PathBuf| file.metadata().unwrap().len();
    let remove = |tag: &str| mock.hub.remove(&format!("{ID}{tag}")).unwrap();
    let sizes: Vec<u64> = mock.hub.list().unwrap().iter().map(|model| model.bytes).collect();
    assert_eq!(sizes, [&unlisted, &last, &common, &own].map(size));

    let bytes = size(&own);
    assert_eq!(remove(tags[0]), bytes);
    assert!(!own.exists() && !own.with_extension("refs").exists());
    assert!(files[1..].iter().all(|file| open(file).is_ok()));

    let other = mock.hub.cache.join("models--org--other/blobs");
    fs::create_dir_all(&other).unwrap();
    std::os::unix::fs::symlink(&common, other.join(common.file_name().unwrap())).unwrap();
    fs::remove_file(unlisted.with_extension("refs")).unwrap();
    assert_eq!([remove(tags[1]), remove(tags[2])], [0, 0]);
    assert!(common.exists() && unlisted.exists() && open(&files[3]).is_ok());

    let bytes = size(&last);
    assert!(remove("") >= bytes && !last.exists());
}
