//! One growing list of tokens, with its cache.

use std::fmt;

use soliton_engine::Request;
use soliton_models::{ChatTemplate, Conversation, Dialect, Placement, StopFilter, ThinkTags};

use crate::model::{to_internal, to_public};
use crate::{Adapter, Chat, Error, ErrorKind, GenerateOptions, Generation, Model, Result, TokenId};

/// Tokens, and the model's cache of them. It holds exactly what was appended and what was taken from
/// its generations. Appending computes nothing; [`generate`](Self::generate) and [`score`](Self::score)
/// compute what the cache lacks. A call that returns an error leaves it unchanged.
pub struct Sequence {
    inner: soliton_engine::Sequence,
    model: Model,
    adapter: Option<Adapter>,
}

impl Sequence {
    pub(crate) fn new(model: Model) -> Self {
        Self { inner: model.0.engine.sequence(), model, adapter: None }
    }

    /// The number of tokens.
    pub fn len(&self) -> usize {
        self.inner.tokens().len()
    }

    /// Whether there are no tokens.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// A copy of the tokens.
    pub fn tokens(&self) -> Vec<TokenId> {
        to_public(self.inner.tokens())
    }

    /// Appends text, with no chat template. Only the text that starts a sequence gets a BOS token.
    pub fn append_text(&mut self, text: &str) -> Result<()> {
        let placement = if self.is_empty() { Placement::Start } else { Placement::Continuation };
        let tokens = self.model.0.tokenizer.encode(text, placement).map_err(Error::input)?;
        self.inner.append(&tokens).map_err(Error::engine)
    }

    /// Appends ids as they are.
    pub fn append_tokens(&mut self, tokens: &[TokenId]) -> Result<()> {
        self.inner.append(&to_internal(tokens)).map_err(Error::engine)
    }

    /// Makes the sequence hold `chat`, as the model's template renders it, ready for the assistant's reply.
    ///
    /// Templates may rewrite earlier turns, so this takes the whole conversation. What is unchanged stays
    /// cached, and the reply has the same bits as on a fresh sequence.
    ///
    /// It blocks while the vision tower encodes any image that it has not seen lately.
    pub fn set_chat(&mut self, chat: &Chat) -> Result<()> {
        let template = self.model.0.checkpoint.chat_template().map_err(Error::checkpoint)?;
        let mut chat = chat.clone();
        if ThinkTags::new(&self.model.0.tokenizer).is_some() {
            for reply in chat.texts.messages.iter_mut().filter(|message| message["role"] == "assistant") {
                reply["content"] = ThinkTags::answer(reply["content"].as_str().unwrap_or_default()).into();
            }
        }
        let modelfile = &self.model.0.checkpoint.modelfile;
        if let Some(mut conversation) = chat.with_images() {
            modelfile.begin(&mut conversation.messages);
            return self.set_with_images(&template.clone(), conversation);
        }
        modelfile.begin_json(&mut chat.texts.messages);
        let text = template.render(&chat.texts).map_err(Error::input)?;
        let tokens = self.model.0.tokenizer.encode(&text, Placement::Rendered).map_err(Error::input)?;
        self.inner.replace_from(0, &tokens).map_err(Error::engine)
    }

    /// Gives all of its tokens this adapter, or none. After a change they are computed again.
    pub fn set_adapter(&mut self, adapter: Option<&Adapter>) -> Result<()> {
        self.inner.set_adapter(adapter.map(|adapter| adapter.inner.clone())).map_err(Error::engine)?;
        self.adapter = adapter.cloned();
        Ok(())
    }

    /// Text is escaped here, so that none can pass for an image's placeholder.
    fn set_with_images(&mut self, template: &ChatTemplate, conversation: Conversation) -> Result<()> {
        let (loaded, context) = (&self.model.0, self.model.context());
        let processor = loaded.checkpoint.vision.open().map_err(Error::input)?;
        conversation.check_images().map_err(Error::input)?;
        let dialect = Dialect::new(template, &loaded.tokenizer);
        let (chat, images) = dialect.chat_with_images(conversation, processor.marks()).map_err(Error::input)?;
        let text = template.render(&soliton_models::Chat { add_generation_prompt: true, ..chat });
        let tokens = text.and_then(|text| dialect.tokens(&text)).map_err(Error::input)?;
        let (tokens, shown) = processor.expand(&loaded.tokenizer, &tokens, &images).map_err(Error::input)?;
        if tokens.len() > context {
            let error = soliton_engine::Error::Context { tokens: tokens.len(), context };
            return Err(Error::new(ErrorKind::ContextExceeded, format!("{error}, or lower --image-tokens")));
        }
        let pictures = loaded.engine.towers().pictures(&shown, &|| true).map_err(Error::engine)?;
        self.inner.replace_with_pictures(0, &tokens, &pictures).map_err(Error::engine)
    }

    /// Keeps the first `len` tokens. Generating again with the same options and seed gives the same bits.
    pub fn rewind(&mut self, len: usize) -> Result<()> {
        self.inner.rewind(len).map_err(Error::engine)
    }

    /// Starts to generate, and returns at once. The sequence must not be empty.
    pub fn generate(&mut self, options: &GenerateOptions) -> Result<Generation<'_>> {
        if options.stops.iter().any(String::is_empty) {
            return Err(Error::input("a stop string is empty; give it some text or leave it out"));
        }
        let loaded = &self.model.0;
        let options = options.or(&loaded.checkpoint.modelfile);
        let end_tokens = self.adapter.as_ref().map_or(&loaded.checkpoint.end_tokens, |adapter| &adapter.end_tokens);
        let stops = if options.ignore_eos { Vec::new() } else { end_tokens.clone() };
        let request = Request { stops, ..options.request(loaded.checkpoint.sampling, loaded.checkpoint.penalties) };
        let detokenizer = loaded.tokenizer.detokenizer(self.inner.tokens());
        let tokens = self.inner.generate(request).map_err(Error::engine)?;
        Ok(Generation::new(tokens, &loaded.tokenizer, detokenizer, StopFilter::new(&options.stops)))
    }

    /// The natural log of each token's probability, given the sequence and the tokens before it. The
    /// sequence must not be empty, and does not change. This blocks.
    ///
    /// [`Model::encode_continuation`] gives a text's tokens; [`Model::encode`] may put a BOS token first.
    pub fn score(&mut self, tokens: &[TokenId]) -> Result<Vec<f32>> {
        self.inner.score(&to_internal(tokens)).map_err(Error::engine)
    }
}

impl fmt::Debug for Sequence {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Sequence").field("len", &self.len()).finish_non_exhaustive()
    }
}
