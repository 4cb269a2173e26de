//! A server on a free port, and a client that can misbehave.

use std::fs;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use serde_json::{Value, json};
use soliton_cpu::Cpu;
use soliton_engine::{Engine, Settings};
use soliton_models::Checkpoint;
use soliton_server::{Config, Ending, Loader, Server};
use tokio::sync::oneshot;

pub const CHAT: &str = "/v1/chat/completions";
pub const COMPLETIONS: &str = "/v1/completions";
pub const RESPONSES: &str = "/v1/responses";
pub const MESSAGES: &str = "/v1/messages";
pub const APIS: [&str; 4] = [CHAT, COMPLETIONS, RESPONSES, MESSAGES];

/// It bounds a hang, and measures nothing.
const PATIENCE: Duration = Duration::from_secs(300);

pub fn fixture(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/fixtures").join(path)
}

/// What transformers gave for the `qwen3` fixture.
pub fn expected() -> Value {
    serde_json::from_slice(&fs::read(fixture("models/qwen3/expected.json")).unwrap()).unwrap()
}

/// A request for a greedy reply of `tokens` tokens, with the fields of `more`.
pub fn hello(tokens: usize, more: Value) -> Value {
    let mut body = json!({
        "model": "any", "messages": [{ "role": "user", "content": "Hello" }], "prompt": "Hello", "input": "Hello",
        "max_tokens": tokens, "max_output_tokens": tokens, "temperature": 0, "ignore_eos": true,
    });
    body.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    body
}

/// `hello` for `path`. To the Responses API, `prompt` means a stored one.
pub fn ask(path: &str, tokens: usize, more: Value) -> Value {
    let mut body = hello(tokens, more);
    if path == RESPONSES {
        body["prompt"] = Value::Null;
    }
    body
}

pub fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().unwrap_or_else(|| panic!("not a list: {list}")).iter()
}

/// The strings at `pointer` in those of `values` that have one.
pub fn joined<'a>(values: impl IntoIterator<Item = &'a Value>, pointer: &str) -> String {
    values.into_iter().filter_map(|value| value.pointer(pointer)?.as_str()).collect()
}

pub fn eventually(condition: impl Fn() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < PATIENCE, "it never happened");
        thread::sleep(Duration::from_millis(5));
    }
}

#[derive(Clone, Copy)]
pub struct Setup {
    pub model: &'static str,
    pub context: usize,
    pub max_batch: usize,
    /// In place of the fixture's.
    pub template: Option<&'static str>,
}

pub const PLAIN: Setup = Setup { model: "qwen3", context: 4096, max_batch: 8, template: None };

impl Loader for Setup {
    fn open(&self, path: &Path) -> Result<Checkpoint, String> {
        let mut checkpoint = Checkpoint::open(path, &mut |_| ()).map_err(|error| error.to_string())?;
        if let Some(name) = self.template {
            checkpoint.load_chat_template(&fixture(&format!("templates/{name}.jinja"))).unwrap();
        }
        Ok(checkpoint)
    }

    fn start(&self, checkpoint: &Checkpoint) -> Result<Engine, String> {
        let cpu = Cpu::new(soliton_cpu::Options { workers: Some(1), ..Default::default() }).unwrap();
        let settings = Settings { max_batch: self.max_batch, ..Settings::new(self.context, 64) };
        let engine = Engine::start(cpu, Arc::new(checkpoint.graph.clone()), &*checkpoint.weights, &settings).unwrap();
        let options = || soliton_cpu::Options { workers: Some(1), ..Default::default() };
        engine.towers().offer(vec![Box::new(move || Ok(Box::new(Cpu::new(options())?)))]);
        Ok(engine)
    }
}

pub fn config() -> Config {
    Config { name: "tiny".into(), fingerprint: "first".into(), max_sequences: 64, ..Config::default() }
}

pub struct Rig<E = Engine> {
    pub address: SocketAddr,
    /// The server's first engine, unless it has an encoder.
    pub engine: E,
    /// Dropping it is the signal to drain.
    pub stop: Option<oneshot::Sender<()>>,
    pub thread: JoinHandle<Ending>,
}

impl Rig {
    pub fn plain() -> Self {
        Self::new(PLAIN, config())
    }

    pub fn new(setup: Setup, config: Config) -> Self {
        let checkpoint = setup.open(&fixture("models").join(setup.model)).unwrap();
        let engine = setup.start(&checkpoint).unwrap();
        let server = Server::new(checkpoint, engine.clone(), setup, config).unwrap();
        Self::serving(server, engine)
    }
}

impl<E> Rig<E> {
    pub fn serving(server: Server, engine: E) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let (address, (stop, stopped)) = (listener.local_addr().unwrap(), oneshot::channel());
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        let thread = thread::spawn(move || runtime.block_on(server.run(listener, stopped)).unwrap());
        Self { address, engine, stop: Some(stop), thread }
    }

    /// `line` is the method and the path. Each of `headers` ends in CRLF. In HTTP/1.0 a body is never chunked.
    pub fn send(&self, line: &str, headers: &str, body: &str) -> Pending {
        let mut stream = TcpStream::connect(self.address).unwrap();
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        let request = format!("{line} HTTP/1.0\r\nContent-Length: {}\r\n{headers}\r\n{body}", body.len());
        stream.write_all(request.as_bytes()).unwrap();
        Pending(BufReader::new(stream))
    }

    pub fn begin(&self, path: &str, body: &Value) -> Pending {
        self.send(&format!("POST {path}"), "", &body.to_string())
    }

    pub fn get(&self, path: &str) -> Answer {
        self.send(&format!("GET {path}"), "", "").answer()
    }

    pub fn post(&self, path: &str, body: &Value) -> Value {
        self.begin(path, body).answer().json(200)
    }

    pub fn stream(&self, path: &str, body: &Value) -> Vec<Value> {
        let mut body = body.clone();
        body["stream"] = true.into();
        self.begin(path, &body).answer().events()
    }

    pub fn metric(&self, name: &str) -> f64 {
        let (text, prefix) = (self.get("/metrics").body, format!("soliton_{name} "));
        text.lines().find_map(|line| line.strip_prefix(&prefix)?.parse().ok()).unwrap_or_else(|| panic!("no {name}"))
    }

    pub fn await_metric(&self, name: &str, value: usize) {
        eventually(|| self.metric(name) == value as f64);
    }
}

/// A request that was sent. Dropping it hangs up.
pub struct Pending(BufReader<TcpStream>);

impl Pending {
    /// Reads until a line has `text`.
    pub fn until(&mut self, text: &str) {
        assert!((&mut self.0).lines().any(|line| line.unwrap().contains(text)), "no line had {text}");
    }

    pub fn rest(mut self) -> String {
        let mut text = String::new();
        self.0.read_to_string(&mut text).unwrap();
        text
    }

    pub fn answer(self) -> Answer {
        let text = self.rest();
        let (head, body) = text.split_once("\r\n\r\n").unwrap();
        Answer { status: head[9..12].parse().unwrap(), head: head.to_lowercase(), body: body.into() }
    }
}

pub struct Answer {
    pub status: u16,
    /// In lower case.
    pub head: String,
    pub body: String,
}

impl Answer {
    #[track_caller]
    pub fn json(&self, status: u16) -> Value {
        assert_eq!(self.status, status, "{}", self.body);
        serde_json::from_str(&self.body).unwrap()
    }

    #[track_caller]
    pub fn events(&self) -> Vec<Value> {
        assert!(self.status == 200 && self.head.contains("text/event-stream"), "{}", self.body);
        let data = self.body.lines().filter_map(|line| line.strip_prefix("data: ")).filter(|&data| data != "[DONE]");
        data.map(|data| serde_json::from_str(data).unwrap()).collect()
    }

    /// Checks that this is an error in the format of the API at `path`, and returns its message.
    #[track_caller]
    pub fn refusal(&self, path: &str, status: u16) -> String {
        let body = self.json(status);
        assert_eq!(body["type"] == "error", path.starts_with(MESSAGES), "{body}");
        assert!(body["error"]["type"].is_string(), "{body}");
        body["error"]["message"].as_str().unwrap().into()
    }
}
