//! Removes passwords from a program's arguments before they are stored.

use regex::Regex;

const MASK: &str = "***";

/// Masks what a pattern matches in one argument, or in all of them joined by spaces, so that
/// `--password \S+` works as well as `^--token=.*`.
pub fn redact(arguments: Vec<String>, patterns: &[Regex]) -> Vec<String> {
    if patterns.is_empty() {
        return arguments;
    }
    let line = arguments.join(" ");
    let mut hidden = vec![false; line.len()];
    let hide = |hidden: &mut [bool], text: &str| {
        let matches = patterns.iter().flat_map(|pattern| pattern.find_iter(text));
        matches.for_each(|found| hidden[found.range()].fill(true));
    };
    hide(&mut hidden, &line);
    let mut start = 0;
    let mask = |argument: &String| {
        let hidden = &mut hidden[start..start + argument.len()];
        start += argument.len() + 1;
        hide(hidden, argument);
        let mut masked = String::new();
        for (at, character) in argument.char_indices() {
            if !hidden[at] {
                masked.push(character);
            } else if at == 0 || !hidden[at - 1] {
                masked.push_str(MASK);
            }
        }
        masked
    };
    arguments.iter().map(mask).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn masks_within_and_across_arguments() {
        let patterns =
            [r"--password \S+", "^--token=.*", "hunter."].map(|text| Regex::new(text).unwrap());
        let arguments =
            ["db", "--password", "pä55", "--token=a b", "", "x=hunter2;y"].map(String::from);
        assert_eq!(redact(arguments.into(), &patterns), ["db", "***", "***", "***", "", "x=***;y"]);
    }
}
