//! `soliton ps`: what a server has loaded.

use std::time::Duration;

use anyhow::{Context, Result, bail};
use serde_json::Value;

use crate::output::{self, size};
use crate::serve;

/// A server answers nothing until its first model has loaded.
const PATIENCE: Duration = Duration::from_secs(10);
const HEADINGS: [&str; 6] = ["model", "memory", "context", "requests", "unloads", "weights"];

#[derive(clap::Args)]
pub struct Args {
    /// The server's address
    #[arg(long, default_value = serve::HOST)]
    host: String,
    /// The server's port
    #[arg(long, default_value_t = serve::PORT)]
    port: u16,
    /// The server's key, if it has one [default: $SOLITON_API_KEY]
    #[arg(long, value_name = "KEY")]
    api_key: Option<String>,
}

fn ask(args: &Args) -> Result<Value> {
    let host = args.host.trim_matches(['[', ']']);
    let url = if host.contains(':') {
        format!("http://[{host}]:{}", args.port)
    } else {
        format!("http://{host}:{}", args.port)
    };
    let config = ureq::Agent::config_builder().proxy(None).max_redirects(0).http_status_as_error(false);
    let mut request = config.timeout_global(Some(PATIENCE)).build().new_agent().get(format!("{url}/api/ps"));
    if let Some(key) = serve::api_key(args.api_key.as_deref())? {
        request = request.header("x-api-key", key);
    }
    let silent =
        || format!("no server answers at {url}; start one with `soliton serve`, or give its --host and --port");
    let mut response = request.call().with_context(silent)?;
    let body: Value =
        serde_json::from_str(&response.body_mut().read_to_string().with_context(silent)?).unwrap_or_default();
    match (response.status().as_u16(), body["error"].as_str()) {
        (200, _) if body["models"].is_array() => Ok(body),
        (401, _) => bail!("the server at {url} needs its key; give --api-key"),
        (_, Some(error)) => bail!("the server at {url} refused: {error}"),
        (status, None) => bail!("what answers at {url}, with status {status}, is not Soliton; check --host and --port"),
    }
}

fn row(model: &Value) -> [String; 6] {
    let text = |key: &str| model[key].as_str().unwrap_or_default().to_owned();
    let unloads = match model["expires_in"].as_u64() {
        Some(seconds) => format!("in {}", humantime::format_duration(Duration::from_secs(seconds))),
        None => "if need be".into(),
    };
    let (memory, device) =
        (size(model["size"].as_u64().unwrap_or(0)), if model["size_vram"] == 0 { "CPU" } else { "GPU" });
    let [context, requests] = ["context_length", "requests"].map(|key| model[key].to_string());
    [text("name"), format!("{memory} {device}"), context, requests, unloads, text("system_fingerprint")]
}

pub fn main(args: &Args, json: bool) -> Result<()> {
    let body = ask(args)?;
    if json {
        return output::json(&body);
    }
    let mut rows = Vec::from_iter(body["models"].as_array().into_iter().flatten().map(row));
    if rows.is_empty() {
        tracing::info!("the server has no model loaded");
        return Ok(());
    }
    rows.insert(0, HEADINGS.map(String::from));
    let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0);
    rows.iter().try_for_each(|row| {
        let cells = row.iter().enumerate().map(|(column, cell)| format!("{cell:0$}  ", width(column)));
        output::line(cells.collect::<String>().trim_end())
    })
}
