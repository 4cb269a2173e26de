//! The chat page. Its files hold nothing of the model or the key, so they are served to anyone.

use axum::Router;
use axum::http::header::{CACHE_CONTROL, CONTENT_SECURITY_POLICY, CONTENT_TYPE, X_CONTENT_TYPE_OPTIONS};
use axum::routing::get;

/// With Trusted Types required and no policy allowed, the browser refuses to turn any string into HTML.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:; \
                      font-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; \
                      require-trusted-types-for 'script'; trusted-types 'none'";

macro_rules! page_file {
    ($name:literal, $kind:literal) => {
        (concat!("/page/", $name), concat!("text/", $kind, "; charset=utf-8"), include_str!($name))
    };
}

/// Each file's path, type and text. `tools/page-libraries` makes those in `vendor/`.
const FILES: &[(&str, &str, &str)] = &[
    ("/", "text/html; charset=utf-8", include_str!("index.html")),
    page_file!("style.css", "css"),
    page_file!("api.js", "javascript"),
    page_file!("attach.js", "javascript"),
    page_file!("chats.js", "javascript"),
    page_file!("connection.js", "javascript"),
    page_file!("dom.js", "javascript"),
    page_file!("log.js", "javascript"),
    page_file!("main.js", "javascript"),
    page_file!("markdown.js", "javascript"),
    page_file!("message.js", "javascript"),
    page_file!("pictures.js", "javascript"),
    page_file!("replies.js", "javascript"),
    page_file!("settings.js", "javascript"),
    page_file!("sidebar.js", "javascript"),
    page_file!("store.js", "javascript"),
    page_file!("syntax.js", "javascript"),
    page_file!("vendor/libraries.js", "javascript"),
    page_file!("vendor/libraries.css", "css"),
    page_file!("vendor/LICENSES.txt", "plain"),
];

pub fn routes() -> Router {
    FILES.iter().fold(Router::new(), |router, &(path, kind, body)| {
        let headers = [
            (CONTENT_TYPE, kind),
            (CONTENT_SECURITY_POLICY, POLICY),
            (X_CONTENT_TYPE_OPTIONS, "nosniff"),
            (CACHE_CONTROL, "no-cache"),
        ];
        router.route(path, get(async move || (headers, body)))
    })
}
