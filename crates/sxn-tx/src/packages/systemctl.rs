//! Tells from its arguments what a `systemctl` command does.

/// The options whose value can be the next argument.
const WITH_VALUE: [&str; 27] = [
    "--type",
    "--state",
    "--property",
    "--job-mode",
    "--check-inhibitors",
    "--kill-whom",
    "--kill-who",
    "--kill-value",
    "--signal",
    "--what",
    "--legend",
    "--preset-mode",
    "--root",
    "--image",
    "--image-policy",
    "--lines",
    "--output",
    "--host",
    "--machine",
    "--capsule",
    "--message",
    "--timestamp",
    "--when",
    "--drop-in",
    "--boot-loader-menu",
    "--boot-loader-entry",
    "--reboot-argument",
];
const SHORT_WITH_VALUE: &str = "tpPsnoHMC";
/// These work on files, with or without systemd.
const ON_FILES: [&str; 18] = [
    "enable",
    "disable",
    "reenable",
    "preset",
    "preset-all",
    "mask",
    "unmask",
    "link",
    "revert",
    "is-enabled",
    "list-unit-files",
    "get-default",
    "set-default",
    "add-wants",
    "add-requires",
    "cat",
    "edit",
    "help",
];
const QUESTIONS: [&str; 15] = [
    "is-active",
    "is-failed",
    "is-system-running",
    "status",
    "show",
    "check",
    "show-environment",
    "list-units",
    "list-timers",
    "list-sockets",
    "list-paths",
    "list-automounts",
    "list-jobs",
    "list-dependencies",
    "whoami",
];

#[derive(Debug, PartialEq)]
pub enum Meaning {
    /// It needs no running systemd.
    OnFiles,
    /// The same, and then `--now` has it do this to the units.
    OnFilesAndNow(&'static str),
    Question,
    /// It changes something in this machine's own systemd.
    Order,
    /// It talks to another systemd, or waits for this one.
    Elsewhere,
}

#[derive(Debug, Default, PartialEq)]
pub struct Arguments {
    /// Without their values.
    options: Vec<String>,
    pub verb: String,
    pub operands: Vec<String>,
}

impl Arguments {
    pub fn parse(words: &[String]) -> Self {
        let mut parsed = Self::default();
        let mut words = words.iter();
        while let Some(word) = words.next() {
            if word == "--" {
                parsed.operands.extend(words.by_ref().cloned());
            } else if word.starts_with("--") {
                let (name, value) = word.split_once('=').unzip();
                if value.is_none() && WITH_VALUE.contains(&word.as_str()) {
                    words.next();
                }
                parsed.options.push(name.unwrap_or(word).to_owned());
            } else if let Some(letters) = word.strip_prefix('-') {
                let valued = letters.find(|letter| SHORT_WITH_VALUE.contains(letter));
                let end = valued.map_or(letters.len(), |at| at + 1);
                if valued.is_some() && end == letters.len() {
                    words.next();
                }
                parsed.options.extend(letters[..end].chars().map(|letter| format!("-{letter}")));
            } else {
                parsed.operands.push(word.clone());
            }
        }
        parsed.verb = if parsed.operands.is_empty() {
            "list-units".into()
        } else {
            parsed.operands.remove(0)
        };
        parsed
    }

    /// `systemctl` takes the start of a long option for the whole.
    fn has(&self, names: &[&str]) -> bool {
        let stands_for = |option: &str, name: &str| {
            option == name || option.starts_with("--") && name.starts_with(option)
        };
        self.options.iter().any(|option| names.iter().any(|name| stands_for(option, name)))
    }

    pub fn meaning(&self) -> Meaning {
        let verb = self.verb.as_str();
        if ON_FILES.contains(&verb) {
            return match verb {
                _ if !self.has(&["--now"]) => Meaning::OnFiles,
                "disable" | "mask" => Meaning::OnFilesAndNow("stop"),
                "reenable" => Meaning::OnFilesAndNow("try-restart"),
                _ => Meaning::OnFilesAndNow("start"),
            };
        }
        let elsewhere = [
            "--user",
            "--global",
            "--host",
            "--machine",
            "--capsule",
            "--root",
            "--image",
            "--wait",
            "-H",
            "-M",
            "-C",
        ];
        if self.has(&elsewhere) {
            Meaning::Elsewhere
        } else if QUESTIONS.contains(&verb) {
            Meaning::Question
        } else {
            Meaning::Order
        }
    }

    /// Whether it is about the systemd of a user of this machine.
    pub fn is_for_user(&self) -> bool {
        self.has(&["--user"]) && !self.has(&["--host", "-H"])
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    fn parse(line: &str) -> Arguments {
        Arguments::parse(&line.split_whitespace().map(str::to_owned).collect::<Vec<_>>())
    }

    #[test]
    fn commands_of_debians_scripts_are_told_apart() {
        let cases = [
            ("--system --preset-mode=enable-only preset a.service", Meaning::OnFiles),
            ("-p LoadState show a", Meaning::Question),
            ("--quiet is-active -- a", Meaning::Question),
            ("", Meaning::Question),
            ("--job-mode ignore-dependencies restart a", Meaning::Order),
            ("-qs HUP kill a", Meaning::Order),
            ("disable --now a", Meaning::OnFilesAndNow("stop")),
            ("--user --machine 1000@ daemon-reload", Meaning::Elsewhere),
            ("--ho=far status", Meaning::Elsewhere),
            ("-qHfar status", Meaning::Elsewhere),
        ];
        for (line, meaning) in cases {
            assert_eq!(parse(line).meaning(), meaning, "{line}");
        }
    }

    proptest! {
        #[test]
        fn options_hide_neither_the_verb_nor_the_units(
            options in vec("-q|--system|-t service|-tservice|--signal=HUP|--signal HUP|-qp é", 0..4),
            any in vec("[-=é a-zH]{0,5}", 0..5),
        ) {
            let parsed = parse(&format!("{0} stop {0} a -- -b", options.join(" ")));
            prop_assert_eq!(parsed.verb, "stop");
            prop_assert_eq!(parsed.operands, ["a", "-b"]);
            Arguments::parse(&any).meaning();
        }
    }
}
