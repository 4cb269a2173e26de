//! `POST /v1/load_lora_adapter` and `/v1/unload_lora_adapter`, as vLLM has them.

use axum::body::Body;
use axum::extract::State;
use axum::response::Response;
use serde_json::json;

use super::weights;
use crate::adapter::AdapterSource;
use crate::body::read_fields;
use crate::error::{Result, json_response};
use crate::fields::Fields;
use crate::host::blocking;
use crate::routes::Shared;

const FEATURE: &str = "changing adapters";
const NAME: &str = "lora_name";

pub async fn load(State(models): Shared, body: Body) -> Result<Response> {
    let root = weights::root(&models, FEATURE)?;
    let read = move |fields: &mut Fields| {
        let (name, base) = (fields.need(NAME)?, fields.get("model")?.unwrap_or_default());
        let folder = weights::path(&root, fields, "lora_path")?;
        Ok((AdapterSource { name, base, folder }, fields.flag("load_inplace")?))
    };
    let (source, replaces) = read_fields(&models, body, read).await?;
    let service = models.read_adapter(source).await?;
    // One that the device cannot take is refused now, and not by each request.
    service.load_adapter().await?;
    let fingerprint = models.fingerprint(&service.offer);
    blocking(move || models.add_adapter(service, replaces)).await?;
    Ok(json_response(&json!({ "status": "ok", "system_fingerprint": fingerprint })))
}

pub async fn unload(State(models): Shared, body: Body) -> Result<Response> {
    weights::root(&models, FEATURE)?;
    let name: String = read_fields(&models, body, |fields| fields.need(NAME)).await?;
    models.remove_adapter(&name)?;
    Ok(json_response(&json!({ "status": "ok" })))
}
