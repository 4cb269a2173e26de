//! The adapters among the server's models.

use std::sync::Arc;

use axum::http::StatusCode;

use super::{Models, lock, untagged};
use crate::adapter::AdapterSource;
use crate::error::{ApiError, Result};
use crate::fields::brief;
use crate::limits;
use crate::service::Service;

impl Models {
    /// Opens the base, and loads nothing.
    pub async fn read_adapter(self: &Arc<Self>, source: AdapterSource) -> Result<Arc<Service>> {
        if !(1..=limits::NAME_BYTES).contains(&untagged(&source.name).len()) {
            return Err(ApiError::invalid(format_args!("its name must have from 1 to {} bytes", limits::NAME_BYTES)));
        }
        self.generating(self.open(source.base.clone()).await?)?.adapted(source).await
    }

    pub fn expect_adapters(&self) {
        lock(&self.adapters).get_or_insert_default();
    }

    /// It blocks.
    pub fn add_adapter(&self, service: Arc<Service>, replaces: bool) -> Result<()> {
        let name = untagged(&service.offer.name).to_owned();
        if self.find(&name, false).is_ok() {
            return Err(ApiError::invalid(format_args!("{name} is a model's name; choose another")));
        }
        let mut adapters = lock(&self.adapters);
        let adapters = adapters.get_or_insert_default();
        if adapters.contains_key(&name) && !replaces {
            let remedy = r#"choose another, or to replace it while serving, set "load_inplace": true"#;
            return Err(ApiError::invalid(format_args!("{name} is another adapter's name; {remedy}")));
        } else if !adapters.contains_key(&name) && adapters.len() == limits::ADAPTERS {
            return Err(ApiError::invalid(format_args!("the limit is {} adapters; remove one", limits::ADAPTERS)));
        }
        tracing::info!("{name} is {}", self.fingerprint(&service.offer));
        adapters.insert(name, service);
        Ok(())
    }

    /// Its requests finish.
    pub fn remove_adapter(&self, name: &str) -> Result<()> {
        let removed = lock(&self.adapters).as_mut().and_then(|adapters| adapters.remove(untagged(name)));
        let message = || format!("no adapter is named {:?}; /v1/models lists them, each with a parent", brief(name));
        removed.map(drop).ok_or_else(|| ApiError::new(StatusCode::NOT_FOUND, "model_not_found", message()))
    }

    pub fn adapter_sources(&self) -> Option<Vec<AdapterSource>> {
        let source = |service: &Arc<Service>| AdapterSource {
            name: service.offer.name.clone(),
            base: service.host.tenant.name.clone(),
            folder: service.offer.path.clone(),
        };
        lock(&self.adapters).as_ref().map(|adapters| adapters.values().map(source).collect())
    }
}
