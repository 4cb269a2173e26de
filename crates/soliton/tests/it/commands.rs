//! What each command reads and writes.

use std::process::Stdio;

use crate::*;

const RUN: &str = "run --device cpu --temperature 1 --seed 3 --max-tokens 30 --ignore-eos";

fn run(flags: &str) -> Command {
    on(fixture("qwen3"), &format!("{RUN} {flags}"))
}

#[test]
fn the_streamed_reply_is_the_json_text_and_a_piped_prompt_is_an_argument() {
    let reply = json(&mut run("hello"));
    assert_eq!(stdout(run("").write_stdin("hello\n")), format!("{}\n", reply["text"].as_str().unwrap()));
    assert_eq!((&reply["finish_reason"], numbers(&reply["tokens"]).len()), (&"length".into(), 30));
    for key in ["device", "placement", "kernel_compiles", "plans_built", "launches", "helper_jobs", "replays"] {
        assert!(!reply["stats"][key].is_null(), "{key}");
    }
    // Speculation adds steps of 2, 4, 8 and 16 rows, as far as so short a process can afford them.
    assert!((2..=6).contains(&reply["stats"]["plans_built"].as_u64().unwrap()));
    assert_eq!(json(&mut run("hello --speculate none"))["stats"]["plans_built"], 2);
}

#[test]
fn the_template_gets_the_system_message_and_the_thinking_switch() {
    let folder = TempDir::new().unwrap();
    let template = folder.path().join("template.jinja");
    fs::write(&template, "{% for m in messages %}{{ m.role }}={{ m.content }};{% endfor %}{{ enable_thinking }}")
        .unwrap();
    let rendered = json(run("hi --system terse --think off --chat-template").arg(&template));
    assert_eq!(rendered["prompt_tokens"], json(&mut run("--raw system=terse;user=hi;False"))["prompt_tokens"]);
}

#[test]
fn a_stop_string_ends_the_reply_before_it() {
    let greedy = |flags: &str| json(&mut on(fixture("qwen2"), &format!("run ffffffff --raw --device cpu {flags}")));
    assert_eq!(greedy("--max-tokens 4")["text"], "ffff");
    let stopped = greedy("--stop zz --stop fff");
    assert_eq!((&stopped["text"], &stopped["finish_reason"]), (&"".into(), &"stop".into()));
    assert_eq!(numbers(&stopped["tokens"]).len(), 3);
}

#[test]
fn a_closed_pipe_ends_the_run_quietly() {
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    let mut command = std::process::Command::new(env!("CARGO_BIN_EXE_soliton"));
    command.arg("run").arg(fixture("qwen3")).args(["hi", "--device", "cpu", "--context", "100"]);
    let output = command.stdout(writer).stderr(Stdio::piped()).output().unwrap();
    assert_eq!((output.status.code(), &*String::from_utf8_lossy(&output.stderr)), (Some(0), ""));
}

#[test]
fn the_chosen_device_and_context_are_announced() {
    let output = on(fixture("qwen3"), "run hi --max-tokens 1").assert().success();
    let log = String::from_utf8_lossy(&output.get_output().stderr);
    assert!(log.contains("device: ") && log.contains("context: 512 tokens, the model's own"), "{log}");
}

#[test]
fn score_takes_consecutive_windows_and_skips_the_first_token_of_each() {
    let score = |text: &str| json(on(fixture("qwen3"), "score - --device cpu --context 8").write_stdin(text));
    let (whole, second) = (score("abcdefghijklmnopq"), score("ijklmnop"));
    let logprobs = numbers(&whole["logprobs"]);
    assert_eq!((numbers(&whole["tokens"]).len(), logprobs.len()), (17, 14));
    assert_eq!(logprobs[7..], numbers(&second["logprobs"]));
    let perplexity = (-logprobs.iter().sum::<f64>() / 14.0).exp();
    assert!((whole["perplexity"].as_f64().unwrap() / perplexity - 1.0).abs() < 1e-9);
}

#[test]
fn a_text_scores_the_same_however_it_was_saved() {
    let score = |bytes: Vec<u8>| json(on(fixture("qwen3"), "score - --device cpu").write_stdin(bytes))["tokens"].take();
    let expected = score("café\nsea\n".into());
    assert_eq!(score("\u{feff}café\r\nsea\r\n".into()), expected);
    assert_eq!(score("café\rsea\r".into()), expected);
    assert_eq!(score("\u{feff}café\r\nsea\r\n".encode_utf16().flat_map(u16::to_le_bytes).collect()), expected);
}

#[test]
fn plan_needs_only_a_config() {
    let plan = json(&mut on(fixture("qwen3").join("config.json"), "plan --device cpu --workers 3"));
    assert_eq!((&plan["verified"], &plan["workers"]), (&true.into(), &3.into()));
    let tasks = plan["phases"].as_array().unwrap().iter().map(|phase| phase["tasks"].as_u64().unwrap());
    assert_eq!(plan["tasks"], tasks.sum::<u64>());
    assert!(plan["events"].as_u64().unwrap() > 0);
}

#[test]
fn a_trace_holds_prefill_and_decode_and_changes_no_token() {
    let folder = TempDir::new().unwrap();
    let path = folder.path().join("trace.json");
    assert_eq!(json(run("hi --trace").arg(&path))["logprobs"], json(&mut run("hi"))["logprobs"]);
    let trace = read_json(&path);
    let events = trace["traceEvents"].as_array().unwrap().iter().filter(|event| event["name"] == "process_name");
    let runs: Vec<_> = events.filter_map(|event| event["args"]["name"].as_str()?.split(' ').next()).collect();
    assert_eq!(runs, ["prefill", "decode"]);
}

#[test]
fn doctor_runs_the_self_test_on_the_chosen_device() {
    let report = json(&mut soliton("doctor --device cpu --self-test --only formats/"));
    assert!(report["device"].as_str().unwrap().starts_with("cpu"));
    assert_eq!(report["self_test"]["passed"], true);
    assert!(report["self_test"]["cases"][0]["name"].as_str().unwrap().starts_with("formats/"));
}

#[test]
fn a_cached_model_is_listed_runs_offline_and_is_removed() {
    let (cache, commit) = (TempDir::new().unwrap(), "0123456789abcdef0123456789abcdef01234567");
    let repository = cache.path().join("models--test--tiny");
    for folder in ["refs", "snapshots"] {
        fs::create_dir_all(repository.join(folder)).unwrap();
    }
    fs::write(repository.join("refs/main"), commit).unwrap();
    fs::rename(copy_of("qwen3").keep(), repository.join("snapshots").join(commit)).unwrap();
    let cached = |flags: &str| json(soliton(flags).env("HF_HUB_CACHE", cache.path()));

    assert_eq!(cached("list")["models"][0]["id"], "test/tiny");
    assert_eq!(cached(&format!("{RUN} test/tiny hi"))["tokens"], json(&mut run("hi"))["tokens"]);
    assert!(cached("rm test/tiny")["bytes"].as_u64().unwrap() > 100_000);
    assert!(!repository.exists() && cached("list")["models"][0].is_null());
}

#[test]
fn bench_times_a_turn() {
    let turn = json(&mut on(fixture("qwen3"), "bench --device cpu --prompt 4 --new 2 --runs 1 --turn 10 --behind 70"));
    let turn = &turn["turn"];
    let first_tokens = turn["first_tokens"].as_array().unwrap();
    assert!(first_tokens.iter().map(|first| first["prompt"].as_u64().unwrap()).eq([1, 2, 3, 4, 5, 6, 8, 9, 10]));
    assert!(turn["score_tok_s"].as_f64() > Some(0.0) && turn["score_top_tok_s"].as_f64() > Some(0.0));
    assert_eq!(numbers(&turn["behind"]["reply_ms"]).len(), 8);
}
