//! Carries a conversation's images through the fitting of its messages, which knows only text.

use std::hash::{BuildHasher, RandomState};
use std::mem;

use serde_json::{Value, json};

use super::conversation::Message;
use super::escaping::MARK;
use crate::vision::{Image, Marks};

/// Images that were taken out of their messages. Each left its number there, between two fences.
pub struct Fenced {
    /// No text can guess it.
    fence: String,
    images: Vec<Image>,
}

impl Fenced {
    pub fn take(messages: &mut [Message]) -> Self {
        let fence = format!("\u{FDD1}{}\u{FDD1}", RandomState::new().hash_one(()));
        let mut images = Vec::new();
        for message in messages.iter_mut().filter(|message| !message.images.is_empty()) {
            let (mut text, mut done) = (String::new(), 0);
            for (offset, image) in mem::take(&mut message.images) {
                text += &format!("{}{fence}{}{fence}", &message.text[done..offset], images.len());
                images.push(image);
                done = offset;
            }
            message.text = text + &message.text[done..];
        }
        Self { fence, images }
    }

    /// Rewrites an escaped message that has images, and returns them in order. Its content becomes a list if the
    /// template `takes_parts`, and otherwise spells them as the family's own template would.
    pub fn place(&self, message: &mut Value, marks: Marks, takes_parts: impl FnOnce(&Value) -> bool) -> Vec<Image> {
        let Some(content) = message["content"].as_str().filter(|text| text.contains(&self.fence)) else {
            return Vec::new();
        };
        let pieces: Vec<_> = content.split(&self.fence).collect();
        let numbers = pieces.iter().skip(1).step_by(2).filter_map(|number| number.parse::<usize>().ok());
        let images = numbers.map(|number| self.images[number].clone()).collect();
        let texts = pieces.into_iter().step_by(2);
        message["content"] = if takes_parts(&message["role"]) {
            let mut parts = Vec::new();
            for (index, text) in texts.enumerate() {
                parts.extend((index > 0).then(image_part));
                parts.extend((!text.is_empty()).then(|| text_part(&if index > 0 { apart(text) } else { text.into() })));
            }
            parts.into()
        } else {
            texts.collect::<Vec<_>>().join(marks.written).into()
        };
        images
    }
}

pub fn image_part() -> Value {
    json!({ "type": "image" })
}

pub fn text_part(text: &str) -> Value {
    json!({ "type": "text", "text": text })
}

/// A template may join the texts on either side of an image, and their ends must not then spell a special token.
fn apart(text: &str) -> String {
    let (space, rest) = text.split_at(text.len() - text.trim_start().len());
    if rest.is_empty() || rest.starts_with(MARK) { text.into() } else { format!("{space}{MARK}{rest}") }
}
