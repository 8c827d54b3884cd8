//! JSON as Python writes it, and fields that know their own names.

use serde_json::{Map, Value};

use super::{ConfigError, Result};

/// Real files reach about a megabyte, when they list the modules that are left unquantised.
const MAX_BYTES: usize = 4 << 20;
/// How much of a bad value an error repeats.
const MAX_QUOTED_CHARS: usize = 60;
/// Counts above this are no longer exact as floats.
const MAX_COUNT: f64 = (1u64 << f64::MANTISSA_DIGITS) as f64;

/// Parses a whole file, which must be one object. `serde_json` limits the nesting to 127 levels.
pub(super) fn parse(text: &str) -> Result<Value> {
    if text.len() > MAX_BYTES {
        return Err(ConfigError::TooLarge { bytes: text.len(), limit: MAX_BYTES });
    }
    serde_json::from_str::<Map<String, Value>>(&quote_non_finite(
        text.trim_start_matches('\u{feff}'),
    ))
    .map(Value::Object)
    .map_err(|error| ConfigError::Syntax { reason: shorten(&error.to_string(), 200) })
}

/// Python writes `Infinity` and `NaN` bare, as in a Mamba hybrid's `time_step_limit`. As strings
/// they parse, and are still refused wherever a number is needed.
fn quote_non_finite(mut text: &str) -> String {
    let mut quoted = String::with_capacity(text.len());
    let (mut in_string, mut escaped) = (false, false);
    while let Some(next) = text.chars().next() {
        let mut words = ["-Infinity", "Infinity", "NaN"].into_iter();
        if !in_string && let Some(word) = words.find(|word| text.starts_with(word)) {
            quoted.extend(["\"", word, "\""]);
            text = &text[word.len()..];
            continue;
        }
        in_string ^= next == '"' && !escaped;
        escaped = next == '\\' && !escaped;
        quoted.push(next);
        text = &text[next.len_utf8()..];
    }
    quoted
}

fn shorten(text: &str, most_chars: usize) -> String {
    match text.char_indices().nth(most_chars) {
        Some((end, _)) => format!("{}…", &text[..end]),
        None => text.to_owned(),
    }
}

/// A place in the file, which may be empty. Null counts as empty unless a caller asks.
#[derive(Clone, Debug)]
pub(super) struct Field<'a> {
    path: String,
    value: Option<&'a Value>,
}

impl<'a> Field<'a> {
    pub(super) fn root(value: &'a Value) -> Self {
        Self { path: String::new(), value: Some(value) }
    }

    pub(super) fn get(&self, key: &str) -> Self {
        let dot = if self.path.is_empty() { "" } else { "." };
        Self {
            path: format!("{}{dot}{key}", self.path),
            value: self.value.and_then(|v| v.get(key)),
        }
    }

    pub(super) fn path(&self) -> String {
        self.path.clone()
    }

    pub(super) fn is_set(&self) -> bool {
        self.value.is_some_and(|value| !value.is_null())
    }

    pub(super) fn is_null(&self) -> bool {
        self.value.is_some_and(Value::is_null)
    }

    /// This field, or `other` if only that one is set.
    pub(super) fn or(self, other: Self) -> Self {
        if !self.is_set() && other.is_set() { other } else { self }
    }

    /// Reads the field if it is set.
    pub(super) fn optional<T>(&self, read: impl FnOnce(&Self) -> Result<T>) -> Result<Option<T>> {
        self.is_set().then(|| read(self)).transpose()
    }

    /// The value, for an error's message.
    pub(super) fn quote(&self) -> String {
        self.value.map_or("absent".into(), |value| shorten(&value.to_string(), MAX_QUOTED_CHARS))
    }

    /// The error for a field that isn't what it should be.
    pub(super) fn unexpected(&self, expected: impl Into<String>) -> ConfigError {
        if !self.is_set() {
            return ConfigError::Missing { field: self.path() };
        }
        ConfigError::Invalid { field: self.path(), found: self.quote(), expected: expected.into() }
    }

    fn read<T>(&self, expected: &str, convert: impl FnOnce(&'a Value) -> Option<T>) -> Result<T> {
        self.value.and_then(convert).ok_or_else(|| self.unexpected(expected))
    }

    pub(super) fn object(&self) -> Result<&'a Map<String, Value>> {
        self.read("an object", Value::as_object)
    }

    pub(super) fn list(&self) -> Result<&'a Vec<Value>> {
        self.read("a list", Value::as_array)
    }

    pub(super) fn text(&self) -> Result<&'a str> {
        self.read("a string", Value::as_str)
    }

    pub(super) fn flag(&self) -> Result<bool> {
        self.read("true or false", Value::as_bool)
    }

    pub(super) fn positive(&self) -> Result<f64> {
        self.read("a positive number", |value| value.as_f64().filter(|&x| x > 0.0))
    }

    /// A positive number, where transformers reads 0 like an absent field.
    pub(super) fn nonzero(&self) -> Result<Option<f64>> {
        if self.value.and_then(Value::as_f64) == Some(0.0) {
            return Ok(None);
        }
        self.optional(Self::positive)
    }

    pub(super) fn fraction(&self) -> Result<f64> {
        self.read("a number above 0, up to 1", |v| v.as_f64().filter(|&x| x > 0.0 && x <= 1.0))
    }

    /// A length in tokens, as the float that the formulas need.
    pub(super) fn length(&self) -> Result<f64> {
        self.read("a positive whole number", |value| whole(value, 1.0, MAX_COUNT))
    }

    pub(super) fn count(&self, least: u32, most: u32) -> Result<u32> {
        self.read(&format!("a whole number from {least} to {most}"), |value| {
            whole(value, least.into(), most.into()).map(|x| x as u32)
        })
    }

    /// A list of exactly `len` entries.
    pub(super) fn entries<T>(
        &self,
        len: usize,
        read: impl Fn(&Self) -> Result<T>,
    ) -> Result<Vec<T>> {
        let list = self.list()?;
        if list.len() != len {
            return Err(self.unexpected(format!("{len} entries, not {}", list.len())));
        }
        let entry = |(i, value)| Self { path: format!("{}[{i}]", self.path), value: Some(value) };
        list.iter().enumerate().map(|item| read(&entry(item))).collect()
    }
}

fn whole(value: &Value, least: f64, most: f64) -> Option<f64> {
    value.as_f64().filter(|x| x.fract() == 0.0 && (least..=most).contains(x))
}
