//! All that depends on the operating system.

use std::fs::DirBuilder;
use std::os::unix::fs::DirBuilderExt;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::{env, io, process};

use anyhow::{Context, Result};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use signal_hook::flag;
use tokio::signal::unix::{Signal, SignalKind, signal};

/// Calls `handler`, on a thread of its own, at each Ctrl-C. A process can have only one.
pub fn on_interrupt(handler: impl FnMut() + Send + 'static) -> Result<()> {
    ctrlc::set_handler(handler).context("cannot catch Ctrl-C")
}

/// Soliton's folder for what outlasts a run and is no cache. It is made if need be, for its owner alone.
pub fn state_folder() -> Result<PathBuf> {
    let chosen = env::var_os("XDG_STATE_HOME").map(PathBuf::from).filter(|path| path.is_absolute());
    let base = chosen.or_else(|| Some(env::home_dir()?.join(".local/state"))).context("there is no home folder")?;
    let folder = base.join("soliton");
    let made = DirBuilder::new().recursive(true).mode(0o700).create(&folder);
    made.with_context(|| format!("cannot make {}", folder.display()))?;
    Ok(folder)
}

/// In bytes, where the system is Linux.
pub fn peak_resident() -> Option<u64> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let kibibytes = status.lines().find_map(|line| line.strip_prefix("VmHWM:"))?.split_whitespace().next()?;
    Some(kibibytes.parse::<u64>().ok()? * 1024)
}

/// SIGTERM and Ctrl-C, within a Tokio runtime.
pub struct Terminations([Signal; 2]);

impl Terminations {
    pub fn catch() -> Result<Self> {
        let catch = |kind| signal(kind).context("cannot catch signals");
        Ok(Self([catch(SignalKind::terminate())?, catch(SignalKind::interrupt())?]))
    }

    pub async fn next(&mut self) {
        let [terminate, interrupt] = &mut self.0;
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    }
}

/// Ctrl-C, SIGTERM and SIGHUP as requests to stop. A second Ctrl-C ends the process at once.
#[derive(Default)]
pub struct StopSignals(Arc<AtomicUsize>);

impl StopSignals {
    pub fn catch(&self) -> io::Result<()> {
        let interrupted = Arc::new(AtomicBool::new(false));
        flag::register_conditional_default(SIGINT, interrupted.clone())?;
        flag::register(SIGINT, interrupted)?;
        flag::register_usize(SIGINT, self.0.clone(), SIGINT as usize)?;
        if !ignores_hangups() {
            flag::register_usize(SIGHUP, self.0.clone(), SIGHUP as usize)?;
        }
        flag::register_usize(SIGTERM, self.0.clone(), SIGTERM as usize).map(drop)
    }

    pub fn received(&self) -> Option<i32> {
        Some(self.0.load(Ordering::Relaxed) as i32).filter(|&signal| signal != 0)
    }
}

/// Whether the process runs under `nohup`, which a handler would undo. Safe Rust cannot read a signal's action, but a
/// child inherits an ignored one, and then survives it.
fn ignores_hangups() -> bool {
    process::Command::new("/bin/sh").args(["-c", "kill -HUP $$"]).output().is_ok_and(|child| child.status.success())
}

/// Replaces the process with the same program and arguments, and one more variable. It returns only if that fails.
pub fn exec_again(variable: &str, value: &str) -> io::Error {
    // Linux's link still leads to this very build after the file has been replaced.
    let program = env::current_exe().ok().filter(|path| path.exists()).unwrap_or("/proc/self/exe".into());
    let mut arguments = env::args_os();
    let name = arguments.next().unwrap_or_default();
    process::Command::new(program).arg0(name).args(arguments).env(variable, value).exec()
}
