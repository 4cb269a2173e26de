//! A refusal or a failure, in each API's format.

use std::fmt::Display;

use axum::http::{HeaderMap, HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use serde::Serialize;
use serde_json::{Value, json};

pub type Result<T, E = ApiError> = std::result::Result<T, E>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Dialect {
    OpenAi,
    Anthropic,
    Ollama,
}

impl Dialect {
    pub fn of(path: &str, headers: &HeaderMap) -> Self {
        if path.starts_with("/api/") {
            return Self::Ollama;
        }
        let anthropic = path.starts_with("/v1/messages") || headers.contains_key("anthropic-version");
        if anthropic { Self::Anthropic } else { Self::OpenAi }
    }
}

#[derive(Clone, Debug)]
pub struct ApiError {
    pub status: StatusCode,
    pub code: &'static str,
    pub message: String,
    /// The field at fault.
    param: Option<String>,
}

impl ApiError {
    pub fn new(status: StatusCode, code: &'static str, message: impl Display) -> Self {
        Self { status, code, message: message.to_string(), param: None }
    }

    pub fn invalid(message: impl Display) -> Self {
        Self::new(StatusCode::BAD_REQUEST, "invalid_request", message)
    }

    pub fn field(path: &str, problem: impl Display) -> Self {
        Self { param: Some(path.into()), ..Self::invalid(format_args!("{path}: {problem}")) }
    }

    pub fn internal(message: impl Display) -> Self {
        Self::new(StatusCode::INTERNAL_SERVER_ERROR, "server_error", message)
    }

    pub fn unavailable(message: impl Display) -> Self {
        Self::new(StatusCode::SERVICE_UNAVAILABLE, "unavailable", message)
    }

    /// Agents look for "prompt is too long" or "maximum context length", and then compact their history.
    pub fn context(tokens: impl Display, context: usize, remedy: &str) -> Self {
        let message = format!(
            "prompt is too long: it has {tokens} tokens, and this model's maximum context length is {context} tokens, \
             reply included; {remedy}"
        );
        Self::new(StatusCode::BAD_REQUEST, "context_length_exceeded", message)
    }

    pub fn body(&self, dialect: Dialect) -> Value {
        let kind = match (self.status.as_u16(), dialect) {
            (401, _) => "authentication_error",
            (403, _) => "permission_error",
            (429, _) => "rate_limit_error",
            (404, Dialect::Anthropic) => "not_found_error",
            (413, Dialect::Anthropic) => "request_too_large",
            (500.., Dialect::Anthropic) => "api_error",
            (500.., Dialect::OpenAi) => "server_error",
            _ => "invalid_request_error",
        };
        let error = json!({ "type": kind, "code": self.code, "message": self.message, "param": self.param });
        match dialect {
            Dialect::OpenAi => json!({ "error": error }),
            Dialect::Anthropic => json!({ "type": "error", "error": error }),
            Dialect::Ollama => json!({ "error": self.message, "code": self.code }),
        }
    }

    pub fn response(&self, dialect: Dialect) -> Response {
        let mut response = (self.status, json_response(&self.body(dialect))).into_response();
        let (name, value) = match self.status.as_u16() {
            401 => (header::WWW_AUTHENTICATE, "Bearer"),
            429 | 503 => (header::RETRY_AFTER, "1"),
            _ => return response,
        };
        response.headers_mut().insert(name, HeaderValue::from_static(value));
        response
    }
}

/// A handler does not know the dialect, so the error travels as an extension and [`crate::routes`] writes it.
impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        let mut response = self.status.into_response();
        response.extensions_mut().insert(self);
        response
    }
}

impl From<soliton_engine::Error> for ApiError {
    fn from(error: soliton_engine::Error) -> Self {
        use soliton_engine::Error;
        match error {
            Error::Input(_) => Self::invalid(error),
            Error::Context { tokens, context } => Self::context(tokens, context, "shorten it"),
            Error::Model(_) => Self::internal(error),
            _ => Self::unavailable(error),
        }
    }
}

pub fn json_response(body: &impl Serialize) -> Response {
    let text = serde_json::to_vec(body).expect("a vector takes any JSON");
    ([(header::CONTENT_TYPE, "application/json")], text).into_response()
}
