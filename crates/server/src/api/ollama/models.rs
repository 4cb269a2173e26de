//! `GET /api/tags`, `POST /api/show` and `GET /api/ps`. None of them loads a model.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use axum::body::Body;
use axum::extract::State;
use axum::response::Response;
use serde_json::{Value, json};
use soliton_graph::Sampling;
use soliton_models::{Summary, Task, message};

use crate::api::merged;
use crate::body::prepare;
use crate::error::{Result, json_response};
use crate::host::blocking;
use crate::limits;
use crate::models::{Offer, Served};
use crate::routes::Shared;
use crate::service::Front;

/// Ollama too gives a far date for a model that never expires.
const FOR_EVER: Duration = Duration::from_secs(200 * 365 * 24 * 3600);

/// Files can have times that the format has not.
fn date(time: SystemTime) -> String {
    humantime::format_rfc3339_seconds(time.clamp(UNIX_EPOCH, SystemTime::now() + FOR_EVER)).to_string()
}

/// It has the form of a SHA-256, which clients cut to length. Hashing the weights would take too long.
fn digest(fingerprint: &str) -> String {
    let quarter = |index: u8| {
        let mut hasher = DefaultHasher::new();
        (index, fingerprint).hash(&mut hasher);
        format!("{:016x}", hasher.finish())
    };
    (0..4).map(quarter).collect()
}

fn describe(front: &Front, offer: &Offer) -> Value {
    let (summary, fingerprint) = (&offer.summary, front.fingerprint(offer));
    json!({
        "name": offer.name,
        "model": offer.name,
        "modified_at": date(summary.modified.unwrap_or(UNIX_EPOCH)),
        "size": summary.bytes,
        "digest": digest(&fingerprint),
        "system_fingerprint": fingerprint,
        "details": {
            "parent_model": offer.base.as_ref().map_or("", |base| &base.name),
            "format": if summary.gguf_format.is_some() { "gguf" } else { "safetensors" },
            "family": summary.family,
            "families": [summary.family],
            "parameter_size": Summary::rounded(summary.parameters),
            "quantization_level": summary.gguf_format.map(|format| format.name().to_uppercase()).unwrap_or_default(),
        },
    })
}

pub async fn tags(State(models): Shared) -> Result<Response> {
    let list = blocking(move || Ok(Value::from_iter(models.list().iter().map(|(offer, _)| describe(&models, offer)))));
    Ok(json_response(&json!({ "models": list.await? })))
}

pub async fn ps(State(models): Shared) -> Response {
    let describe = |(offer, served): (Offer, Option<Served>)| {
        let served = served?;
        let resident = models.room.resident(served.tenant())?;
        let state = json!({
            "size": resident.bytes,
            "size_vram": if resident.device.starts_with("cpu") { 0 } else { resident.bytes },
            "expires_at": date(SystemTime::now() + resident.remaining.min(FOR_EVER)),
            "expires_in": (resident.remaining < FOR_EVER).then_some(resident.remaining.as_secs()),
            "context_length": served.context(),
            "device": resident.device,
            "requests": resident.requests,
        });
        Some(merged(describe(&models, &offer), state))
    };
    json_response(&json!({ "models": Value::from_iter(models.opened().into_iter().filter_map(describe)) }))
}

pub async fn show(State(models): Shared, body: Body) -> Result<Response> {
    prepare(&models, body, limits::PLAIN_VALUES, |models, served, _| Ok(json_response(&facts(models, &served)))).await
}

fn facts(front: &Front, served: &Served) -> Value {
    let Summary { family, parameters, .. } = &served.offer().summary;
    let mut info = json!({ "general.architecture": family, "general.parameter_count": parameters });
    info[format!("{family}.context_length")] = served.context().into();
    let (abilities, defaults) = match served {
        Served::Generating(service) => {
            let chatter = service.chatter();
            let abilities = vec![
                ("completion", true),
                ("tools", chatter.without_template().is_none()),
                ("insert", chatter.infill().is_some()),
                ("vision", chatter.vision().is_present()),
                ("thinking", chatter.thinks()),
            ];
            let Sampling { temperature, top_k, top_p, min_p, .. } = service.sampling;
            let repeat = service.penalties.repetition;
            let sampling = format!("temperature {temperature}\ntop_k {top_k}\ntop_p {top_p}\nmin_p {min_p}");
            let modelfile = &chatter.modelfile;
            let stops = String::from_iter(modelfile.stops_or(&[]).iter().map(|stop| format!("\nstop {stop:?}")));
            let messages =
                Value::from_iter(modelfile.messages.iter().map(|said| message(said.role.name(), &said.text)));
            let parameters = format!("{sampling}\nrepeat_penalty {repeat}{stops}");
            (abilities, json!({ "parameters": parameters, "system": modelfile.system, "messages": messages }))
        }
        Served::Encoding(encoding) => {
            let embeds = matches!(encoding.checkpoint.task, Task::Embed { .. });
            if embeds {
                info[format!("{family}.embedding_length")] = encoding.checkpoint.dimensions().into();
            }
            (vec![("embedding", embeds), ("reranking", !embeds)], json!({ "parameters": "" }))
        }
    };
    let capabilities = Vec::from_iter(abilities.into_iter().filter_map(|(name, has)| has.then_some(name)));
    let facts = json!({ "modelfile": "", "template": "", "model_info": info, "capabilities": capabilities });
    merged(describe(front, served.offer()), merged(facts, defaults))
}
