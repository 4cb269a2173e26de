//! A conversation, before a template renders it.

use soliton_models::{Conversation, Message};

use crate::Image;

/// Messages, in order. See [`Sequence::set_chat`](crate::Sequence::set_chat).
#[derive(Clone, Debug)]
#[must_use]
pub struct Chat {
    pub(crate) texts: soliton_models::Chat,
    /// Each with the index of the message that it starts.
    images: Vec<(usize, Image)>,
}

impl Chat {
    /// A conversation with no messages.
    pub fn new() -> Self {
        Self { texts: soliton_models::Chat { add_generation_prompt: true, ..Default::default() }, images: Vec::new() }
    }

    /// Appends a system message.
    pub fn system(self, text: impl AsRef<str>) -> Self {
        self.message("system", text.as_ref())
    }

    /// Appends a user's message.
    pub fn user(self, text: impl AsRef<str>) -> Self {
        self.message("user", text.as_ref())
    }

    /// Appends a user's message that shows `images`, and then says `text`. The model must have a vision tower.
    pub fn user_with_images(mut self, images: &[Image], text: impl AsRef<str>) -> Self {
        self.images.extend(images.iter().map(|image| (self.texts.messages.len(), image.clone())));
        self.user(text)
    }

    /// Appends an earlier reply.
    pub fn assistant(self, text: impl AsRef<str>) -> Self {
        self.message("assistant", text.as_ref())
    }

    /// Turns a reasoning model's thinking on or off. By default the template decides.
    pub fn thinking(mut self, on: bool) -> Self {
        self.texts.thinking = Some(on);
        self
    }

    /// `None` if it has no images.
    pub(crate) fn with_images(&self) -> Option<Conversation> {
        self.images.first()?;
        let read = |message| Message::from_json(message).expect("it was made of a role and a text");
        let mut messages: Vec<_> = self.texts.messages.iter().map(read).collect();
        self.images.iter().for_each(|(index, image)| messages[*index].images.push((0, image.0.clone())));
        Some(Conversation { messages, thinking: self.texts.thinking, ..Conversation::default() })
    }

    fn message(mut self, role: &str, text: &str) -> Self {
        self.texts.messages.push(soliton_models::message(role, text));
        self
    }
}

impl Default for Chat {
    fn default() -> Self {
        Self::new()
    }
}
