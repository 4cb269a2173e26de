//! `soliton train`: its arithmetic, its defaults, its output and its refusals.

use std::collections::BTreeMap;
use std::process;

use serde_json::json;

use crate::*;

on_each_device!(
    accumulation_packing_and_micro_batches_match_one_batch,
    nothing_is_compiled_or_planned_after_the_first_step,
    samples_and_recomputation_change_no_bit,
    a_run_that_cannot_fit_prints_a_command_that_does,
    a_bare_config_learns_a_text_that_run_then_writes,
    a_fully_tuned_model_has_the_loss_that_its_run_reported,
);

/// A folder that holds `chats.jsonl`, whose samples have unequal lengths, and any number of runs.
pub struct Bench {
    folder: TempDir,
    pub model: PathBuf,
    device: String,
}

impl Bench {
    pub fn new(model: &str, device: &str, chats: usize) -> Self {
        let bench = Self { folder: TempDir::new().unwrap(), model: fixture(model), device: device.into() };
        let chat = |index: usize| {
            let (question, answer) = (format!("count to {index}"), "and one ".repeat(1 + index * 3 % 8));
            let turns = [("user", question), ("assistant", answer)];
            json!({"messages": turns.map(|(role, content)| json!({"role": role, "content": content}))}).to_string()
                + "\n"
        };
        fs::write(bench.path("chats.jsonl"), (0..chats).map(chat).collect::<String>()).unwrap();
        bench
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    /// The run in the folder `out`, on `chats.jsonl` unless the flags give other data. Later flags win.
    pub fn process(&self, out: &str, flags: &str) -> process::Command {
        let mut command = process::Command::new(env!("CARGO_BIN_EXE_soliton"));
        command.current_dir(self.folder.path()).arg("train").arg(&self.model);
        command.args(["--out", out, "--device", &self.device]).args(flags.split_whitespace());
        if !flags.contains("--data ") {
            command.args(["--data", "chats.jsonl"]);
        }
        if self.device == "cpu" {
            command.args(["--workers", "1"]);
        }
        command
    }

    pub fn train(&self, out: &str, flags: &str) -> Value {
        json(&mut Command::from_std(self.process(out, flags)))
    }

    pub fn eval(&self, flags: &str) -> Value {
        json(on(&self.model, &format!("eval --device {} {flags}", self.device)).current_dir(self.folder.path()))
    }

    /// The last line of a run that fails.
    pub fn failure(&self, out: &str, flags: &str) -> String {
        last_line(self.process(out, flags))
    }

    /// A field of each line of the metrics.
    pub fn column(&self, out: &str, key: &str) -> Vec<f64> {
        let text = fs::read_to_string(self.path(out).join("metrics.jsonl")).unwrap();
        text.lines().filter_map(|line| serde_json::from_str::<Value>(line).unwrap()[key].as_f64()).collect()
    }

    /// The names and contents of a folder's files. An absent folder has none.
    pub fn files(&self, folder: &str) -> BTreeMap<String, Vec<u8>> {
        let entries = fs::read_dir(self.path(folder)).into_iter().flatten().map(Result::unwrap);
        let files =
            entries.filter_map(|entry| Some((entry.file_name().into_string().unwrap(), fs::read(entry.path()).ok()?)));
        files.collect()
    }

    pub fn checkpoints(&self, out: &str) -> Vec<u64> {
        let step = |name: String| name.strip_prefix("step-")?.strip_suffix(".safetensors")?.parse().ok();
        self.files(&format!("{out}/checkpoints")).into_keys().filter_map(step).collect()
    }

    pub fn assert_same_run(&self, one: &str, other: &str) {
        for key in ["step", "loss", "grad_norm", "lr", "eval_loss", "initial_eval_loss", "reward_margin"] {
            assert_eq!(self.column(one, key), self.column(other, key), "{key} of {other}");
        }
        assert!(self.files(&format!("{one}/model")).contains_key("model.safetensors"));
        for folder in ["model", "adapter"] {
            assert!(
                self.files(&format!("{one}/{folder}")) == self.files(&format!("{other}/{folder}")),
                "{other}/{folder}"
            );
        }
    }
}

pub fn last_line(mut command: process::Command) -> String {
    let output = command.output().unwrap();
    let text = String::from_utf8(output.stderr).unwrap();
    assert_eq!(output.status.code(), Some(1), "{text}");
    text.lines().last().unwrap().into()
}

#[track_caller]
pub fn assert_has(text: &str, part: &str) {
    assert!(text.contains(part), "no {part:?} in {text:?}");
}

#[track_caller]
pub fn assert_near(found: &[f64], expected: &[f64], tolerance: f64) {
    let near = found.iter().zip(expected).all(|(found, expected)| (found / expected - 1.0).abs() < tolerance);
    assert!(near && found.len() == expected.len() && !found.is_empty(), "{found:?} is not {expected:?}");
}

/// The model has attention, convolution and recurrent state, through any of which samples could see each other.
fn accumulation_packing_and_micro_batches_match_one_batch(device: &str) {
    let (bench, common) = (Bench::new(HYBRID, device, 8), "--lora 0 --lr 1e-3 --steps 3 --no-save");
    bench.train("whole", &format!("{common} --no-pack --batch 8 --seq 128"));
    assert_eq!(bench.column("whole", "supervised_tokens"), [296.0; 3]);
    for (out, flags) in [
        ("accumulated", "--no-pack --batch 1 --accumulate 8 --seq 128"),
        ("cut", "--no-pack --batch 8 --seq 128 --micro-rows 200"),
        ("packed", "--batch 2 --seq 400"),
    ] {
        bench.train(out, &format!("{common} {flags}"));
        assert_eq!(bench.column(out, "tokens"), bench.column("whole", "tokens"), "{out}");
        for key in ["loss", "grad_norm"] {
            assert_near(
                &bench.column(out, key),
                &bench.column("whole", key),
                if device == "cpu" { 1e-4 } else { 1e-2 },
            );
        }
    }
}

fn nothing_is_compiled_or_planned_after_the_first_step(device: &str) {
    let bench = Bench::new(HYBRID, device, 16);
    let report = bench.train("run", "--no-pack --batch 1 --steps 12 --eval-split 0.2 --eval-every 4 --sample hello");
    let tokens = bench.column("run", "tokens");
    assert!(tokens.windows(2).filter(|pair| pair[0] != pair[1]).count() > 6, "{tokens:?}");
    for key in ["kernel_compiles", "plans_built"] {
        assert_eq!(bench.column("run", key), [report["stats"][key].as_f64().unwrap(); 12], "{key}");
    }
    assert_eq!(report["stats"]["plans_built"], 1);
    assert!(report["peak_memory"].as_u64().unwrap() > 0 && report["tok_s"].as_f64().unwrap() > 0.0);
}

fn samples_and_recomputation_change_no_bit(device: &str) {
    let bench = Bench::new("qwen3", device, 8);
    bench.train("plain", "--steps 4");
    let output = bench.process("watched", "--steps 4 --sample hello --recompute on").output().unwrap();
    assert_has(&String::from_utf8(output.stderr).unwrap(), "sample at step 1: ");
    bench.assert_same_run("plain", "watched");
}

fn a_run_that_cannot_fit_prints_a_command_that_does(device: &str) {
    if device == "cpu" && !cfg!(target_os = "linux") {
        return;
    }
    // Even with recomputation, a sequence this long takes gigabytes.
    let (bench, limit) =
        (Bench::new("llama", device, 8), if device == "cpu" { "--memory-budget 150MB" } else { "--gpu-memory 1500MB" });
    let line = bench.failure("run", &format!("--steps 1 --seq 1048576 {limit}"));
    assert_has(&line, "this run needs at least");
    let mut command = process::Command::new("sh");
    command.current_dir(bench.path("")).arg("-c").arg(line.split_once("which fits: ").unwrap().1);
    Command::from_std(command).assert().success();
    assert_eq!(bench.checkpoints("run"), [1]);
}

fn a_bare_config_learns_a_text_that_run_then_writes(device: &str) {
    let mut bench = Bench::new("llama", device, 0);
    fs::write(bench.path("text.txt"), "the wave keeps its form. ".repeat(40)).unwrap();
    let tokenizer = std::mem::replace(&mut bench.model, fixture("llama/config.json"));
    assert_has(&bench.failure("run", "--data text.txt"), "--tokenizer");
    let mut command = bench.process("run", "--data text.txt --seq 48 --batch 4 --steps 150 --lr 5e-3 --eval-split 0.1");
    command.arg("--tokenizer").arg(tokenizer);
    let report = json(&mut Command::from_std(command));
    assert_near(&bench.column("run", "loss")[..1], &[259f64.ln()], 0.05);
    assert!(report["eval_loss"].as_f64().unwrap() < 0.02, "{report}");
    let flags = format!("run --device {device} --raw --temperature 0 --max-tokens 9");
    assert_eq!(json(on(bench.path("run/model"), &flags).arg("the wave keeps"))["text"], " its form");
    assert_eq!(fs::read_to_string(bench.path("run/loss.svg")).unwrap().matches("<polyline").count(), 2);
}

/// The update is far under a step of the base's bf16.
fn a_fully_tuned_model_has_the_loss_that_its_run_reported(device: &str) {
    let mut bench = Bench::new("qwen3", device, 8);
    let loss = |bench: &Bench, out, flags: &str| {
        bench.train(out, &format!("--lora 0 --eval-data chats.jsonl {flags}"))["eval_loss"].as_f64().unwrap()
    };
    let measure = "--steps 1 --lr 0 --no-save";
    let (before, reported) = (loss(&bench, "base", measure), loss(&bench, "run", "--steps 10 --lr 2e-5"));
    bench.model = bench.path("run/model");
    let exported = loss(&bench, "again", measure);
    assert!((exported - reported).abs() < 0.1 * (before - reported), "{before} to {reported}, but {exported}");
}

#[test]
fn the_rate_warms_up_and_then_follows_a_cosine() {
    let bench = Bench::new("llama", "cpu", 4);
    bench.train("run", "--steps 6 --warmup 2 --lr 1e-3 --no-save");
    assert_near(&bench.column("run", "lr"), &[5e-4, 1e-3, 1e-3, 8.5355e-4, 5e-4, 1.4645e-4], 1e-4);
    assert!(bench.checkpoints("run").is_empty() && !bench.path("run/model").exists());
}

#[test]
fn a_dry_run_shows_the_defaults_that_a_run_stores_and_writes_nothing() {
    let bench = Bench::new("llama", "cpu", 4);
    let shown = bench.train("run", "--dry-run");
    assert!(!bench.path("run").exists());
    assert_eq!((&shown["settings"]["lora"], &shown["settings"]["seq"]), (&json!(16), &json!(128)));
    assert_has(&stdout(&mut Command::from_std(bench.process("run", "--dry-run"))), "learnt | and one <|im_end|>");
    bench.train("run", "");
    assert_eq!(read_json(&bench.path("run/run.json"))["settings"], shown["settings"]);

    assert_eq!(bench.train("run", "--dry-run")["settings"], shown["settings"]);
    assert_has(&bench.failure("run", "--dry-run --lr 1"), "this command has --lr 1");
}

#[test]
fn the_last_two_checkpoints_and_the_best_are_kept_and_the_best_can_be_exported() {
    let bench = Bench::new("llama", "cpu", 4);
    // The more that the model learns of the chats, the less it expects this.
    fs::write(bench.path("other.txt"), "XYZ#QJ%KVW&").unwrap();
    let flags = "--lora 0 --lr 1e-2 --schedule constant --warmup 0 --eval-data other.txt --eval-every 1 --save-every 1";
    let best = bench.train("run", &format!("{flags} --steps 8"))["best"].clone();
    let (step, losses) = (best["step"].as_u64().unwrap(), bench.column("run", "eval_loss"));
    assert_eq!(losses.into_iter().reduce(f64::min), best["loss"].as_f64());
    assert_eq!(bench.checkpoints("run"), [step, 7, 8]);

    let (again, last) = (|export: &str| format!("{flags} --steps 8 {export}"), bench.files("run/model"));
    for name in ["README.md", "generation_config.json"] {
        let mine = bench.path("run/model").join(name);
        fs::write(&mine, "{}").unwrap();
        assert_has(&bench.failure("run", &again("--export best")), &format!("{name}: would be lost"));
        assert_eq!(fs::read(&mine).unwrap(), b"{}");
        fs::remove_file(mine).unwrap();
    }
    bench.train("short", &format!("{flags} --steps {step}"));
    let best = bench.files("short/model");
    for (export, step, files) in [("--export best", step, &best), ("", step, &best), ("--export last", 8, &last)] {
        assert_eq!(bench.train("run", &again(export))["exported"], step, "{export}");
        assert!(bench.files("run/model") == *files, "{export}");
    }
}

#[test]
fn a_resume_with_other_settings_data_or_model_is_refused_by_name() {
    let mut bench = Bench::new("llama", "cpu", 4);
    bench.train("run", "--steps 2 --lr 0.01");
    let before = ["run", "run/checkpoints", "run/model"].map(|folder| bench.files(folder));
    for (flags, difference) in [
        ("--steps 2 --lr 0.02", "it has --lr 0.01, and this command has --lr 0.02"),
        ("--steps 2", "it has --lr 0.01, and this command has --lr 0.001"),
        ("--steps 1 --lr 0.01 --no-pack", "this command has --steps 1; it has no --no-pack"),
        ("--steps 1 --lr 0.01", "another --out, with run/model as the model"),
        ("--steps 2 --lr 0.01 --quant q8_0", "this command has --quant q8_0"),
        ("--steps 2 --lr 0.01 --no-save", "holds a saved run"),
    ] {
        assert_has(&bench.failure("run", flags), difference);
    }
    let chats = fs::read_to_string(bench.path("chats.jsonl")).unwrap();
    fs::write(bench.path("edited.jsonl"), chats.replacen("one", "two", 1)).unwrap();
    assert_has(&bench.failure("run", "--steps 2 --lr 0.01 --data edited.jsonl"), "--data gives other tokens");

    // Neither a path nor a line ending is a difference.
    let copy = copy_of("llama");
    bench.model = copy.path().into();
    fs::write(bench.path("moved.jsonl"), chats.replace('\n', "\r\n")).unwrap();
    assert_eq!(bench.train("run", "--steps 2 --lr 0.01 --data moved.jsonl")["finished"], true);

    let mut weights = fs::read(copy.path().join("model.safetensors")).unwrap();
    *weights.iter_mut().nth_back(1).unwrap() ^= 1;
    fs::write(copy.path().join("model.safetensors"), weights).unwrap();
    assert_has(&bench.failure("run", "--steps 2 --lr 0.01"), "the base model differs");
    assert!(before == ["run", "run/checkpoints", "run/model"].map(|folder| bench.files(folder)));
}

#[test]
fn an_adapter_that_is_all_that_is_left_of_a_run_is_not_overwritten() {
    let bench = Bench::new("llama", "cpu", 4);
    bench.train("run", "--steps 2");
    let before = bench.files("run/adapter");
    ["run/checkpoints", "run/model"].into_iter().try_for_each(|name| fs::remove_dir_all(bench.path(name))).unwrap();
    assert_has(&bench.failure("run", "--steps 1"), "it has --steps 2");
    fs::remove_file(bench.path("run/run.json")).unwrap();
    assert_has(&bench.failure("run", "--steps 2"), "no record of the run that made it");
    assert!(before == bench.files("run/adapter"));
}

#[test]
fn the_command_that_uses_the_result_thinks_as_the_run_did() {
    let bench = Bench::new("qwen3", "cpu", 4);
    let said = stdout(&mut Command::from_std(bench.process("run", "--steps 1 --think off")));
    assert_has(&said, "soliton run run/model --think off");
}

#[test]
fn a_small_vocabulary_gets_no_more_rows_of_logits_than_gain_speed() {
    let shown = Bench::new("llama", "cpu", 4).train("run", "--dry-run --seq 16384");
    assert_eq!(shown["shape"]["loss_rows"], 8192);
}

#[test]
fn sequences_past_a_familys_equations_are_refused_before_anything_is_written() {
    let bench = Bench::new("ministral3", "cpu", 4);
    assert_has(&bench.failure("run", "--steps 1 --seq 257"), "give a --seq of at most 256");
    assert!(!bench.path("run").exists());
}

#[test]
fn a_folder_that_is_not_a_run_is_left_alone() {
    let bench = Bench::new("llama", "cpu", 4);
    let before = bench.files("");
    assert_has(&bench.failure(".", ""), "is not empty, and holds no training run");
    assert_has(&bench.failure("chats.jsonl", ""), "is not a folder");
    assert_eq!(bench.files(""), before);
}

#[test]
fn a_bad_record_is_reported_by_its_line_before_training_starts() {
    let bench = Bench::new("llama", "cpu", 13);
    let chats = fs::read_to_string(bench.path("chats.jsonl")).unwrap();
    fs::write(bench.path("bad.jsonl"), chats + r#"{"messages": [{"role": "user", "content": "hello"}]}"#).unwrap();
    assert_has(&bench.failure("run", "--data bad.jsonl --no-shuffle --steps 1"), "bad.jsonl line 14: ");
    assert!(!bench.path("run/metrics.jsonl").exists());
    assert_eq!(bench.train("run", "--steps 1")["steps"], 1);
}

#[test]
fn flags_that_make_no_sense_for_a_run_are_refused_with_a_remedy() {
    let bench = Bench::new("llama", "cpu", 4);
    for (flags, remedy) in [
        ("--context 64", "training calls it --seq"),
        ("--helper cpu", "does not use the split"),
        ("--lora 0 --quant q8_0", "leave one of them out"),
        ("--gpu-memory 1GB", "--device is cpu"),
        ("--export best", "give --eval-split"),
        ("--lr -1", "expected a number from 0"),
        ("--eval-split 1", "between 0 and 1"),
    ] {
        let output = bench.process("run", flags).output().unwrap();
        assert!(!output.status.success() && !bench.path("run").exists(), "{flags}");
        assert_has(&String::from_utf8(output.stderr).unwrap(), remedy);
    }
}
