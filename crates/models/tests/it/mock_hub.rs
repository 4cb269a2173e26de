//! A hub on a loopback port, with one model and the real one's redirects. Its storage is on a second port.

use std::collections::{BTreeMap, VecDeque};
use std::fs;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread;
use std::time::Duration;

use ring::digest::{SHA1_FOR_LEGACY_USE_ONLY, SHA256, digest};
use serde_json::json;
use soliton_models::hub::Hub;
use tempfile::TempDir;

pub const ID: &str = "org/tiny";
pub const TOKEN: &str = "hf_secret";

#[derive(Clone, Copy, PartialEq)]
pub enum Fault {
    /// Every connection is closed unanswered.
    Down,
    /// Every request gets a web page, as behind a captive portal.
    Portal,
    Gated,
    /// A weight file's bytes from this one on never come.
    CutAt(usize),
    /// As `CutAt`, but the connection stays open.
    StallAt(usize),
    /// A connection gives this many bytes of a weight file.
    CutEvery(usize),
    IgnoreRange,
    FlipByte,
    /// As `FlipByte`, in every file but the weights.
    FlipSmall,
    /// The model has another name now, and everything about it needs the token.
    PrivateAndRenamed,
    /// Any token but [`TOKEN`] is refused, whatever it asks for.
    ChecksTokens,
}

#[derive(Debug)]
pub struct Request {
    pub method: String,
    pub path: String,
    pub offset: usize,
    /// Just past a range that has an end.
    pub end: Option<usize>,
    pub has_token: bool,
    pub authorised: bool,
    pub to_storage: bool,
}

#[derive(Default)]
pub struct State {
    pub files: BTreeMap<String, Vec<u8>>,
    pub revision: usize,
    /// The name that `revision` has besides its commit, as in a URL. By default it is `main`.
    pub branch: Option<&'static str>,
    pub fault: Option<Fault>,
    /// What the next requests get, with each `None` answered as usual. An empty text is a lost connection.
    pub script: VecDeque<Option<&'static str>>,
    pub requests: Vec<Request>,
}

pub struct Mock {
    pub hub: Hub,
    state: Arc<Mutex<State>>,
    _cache: TempDir,
}

impl Mock {
    /// Serves the fixture `model` as [`ID`], to a client with an empty cache.
    pub fn start(model: &str) -> Self {
        let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/fixtures/models").join(model);
        let entries = fs::read_dir(folder).unwrap().map(Result::unwrap);
        let files = entries.map(|entry| (entry.file_name().into_string().unwrap(), fs::read(entry.path()).unwrap()));
        let state = Arc::new(Mutex::new(State { files: files.collect(), ..State::default() }));
        let listeners = [(); 2].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
        let [endpoint, storage] = listeners.each_ref().map(|it| format!("http://{}", it.local_addr().unwrap()));
        for (listener, to_storage) in listeners.into_iter().zip([false, true]) {
            let (state, storage) = (state.clone(), storage.clone());
            thread::spawn(move || listener.incoming().for_each(|it| serve(it.unwrap(), &state, &storage, to_storage)));
        }
        let cache = TempDir::new().unwrap();
        let timeout = Duration::from_secs(60);
        let retry_pause = Some(Duration::from_millis(1));
        let hub = Hub { cache: cache.path().join("hub"), endpoint, token: None, offline: false, timeout, retry_pause };
        Self { hub, state, _cache: cache }
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    /// The files whose bytes were asked for since the last call, each with its first byte.
    pub fn downloads(&self) -> Vec<(String, usize)> {
        let requests = std::mem::take(&mut self.state().requests).into_iter();
        let downloads = requests.filter(|request| request.method == "GET" && request.path.starts_with("/bytes/"));
        downloads.map(|request| (request.path["/bytes/".len()..].into(), request.offset)).collect()
    }
}

fn serve(mut stream: TcpStream, state: &Mutex<State>, storage: &str, to_storage: bool) {
    let lines: Vec<String> =
        BufReader::new(&stream).lines().map_while(Result::ok).take_while(|l| !l.is_empty()).collect();
    let header = |start: &str| lines.iter().find_map(|line| line.strip_prefix(start));
    let words: Vec<&str> = lines[0].split(' ').collect();
    let (first, last) = header("range: bytes=").unwrap_or("0-").split_once('-').unwrap();
    let request = Request {
        method: words[0].into(),
        path: words[1].into(),
        offset: first.parse().unwrap(),
        end: last.parse().ok().map(|last: usize| last + 1),
        to_storage,
        has_token: header("authorization: ").is_some(),
        authorised: header("authorization: Bearer ") == Some(TOKEN),
    };
    let mut state = state.lock().unwrap();
    let bytes = match state.script.pop_front().flatten() {
        Some("") => Vec::new(),
        Some(head) => format!("HTTP/1.1 {head}\r\nconnection: close\r\ncontent-length: 0\r\n\r\n").into(),
        None => state.answer(&request, storage),
    };
    let stalls = matches!(state.fault, Some(Fault::StallAt(_)));
    state.requests.push(request);
    drop(state);
    // A client may hang up first.
    if stream.write_all(&bytes).is_ok() && stalls {
        thread::spawn(move || stream.read(&mut [0]));
    }
}

impl State {
    fn answer(&self, request: &Request, storage: &str) -> Vec<u8> {
        let reply = |status: u16, headers: &str, body: &[u8]| {
            let head =
                format!("HTTP/1.1 {status} -\r\nconnection: close\r\n{headers}content-length: {}\r\n\r\n", body.len());
            [head.as_bytes(), if request.method == "HEAD" { &[] } else { body }].concat()
        };
        match self.fault {
            Some(Fault::Down) => return Vec::new(),
            Some(Fault::Portal) => return reply(200, "", b"<html>Sign in</html>"),
            Some(Fault::ChecksTokens) if request.has_token && !request.authorised => return reply(401, "", b""),
            Some(Fault::PrivateAndRenamed) if !request.to_storage && !request.authorised => return reply(401, "", b""),
            Some(Fault::PrivateAndRenamed) if request.path.contains("org/old") => {
                return reply(307, &format!("location: {}\r\n", request.path.replace("org/old", ID)), b"");
            }
            _ => {}
        }
        let commit = format!("{:040x}", self.revision);
        if let Some(asked) = request.path.strip_prefix(&format!("/api/models/{ID}/revision/")) {
            if asked != commit && asked != self.branch.unwrap_or("main") {
                return reply(404, "x-error-code: RevisionNotFound\r\n", b"");
            }
            let siblings: Vec<_> = self.files.keys().map(|name| json!({"rfilename": name})).collect();
            return reply(200, "", json!({"sha": commit, "siblings": siblings}).to_string().as_bytes());
        }

        let in_revision = request.path.strip_prefix(&format!("/{ID}/resolve/{commit}/"));
        let name = in_revision.or(request.path.strip_prefix("/bytes/")).unwrap_or_default();
        let Some(bytes) = self.files.get(name) else { return reply(401, "", b"") };
        let large = name.ends_with(".safetensors") || name.ends_with(".gguf");
        let git_object = [format!("blob {}\0", bytes.len()).as_bytes(), bytes].concat();
        let hash = if large { digest(&SHA256, bytes) } else { digest(&SHA1_FOR_LEGACY_USE_ONLY, &git_object) };
        let hash: String = hash.as_ref().iter().map(|byte| format!("{byte:02x}")).collect();
        if in_revision.is_some() {
            return if self.fault == Some(Fault::Gated) && !request.authorised {
                reply(401, "x-error-code: GatedRepo\r\n", b"")
            } else if large {
                let linked = format!("x-linked-etag: \"{hash}\"\r\nx-linked-size: {}\r\n", bytes.len());
                reply(302, &format!("{linked}location: {storage}/bytes/{name}\r\n"), b"")
            } else {
                reply(307, &format!("location: /bytes/{name}\r\n"), b"")
            };
        }

        let fault = self.fault.filter(|&fault| large != (fault == Fault::FlipSmall));
        let (start, end) = if fault == Some(Fault::IgnoreRange) { (0, None) } else { (request.offset, request.end) };
        let bytes = &bytes[..end.unwrap_or(bytes.len())];
        let mut whole = reply(
            if start > 0 || end.is_some() { 206 } else { 200 },
            &format!("etag: W/\"{}\"\r\n", &hash[..40]),
            &bytes[start..],
        );
        match fault {
            Some(Fault::CutAt(end) | Fault::StallAt(end)) => {
                whole.truncate(whole.len() - bytes.len().saturating_sub(end))
            }
            Some(Fault::CutEvery(count)) => whole.truncate(whole.len() - bytes.len().saturating_sub(start + count)),
            Some(Fault::FlipByte | Fault::FlipSmall) if request.method == "GET" => *whole.last_mut().unwrap() ^= 1,
            _ => {}
        }
        whole
    }
}
