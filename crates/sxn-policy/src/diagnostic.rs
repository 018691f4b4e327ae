//! Errors that point at their line.

use std::fmt::Write;
use std::ops::Range;

use sxn_api::text::printable;

/// Characters shown on each side of a mistake.
const CONTEXT: usize = 60;

#[derive(Clone, Debug, PartialEq)]
pub struct Diagnostic {
    pub message: String,
    /// In bytes of the text.
    pub span: Option<Range<usize>>,
    pub help: Option<String>,
}

impl Diagnostic {
    pub fn new(message: impl Into<String>) -> Self {
        Self { message: message.into(), span: None, help: None }
    }

    pub fn at(span: Range<usize>, message: impl Into<String>) -> Self {
        Self { span: Some(span), ..Self::new(message) }
    }

    pub fn help(self, help: impl Into<String>) -> Self {
        Self { help: Some(help.into()), ..self }
    }

    /// The line and the column, from 1.
    pub fn position(&self, text: &str) -> Option<(usize, usize)> {
        let before = text.get(..self.span.as_ref()?.start)?;
        let line = before.rsplit('\n').next()?.trim_start_matches('\u{feff}');
        Some((before.matches('\n').count() + 1, line.chars().count() + 1))
    }

    /// One printable line that does not quote the text, which may hold a password.
    pub fn summary(&self, file: &str, text: &str) -> String {
        let place = match self.position(text) {
            Some((line, column)) => format!("{file}:{line}:{column}"),
            None => file.to_owned(),
        };
        let help = self.help.as_ref().map(|help| format!("; {help}")).unwrap_or_default();
        printable(format!("{place}: {}{help}", self.message))
    }

    /// Printable lines in the style of a compiler.
    pub fn render(&self, file: &str, text: &str) -> String {
        let file = printable(file);
        let message = printable(&self.message);
        let mut out = match self.position(text).zip(self.span.clone()) {
            None => format!("{file}: {message}"),
            Some(((line, column), span)) => {
                let shown = |part: String| printable(part.replace('\t', " "));
                let before = text[..span.start]
                    .chars()
                    .rev()
                    .take_while(|c| !matches!(c, '\n' | '\u{feff}'));
                let before: Vec<_> = before.take(CONTEXT).collect();
                let before = shown(before.into_iter().rev().collect());
                let rest = text[span.start..].lines().next().unwrap_or_default();
                let marked = rest.get(..span.len()).unwrap_or(rest).chars().take(CONTEXT).collect();
                let carets = "^".repeat(shown(marked).chars().count().max(1));
                let rest = shown(rest.chars().take(CONTEXT).collect());
                let indent = " ".repeat(before.chars().count());
                format!(
                    "{file}:{line}:{column}: {message}\n{line:>5} | {before}{rest}\n      | {indent}{carets}"
                )
            }
        };
        if let Some(help) = &self.help {
            _ = write!(out, "\n      = {}", printable(help));
        }
        out
    }
}
