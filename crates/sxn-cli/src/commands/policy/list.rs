use anyhow::Result;
use sxn_api::methods::{ListPolicies, PolicyInfo, Source};
use sxn_common::races::Rule;
use sxn_common::verdict::Action;

use crate::context::Context;
use crate::{output, time};

fn contents(policy: &PolicyInfo) -> String {
    let mut parts = Vec::new();
    for action in [Action::Kill, Action::Deny, Action::Audit].map(Action::word) {
        let rules = Rule::ALL.iter().map(|rule| rule.word());
        let rules: Vec<_> =
            rules.filter(|rule| policy.races.get(*rule).is_some_and(|set| set == action)).collect();
        parts.extend((!rules.is_empty()).then(|| format!("{action} {}", rules.join(", "))));
    }
    for (kind, before, noun) in [
        ("allowed", "allow ", "call"),
        ("sites", "", "site"),
        ("denied", "deny ", "call"),
        ("constrained", "constrain ", "call"),
    ] {
        let count = policy.calls.get(kind).filter(|count| **count != 0);
        parts.extend(count.map(|count| format!("{before}{}", output::counted(*count, noun))));
    }
    if policy.on_read.as_deref() == Some("deny") {
        parts.push("guard secrets".into());
    } else if let Some(action) = &policy.on_leak {
        parts.push(format!("{action} leaks"));
    }
    parts.extend((policy.exceptions != 0).then(|| output::counted(policy.exceptions, "exception")));
    parts.extend(policy.scoped.then(|| "scoped".into()));
    parts.extend(policy.until.map(|until| time::until(Some(until))));
    parts.join("; ")
}

pub fn run(context: &Context) -> Result<()> {
    let reply = context.call(&ListPolicies {})?;
    if context.json {
        return output::json(&reply);
    }
    let width = reply.policies.iter().map(|policy| policy.name.len()).fold(4, usize::max);
    say!("{:width$}  MODE     SOURCE     CONTENTS", "NAME");
    for policy in &reply.policies {
        let source = match policy.source {
            Source::BuiltIn => "built-in",
            Source::File => "file",
            Source::LastGood => "last good",
            Source::Timed => "timed",
        };
        say!("{:width$}  {:7}  {source:9}  {}", policy.name, policy.mode.word(), contents(policy));
    }
    Ok(())
}
