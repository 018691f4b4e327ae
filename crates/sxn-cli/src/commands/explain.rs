use anyhow::Result;
use serde_json::json;
use sxn_api::event::{Event, User};
use sxn_api::methods::GetEvent;
use sxn_common::races::{Route, Rule};
use sxn_common::{calls, secrets};

use super::{allow, tail};
use crate::context::{Context, Exit};
use crate::output::{self, shell_word};

#[derive(clap::Args)]
pub struct Arguments {
    /// As `sxnctl tail` shows it
    event_id: String,
}

/// What the rule is about, and how honest work can avoid it.
fn advice(rule: Rule) -> [&'static str; 2] {
    match rule {
        Rule::Tempfile => [
            "The program saw a name missing in a directory that others can write, and then wrote to it. \
             In between, another user put something there, and so chose where the data goes.",
            "Create the file with O_EXCL, mkstemp or mktemp without -u, or in a private directory.",
        ],
        Rule::Symlink => [
            "The path led through another user's symbolic link, to something that this user could not \
             use in that way. The link would have lent them the program's rights.",
            "If the link is meant, give it to root (chown -h root) or run the job as the link's owner.",
        ],
        Rule::Swap => [
            "The program checked a name while it was another user's object. By the time of use it was a \
             different object, which that user could not use in that way.",
            "Open the file once and check the descriptor, or drop privileges for the whole operation.",
        ],
        Rule::Squat => [
            "The program meant to create a file in a world-writable directory, but another user's file \
             had the name already, and that user can read and change it.",
            "Use a private directory, an unpredictable name, or O_EXCL.",
        ],
        Rule::Plant => [
            "A link was made at a name that another user's process had just seen missing. This is the \
             attacker's half of a temporary-file race.",
            "Find out what this process is, and what the watching process does with that name.",
        ],
    }
}

/// For a link that the kernel has not followed itself.
fn route_advice(route: Route) -> Option<[&'static str; 2]> {
    Some(match route {
        Route::Resolved => [
            "The program, or its script, had just resolved another user's symbolic link, and then went to \
             where that leads. For a minute, that place counts as reached through the link.",
            "If the link is meant, give it to root (chown -h root). If it is only to be listed or checked, \
             do that in a command of its own, or as the link's owner.",
        ],
        Route::MovedLink => [
            "The link is root's, but another user has moved it to this place, and so chose where the path \
             leads.",
            "If it is meant to be there, make it anew as root.",
        ],
        Route::MovedDirectory => [
            "Another user moved a directory while the program was in it, so `..` led somewhere else.",
            "Run the job again when nothing is being moved, or as the directory's owner.",
        ],
        _ => return None,
    })
}

/// The command that mends a profile, or what else to do.
fn call_remedy(rule: calls::Rule, event: &Event) -> String {
    let name = event.policy.as_deref().unwrap_or_default();
    let file = format!("/etc/sxn/policy.d/{name}.toml");
    let reload = "sxnctl policy reload";
    let is_generated = event.call.as_ref().is_some_and(|call| call.origin == "anonymous");
    let call = event.operation.as_deref().unwrap_or_default();
    match (rule, &event.target) {
        (calls::Rule::Stale, _) => {
            let library =
                event.path.as_ref().map(|path| format!(" --library {}", shell_word(path)));
            format!(
                "With on_stale = \"rebind\", sxnd rebinds the profile by itself; `sxnctl status` says if \
                 it cannot. By hand:\n  sxnctl profile rebind {file}{}; {reload}",
                library.unwrap_or_default()
            )
        }
        (calls::Rule::Site | calls::Rule::Number, _) if is_generated => format!(
            "The code is in no file, so treat this as an attack. Only if the program has a JIT \
             compiler, set `jit = true` in {file}."
        ),
        (calls::Rule::Site | calls::Rule::Number, Some(module)) => format!(
            "The call came from {module}. If the profile lacks that module, or one that called it \
             (see /proc/PID/maps), add it:\n  sxnctl profile rebind {file} --library {}; {reload}\n\
             Otherwise add \"{call}\" to `allow` in that file, and take it out of `deny`.",
            shell_word(module)
        ),
        _ => {
            format!("If this is honest work, widen the rule in {file}, or learn the profile again.")
        }
    }
}

fn call_advice(rule: calls::Rule, event: &Event) -> [String; 2] {
    let why = match rule {
        calls::Rule::Number => "The policy denies this call, or its profile does not list it.",
        calls::Rule::Site => {
            "The profile lists this call, but not from this instruction or this caller. That is how \
             injected code looks, and also a module that the profile has not seen."
        }
        calls::Rule::Argument => "The call may be made here, but not with these arguments.",
        calls::Rule::Path => {
            "The file that the kernel found for the call matches none of its patterns."
        }
        calls::Rule::Order => {
            "The call does not follow the thread's last sensitive call in the profile."
        }
        calls::Rule::State => {
            "One of the policy's state machines does not allow the call in its present state."
        }
        calls::Rule::Stale => {
            "The process runs a program or library that is new, or has changed since the profile \
             was made."
        }
    };
    [why.to_owned(), call_remedy(rule, event)]
}

fn secret_advice(rule: secrets::Rule) -> [&'static str; 2] {
    match rule {
        secrets::Rule::Leak => [
            "The process has read a secret, or something that derives from one, so whatever it sends may hold \
             that. `sxnctl secret why PID` shows how it came to be.",
            "If the destination may have it, add that to `trusted_hosts`. If the program only uses the secret, \
             add it to `trusted_programs`. Either is narrower than an exception, which holds for every secret.",
        ],
        secrets::Rule::Spread => [
            "This would have let an ordinary user's taint reach a system file, a service or another user, \
             who could then no longer send anything.",
            "If it is a log or a socket that everyone writes to, add it to `sinks`. If the file holds no secret \
             after all, lift its label with `sxnctl secret clear`.",
        ],
        secrets::Rule::Route => [
            "The kernel could not have followed the data from there: into another process's memory, a message \
             queue, or a pipe that its reader empties with splice.",
            "Go through a file, or put `cat` in the place of a program that splices.",
        ],
        secrets::Rule::Quota => [
            "This user, or the machine, has as many labels or tainted processes as there is room for.",
            "See `sxnctl secret list`, and delete or clear what is not needed.",
        ],
        secrets::Rule::Guard => [
            "The file's policy has `on_read = \"deny\"`, so only those that it trusts may open the file.",
            "If the program needs the file, add it to `trusted_programs`, or its service to \
             `trusted_units`. To look at the file once, give `sxnctl allow` a time with `--for`.",
        ],
        secrets::Rule::History => [
            "The process has read a secret, so its history may hold that. A label there would taint \
             every later run of the program.",
            "Nothing is lost but this run's history. To keep that, add the file to `sinks`.",
        ],
        secrets::Rule::Shadow => [
            "This process, or another in its unit or session, has been given a shadow in place of a \
             secret. What it takes for a copy is none, so the real file has to stay.",
            "Remove the file that was written from the shadow, and start a new shell. To edit the \
             real file, trust the program, or give the policy a scope that leaves it out.",
        ],
    }
}

fn facts(event: &Event) -> Vec<(&'static str, Option<String>)> {
    let user =
        |user: &User| format!("{} (uid {})", user.user.as_deref().unwrap_or("no name"), user.uid);
    let process = event.process.as_ref();
    vec![
        ("host", Some(event.host.clone())),
        ("count", Some(event.count.to_string())),
        ("repeats", event.repeats.clone()),
        ("policy", event.policy.clone()),
        ("operation", event.operation.clone()),
        ("path", event.path.clone()),
        ("target", event.target.clone()),
        ("route", event.route.clone()),
        ("leads to", event.leads_to.clone()),
        ("trust", event.trust.as_ref().map(sxn_policy::suggest::trust_entry)),
        (
            "call",
            event
                .call
                .as_ref()
                .map(|call| format!("{}({}), {}", call.name, call.arguments.join(", "), call.abi)),
        ),
        ("site", event.call.as_ref().map(|call| format!("{:#x}, {}", call.address, call.origin))),
        ("prevented", Some(if event.prevented { "yes" } else { "no" }.into())),
        (
            "program",
            process.map(|process| {
                format!("{} (pid {}, parent {})", process.exe, process.pid, process.ppid)
            }),
        ),
        ("arguments", process.and_then(|process| Some(process.argv.as_ref()?.join(" ")))),
        ("user", process.map(|process| user(&process.effective_user()))),
        (
            "real uid",
            process
                .filter(|process| process.uid != process.euid)
                .map(|process| process.uid.to_string()),
        ),
        ("login uid", process.and_then(|process| Some(process.loginuid?.to_string()))),
        ("unit", process.and_then(|process| process.unit.clone())),
        (
            "container",
            process
                .and_then(|process| process.container.as_ref())
                .map(|one| format!("{} ({})", one.id, one.runtime)),
        ),
        ("culprit", event.culprit.as_ref().map(user)),
        (
            "victim",
            event
                .victim
                .as_ref()
                .map(|victim| format!("pid {}, {}", victim.pid, user(&victim.user))),
        ),
        ("planted", event.planted.as_ref().map(|planted| format!("in event {}", planted.id))),
        ("truncated", Some(event.truncated.join(", ")).filter(|fields| !fields.is_empty())),
    ]
}

pub fn run(Arguments { event_id }: Arguments, context: &Context) -> Result<Exit> {
    let event = context.call(&GetEvent { id: event_id })?.event;
    let by_route = event.route.as_deref().and_then(Route::from_word).and_then(route_advice);
    let advice = by_route.or(Rule::from_word(&event.rule).map(advice));
    let advice = advice.or(secrets::Rule::from_word(&event.rule).map(secret_advice));
    let advice = match calls::Rule::from_word(&event.rule) {
        Some(rule) => Some(call_advice(rule, &event)),
        None => advice.map(|advice| advice.map(str::to_owned)),
    };
    let exception = allow::exception(&event);
    if context.json {
        let mut object = json!(event);
        object["explanation"] = json!(advice.map(|advice| advice.join(" ")));
        object["exception"] = json!(exception);
        output::json(&object)?;
        return Ok(Exit::Success);
    }
    say!("{}\n", tail::line(&event));
    for (name, value) in facts(&event) {
        if let Some(value) = value {
            say!("  {name:10} {value}");
        }
    }
    if let Some([why, remedy]) = advice {
        say!("\n{why}\n{remedy}\n");
    }
    if let Some(exception) = exception {
        say!(
            "If this is honest work that cannot change, `sxnctl allow {}` loads this:\n",
            event.id
        );
        say!("{}", exception.trim_end());
    }
    Ok(Exit::Success)
}
