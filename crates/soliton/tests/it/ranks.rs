//! `soliton train` under a launcher.

use crate::train::{Bench, assert_has};
use crate::*;

#[test]
fn a_launchers_only_rank_trains_as_a_plain_process() {
    let bench = Bench::new(HYBRID, "cpu", 4);
    let mut command = bench.process("out", "--steps 2 --restart-every 1");
    command.env("OMPI_COMM_WORLD_SIZE", "1").env("SLURM_STEP_NUM_TASKS", "2");
    assert_eq!(json(&mut Command::from_std(command))["restarts"], 1);
}

#[test]
#[cfg(not(feature = "mpi"))]
fn a_build_without_mpi_stops_under_a_launcher() {
    let bench = Bench::new(HYBRID, "cpu", 4);
    for variable in ["OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS"] {
        let mut command = bench.process("out", "");
        command.env(variable, "2");
        assert_has(&train::last_line(command), "this build has no MPI; build Soliton with `--features mpi`");
        assert!(!bench.path("out").exists());
    }
}

/// These need Open MPI and Linux.
#[cfg(feature = "mpi")]
mod mpi {
    use std::io::{BufRead, BufReader};
    use std::process::{self, Stdio};

    use super::*;
    use crate::train::assert_near;

    const FULL: &str = "--lora 0 --lr 1e-3 --batch 4 --eval-split 0.2 --eval-every 3";

    /// `mpirun`, confined to shared memory and loopback. It ends a job that hangs, with a status that no test expects.
    fn launch(bench: &Bench, ranks: &[(usize, &str)], out: &str) -> process::Command {
        let mut command = process::Command::new("mpirun");
        command.args(["--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "--timeout", "240"]);
        for (key, value) in [
            ("plm", "isolated"),
            ("pml", "ob1"),
            ("btl", "self,vader"),
            ("btl_vader_single_copy_mechanism", "none"),
            ("oob_tcp_if_include", "lo"),
            ("mpi_yield_when_idle", "1"),
        ] {
            command.args(["--mca", key, value]);
        }
        for (index, &(count, flags)) in ranks.iter().enumerate() {
            let rank = bench.process(out, flags);
            command.args((index > 0).then_some(":")).args(["-n", &count.to_string()]);
            command.arg(rank.get_program()).args(rank.get_args());
        }
        command.current_dir(bench.path("")).stdin(Stdio::null());
        command
    }

    fn train(bench: &Bench, ranks: usize, out: &str, flags: &str) -> Value {
        json(&mut Command::from_std(launch(bench, &[(ranks, flags)], out)))
    }

    /// The log of a job that ends with `status`.
    fn ends_with(mut command: process::Command, status: i32) -> String {
        let output = command.output().unwrap();
        let log = String::from_utf8(output.stderr).unwrap();
        assert_eq!(output.status.code(), Some(status), "{log}");
        log
    }

    fn assert_follows(bench: &Bench, one: &str, other: &str) {
        assert_eq!(bench.column(other, "tokens"), bench.column(one, "tokens"));
        for key in ["loss", "grad_norm", "eval_loss"] {
            assert_near(&bench.column(other, key), &bench.column(one, key), 1e-3);
        }
    }

    /// Sends a signal to rank 1 once the job has saved, and returns the job's status.
    fn signal_a_rank(mut command: process::Command, signal: &str) -> Option<i32> {
        let mut job = command.stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap();
        let mut log = BufReader::new(job.stderr.take().unwrap()).lines().map(Result::unwrap);
        assert!(log.any(|line| line.starts_with("saved step")), "the job ended before it saved");
        let children = process::Command::new("pgrep").args(["-P", &job.id().to_string()]).output().unwrap().stdout;
        let is_second = |id: &&str| {
            let variables = fs::read(format!("/proc/{id}/environ")).unwrap();
            variables.split(|&byte| byte == 0).any(|variable| variable == b"OMPI_COMM_WORLD_RANK=1")
        };
        let rank = str::from_utf8(&children).unwrap().lines().find(is_second).unwrap();
        assert!(process::Command::new("kill").args([signal, rank]).status().unwrap().success());
        log.for_each(drop);
        job.wait().unwrap().code()
    }

    #[test]
    fn ranks_match_one_process_with_the_same_batch() {
        let bench = Bench::new(HYBRID, "cpu", 20);
        let lora = "--batch 2 --accumulate 3 --recompute on --eval-split 0.2";
        // With 3 ranks and a batch of 2, one rank has no sequence.
        for (ranks, flags) in [(2, FULL), (2, lora), (3, &format!("{FULL} --batch 2"))] {
            let flags = format!("{flags} --steps 6 --no-pack");
            bench.train("one", &flags);
            assert_eq!(train(&bench, ranks, "many", &flags)["steps"], 6);
            assert_follows(&bench, "one", "many");
            ["one", "many"].into_iter().for_each(|out| fs::remove_dir_all(bench.path(out)).unwrap());
        }
    }

    #[test]
    fn ranks_train_the_rows_of_untrained_tokens_as_one_process_does() {
        let (mut bench, base) = (Bench::new("qwen3", "cpu", 20), crate::train_result::base_model("qwen3"));
        bench.model = base.path().into();
        let flags = "--batch 2 --steps 6 --no-pack --lr 1e-2 --eval-split 0.2";
        bench.train("one", flags);
        train(&bench, 2, "many", flags);
        assert_eq!(numbers(&read_json(&bench.path("many/run.json"))["trained_tokens"]), [257.0]);
        assert_follows(&bench, "one", "many");
    }

    #[test]
    fn ranks_train_a_mixture_with_its_routers_loss_as_one_process_does() {
        let (bench, _model) = crate::train_experts::balanced("cpu");
        let flags = format!("{FULL} --steps 6 --no-pack");
        bench.train("one", &flags);
        train(&bench, 2, "many", &flags);
        assert_follows(&bench, "one", "many");
    }

    #[test]
    fn ranks_tune_on_preferences_as_one_process_does_and_a_killed_one_changes_no_byte() {
        let bench = crate::preferences::bench("llama", "cpu");
        let common = "--batch 3 --steps 12 --lr 1e-4 --eval-split 0.2 --save-every 3";
        let [dpo, kto] = ["implicit.jsonl --lora 0", "labelled.jsonl"].map(|data| format!("{common} --data {data}"));
        for (flags, one, many) in [(&dpo, "one", "many"), (&kto, "one-kto", "many-kto")] {
            bench.train(one, flags);
            train(&bench, 2, many, flags);
            assert_follows(&bench, one, many);
        }
        let doomed = launch(&bench, &[(2, &format!("{dpo} --fault hang@7"))], "killed");
        assert_eq!(signal_a_rank(doomed, "-KILL"), Some(128 + 9));
        train(&bench, 2, "killed", &dpo);
        bench.assert_same_run("many", "killed");
    }

    #[test]
    fn a_killed_rank_ends_the_job_and_the_rerun_changes_no_byte() {
        let (bench, flags) = (Bench::new(HYBRID, "cpu", 20), format!("{FULL} --steps 40 --save-every 3"));
        train(&bench, 2, "calm", &flags);
        // Rank 0 would hang in a later save, so there is always a job to kill, and only the kill can end it.
        let doomed = launch(&bench, &[(2, &format!("{flags} --fault hang@20"))], "killed");
        assert_eq!(signal_a_rank(doomed, "-KILL"), Some(128 + 9));
        train(&bench, 2, "killed", &flags);
        bench.assert_same_run("calm", "killed");
    }

    #[test]
    fn a_signal_to_any_rank_saves_and_stops_them_all() {
        let (bench, flags) = (Bench::new(HYBRID, "cpu", 20), "--batch 2 --steps 100000 --save-every 5");
        assert_eq!(signal_a_rank(launch(&bench, &[(2, flags)], "out"), "-TERM"), Some(75));
        let last = bench.column("out", "step").len() as u64;
        assert_eq!(bench.checkpoints("out").last(), Some(&last));
    }

    #[test]
    fn a_restart_is_left_to_the_launcher_which_may_change_the_number_of_ranks() {
        let (bench, flags) = (Bench::new(HYBRID, "cpu", 20), format!("{FULL} --steps 9"));
        bench.train("one", &flags);
        for ranks in [2, 3] {
            let job = launch(&bench, &[(ranks, &format!("{flags} --restart-every 3"))], "many");
            assert_has(&ends_with(job, 75), "a restart is left to the launcher: --restart-every 3");
        }
        assert_eq!(bench.checkpoints("many"), [3, 6]);
        bench.train("many", &flags);
        assert_follows(&bench, "one", "many");
    }

    #[test]
    fn a_failure_on_any_rank_ends_the_job_and_names_its_cause() {
        let bench = Bench::new(HYBRID, "cpu", 8);
        let log = ends_with(launch(&bench, &[(1, "--steps 2 --seed 1"), (1, "--steps 2 --seed 2")], "differs"), 1);
        assert_has(&log, "error: rank 1: cannot join the run");
        assert_has(&log, "it has --seed 1, and this command has --seed 2");
        let log = ends_with(launch(&bench, &[(2, "--steps 3 --batch 2 --fault nan@2")], "nan"), 1);
        assert_eq!(log.matches("the loss is not finite at step 2").count(), 1, "{log}");
        let log = ends_with(launch(&bench, &[(2, "--steps 3 --batch 2 --fault lost@1")], "lost"), 1);
        assert_has(&log, "error: the job ended before it saved a step: the device failed");
    }

    #[test]
    fn only_the_first_rank_shows_a_dry_run() {
        let bench = Bench::new(HYBRID, "cpu", 8);
        assert_eq!(train(&bench, 2, "out", "--dry-run --batch 2")["settings"]["batch"], 2);
    }
}
