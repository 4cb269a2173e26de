//! A conversation, whichever protocol or file it came from.

use serde_json::{Map, Value, json};

use crate::vision::{Image, MAX_PIXELS};

/// In one conversation.
const MAX_IMAGES: usize = 100;
const MAX_TOTAL_PIXELS: u64 = 8 * MAX_PIXELS;

#[derive(Clone, Debug, Default)]
pub struct Conversation {
    pub messages: Vec<Message>,
    pub tools: Vec<Tool>,
    /// `None` leaves the choice to the template.
    pub thinking: Option<bool>,
    /// Further variables for the template.
    pub kwargs: Map<String, Value>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// OpenAI's `developer` too.
    System,
    User,
    Assistant,
    /// The result of a call.
    Tool,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Message {
    pub role: Role,
    pub text: String,
    /// In order, each with the bytes of `text` that come before it.
    pub images: Vec<(usize, Image)>,
    pub reasoning: String,
    pub calls: Vec<ToolCall>,
    /// The call that a [`Role::Tool`] message answers. It may be empty.
    pub call_id: String,
}

#[derive(Clone, Debug, PartialEq)]
pub struct ToolCall {
    pub id: String,
    pub name: String,
    /// An object, or a string that holds one.
    pub arguments: Value,
}

/// A function that the model may call.
#[derive(Clone, Debug, PartialEq)]
pub struct Tool {
    /// Has a string `name`. Kept whole and in order, since templates print it.
    function: Map<String, Value>,
}

impl Conversation {
    pub fn has_images(&self) -> bool {
        self.messages.iter().any(|message| !message.images.is_empty())
    }

    /// Refuses images past the limits or in the wrong place, and only then decodes them.
    pub fn check_images(&self) -> Result<(), String> {
        let images = || self.messages.iter().flat_map(|message| &message.images).map(|(_, image)| image);
        let (count, pixels) = (images().count(), images().map(|it| (it.size()[0] * it.size()[1]) as u64).sum::<u64>());
        if count > MAX_IMAGES || pixels > MAX_TOTAL_PIXELS {
            let limits = format!("the limits are {MAX_IMAGES} images and {MAX_TOTAL_PIXELS} pixels");
            return Err(format!("the conversation has {count} images of {pixels} pixels, and {limits}; send fewer"));
        }
        if self.messages.iter().any(|it| !it.images.is_empty() && matches!(it.role, Role::System | Role::Assistant)) {
            return Err("only the user's messages and tools' results can have images; move them there".into());
        }
        (1..).zip(images()).try_for_each(|(number, it)| it.check().map_err(|why| format!("image {number}: {why}")))
    }
}

impl Role {
    pub fn name(self) -> &'static str {
        match self {
            Self::System => "system",
            Self::User => "user",
            Self::Assistant => "assistant",
            Self::Tool => "tool",
        }
    }
}

impl Message {
    pub fn new(role: Role, text: impl Into<String>) -> Self {
        let (images, calls) = (Vec::new(), Vec::new());
        Self { role, text: text.into(), images, reasoning: String::new(), calls, call_id: String::new() }
    }

    /// Puts an image after the text so far.
    pub fn push_image(&mut self, image: Image) {
        self.images.push((self.text.len(), image));
    }

    /// Reads a message of text, as OpenAI's chat API and transformers write it.
    pub fn from_json(message: &Value) -> Result<Self, String> {
        Self::read(message, false)
    }

    /// As [`Self::from_json`], with `image_url` parts that hold their data.
    pub fn from_json_with_images(message: &Value) -> Result<Self, String> {
        Self::read(message, true)
    }

    fn read(message: &Value, takes_images: bool) -> Result<Self, String> {
        let role = match message["role"].as_str() {
            Some("system" | "developer") => Role::System,
            Some("user") => Role::User,
            Some("assistant") => Role::Assistant,
            Some("tool" | "function" | "ipython") => Role::Tool,
            _ => return Err(r#"a message needs a "role": system, developer, user, assistant or tool"#.into()),
        };
        let mut this = Self::new(role, "");
        match &message["content"] {
            Value::Null => {}
            Value::String(text) => this.text.clone_from(text),
            Value::Array(parts) => this.read_parts(parts, takes_images)?,
            result if role == Role::Tool => this.text = result.to_string(),
            _ => return Err(r#""content" must be a string or a list of text parts"#.into()),
        }
        if let Some(reasoning) = first_text(message, &["reasoning_content", "reasoning", "thinking"]) {
            this.reasoning = reasoning.into();
        }
        this.call_id = message["tool_call_id"].as_str().unwrap_or_default().into();
        this.calls = match (&message["tool_calls"], &message["function_call"]) {
            (Value::Array(calls), _) => calls.iter().map(ToolCall::from_json).collect::<Result<_, _>>()?,
            (Value::Null, Value::Null) => Vec::new(),
            (Value::Null, call) => vec![ToolCall::from_json(call)?],
            _ => return Err(r#""tool_calls" must be a list"#.into()),
        };
        if role != Role::Assistant && !this.calls.is_empty() {
            return Err(r#"only the assistant's messages can have "tool_calls""#.into());
        }
        Ok(this)
    }

    /// Parts are joined with nothing between them, as by the templates that take parts themselves.
    fn read_parts(&mut self, parts: &[Value], takes_images: bool) -> Result<(), String> {
        for part in parts {
            let (target, text) = match part["type"].as_str().unwrap_or("text") {
                "text" | "input_text" | "output_text" | "refusal" => {
                    (&mut self.text, part.as_str().or(first_text(part, &["text", "refusal"])))
                }
                "thinking" | "reasoning" => (&mut self.reasoning, first_text(part, &["thinking", "text"])),
                "image_url" if takes_images => {
                    let url = part["image_url"]["url"].as_str().or(part["image_url"].as_str());
                    self.push_image(Image::from_data(url.ok_or(r#"an "image_url" part needs a string "url""#)?)?);
                    continue;
                }
                kind if takes_images => {
                    return Err(format!(
                        "only text and image_url are supported; remove the part of type \"{kind:.40}\""
                    ));
                }
                kind => return Err(format!("the model reads only text, so remove the part of type \"{kind:.40}\"")),
            };
            target.push_str(text.ok_or(r#"a part of "content" needs a string "text""#)?);
        }
        Ok(())
    }
}

impl ToolCall {
    fn from_json(call: &Value) -> Result<Self, String> {
        let custom = call.get("custom").filter(|custom| !custom.is_null());
        let function = custom.or(call.get("function")).unwrap_or(call);
        Ok(Self {
            id: call["id"].as_str().unwrap_or_default().into(),
            name: function["name"].as_str().ok_or(r#"a tool call needs a function with a "name""#)?.into(),
            arguments: match custom {
                Some(custom) => json!({ "input": custom["input"] }),
                None => function["arguments"].clone(),
            },
        })
    }

    /// Templates take only objects. Anything else, such as a call that was cut off, is kept under one key.
    pub fn object(&self) -> Value {
        let parsed = match &self.arguments {
            Value::String(text) if text.trim().is_empty() => Value::Null,
            Value::String(text) => serde_json::from_str(text).unwrap_or_else(|_| self.arguments.clone()),
            other => other.clone(),
        };
        match parsed {
            Value::Object(_) => parsed,
            Value::Null => json!({}),
            other => json!({ "arguments": other }),
        }
    }
}

impl Tool {
    pub fn new(name: &str, description: Option<&str>, parameters: Option<Value>, strict: bool) -> Self {
        let mut function = Map::from_iter([("name".into(), name.into())]);
        function.extend(description.map(|text| ("description".into(), text.into())));
        function.extend(parameters.map(|schema| ("parameters".into(), schema)));
        function.extend(strict.then(|| ("strict".into(), true.into())));
        Self { function }
    }

    /// Reads `{"type": "function", "function": {...}}`, or the function alone.
    pub fn from_json(tool: &Value) -> Result<Self, String> {
        let function = tool.get("function").unwrap_or(tool).as_object();
        let named = function.filter(|function| function.get("name").is_some_and(Value::is_string));
        let mut function = named.ok_or(r#"a tool needs a function with a "name""#)?.clone();
        function.retain(|key, value| key != "type" && !value.is_null());
        if function.get("parameters").is_some_and(|schema| !schema.is_object()) {
            return Err(r#"a tool's "parameters" must be a JSON Schema, which is an object"#.into());
        }
        Ok(Self { function })
    }

    pub fn name(&self) -> &str {
        self.function["name"].as_str().unwrap_or_default()
    }

    /// The JSON Schema of its arguments.
    pub fn parameters(&self) -> Option<&Value> {
        self.function.get("parameters")
    }

    pub fn strict(&self) -> bool {
        self.function.get("strict").is_some_and(|strict| strict == true)
    }

    pub(super) fn into_json(self) -> Value {
        Value::from_iter([("type", "function".into()), ("function", Value::Object(self.function))])
    }
}

fn first_text<'a>(object: &'a Value, keys: &[&str]) -> Option<&'a str> {
    keys.iter().find_map(|&key| object[key].as_str())
}
