//! `POST /v1/weights`.

use std::fs;
use std::path::{Path, PathBuf};

use axum::body::Body;
use axum::extract::State;
use axum::http::StatusCode;
use axum::response::Response;
use serde_json::json;

use crate::error::{ApiError, Result, json_response};
use crate::fields::{Fields, brief};
use crate::limits;
use crate::routes::{Shared, for_language_model};
use crate::service::Front;

pub async fn swap(State(models): Shared, body: Body) -> Result<Response> {
    let root = root(&models, "swapping weights")?;
    let read = for_language_model(&models, body, limits::PLAIN_VALUES, move |_, fields| path(&root, fields, "path"));
    let (service, path) = read.await?;
    service.refuse_adapter()?;
    service.host.swap(path.clone()).await?;
    Ok(json_response(&json!({ "status": "ok", "path": path.to_string_lossy() })))
}

/// The folder of `--weights-dir`, which `feature` needs.
pub fn root(front: &Front, feature: &str) -> Result<PathBuf> {
    front.config.weights_folder.clone().ok_or_else(|| {
        let message = format!("{feature} is off; start the server with --weights-dir DIR");
        ApiError::new(StatusCode::FORBIDDEN, "weights_disabled", message)
    })
}

/// The canonical form of a field's path below `root`.
pub fn path(root: &Path, fields: &mut Fields, key: &str) -> Result<PathBuf> {
    let asked: String = fields.need(key)?;
    // One message for both cases, so that nobody learns what exists elsewhere.
    let problem = || format!("{:?} does not exist, or leads out of the folder of --weights-dir", brief(&asked));
    resolve(root, &asked).ok_or_else(|| fields.error(key, problem()))
}

/// Follows links, those of every file that the loader may open too: a folder's entries, or a GGUF file's other parts.
fn resolve(root: &Path, asked: &str) -> Option<PathBuf> {
    let below = |path: &Path| path.canonicalize().ok().filter(|path| path.starts_with(root));
    let path = below(&root.join(asked))?;
    let is_folder = path.is_dir();
    for entry in fs::read_dir(if is_folder { &path } else { path.parent()? }).ok()? {
        let file = entry.ok()?.path();
        if file.is_symlink() && (is_folder || file.extension() == path.extension()) {
            below(&file)?;
        }
    }
    Some(path)
}
