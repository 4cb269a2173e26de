//! A request's items and tools, as a conversation with functions.

use std::collections::HashMap;

use serde_json::{Value, json};

use super::STATELESS;
use super::builtin::{Builtin, shell_output};
use crate::api::{custom, ignore_hosted, image, needs_images, not_text};
use crate::chat::{Message, Request, Role, Tool, ToolCall};
use crate::error::Result;
use crate::fields::{Fields, TextOrList, brief, ignore};
use crate::limits;

/// A tool as its client knows it. The model knows only functions, in no namespace.
pub struct Declared {
    pub name: String,
    pub namespace: Option<String>,
    pub kind: ToolKind,
    /// Its place among the conversation's tools.
    index: usize,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ToolKind {
    Function,
    Custom,
    Builtin(Builtin),
}

#[derive(Default)]
pub struct Input {
    pub request: Request,
    /// By the name that the model uses.
    pub declared: HashMap<String, Declared>,
}

pub fn flat_name(namespace: Option<&str>, name: &str) -> String {
    namespace.map_or(name.into(), |namespace| format!("{}__{name}", namespace.trim_end_matches('_')))
}

impl Input {
    /// Returns the names that the model knows them by. A tool takes the place of an earlier one of its name.
    pub fn read_tools(&mut self, list: Vec<Fields>, namespace: Option<&str>) -> Result<Vec<String>> {
        let mut names = Vec::new();
        for mut tool in list {
            let given = tool.need::<String>("type")?;
            let (kind, name) = match (&*given, Builtin::named(&given)) {
                ("function", _) => (ToolKind::Function, name_of(&mut tool)?),
                ("custom", _) => (ToolKind::Custom, name_of(&mut tool)?),
                ("namespace", _) => {
                    names.extend(self.read_tools(tool.list("tools")?, Some(&name_of(&mut tool)?))?);
                    continue;
                }
                ("computer" | "computer_use" | "computer_use_preview", _) => return Err(needs_images(&tool)),
                (_, Some(builtin)) if !builtin.is_hosted(&tool) => (ToolKind::Builtin(builtin), given),
                (hosted, _) => {
                    ignore_hosted(&mut self.request, hosted, Some(hosted));
                    continue;
                }
            };
            let namespace = namespace.filter(|_| !matches!(kind, ToolKind::Builtin(_)));
            let flat = flat_name(namespace, &name);
            let function = match kind {
                ToolKind::Function => {
                    let description = tool.get::<String>("description")?;
                    let parameters = tool.get("parameters")?.map(Value::Object);
                    Tool::new(&flat, description.as_deref(), parameters, tool.flag("strict")?)
                }
                ToolKind::Custom => custom::tool(&flat, &mut tool)?,
                ToolKind::Builtin(builtin) => builtin.tool(&mut tool)?,
            };
            let tools = &mut self.request.conversation.tools;
            let index = match self.declared.get(&flat) {
                Some(earlier) if earlier.kind != kind => {
                    let problem = format!("a tool of another type is named {:?} too; rename one", brief(&flat));
                    return Err(tool.error("type", problem));
                }
                Some(earlier) => {
                    tools[earlier.index] = function;
                    earlier.index
                }
                None => {
                    tools.push(function);
                    tools.len() - 1
                }
            };
            self.declared.insert(flat.clone(), Declared { name, namespace: namespace.map(String::from), kind, index });
            names.push(flat);
        }
        Ok(names)
    }

    pub fn read_item(&mut self, mut item: Fields) -> Result<()> {
        let is_reference = item.peek("role").is_null() && !item.peek("id").is_null();
        let kind =
            item.get::<String>("type")?.unwrap_or(if is_reference { "item_reference" } else { "message" }.into());
        let builtin = |suffix| Builtin::named(kind.strip_suffix(suffix)?);
        if let Some(builtin) = builtin("_call").filter(|builtin| !builtin.is_hosted(&item)) {
            let arguments = builtin.arguments(&mut item)?;
            return self.add_call(item, builtin.name().into(), arguments);
        }
        match &*kind {
            "message" => match &*item.need::<String>("role")? {
                "assistant" => self.assistant().text += &text(&mut item, "content")?,
                "user" => self.add(content(Role::User, &mut item, "content")?),
                "system" | "developer" => self.add(content(Role::System, &mut item, "content")?),
                _ => return Err(item.error("role", "expected user, assistant, system or developer")),
            },
            "reasoning" => {
                let (content, summary) = (text(&mut item, "content")?, text(&mut item, "summary")?);
                self.assistant().reasoning += if content.is_empty() { &summary } else { &content };
            }
            "function_call" | "custom_tool_call" => {
                let arguments = match &*kind {
                    "function_call" => item.value("arguments").unwrap_or_default(),
                    _ => json!({ custom::INPUT: item.need::<String>("input")? }),
                };
                let name = flat_name(item.get::<String>("namespace")?.as_deref(), &item.need::<String>("name")?);
                self.add_call(item, name, arguments)?;
            }
            "function_call_output" | "custom_tool_call_output" | "local_shell_call_output" => {
                let output = content(Role::Tool, &mut item, "output")?;
                self.add_output(item, output)?;
            }
            "shell_call_output" => {
                let output = shell_output(&mut item)?;
                self.add_result(item, output)?;
            }
            "apply_patch_call_output" => {
                let (status, output) = (item.need::<String>("status")?, text(&mut item, "output")?);
                self.add_result(item, format!("Status: {status}\n{output}").trim_end().into())?;
            }
            "additional_tools" => _ = self.read_tools(item.list("tools")?, None)?,
            "tool_search_output" => {
                let names = self.read_tools(item.list("tools")?, None)?;
                if !Builtin::ToolSearch.is_hosted(&item) {
                    self.add_result(item, format!("Tools that you can now call: [{}]", names.join(", ")))?;
                }
            }
            "configuration_update" => {
                if let Some(key) = ["text", "tools"].into_iter().find(|key| !item.peek(key).is_null()) {
                    return Err(item.error(key, format_args!("it is not supported here; set the request's `{key}`")));
                }
                self.request.effort = item.object("reasoning")?.get("effort")?.or(self.request.effort.take());
            }
            "item_reference" => return Err(item.error("id", STATELESS)),
            kind if kind.starts_with("input_") || kind.starts_with("computer_") => return Err(not_text(&item, kind)),
            hosted => ignore("input item", hosted),
        }
        Ok(())
    }

    pub fn add(&mut self, message: Message) {
        self.request.conversation.messages.push(message);
    }

    fn add_call(&mut self, mut item: Fields, name: String, arguments: Value) -> Result<()> {
        self.assistant().calls.push(ToolCall { id: item.need("call_id")?, name, arguments });
        Ok(())
    }

    fn add_result(&mut self, item: Fields, text: String) -> Result<()> {
        self.add_output(item, Message::new(Role::Tool, text))
    }

    /// The output of `local_shell` names its call by `id`.
    fn add_output(&mut self, mut item: Fields, output: Message) -> Result<()> {
        let call_id = item.get("call_id")?.or(item.get("id")?).ok_or_else(|| item.missing("call_id"))?;
        self.add(Message { call_id, ..output });
        Ok(())
    }

    /// One turn of the model is several items: reasoning, text and calls.
    fn assistant(&mut self) -> &mut Message {
        let messages = &mut self.request.conversation.messages;
        if messages.last().is_none_or(|last| last.role != Role::Assistant) {
            messages.push(Message::new(Role::Assistant, ""));
        }
        messages.last_mut().expect("there is one now")
    }
}

/// A namespace's name is copied for each of its tools, so it is checked at once.
fn name_of(tool: &mut Fields) -> Result<String> {
    let name: String = tool.need("name")?;
    if name.len() > limits::NAME_BYTES {
        return Err(tool.error("name", format_args!("the limit is {} bytes", limits::NAME_BYTES)));
    }
    Ok(name)
}

/// A string, or parts of text and images.
fn content(role: Role, item: &mut Fields, key: &str) -> Result<Message> {
    let parts = match item.text_or_list(key)? {
        TextOrList::Text(text) => return Ok(Message::new(role, text)),
        TextOrList::List(parts) => parts,
    };
    let mut message = Message::new(role, "");
    for mut part in parts {
        match part.get::<String>("type")?.as_deref().unwrap_or("text") {
            "text" | "input_text" | "output_text" | "reasoning_text" | "summary_text" => {
                message.text += &part.need::<String>("text")?;
            }
            "refusal" => message.text += &part.need::<String>("refusal")?,
            "input_image" if !part.peek("file_id").is_null() => {
                return Err(part.error("file_id", "Soliton keeps no files; send a data URL as `image_url`"));
            }
            "input_image" if role != Role::Assistant => message.push_image(image(&mut part, "image_url")?),
            kind => return Err(not_text(&part, kind)),
        }
    }
    Ok(message)
}

/// A string, or parts of text.
fn text(item: &mut Fields, key: &str) -> Result<String> {
    content(Role::Assistant, item, key).map(|message| message.text)
}
