//! The hub's HTTP interface.

use std::fmt::Display;
use std::io::Read;

use serde::Deserialize;
use ureq::http::{HeaderMap, Method, StatusCode};

use super::Hub;
use super::id::{ModelId, is_commit, is_name};
use super::transport::{Answer, Token, Transport, header, is_gated};
use crate::{Error, Result};

pub struct Client<'a> {
    pub transport: Transport<'a>,
    endpoint: &'a str,
    id: &'a ModelId,
}

/// The revision that was asked for, as it is now.
#[derive(Deserialize)]
pub struct Listing {
    #[serde(rename = "sha")]
    pub commit: String,
    siblings: Vec<Sibling>,
}

#[derive(Deserialize)]
struct Sibling {
    rfilename: String,
}

impl Listing {
    pub fn files(&self) -> impl Iterator<Item = &str> {
        self.siblings.iter().map(|sibling| sibling.rfilename.as_str())
    }

    pub fn has(&self, file: &str) -> bool {
        self.files().any(|name| name == file)
    }
}

/// One file of one revision.
pub struct Remote {
    url: String,
    /// The SHA-256 of a large file, and the Git hash of a small one.
    pub etag: String,
    pub size: Option<u64>,
}

impl<'a> Client<'a> {
    pub fn new(hub: &'a Hub, id: &'a ModelId) -> Self {
        Self { transport: Transport::new(hub), endpoint: hub.endpoint.trim_end_matches('/'), id }
    }

    pub fn listing(&self) -> Result<Listing> {
        let revision = self.id.revision().unwrap_or("main");
        let escaped = revision.bytes().map(percent_encode).collect::<String>().replace('/', "%2F");
        let url = format!("{}/api/models/{}/revision/{escaped}", self.endpoint, self.id);
        let mut failures = 0;
        let text = loop {
            let mut answer = self.send(&Method::GET, url.clone(), None, |_| false)?;
            failures += 1;
            match answer.response.body_mut().read_to_vec() {
                Ok(text) => break text,
                Err(error) if self.transport.pause(failures, &format!("the list of files was cut off ({error})")) => {}
                Err(error) => return Err(self.unreachable(error)),
            }
        };
        let listing: Listing = serde_json::from_slice(&text).map_err(|_| self.garbled("list of files"))?;
        let is_asked_for = !is_commit(revision) || listing.commit == revision;
        if is_name(&listing.commit) && is_asked_for { Ok(listing) } else { Err(self.garbled("commit")) }
    }

    pub fn describe(&self, commit: &str, file: &str) -> Result<Remote> {
        let file: String = file.bytes().map(percent_encode).collect();
        let url = format!("{}/{}/resolve/{commit}/{file}", self.endpoint, self.id);
        // A large file is described by the hub's redirect to its storage. That link expires, so the hub's own is kept.
        let describes = |headers: &HeaderMap| {
            let stays = header(headers, "location").is_some_and(|to| to.starts_with('/') && !to.starts_with("//"));
            headers.contains_key("x-linked-etag") && (headers.contains_key("x-linked-size") || !stays)
        };
        let Answer { url, response } = self.send(&Method::HEAD, url, None, describes)?;
        let either = |linked, own| {
            let own = header(response.headers(), own).filter(|_| !response.status().is_redirection());
            header(response.headers(), linked).or(own)
        };
        let etag = either("x-linked-etag", "etag").map(|etag| etag.trim_start_matches("W/").trim_matches('"'));
        let etag = etag.filter(|etag| is_name(etag)).ok_or_else(|| self.garbled("etag"))?.into();
        let size = either("x-linked-size", "content-length").and_then(|size| size.parse().ok());
        Ok(Remote { url, etag, size })
    }

    /// Asks for the bytes from `offset` on, and before any `end`. Returns where those that come start: there, or
    /// at 0. They may go on past `end`.
    pub fn read(&self, remote: &Remote, offset: u64, end: Option<u64>) -> Result<(u64, impl Read + use<>)> {
        let last = end.map_or(String::new(), |end| (end - 1).to_string());
        let range = (offset > 0 || end.is_some()).then(|| format!("bytes={offset}-{last}"));
        let response = self.send(&Method::GET, remote.url.clone(), range.as_deref(), |_| false)?.response;
        let start = if response.status() == StatusCode::PARTIAL_CONTENT { offset } else { 0 };
        Ok((start, response.into_body().into_reader()))
    }

    pub fn failed(&self, problem: impl Display) -> Error {
        Error::Hub(format!("cannot download {}: {problem}", self.id))
    }

    fn send(
        &self,
        method: &Method,
        url: String,
        range: Option<&str>,
        is_final: impl Fn(&HeaderMap) -> bool,
    ) -> Result<Answer> {
        let answer = self.transport.follow(method, url, range, is_final).map_err(|error| self.unreachable(error))?;
        let Self { endpoint, id, .. } = self;
        let login = match self.transport.token() {
            Token::Absent => "set HF_TOKEN",
            Token::Sent => "check that HF_TOKEN has access",
            Token::Refused => "set HF_TOKEN to a new token, since the hub refused this one",
        };
        let uri = answer.url.parse::<ureq::http::Uri>().unwrap_or_default();
        let host = uri.authority().map_or("", |authority| authority.as_str());
        match answer.response.status().as_u16() {
            ..=399 => Ok(answer),
            _ if is_gated(&answer.response) => {
                Err(Error::Hub(format!("{id} is gated; accept its terms at {endpoint}/{id}, and {login}")))
            }
            status @ (401 | 403 | 404) if !answer.url.starts_with(&format!("{endpoint}/")) => {
                Err(self.failed(format!(
                    "{endpoint} sent the request on to {host}, which answered HTTP {status}; \
                     check that no firewall or proxy blocks it, or set HF_ENDPOINT to it if it is a hub"
                )))
            }
            404 if header(answer.response.headers(), "x-error-code") == Some("RevisionNotFound") => {
                Err(Error::NotFound(format!(
                    "{id} has no revision {}; after an @, give one of the branches, tags or commits at {endpoint}/{id}",
                    id.revision().unwrap_or("main")
                )))
            }
            // A mirror may not say which of the two it lacks.
            404 if id.revision().is_some() => Err(Error::NotFound(format!(
                "{endpoint} does not show {id} at the revision {} (HTTP 404); check the spelling of both",
                id.revision().unwrap_or_default()
            ))),
            // The hub does not tell a private model from one that does not exist.
            status @ (401 | 403 | 404) => Err(Error::NotFound(format!(
                "{id} is not a folder here, nor a model that {endpoint} shows (HTTP {status}); \
                 check the spelling, or if it is private, {login}"
            ))),
            429 if matches!(self.transport.token(), Token::Absent | Token::Refused) => {
                Err(self.failed(format!("{host} answered HTTP 429; try again later, or {login}, for a higher limit")))
            }
            status @ (408 | 429 | 500..) => Err(self.failed(format!("{host} answered HTTP {status}; try again later"))),
            status => Err(self.failed(format!("{host} answered HTTP {status}; check HF_ENDPOINT and any proxy"))),
        }
    }

    fn unreachable(&self, error: ureq::Error) -> Error {
        let remedy = match &error {
            ureq::Error::Http(_) => "check that HF_ENDPOINT is a URL, and that the token is one line of plain text",
            error if error.to_string().contains("certificate") => {
                "add its issuer to the system's certificates, or name a file of them in SSL_CERT_FILE"
            }
            _ => "check the network and HF_ENDPOINT",
        };
        self.failed(format!("{} cannot be reached ({error}); {remedy}", self.endpoint))
    }

    fn garbled(&self, what: &str) -> Error {
        self.failed(format!("{} sent no valid {what}; check HF_ENDPOINT and any proxy", self.endpoint))
    }
}

fn percent_encode(byte: u8) -> String {
    if byte.is_ascii_alphanumeric() || b"-_./".contains(&byte) {
        char::from(byte).into()
    } else {
        format!("%{byte:02X}")
    }
}
