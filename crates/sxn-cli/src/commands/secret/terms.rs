//! The policies that `secret scan --apply` loads: a stance for each kind of secret, its usual
//! readers, and those that this machine has besides.

use anyhow::{Context as _, Result};
use sxn_api::secrets::Trust;
use sxn_policy::secrets::Secrets;
use sxn_policy::suggest::quote;
use toml_edit::{Array, DocumentMut, Value, value};

macro_rules! template {
    ($name:literal) => {
        ($name, include_str!(concat!("../../../../../policies/found/", $name, ".toml")))
    };
}

const COMMON: &str = template!("common").1;
const TEMPLATES: [(&str, &str); 9] = [
    template!("found-etckeeper"),
    template!("found-gpg-keys"),
    template!("found-keys"),
    template!("found-mail"),
    template!("found-passwords"),
    template!("found-settings"),
    template!("found-ssh-keys"),
    template!("found-tokens"),
    template!("found-web-passwords"),
];
const LISTS: [&str; 4] =
    ["trusted_programs", "trusted_root_programs", "trusted_jobs", "trusted_units"];

/// In place of a key: the program is trusted only as root under cron, which takes an exception.
pub const UNDER_CRON: &str = "under_cron";

/// A policy's text, which keeps its layout and comments.
pub struct Terms(DocumentMut);

pub fn is_scans_own(policy: &str) -> bool {
    TEMPLATES.iter().any(|(name, _)| *name == policy)
}

impl Terms {
    pub fn of_text(text: &str) -> Result<Self> {
        Ok(Self(text.trim_start_matches('\u{feff}').parse()?))
    }

    pub fn usual(policy: &str) -> Result<Self> {
        let (_, text) =
            TEMPLATES.iter().find(|(name, _)| *name == policy).context("no such terms")?;
        let mut terms = Self::of_text(text)?;
        for trust in Self::of_text(COMMON)?.trusted() {
            terms.add(&trust, None)?;
        }
        Ok(terms)
    }

    pub fn text(&self) -> String {
        self.0.to_string()
    }

    pub fn parsed(&self) -> Result<Secrets> {
        let text = self.text();
        let policy = sxn_policy::parse(&text).map_err(|error| error.render("the policy", &text));
        policy.map_err(anyhow::Error::msg)?.secrets.context("it has no [secrets] table")
    }

    pub fn trusted(&self) -> Vec<Trust> {
        let mut all = Vec::new();
        for key in LISTS {
            let list = self.0.get("secrets").and_then(|secrets| secrets.get(key)?.as_array());
            for entry in list.into_iter().flatten().filter_map(Value::as_str) {
                all.push(Trust { key: key.into(), value: entry.into() });
            }
        }
        all
    }

    fn except_under_cron(&mut self, program: &str, reason: &str) -> Result<()> {
        let selector = format!("programs = [{}]\nunits = [\"cron.service\"]", quote(program));
        if !self.text().contains(&selector) {
            let exception = format!(
                "[[except]]\nkind = \"secrets\"\nrules = [\"guard\"]\n{selector}\nusers = [\"root\"]\nreason = {}",
                quote(reason)
            );
            *self = Self::of_text(&format!("{}\n{exception}\n", self.text()))?;
        }
        Ok(())
    }

    /// Does nothing if it has the entry. `reason` is one line of printable text.
    pub fn add(&mut self, trust: &Trust, reason: Option<&str>) -> Result<()> {
        if self.trusted().contains(trust) {
            return Ok(());
        }
        if trust.key == UNDER_CRON {
            return self.except_under_cron(&trust.value, reason.unwrap_or_default());
        }
        let list = self.0["secrets"][&trust.key].or_insert(value(Array::new()));
        let list = list.as_array_mut().with_context(|| format!("{} is no list", trust.key))?;
        let comment = reason.map(|reason| format!("# {reason}\n    ")).unwrap_or_default();
        // A comment after the last entry stays with that.
        let after_last = list.trailing().as_str().unwrap_or_default().trim_end().to_owned();
        let entry = Value::from(&trust.value).decorated(format!("{after_last}\n    {comment}"), "");
        list.push_formatted(entry);
        list.set_trailing_comma(true);
        list.set_trailing("\n");
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_template_is_a_policy_that_trusts_backups() {
        for (name, _) in TEMPLATES {
            let secrets = Terms::usual(name).unwrap().parsed().unwrap();
            assert!(
                secrets.trusted_programs.iter().any(|one| one.0 == b"/usr/bin/restic"),
                "{name}"
            );
        }
    }

    #[test]
    fn an_archiver_under_cron_gets_one_exception() {
        let mut terms = Terms::usual("found-keys").unwrap();
        let trust = Trust { key: UNDER_CRON.into(), value: "/usr/bin/tar".into() };
        terms.add(&trust, Some("it backs up /etc")).unwrap();
        terms.add(&trust, None).unwrap();
        assert_eq!(sxn_policy::parse(&terms.text()).unwrap().exceptions.len(), 1);
    }

    #[test]
    fn an_addition_keeps_what_an_administrator_wrote() {
        let trust = Trust { key: "trusted_units".into(), value: "app.service".into() };
        for text in [
            "[secrets] # mine\n",
            "\u{feff}[secrets]\r\ntrusted_units = [\r\n  'a.service', # mine\r\n]\r\n",
            "secrets = { trusted_units = ['a.service'] } # mine",
        ] {
            let mut terms = Terms::of_text(text).unwrap();
            terms.add(&trust, Some("it names /srv/key")).unwrap();
            terms.add(&trust, None).unwrap();
            assert_eq!(terms.parsed().unwrap().trusted_units.last().unwrap(), "app.service");
            assert!(terms.text().contains("# mine") && terms.text().matches("app.").count() == 1);
        }
    }
}
