//! Reading a record so that no part of it is lost unseen: a field is used, or listed as unused, or stops the run.

use serde_json::{Map, Value};
use soliton_models::{Conversation, Message, Role as Speaker};

use super::error::excerpt;
use super::example::{self, Example, Shape};
use super::fields::{
    Field, Fields, Findings, Omission, flag, has_lost_digits, is_blank, is_boolean, too_long, unquote,
};
use super::preference::{self, Pair};
use super::roles::{Role, Schema, key};
use super::{Objective, tidy};

/// The roles that can say not to learn a record.
const FLAGS: [Role; 3] = [Role::Label, Role::Keep, Role::Skip];

#[derive(Clone, Copy)]
pub struct Reader<'a> {
    pub schema: Schema<'a>,
    /// For conversations that have no system message.
    pub system: Option<&'a str>,
    pub vocab: usize,
    pub has_template: bool,
    pub objective: Objective,
    /// Whether other data has decided the objective. If that is SFT, an undesirable answer is only left out.
    pub is_settled: bool,
}

/// What a record teaches. Each example comes with whether it is a worse answer, to be made less likely.
pub type Lesson = (Shape, Vec<(Example, bool)>);

impl Reader<'_> {
    /// `None` is a record that is left out, and `findings` then says why.
    pub fn read(self, record: Map<String, Value>, findings: &mut Findings) -> Result<Option<Lesson>, String> {
        let mut fields = Fields::new(record, self.schema, findings)?;
        preference::check_objective(&fields, self.objective, findings)?;
        for field in &mut fields.0 {
            tidy::field(field, &mut findings.unused)?;
        }
        // A cell may have held an empty list.
        fields.0.retain(|field| field.role.may_be_blank() || !is_blank(&field.value));
        if self.objective == Objective::Dpo {
            return self.pair(fields, findings);
        }
        let shape = self.shape(&fields);
        let Ok(shape) = shape.map_err(|omission| findings.omitted.push(omission)) else { return Ok(None) };
        let is_labelled = shape != Shape::Text && fields.has(Role::Label);
        let may_be_a_class =
            fields.get(Role::Label).filter(|label| self.may_be_a_class(label)).map(|label| excerpt(&label.name));
        let worse = is_labelled && !says_yes(shape, &mut fields, &[Role::Label])?;
        let wanted = says_yes(shape, &mut fields, &FLAGS)?;
        let wanted = match self.objective {
            Objective::Kto if wanted && !is_labelled => return Err(preference::UNLABELLED.into()),
            Objective::Sft if wanted && worse && !self.is_settled => {
                if let Some(name) = may_be_a_class {
                    return Err(format!(
                        "\"{name}\" may be a class, or mark this answer as bad; to learn every answer give --columns \
                         ignore={name}, to learn only the good ones give keep={name}, or for KTO give label={name}"
                    ));
                }
                findings.objective = Some(Objective::Kto);
                return Err("has an undesirable answer".into());
            }
            Objective::Sft => wanted && !worse,
            _ => wanted,
        };
        if !wanted {
            findings.omitted.push(Omission::Rejected);
            return Ok(None);
        }
        Ok(self.example(shape, fields, findings)?.map(|example| (shape, vec![(example, worse)])))
    }

    /// Data for classification has this name too, for 1 and 0 or for yes and no.
    fn may_be_a_class(self, label: &Field) -> bool {
        let is_named = self.schema.0.iter().any(|column| column.role == Role::Label);
        key(&label.name) == "label" && !is_boolean(&label.value) && !is_named
    }

    fn pair(mut self, mut fields: Fields, findings: &mut Findings) -> Result<Option<Lesson>, String> {
        let wanted = says_yes(Shape::Pair, &mut fields, &FLAGS)?;
        let pair = if wanted { Pair::new(fields, findings)? } else { Err(Omission::Rejected) };
        let Ok(pair) = pair.map_err(|omission| findings.omitted.push(omission)) else { return Ok(None) };
        if pair.is_raw && self.system.is_some() {
            return Err("has two texts and no prompt, so it has no place for --system; leave that out".into());
        }
        self.has_template &= !pair.is_raw;
        let (shape, mut examples) = (exchange_shape(&pair.sides[0]), Vec::new());
        for (fields, worse) in pair.sides.into_iter().zip([false, true]) {
            let Some(example) = self.example(shape, fields, findings)? else { return Ok(None) };
            examples.push((example, worse));
        }
        Ok(Some((Shape::Preference, examples)))
    }

    /// Accounts for all of `fields`.
    fn example(self, shape: Shape, mut fields: Fields, findings: &mut Findings) -> Result<Option<Example>, String> {
        let completion = fields.get(Role::Completion).filter(|_| shape != Shape::Messages);
        let answer_turns = completion.map(|field| field.value.as_array().map_or(1, Vec::len));
        let mut example = Example::new(shape, &mut fields, self.vocab, self.has_template)?;
        for field in fields.0 {
            if !is_spare(&field, shape, &example) {
                return Err(lost(&field, shape, &example));
            }
            findings.unused.push(field.name);
        }
        match (&mut example, self.system) {
            (Example::Chat(conversation, context), system) => {
                refuse_rounded_arguments(conversation)?;
                if let Some(system) = system.filter(|_| conversation.messages[0].role != Speaker::System) {
                    example::open_with(system.into(), conversation, context);
                }
                if self.objective != Objective::Sft {
                    preference::judge_only_the_answer(&conversation.messages, answer_turns, context);
                }
                if !has_reply_to_learn(conversation, context, findings) {
                    return Ok(None);
                }
            }
            (Example::Pair { .. }, Some(_)) => {
                return Err("--system needs a chat template, and the model has none; give --chat-template".into());
            }
            _ => {}
        }
        Ok(Some(example))
    }

    fn shape(self, fields: &Fields) -> Result<Shape, Omission> {
        // With no template, a completion alone is a text to learn.
        let has_prompt = [Role::Prompt, Role::Input, Role::Text].into_iter().any(|role| fields.has(role));
        if fields.has(Role::Messages) {
            Ok(Shape::Messages)
        } else if fields.has(Role::Completion) {
            if has_prompt || !self.has_template { Ok(exchange_shape(fields)) } else { Err(Omission::NoPrompt) }
        } else if fields.has(Role::Ids) {
            Ok(Shape::Ids)
        } else if fields.has(Role::Text) {
            Ok(Shape::Text)
        } else {
            Err(Omission::NoAnswer)
        }
    }
}

fn exchange_shape(fields: &Fields) -> Shape {
    let is_instruction = fields.get(Role::Prompt).is_some_and(|prompt| key(&prompt.name) == "instruction");
    if is_instruction { Shape::Alpaca } else { Shape::Pair }
}

fn refuse_rounded_arguments(conversation: &Conversation) -> Result<(), String> {
    for call in conversation.messages.iter().flat_map(|message| &message.calls) {
        let mut arguments = call.arguments.clone();
        unquote(&mut arguments);
        if has_lost_digits(&arguments) {
            return Err(too_long("arguments"));
        }
    }
    Ok(())
}

/// Takes the record's flags that have these roles, and says whether they are all in its favour.
fn says_yes(shape: Shape, fields: &mut Fields, roles: &[Role]) -> Result<bool, String> {
    let mut wanted = true;
    for &role in roles {
        for field in fields.take_all(role) {
            // Beside a text, a label is its class.
            let is_class = shape == Shape::Text && key(&field.name) == "label";
            let name = excerpt(&field.name);
            if is_blank(&field.value) {
                if is_class || key(&field.name) == "weight" {
                    continue;
                }
                return Err(format!(
                    "\"{name}\" is blank, which does not say whether to learn the record; write yes or no there, or learn \
                     every record with --columns ignore={name}"
                ));
            }
            let Some(on) = flag(&field.value).filter(|_| !is_class) else {
                return Err(format!(
                    "\"{name}\" is {}, which does not say whether to learn the record; to learn it as the answer, give \
                     --columns completion={name}, or leave it out with --columns ignore={name}",
                    excerpt(&field.value)
                ));
            };
            wanted &= on == (role != Role::Skip);
        }
    }
    Ok(wanted)
}

/// Makes empty replies context, since they would teach the model to say nothing.
fn has_reply_to_learn(conversation: &Conversation, context: &mut Vec<usize>, findings: &mut Findings) -> bool {
    let is_empty = |message: &Message| message.text.trim().is_empty() && message.calls.is_empty();
    let replies = conversation.messages.iter().enumerate().filter(|(_, message)| message.role == Speaker::Assistant);
    let learnt = replies.filter(|(index, _)| context.binary_search(index).is_err());
    let (empty, kept): (Vec<_>, Vec<_>) = learnt.partition(|(_, message)| is_empty(message));
    if !empty.is_empty() {
        findings.omitted.push(Omission::NoAnswer);
    } else if kept.is_empty() {
        findings.omitted.push(Omission::Rejected);
    }
    context.extend(empty.iter().map(|&(index, _)| index));
    context.sort_unstable();
    !kept.is_empty()
}

/// Whether a field that the example did not take adds nothing to it.
fn is_spare(field: &Field, shape: Shape, example: &Example) -> bool {
    let texts: Vec<&str> = match example {
        Example::Chat(conversation, _) => {
            let spoken = conversation.messages.iter().flat_map(|message| [&message.reasoning, &message.text]);
            spoken.map(|text| text.trim()).filter(|text| !text.is_empty()).collect()
        }
        Example::Pair { prompt, completion } => vec![prompt.trim(), completion.trim()],
        Example::Text(text) => vec![text.trim()],
        // The ids were made from the rest.
        Example::Ids(_) => return !matches!(field.role, Role::Media | Role::LossMask),
    };
    match (field.role, &field.value) {
        // A conversation shows where it has a picture.
        (Role::Media, _) => {
            matches!(shape, Shape::Messages | Shape::Text) && !texts.iter().any(|text| text.contains("<image>"))
        }
        // What an earlier tokenising left behind.
        (Role::Ids | Role::AttentionMask, _) => true,
        (Role::IdLabels, labels) => labels.as_array().is_some_and(|labels| labels.iter().all(Value::is_number)),
        (Role::Prompt | Role::Input | Role::Completion | Role::Text | Role::System | Role::Reasoning, value) => {
            let number = value.as_number().map(ToString::to_string);
            let Some(own) = value.as_str().or(number.as_deref()).map(str::trim) else { return false };
            let may_render = matches!(field.role, Role::Text | Role::Prompt);
            texts.iter().any(|text| text.contains(own)) || (may_render && is_rendering(own, &texts))
        }
        _ => false,
    }
}

/// Whether `own` is the record in some template, as Alpaca's `text` is: it has the question, and ends with the reply.
fn is_rendering(own: &str, texts: &[&str]) -> bool {
    /// Room for an end token.
    const ENDING: usize = 32;
    let [earlier @ .., reply] = texts else { return false };
    let lines = earlier.iter().rev().take(2).flat_map(|text| text.lines().rev()).filter(|line| !line.is_empty());
    let ending = own.rfind(reply).filter(|at| at + reply.len() + ENDING >= own.len());
    ending.is_some_and(|at| lines.take(8).any(|line| own[..at].contains(line)))
}

fn lost(field: &Field, shape: Shape, example: &Example) -> String {
    let name = excerpt(&field.name);
    let remedy = match (field.role, example) {
        (Role::System | Role::Reasoning | Role::Tools | Role::History, Example::Pair { .. }) => {
            "it needs a chat template, so give --chat-template".into()
        }
        (Role::Prompt | Role::Input, Example::Text(_)) => format!("give --columns prompt={name},completion=text"),
        (Role::Completion, _) if shape != Shape::Messages => {
            format!("choose the answer with --columns completion={name}")
        }
        (Role::Prompt | Role::Text | Role::Unplaced, _) if matches!(shape, Shape::Pair | Shape::Alpaca) => {
            format!("add it to the prompt with --columns input={name}")
        }
        _ => "move it into what is learnt".into(),
    };
    format!(
        "\"{name}\" would be lost, since the record is read as {}; {remedy}, or leave it out with --columns ignore={name}",
        shape.name()
    )
}
