//! Whatever befalls `soliton train`, it ends as an undisturbed run does.

use std::io::{BufRead, BufReader, Lines, Seek, SeekFrom, Write};
use std::process::{self, Child, ChildStderr, Stdio};
use std::thread::sleep;
use std::time::{Duration, Instant};

use soliton_graph::random::hash;

use crate::train::{Bench, assert_has, assert_near, last_line};
use crate::*;

on_each_device!(
    twenty_kills_change_no_byte,
    ten_kills_change_no_byte_of_dpo,
    restarts_for_every_reason_change_no_byte,
    a_full_disk_or_a_damaged_checkpoint_loses_only_the_steps_since_the_one_before,
    a_value_that_is_not_finite_never_reaches_a_checkpoint,
    a_checkpoint_of_format_1_resumes,
);

/// A run in the background, which is killed when this is dropped.
struct Running {
    child: Child,
    log: Lines<BufReader<ChildStderr>>,
}

impl Running {
    fn start(mut command: process::Command) -> Self {
        let mut child = command.stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap();
        Self { log: BufReader::new(child.stderr.take().unwrap()).lines(), child }
    }

    fn await_first_step(&mut self) {
        assert!(self.log.any(|line| line.unwrap().starts_with("step ")), "the run ended before its first step");
    }

    fn signal(&self, name: &str) {
        Command::new("sh").arg("-c").arg(format!("kill -{name} {}", self.child.id())).assert().success();
    }

    fn await_save(&mut self, bench: &Bench, out: &str) {
        while !is_saving(bench, out) {
            assert!(self.child.try_wait().unwrap().is_none(), "the run ended before a save");
            sleep(Duration::from_millis(2));
        }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.child.kill().and_then(|()| self.child.wait());
    }
}

/// `inner`, in the process of a shell that has run `script`.
fn after_shell(script: &str, inner: &process::Command) -> process::Command {
    let mut command = process::Command::new("sh");
    command.arg("-c").arg(format!(r#"{script}; exec "$0" "$@""#)).arg(inner.get_program()).args(inner.get_args());
    command.current_dir(inner.get_current_dir().unwrap());
    command
}

fn is_saving(bench: &Bench, out: &str) -> bool {
    let mut drafts = fs::read_dir(bench.path(out).join("partial")).into_iter().flatten().flatten();
    drafts.any(|draft| draft.file_name().to_string_lossy().starts_with("step-"))
}

fn twenty_kills_change_no_byte(device: &str) {
    kills_change_no_byte(&Bench::new(HYBRID, device, 12), "--lora 0 --lr 1e-3", 20, 66);
}

fn ten_kills_change_no_byte_of_dpo(device: &str) {
    kills_change_no_byte(
        &crate::preferences::bench("llama", device),
        "--data implicit.jsonl --lora 0 --batch 2",
        10,
        34,
    );
}

fn kills_change_no_byte(bench: &Bench, flags: &str, kills: u64, steps: u32) {
    let flags = format!("{flags} --steps {steps} --save-every 2 --eval-split 0.2 --eval-every 16");
    let started = Instant::now();
    let mut calm = Running::start(bench.process("calm", &flags));
    calm.await_first_step();
    let start_up = started.elapsed();
    assert!(calm.child.wait().unwrap().success());
    let step = (started.elapsed() - start_up) / steps;

    for kill in 0..kills {
        // No process gets further than 4 steps, so that there is always a run to kill, however late the signal is.
        let mid_save = kill % 5 == 2;
        let fault = if mid_save { "hang@1" } else { "hang@5" };
        let mut run = Running::start(bench.process("killed", &format!("{flags} --fault {fault}")));
        let random = hash(process::id().into(), kill) as f64 / u64::MAX as f64;
        if kill % 5 == 4 {
            sleep(start_up.mul_f64(random));
        } else if mid_save {
            run.await_first_step();
            run.await_save(bench, "killed");
        } else {
            run.await_first_step();
            sleep(step.mul_f64(4.0 * random));
        }
        assert!(run.child.try_wait().unwrap().is_none());
        drop(run);
        assert!(!mid_save || is_saving(bench, "killed"));
    }
    assert_eq!(bench.train("killed", &flags)["finished"], true);
    assert_eq!(bench.column("killed", "step"), (1..=steps).map(f64::from).collect::<Vec<_>>());
    bench.assert_same_run("calm", "killed");
    assert!(!bench.path("killed/partial").exists());
}

fn restarts_for_every_reason_change_no_byte(device: &str) {
    let (bench, flags) = (Bench::new("qwen2", device, 12), "--steps 8 --eval-split 0.2 --eval-every 4");
    let calm = bench.train("calm", flags);
    assert_eq!(calm["restarts"], 0);
    let restarts = |out: &str, more: &str| {
        let report = bench.train(out, &format!("{flags} {more}"));
        bench.assert_same_run("calm", out);
        assert_eq!((&report["loss"], &report["best"]), (&calm["loss"], &calm["best"]));
        report
    };
    assert_eq!(restarts("regular", "--restart-every 3")["restarts"], 2);
    // The sixth step fails, and so the fifth is run twice.
    assert_eq!(restarts("lost", "--save-every 2 --fault lost@6")["restarts"], 1);
    assert_eq!(restarts("compiles", "--compile-budget 5 --fault compile@1")["restarts"], 1);
    assert_eq!(bench.column("compiles", "kernel_compiles"), [1.0, 2.0, 3.0, 4.0, 5.0, 1.0, 2.0, 3.0]);
    if let Some(resident) = calm["peak_resident"].as_u64() {
        // Each step leaks 32 MB.
        let budget = resident + 176_000_000;
        let report = restarts("leaky", &format!("--memory-budget {budget}B --fault leak@1"));
        assert!(report["restarts"] != 0 && report["peak_resident"].as_u64().unwrap() <= budget, "{report}");
    }
}

#[test]
fn a_restart_that_makes_no_progress_ends_in_an_error() {
    let bench = Bench::new("llama", "cpu", 4);
    assert_has(&bench.failure("lost", "--steps 8 --fault lost@2"), "a restart made no progress past step 0");
    assert_has(
        &bench.failure("compiles", "--steps 8 --compile-budget 0 --fault compile@1"),
        "no restart can keep within",
    );
    assert_eq!(bench.checkpoints("compiles"), [1, 2]);
}

fn a_full_disk_or_a_damaged_checkpoint_loses_only_the_steps_since_the_one_before(device: &str) {
    let (bench, flags) = (Bench::new("llama", device, 8), "--lora 0 --lr 1e-3 --steps 8 --save-every 2");
    bench.train("calm", flags);
    bench.failure("run", &format!("{flags} --fault nan@5"));
    let saved = bench.files("run/checkpoints");

    // The system refuses to let a file grow past a part of a checkpoint, as a full disk would.
    let limited = after_shell("trap '' XFSZ; ulimit -f 400", &bench.process("run", flags));
    assert_has(&last_line(limited), "step-000006.safetensors: File too large");
    assert!(bench.files("run/checkpoints") == saved && !bench.path("run/partial").exists());

    let newest = bench.path("run/checkpoints/step-000004.safetensors");
    let sound = fs::read(&newest).unwrap();
    let flipped = |at: usize| sound.iter().enumerate().map(|(index, byte)| byte ^ u8::from(index == at)).collect();
    // In a tensor, the header's length, the checksum and the format's number; then cut short, and empty.
    let damages =
        [flipped(sound.len() / 2), flipped(0), flipped(36), flipped(66), sound[..sound.len() - 4].to_vec(), vec![]];
    for damaged in &damages[..if device == "cpu" { damages.len() } else { 1 }] {
        fs::write(&newest, damaged).unwrap();
        let output = bench.process("run", &format!("{flags} --fault nan@3")).output().unwrap();
        let log = String::from_utf8(output.stderr).unwrap();
        assert_has(&log, "step-000004.safetensors: is damaged");
        assert_has(&log, "resuming after step 2");
        assert!(fs::read(&newest).unwrap() == sound);
    }
    bench.train("run", flags);
    bench.assert_same_run("calm", "run");
}

fn a_value_that_is_not_finite_never_reaches_a_checkpoint(device: &str) {
    let (bench, flags) = (Bench::new("llama", device, 8), "--lora 0 --steps 6 --save-every 1");
    assert_has(&bench.failure("nan", &format!("{flags} --fault nan@4")), "the loss is not finite at step 4");
    assert_eq!((bench.checkpoints("nan"), bench.column("nan", "step")), (vec![2, 3], vec![1.0, 2.0, 3.0]));
    assert_has(&bench.failure("weight", &format!("{flags} --fault overflow@4")), "is not finite at step 4");
    assert_eq!(bench.checkpoints("weight"), [2, 3]);

    // With no fault injected: each step's decay multiplies the weights by a billion billion.
    assert_has(&bench.failure("diverged", &format!("{flags} --lr 1e9 --weight-decay 1e9")), "is not finite");
    for file in bench.files("diverged/checkpoints").values() {
        let tensors = &file[8 + u64::from_le_bytes(*file.first_chunk().unwrap()) as usize..];
        assert!(tensors.as_chunks().0.iter().all(|&bytes| f32::from_le_bytes(bytes).is_finite()));
    }
    assert!(!bench.path("diverged/model").exists());
}

#[test]
fn ctrl_c_sigterm_and_a_hangup_save_first() {
    let bench = Bench::new("llama", "cpu", 8);
    let_children_hear_hangups();
    for (signal, status) in [("INT", 130), ("TERM", 143), ("HUP", 129)] {
        let mut run = Running::start(bench.process("run", "--steps 1000000"));
        run.await_first_step();
        run.signal(signal);
        assert_eq!(run.child.wait().unwrap().code(), Some(status));
        let last = *bench.checkpoints("run").last().unwrap();
        assert_eq!(bench.column("run", "step"), (1..=last).map(|step| step as f64).collect::<Vec<_>>());
    }
    assert_eq!(bench.checkpoints("run").len(), 2);
}

#[test]
fn a_signal_does_not_wait_for_the_reference_to_be_scored() {
    let bench = crate::preferences::bench("llama", "cpu");
    let mut run = Running::start(bench.process("run", "--data labelled.jsonl --steps 1000000000"));
    assert!(run.log.any(|line| line.unwrap().starts_with("scoring the reference")));
    run.signal("TERM");
    assert_eq!(run.child.wait().unwrap().code(), Some(143));
    assert!(bench.column("run", "step").is_empty() && bench.path("run/data/reference").exists());
}

#[test]
fn under_nohup_a_run_outlives_a_hangup() {
    let bench = Bench::new("llama", "cpu", 8);
    let command = bench.process("run", "--steps 1000000 --save-every 1");
    let mut run = Running::start(after_shell("trap '' HUP", &command));
    run.await_first_step();
    run.signal("HUP");
    let later = format!("saved step {}", bench.checkpoints("run").last().unwrap_or(&0) + 5);
    assert!(run.log.any(|line| line.unwrap() == later));
}

#[test]
fn a_base_that_is_overwritten_ends_the_run() {
    let (mut bench, base) = (Bench::new("llama", "cpu", 8), copy_of("llama"));
    bench.model = base.path().into();
    let mut run = Running::start(bench.process("run", "--steps 1000000"));
    run.await_first_step();
    let mut file = fs::File::options().write(true).open(base.path().join("model.safetensors")).unwrap();
    file.seek(SeekFrom::End(-2)).and_then(|_| file.write_all(&[0, 0])).unwrap();
    assert_has(&run.log.by_ref().last().unwrap().unwrap(), "overwritten");
    assert_eq!(run.child.wait().unwrap().code(), Some(1));
}

#[test]
fn a_second_trainer_on_a_folder_is_refused() {
    let (bench, flags) = (Bench::new("llama", "cpu", 4), "--steps 2 --save-every 1");
    let mut first = Running::start(bench.process("run", &format!("{flags} --fault hang@1")));
    first.await_save(&bench, "run");
    assert_has(&bench.failure("run", flags), "another `soliton train` is using this folder");
    fs::remove_file(bench.path("run/soliton.lock")).unwrap();
    assert_has(&bench.failure("run", flags), "another `soliton train` is using this folder");
    assert!(is_saving(&bench, "run"));
}

#[test]
fn a_finished_run_exports_only_what_is_missing() {
    let bench = Bench::new("llama", "cpu", 4);
    bench.train("run", "--steps 2");
    let adapter = bench.files("run/adapter");
    fs::write(bench.path("run/model/README.md"), "mine").unwrap();
    assert_eq!(bench.train("run", "--steps 2")["tok_s"], Value::Null);
    fs::remove_dir_all(bench.path("run/adapter")).unwrap();
    bench.train("run", "--steps 2");
    assert!(bench.files("run/adapter") == adapter && bench.path("run/model/README.md").exists());
}

/// A finished run whose best step is not its last, and its flags.
fn overfitted() -> (Bench, &'static str, u64) {
    let bench = Bench::new("llama", "cpu", 4);
    fs::write(bench.path("other.txt"), "XYZ#QJ%KVW&").unwrap();
    let flags = "--lora 2 --steps 8 --lr 3e-2 --eval-data other.txt --eval-every 1 --save-every 1";
    let best = bench.train("run", flags)["best"]["step"].as_u64().unwrap();
    assert!(best < 7, "{best}");
    (bench, flags, best)
}

#[test]
fn a_failed_or_killed_export_keeps_the_old_model_and_adapter() {
    let (bench, flags, best) = overfitted();
    let result = || ["run/model", "run/adapter"].map(|folder| bench.files(folder));
    let last = result();
    bench.train("run", &format!("{flags} --export best"));
    let before = result();
    // There is room for the adapter, and not for the model. With no trap, the signal kills the process there.
    for script in ["trap '' XFSZ; ulimit -f 100", "ulimit -c 0; ulimit -f 100"] {
        let export = bench.process("run", &format!("{flags} --export last"));
        assert!(!after_shell(script, &export).output().unwrap().status.success());
        assert_eq!(bench.path("run/partial/model").exists(), !script.contains("trap"));
        assert!(result() == before, "{script}");
        assert_eq!(bench.train("run", flags)["exported"], best);
        assert!(result() == before && !bench.path("run/partial").exists());
    }

    // Killed between the two folders, it finishes on the next run.
    edit_json(&bench.path("run/run.json"), "exporting", 8);
    assert_eq!(bench.train("run", flags)["exported"], 8);
    assert!(result() == last);
}

#[test]
fn a_run_is_known_by_its_contents_whatever_was_removed() {
    let (bench, flags, best) = overfitted();
    let report = bench.train("run", &format!("{flags} --export best"));
    let before = [bench.files("run/model"), bench.files("run/adapter")];
    let steps = [best, 8, 7].map(|step| format!("checkpoints/step-{step:06}.safetensors"));
    for name in ["soliton.lock", &steps[0], &steps[1], &steps[2]] {
        fs::remove_file(bench.path("run").join(name)).unwrap();
        let again = bench.train("run", flags);
        for key in ["steps", "loss", "eval_loss", "best", "exported", "tok_s"] {
            let expected = if key == "tok_s" { &Value::Null } else { &report[key] };
            assert_eq!(&again[key], expected, "{key} without {name}");
        }
        assert!(before == [bench.files("run/model"), bench.files("run/adapter")]);
    }

    let (bench, flags, best) = overfitted();
    for name in ["soliton.lock", "run.json", &format!("checkpoints/step-{best:06}.safetensors")] {
        fs::remove_file(bench.path("run").join(name)).unwrap();
    }
    assert_has(&bench.failure("run", &format!("{flags} --dry-run --lr 1")), "this command has --lr 1");
    assert_has(&bench.failure("run", &format!("{flags} --export best")), "give --export last");
    assert_eq!(bench.train("run", &format!("{flags} --export last"))["exported"], 8);

    // Another program's files of the same names are no run.
    fs::create_dir_all(bench.path("other/checkpoints")).unwrap();
    for name in ["other/run.json", "other/checkpoints/step-000001.safetensors"] {
        fs::write(bench.path(name), "{}").unwrap();
    }
    assert_has(&bench.failure("other", flags), "holds no training run");
}

#[test]
fn an_export_by_the_first_release_or_from_another_path_is_not_taken_for_an_edit() {
    let (bench, flags, best) = overfitted();
    edit_json(&bench.path("run/model/config.json"), "torch_dtype", "float16");
    edit_json(&bench.path("run/adapter/adapter_config.json"), "base_model_name_or_path", "elsewhere");
    assert_eq!(bench.train("run", &format!("{flags} --export best"))["exported"], best);
}

/// The fixture must never be made again: it stands for the runs that users have on their disks.
fn a_checkpoint_of_format_1_resumes(device: &str) {
    let (bench, kept) = (Bench::new("llama", device, 0), fixture("../checkpoint-1"));
    fs::create_dir_all(bench.path("run/checkpoints")).unwrap();
    fs::write(bench.path("run/soliton.lock"), "").unwrap();
    fs::copy(kept.join("step-000003.safetensors"), bench.path("run/checkpoints/step-000003.safetensors")).unwrap();
    fs::copy(kept.join("chats.jsonl"), bench.path("chats.jsonl")).unwrap();
    let expected = read_json(&kept.join("expected.json"));
    bench.train("run", expected["flags"].as_str().unwrap());
    assert_eq!(bench.column("run", "step"), [4.0, 5.0, 6.0, 7.0, 8.0]);
    for key in ["loss", "grad_norm", "eval_loss"] {
        assert_near(&bench.column("run", key), &numbers(&expected[key]), if device == "cpu" { 1e-3 } else { 3e-2 });
    }
}

/// Checkpoints hold these values, so a change to one strands users' runs. A model's covers its tensors' names, which are
/// also the checkpoint's.
#[test]
fn format_1_knows_each_kind_of_model_and_data_by_the_same_fingerprint() {
    let mut bench = Bench::new("llama", "cpu", 0);
    let tokens = (0..100u16).flat_map(|index| (1 + index * 7 % 200).to_le_bytes());
    fs::write(bench.path("tokens.u16"), tokens.collect::<Vec<_>>()).unwrap();
    for (model, fingerprint) in [
        ("llama/config.json", "076c5192"),
        ("llama-bias", "b085a4e5"),
        ("qwen2", "a97d389c"),
        ("qwen3", "13c28ab7"),
        (HYBRID, "e9683e55"),
        ("../gguf/llama-q8_0.gguf", "82150cfd"),
        ("../gguf/qwen35.gguf", "9db49efb"),
    ] {
        bench.model = fixture(model);
        bench.train(fingerprint, "--data tokens.u16 --seq 8 --steps 1 --no-save");
        let inputs = &read_json(&bench.path(fingerprint).join("run.json"))["inputs"];
        assert_eq!([&inputs["model"], &inputs["data"]], [fingerprint, "7a7f4e3beb60007c662a782af3bda49d"], "{model}");
    }

    // The losses show the order of a text's windows.
    bench.model = fixture("llama");
    fs::write(bench.path("text.txt"), "the wave keeps its form.\nand one\n".repeat(6)).unwrap();
    bench.train("text", "--data text.txt --steps 4 --batch 1 --seq 16 --no-save");
    assert_eq!(read_json(&bench.path("text/run.json"))["inputs"]["data"], "dc64b0836bbefdcde6b260caf9f67519");
    assert_near(&bench.column("text", "loss"), &[7.588097, 6.95271, 6.643698, 6.423211], 1e-3);
}
