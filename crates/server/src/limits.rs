//! Every fixed limit of the server. docs/server.md lists them.

use std::time::Duration;

pub const BODY_BYTES: usize = 16 << 20;
/// Of all the bodies that are arriving or waiting to be read, and of the fields that responses will repeat.
pub const HELD_BYTES: usize = 256 << 20;
/// Of arrays and objects in a body.
pub const NESTING: usize = 64;
/// In a body with a conversation. Each takes some 100 bytes, in each of the copies that rendering it needs.
/// A key counts as a value, and an array or an object as four, which is about what they cost.
pub const CHAT_VALUES: usize = 3 << 17;
/// In a body that may list token ids, which is parsed and never copied.
pub const PLAIN_VALUES: usize = 1 << 20;
/// Of a schema, a regex, a grammar, or all the texts of a choice.
pub const CONSTRAINT_BYTES: usize = 256 << 10;
/// Of a tool's name, or an adapter's.
pub const NAME_BYTES: usize = 256;
/// `n`, times the number of prompts.
pub const CHOICES: usize = 64;
/// In one request to an encoder: texts, lists of ids or documents, and the tokens of all of them.
pub const INPUTS: usize = 2048;
pub const INPUT_TOKENS: usize = 1 << 20;
pub const STOPS: usize = 64;
pub const STOP_BYTES: usize = 1024;
pub const BIASES: usize = 1024;
/// In one JSON object, alternatives included. Each takes up to a kilobyte while that is built.
pub const LOGPROBS: usize = 1 << 20;
/// In a conversation. A template can take time in the square of their number.
pub const MESSAGES_AND_CALLS: usize = 1 << 15;
/// A longer prompt is first tokenised a piece at a time, until it is plainly too long.
pub const PROMPT_BYTES: usize = 1 << 20;
/// Bodies that are parsed, rendered and tokenised at once.
pub const PREPARING: usize = 4;
pub const ADAPTERS: usize = 1024;
/// Names that are remembered for the models that are open. Any other is looked up each time.
pub const NAMES: usize = 1024;
/// Distinct things that are logged as ignored.
pub const IGNORED: usize = 256;

/// For a request's headers, so also for an idle connection. It outlasts the pools of common clients and routers.
pub const HEADER_TIME: Duration = Duration::from_secs(120);
pub const BODY_TIME: Duration = Duration::from_secs(60);
/// For reading and dropping the body of a request that was refused.
pub const DISCARD_TIME: Duration = Duration::from_secs(5);
/// For a client to take any of the bytes that wait for it.
pub const STALL_TIME: Duration = Duration::from_secs(60);
/// For which a model of the cache stays open after it was last asked for, unless it is loaded.
pub const OPEN_TIME: Duration = Duration::from_secs(60);
/// The longest silence in a stream.
pub const KEEP_ALIVE: Duration = Duration::from_secs(5);
/// For errors to reach their clients after the device is lost, and for bodies to arrive once the server is stopping.
pub const FAREWELL_TIME: Duration = Duration::from_secs(2);
