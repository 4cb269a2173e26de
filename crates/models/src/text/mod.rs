//! From a conversation to text to tokens, and from tokens back to a stream of text.

mod config;
mod conversation;
mod detokenizer;
mod dialect;
mod encoder;
mod escaping;
mod fitting;
mod framed;
mod images;
mod infill;
mod jinja;
mod pieces;
mod python;
mod stop;
mod syntax;
mod template;
mod think_tags;
mod tokenizer;

pub(crate) use config::TokenizerConfig;
pub use conversation::{Conversation, Message, Role, Tool, ToolCall};
pub use detokenizer::Detokenizer;
pub use dialect::Dialect;
pub use escaping::MARK;
pub(crate) use framed::FramedTokenizer;
pub use infill::{Gap, Infill};
pub use stop::StopFilter;
pub use syntax::{CallStyle, REPLY_TAGS, ThinkStyle};
pub use template::{Chat, ChatTemplate, message};
pub use think_tags::ThinkTags;
pub use tokenizer::{Placement, Tokenizer};
