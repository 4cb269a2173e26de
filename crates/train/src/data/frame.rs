//! Records from a JSON file that is one object, as pandas and `datasets` write a whole table.

use std::path::Path;

use serde_json::{Map, Value};

use super::error::{Location, excerpt};
use super::notes::Sink;
use super::roles::{Role, Schema, key, usual};
use super::{Error, Result, tidy};

pub const NOT_AN_OBJECT: &str =
    r#"is not a JSON object; write each record like {"messages": [...]} or {"text": "..."}"#;

type Object = Map<String, Value>;

pub fn is_message(value: &Value) -> bool {
    let has = |names: [&str; 2]| {
        value.as_object().is_some_and(|fields| names.iter().all(|name| fields.keys().any(|own| key(own) == *name)))
    };
    (has(["role", "content"]) || has(["from", "value"])) && Schema::default().fit(names(value)) == 0
}

fn names(value: &Value) -> impl Iterator<Item = &str> {
    value.as_object().into_iter().flat_map(|fields| fields.keys().map(String::as_str))
}

/// Makes records of a list's items, which are objects, conversations, or rows of cells.
#[derive(Default)]
pub struct Rows {
    /// Without them, the first row names the columns, or else they are numbered from 0, as by pandas.
    columns: Option<Vec<String>>,
    /// Fields that every record has.
    shared: Object,
}

impl Rows {
    pub fn push(
        &mut self,
        path: &Path,
        place: Location,
        item: Value,
        schema: Schema<'_>,
        sink: &mut dyn Sink,
    ) -> Result<()> {
        let mut record = match item {
            Value::Object(record) => record,
            Value::Array(_) if is_message(&item[0]) => Object::from_iter([("messages".into(), item)]),
            Value::Array(cells) => {
                if self.columns.is_none() && schema.fit(cells.iter().filter_map(Value::as_str)) > 0 {
                    self.columns = Some(cells.iter().map(column_name).collect());
                    return Ok(());
                }
                let columns =
                    self.columns.get_or_insert_with(|| (0..cells.len()).map(|index| index.to_string()).collect());
                if cells.len() != columns.len() {
                    let problem = format!("has {} cells for {} columns; mend or remove it", cells.len(), columns.len());
                    return Err(Error::at(path, &place, problem));
                }
                columns.iter().cloned().zip(cells).collect()
            }
            _ => return Err(Error::at(path, &place, NOT_AN_OBJECT)),
        };
        for (name, value) in &self.shared {
            record.entry(name).or_insert_with(|| value.clone());
        }
        sink.record(place, record)
    }
}

fn column_name(name: &Value) -> String {
    name.as_str().map_or_else(|| name.to_string(), String::from)
}

/// The object is a table in one of pandas' orients, or wraps a list of records, or else is one record, at `place`.
pub fn records(
    path: &Path,
    place: Location,
    mut object: Object,
    schema: Schema<'_>,
    sink: &mut dyn Sink,
) -> Result<()> {
    let fits = schema.fit(object.keys().map(String::as_str)) > 0;
    let all_objects = !object.is_empty() && object.values().all(Value::is_object);
    let mut rows = Rows::default();
    let items: Vec<Value> = if all_objects && is_by_column(&object, schema) {
        by_column(object)
    } else if all_objects && !fits {
        object.into_values().collect()
    } else if holds_columns(&object, schema)
        && let Some(transposed) = tidy::transpose(&mut object)
    {
        transposed
    } else if let Some(name) = wrapped(&object, schema).map_err(|problem| Error::file(path, problem))? {
        let Some(Value::Array(items)) = object.shift_remove(&name) else { unreachable!("it is a list") };
        if items[0].is_array() {
            rows.columns = object
                .shift_remove("columns")
                .and_then(|names| Some(names.as_array()?.iter().map(column_name).collect()));
        }
        for (name, value) in object {
            let is_named = schema.0.iter().any(|column| key(&column.name) == key(&name));
            if is_named || usual(&key(&name)).is_some() {
                rows.shared.insert(name, value);
            } else if !matches!(&*name, "schema" | "index") {
                sink.notes().unused(&name);
            }
        }
        items
    } else {
        return sink.record(place, object);
    };
    (1..).zip(items).try_for_each(|(row, item)| rows.push(path, Location::Row(row), item, schema, sink))
}

/// Whether an object of objects has a field for each column, as pandas writes by default, and not for each row.
fn is_by_column(object: &Object, schema: Schema<'_>) -> bool {
    let inner = || object.values().take(1).flat_map(names);
    let numbered = |name: &str| name.parse::<i64>().is_ok();
    if schema.fit(object.keys().map(String::as_str)) > 0 {
        // Otherwise it is one record, whose prompt and completion are each a message.
        !inner().any(|name| name == "role")
    } else {
        schema.fit(inner()) == 0 && inner().all(numbered) && !object.keys().all(|name| numbered(name))
    }
}

fn by_column(object: Object) -> Vec<Value> {
    let mut rows = Object::new();
    for (name, column) in object {
        let Value::Object(cells) = column else { continue };
        for (index, cell) in cells {
            rows.entry(index).or_insert(Value::Null)[&name] = cell;
        }
    }
    rows.into_values().collect()
}

/// Whether each field is a column, as in `to_dict`, and not one record's list of messages or ids.
fn holds_columns(object: &Object, schema: Schema<'_>) -> bool {
    let meanings = schema.meanings(object.keys().map(String::as_str));
    let is_column = |value: &Value| value[0].is_string() || value[0].is_array();
    if schema.fit(object.keys().map(String::as_str)) == 0 {
        return object.len() > 1 && object.values().all(|value| value[0].is_string() || value[0].is_number());
    }
    meanings.iter().zip(object.values()).all(|(meaning, value)| match meaning.map(|meaning| meaning.role) {
        Some(Role::Messages | Role::Prompt | Role::Text | Role::Ids) => is_column(value),
        Some(Role::Chosen | Role::Rejected) => !is_message(&value[0]),
        _ => true,
    })
}

/// The field that holds the records.
fn wrapped(object: &Object, schema: Schema<'_>) -> Result<Option<String>, String> {
    let is_table = |value: &Value| (value[0].is_object() && !is_message(&value[0])) || value[0].is_array();
    let mut lists: Vec<_> = object.iter().filter(|(_, value)| is_table(value)).collect();
    let has_records = |value: &Value| value[0].is_array() || schema.fit(names(&value[0])) > 0;
    if lists.iter().any(|(_, value)| has_records(value)) {
        lists.retain(|(_, value)| has_records(value));
    }
    match &lists[..] {
        _ if schema.fit(object.keys().map(String::as_str)) > 0 => Ok(None),
        [] => Ok(None),
        [(name, _)] => Ok(Some((*name).clone())),
        _ => {
            let names = excerpt(lists.iter().map(|(name, _)| name.as_str()).collect::<Vec<_>>().join(", "));
            Err(format!("has several lists of records [{names}]; save each in a file of its own"))
        }
    }
}
