//! How each rule of a policy is enforced on this machine, and what is left in sight.

use anyhow::Result;
use serde::Serialize;
use sxn_policy::model::Account;
use sxn_policy::sandbox::{Endpoint, Inet, Pattern, Protocol, Rights, Sandbox};

use crate::Engine;
use crate::launch::{self, Way};
use crate::plan::Plan;
use crate::plan::names::{self, shown};

#[derive(Serialize)]
pub struct Rule {
    pub key: &'static str,
    pub value: String,
    pub mechanism: String,
}

#[derive(Serialize)]
pub struct Explanation {
    pub engine: Engine,
    /// Why there is no view.
    pub reason: Option<String>,
    pub rules: Vec<Rule>,
    pub always: Vec<&'static str>,
    pub not_hidden: Vec<&'static str>,
}

fn grant(plan: &Plan, way: &Way, key: &str, pattern: &Pattern) -> String {
    let is_missing = names::kind(&plan.rules.host(&pattern.root)).is_none();
    match way {
        _ if is_missing && (key == "exec" || matches!(way, Way::View(_))) => {
            "it does not exist now, so this gives nothing"
        }
        Way::View(layout) if layout.stuck.contains(&pattern.root) => {
            "a writable mount, and Landlock; it cannot be removed or replaced"
        }
        Way::View(_) if matches!(key, "read" | "exec") => "a mount, and Landlock",
        Way::View(_) => "a writable mount, and Landlock",
        Way::Delegate(_) if key == "exec" && pattern.has_wildcards() => {
            "Landlock, for what matches at the start"
        }
        Way::Delegate(_) if key == "exec" => "Landlock",
        Way::Delegate(_) => "the agent performs each call",
    }
    .into()
}

fn endpoint(rule: &Endpoint, verb: &str) -> String {
    match rule {
        Endpoint::Inet(rule) if rule.is_limited() => {
            "the agent ends TLS, and checks the host, method and path of each request".into()
        }
        Endpoint::Inet(rule) if rule.host.is_named() && rule.protocol == Protocol::Tcp => {
            "the agent answers DNS for the name, and checks the TLS server name or HTTP host".into()
        }
        Endpoint::Inet(rule) if rule.host.is_named() => {
            format!("the agent answers DNS for the name, and {verb} the addresses that it gave out")
        }
        _ => format!("the agent {verb} it, on its own copy of the socket"),
    }
}

fn rules(plan: &Plan, way: &Way, is_root: bool) -> Vec<Rule> {
    let given = &plan.given;
    let is_view = way.engine() == Engine::View;
    let mut rules = Vec::new();
    let mut add = |key, value: String, mechanism: &str| {
        rules.push(Rule { key, value, mechanism: mechanism.into() })
    };
    let either = |view, delegate| if is_view { view } else { delegate };
    for (pattern, rights) in &given.grants {
        rights
            .keys()
            .for_each(|key| add(key, pattern.to_string(), &grant(plan, way, key, pattern)));
    }
    let cover =
        "left out of the view, or covered by an empty mount while the agent performs each open";
    for (key, limits, mechanism) in [
        ("readonly", &given.readonly, either("a read-only mount", "the agent refuses each change")),
        ("hide", &given.hide, either(cover, "the agent refuses each call")),
        ("shadow", &given.shadow, "the agent opens a shadow in its place, and refuses each change"),
    ] {
        for limit in limits {
            let is_missing = names::kind(&plan.rules.host(&limit.root)).is_none();
            let remark = if is_missing { "; it does not exist now" } else { "" };
            add(key, limit.to_string(), &format!("{mechanism}{remark}"));
        }
    }
    for (inside, real) in &given.remap {
        add(
            "remap",
            format!("{inside} = {real}"),
            either("a mount", "the agent opens the real path; chdir does not see this"),
        );
    }
    given.connect.iter().for_each(|rule| {
        add("connect", rule.to_string(), &endpoint(rule, "connects and sends to"))
    });
    given.listen.iter().for_each(|rule| add("listen", rule.to_string(), &endpoint(rule, "binds")));
    given.accept.iter().for_each(|network| {
        add(
            "accept",
            network.to_string(),
            "the agent accepts, and closes the connections of others",
        )
    });
    given.env.iter().for_each(|entry| add("env", entry.clone(), "set before the command starts"));
    for (key, account) in [("user", &given.user), ("group", &given.group)] {
        let value = account.as_ref().map(|account| match account {
            Account::Name(name) => sxn_api::text::printable(name),
            Account::Id(id) => id.to_string(),
        });
        let mechanism =
            if is_root { "real ids" } else { "emulated by the agent; they give no rights" };
        value.into_iter().for_each(|value| add(key, value, mechanism));
    }
    if given.tmpdir {
        add("tmpdir", "true".into(), "a new directory with a `write` rule, removed afterwards");
    }
    add(
        "dir",
        shown(&plan.dir),
        if plan.rules.rights(&plan.dir).has(Rights::READ) {
            "the command starts here"
        } else {
            "the command starts here, but cannot list it"
        },
    );
    rules
}

pub fn explain(sandbox: &Sandbox, engine: Option<Engine>) -> Result<Explanation> {
    let is_root = nix::unistd::geteuid().is_root();
    let (plan, way, reason) = launch::rehearse(sandbox, engine)?;
    let given = &plan.given;
    let is_view = way.engine() == Engine::View;
    let only = |lines: &[(bool, &'static str)]| {
        lines.iter().filter(|(holds, _)| *holds).map(|(_, line)| *line).collect()
    };
    let has_udp = given
        .connect
        .iter()
        .any(|rule| matches!(rule, Endpoint::Inet(Inet { protocol: Protocol::Udp, .. })));
    let always = only(&[
        (
            true,
            "It gets /dev/null, zero, full, random, urandom, tty and new terminals, and reads its own part of /proc.",
        ),
        (plan.has_own_shm(), "It has a /dev/shm of its own."),
        (is_view, "Signals and System V IPC stay inside: it has PID and IPC namespaces."),
        (
            !is_view && launch::has_signal_scope(),
            "Signals stay inside: Landlock scopes them. System V IPC is refused.",
        ),
        (
            !is_view && !launch::has_signal_scope(),
            "Signals stay inside: the agent sends them. System V IPC is refused.",
        ),
        (
            true,
            "seccomp refuses ptrace, io_uring, 32-bit calls, namespaces, mounts, keyrings, TIOCSTI and unknown calls.",
        ),
    ]);
    let not_hidden = only(&[
        (
            true,
            "The host name, and what /proc says about the machine: its kernel, CPUs, memory and load.",
        ),
        (true, "The names in a directory that can be read, those of hidden paths among them."),
        (true, "Other hard links to a hidden file, and the files behind the standard streams."),
        (true, "Whatever can be read can be loaded as code, by the loader or an interpreter."),
        (
            true,
            "The addresses and routes of this machine. A UDP socket receives from anyone who finds its port.",
        ),
        (
            !is_view,
            "Whether any path exists, and its size, owner and times: O_PATH and chdir cannot be delegated.",
        ),
        (
            !is_view,
            "The numbers of other processes, and this machine's mounts and connections in /proc.",
        ),
        (
            plan.network.has_names(),
            "Another site that a server gives out inside TLS, after an allowed server name.",
        ),
        (
            plan.network.has_names() && has_udp,
            "With a host name in the policy, the agent answers every query to UDP port 53.",
        ),
    ]);
    Ok(Explanation {
        engine: way.engine(),
        reason,
        rules: rules(&plan, &way, is_root),
        always,
        not_hidden,
    })
}
