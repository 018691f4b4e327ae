//! Walks a TOML document, keeping every value's position for errors.

use std::ops::Range;

use toml::Spanned;
use toml::de::{DeTable, DeValue};

use crate::diagnostic::Diagnostic;
use crate::source::{FILE_BYTES, LIST_ENTRIES, too_large};

pub type Result<T> = std::result::Result<T, Diagnostic>;

/// The keys of one kind of table, and how to name it in a message.
#[derive(Clone, Copy)]
pub struct Shape {
    pub place: &'static str,
    pub keys: &'static [&'static str],
}

pub struct Table<'a> {
    entries: &'a DeTable<'a>,
    /// All kinds of table in the document, to say where a stray key belongs.
    shapes: &'static [Shape],
}

#[derive(Clone, Copy)]
pub struct Value<'a> {
    key: &'a str,
    value: &'a Spanned<DeValue<'a>>,
    shapes: &'static [Shape],
}

pub struct Entry<'a> {
    pub name: &'a str,
    /// Of the name.
    pub span: Range<usize>,
    pub value: Value<'a>,
}

pub fn document(text: &str) -> Result<DeTable<'_>> {
    if text.len() > FILE_BYTES {
        return Err(too_large());
    }
    DeTable::parse(text)
        .map(Spanned::into_inner)
        .map_err(|error| Diagnostic { span: error.span(), ..Diagnostic::new(error.message()) })
}

/// The known word that was most likely meant.
pub fn closest<'a>(typed: &str, known: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let typed: String =
        typed.trim().to_lowercase().replace(['-', ' '], "_").chars().take(64).collect();
    let scored = known.into_iter().map(|word| (strsim::jaro_winkler(&typed, word), word));
    scored
        .filter(|(score, _)| *score > 0.8)
        .max_by(|a, b| a.0.total_cmp(&b.0))
        .map(|(_, word)| word)
}

pub fn shorten(text: &str) -> String {
    text.chars().take(80).collect()
}

impl<'a> Table<'a> {
    /// Fails on the first key that `shape` lacks.
    pub fn new(entries: &'a DeTable<'a>, shape: Shape, shapes: &'static [Shape]) -> Result<Self> {
        let unknown = entries.keys().filter(|key| !shape.keys.contains(&key.get_ref().as_ref()));
        let Some(key) = unknown.min_by_key(|key| key.span().start) else {
            return Ok(Self { entries, shapes });
        };
        let name = key.get_ref().as_ref();
        let near = closest(name, shape.keys.iter().copied())
            .map(|meant| format!("did you mean `{meant}`?"));
        let home = shapes.iter().find(|other| other.keys.contains(&name));
        let home = home.map(|home| format!("`{name}` belongs {}", home.place));
        let hints: Vec<_> = [near, home].into_iter().flatten().collect();
        let help = if hints.is_empty() {
            format!("the keys here are {}", shape.keys.join(", "))
        } else {
            hints.join(" Or ")
        };
        Err(Diagnostic::at(key.span(), format!("unknown key `{}` {}", shorten(name), shape.place))
            .help(help))
    }

    pub fn get(&self, key: &'static str) -> Option<Value<'a>> {
        self.entries.get(key).map(|value| Value { key, value, shapes: self.shapes })
    }

    pub fn read<T>(
        &self,
        key: &'static str,
        read: impl FnOnce(Value<'a>) -> Result<T>,
    ) -> Result<Option<T>> {
        self.get(key).map(read).transpose()
    }

    /// Checks the `version` key of a document.
    pub fn version(&self) -> Result<()> {
        match self.get("version") {
            Some(version) if version.integer()? != 1 => Err(version
                .error("this sxn reads version 1")
                .help("a later version needs a later sxn")),
            _ => Ok(()),
        }
    }
}

impl<'a> Value<'a> {
    pub fn raw(self) -> &'a DeValue<'a> {
        self.value.get_ref()
    }

    pub fn span(self) -> Range<usize> {
        self.value.span()
    }

    pub fn error(self, message: impl Into<String>) -> Diagnostic {
        Diagnostic::at(self.span(), message)
    }

    pub fn expected(self, what: &str) -> Diagnostic {
        self.error(format!(
            "`{}` takes {what}, not this {}",
            shorten(self.key),
            self.raw().type_str()
        ))
    }

    pub fn table(self, shape: Shape) -> Result<Table<'a>> {
        Table::new(
            self.raw().as_table().ok_or_else(|| self.expected("a table"))?,
            shape,
            self.shapes,
        )
    }

    /// The entries of a table whose keys are not fixed, in the order of the file.
    pub fn entries(self) -> Result<Vec<Entry<'a>>> {
        let table = self.raw().as_table().ok_or_else(|| self.expected("a table"))?;
        let mut entries: Vec<_> = table
            .iter()
            .map(|(key, value)| {
                let name = key.get_ref().as_ref();
                Entry { name, span: key.span(), value: Self { key: name, value, ..self } }
            })
            .collect();
        entries.sort_by_key(|entry| entry.span.start);
        Ok(entries)
    }

    /// A list, or one value that stands for a list of itself.
    pub fn one_or_more<T>(self, read: impl Fn(Self) -> Result<T>) -> Result<Vec<T>> {
        if self.raw().is_array() { self.list(read) } else { Ok(vec![read(self)?]) }
    }

    /// Without the spaces around it.
    pub fn text(self) -> Result<&'a str> {
        let text = self.raw().as_str().ok_or_else(|| self.expected("text in quotes"))?.trim();
        if text.is_empty() {
            Err(self.error(format!("`{}` has an empty text", self.key)))
        } else {
            Ok(text)
        }
    }

    pub fn integer(self) -> Result<i64> {
        let integer = self.raw().as_integer().ok_or_else(|| self.expected("a whole number"))?;
        i64::from_str_radix(integer.as_str(), integer.radix())
            .map_err(|error| self.error(error.to_string()))
    }

    pub fn boolean(self) -> Result<bool> {
        self.raw().as_bool().ok_or_else(|| self.expected("true or false"))
    }

    /// One of `choices`, in any letter case.
    pub fn word<T: Copy>(self, choices: &[(&'static str, T)]) -> Result<T> {
        let words = || choices.iter().map(|(word, _)| *word);
        let all = words().map(|word| format!("\"{word}\"")).collect::<Vec<_>>().join(", ");
        let typed =
            self.raw().as_str().ok_or_else(|| self.expected(&format!("one of {all}")))?.trim();
        let found = choices.iter().find(|(word, _)| word.eq_ignore_ascii_case(typed));
        found.map(|(_, choice)| *choice).ok_or_else(|| {
            let near = closest(typed, words()).map(|meant| format!("did you mean \"{meant}\"? "));
            let help = format!("{}`{}` takes one of {all}", near.unwrap_or_default(), self.key);
            self.error(format!("\"{}\" is not a value of `{}`", shorten(typed), self.key))
                .help(help)
        })
    }

    pub fn list<T>(self, read: impl Fn(Self) -> Result<T>) -> Result<Vec<T>> {
        self.list_within(LIST_ENTRIES, read)
    }

    pub fn list_within<T>(self, limit: usize, read: impl Fn(Self) -> Result<T>) -> Result<Vec<T>> {
        let items =
            self.raw().as_array().ok_or_else(|| self.expected("a list in square brackets"))?;
        if items.len() > limit {
            let message =
                format!("`{}` has {} entries; the limit is {limit}", self.key, items.len());
            return Err(self.error(message));
        }
        items.iter().map(|value| read(Self { value, ..self })).collect()
    }
}
