use anyhow::Result;
use sxn_api::event;
use sxn_api::methods::{GetStatus, Override, Protection, Status};
use sxn_common::component::Component;
use sxn_common::control::Mode;
use sxn_host::control::Control;
use sxn_host::{calls, clock, pins, secrets};

use crate::context::{Context, Exit, require_root};
use crate::output::{self, BAD, GOOD, NOTABLE};
use crate::time;

fn in_kernel(component: Component, proven: bool, lever: &str) -> Result<Protection> {
    let hooks = pins::count_links(component)?;
    let name = component.word().into();
    Ok(Protection { name, wanted: hooks != 0, proven, lever: lever.into(), hooks })
}

/// What the daemon says, or else what the kernel does.
pub fn gather(context: &Context) -> Result<Status> {
    if let Some(status) = context.try_call(&GetStatus {})? {
        return Ok(status);
    }
    let mut status = Status {
        version: env!("CARGO_PKG_VERSION").into(),
        mode: "unknown".into(),
        ..Status::default()
    };
    status.kernel = nix::sys::utsname::uname()?.release().to_string_lossy().into_owned();
    if require_root().is_err() {
        return Ok(status);
    }
    status.mode = Mode::Off.word().into();
    if let Some(control) = Control::open()? {
        let mode = control.mode()?;
        status.mode = mode.in_force().word().into();
        if let Some((mode, until)) = mode.overridden {
            status.overrides.push(Override::of_mode(mode.word(), until.map(clock::timestamp)));
        }
        let call_lever = match pins::count_links(Component::Calls)? {
            0 => None,
            _ => calls::prove().ok(),
        };
        status.protections = vec![
            in_kernel(Component::Races, pins::prove().is_ok(), "lsm")?,
            in_kernel(Component::Calls, call_lever.is_some(), call_lever.unwrap_or_default())?,
            in_kernel(Component::Secrets, secrets::prove().is_ok(), "lsm")?,
        ];
    }
    Ok(status)
}

/// One sentence about a machine on which no daemon answers.
pub fn without_daemon(status: &Status) -> String {
    let proven = status.protections.iter().any(|protection| protection.proven);
    let kernel = match status.mode.as_str() {
        "unknown" => "only root can see whether the kernel is still enforcing",
        "enforce" if proven => {
            "the kernel is still enforcing the last policies, and events wait for sxnd"
        }
        "audit" if proven => {
            "the kernel is still auditing the last policies, and events wait for sxnd"
        }
        _ => "nothing is enforced",
    };
    format!("sxnd is not running or does not answer; {kernel}")
}

pub fn run(context: &Context) -> Result<Exit> {
    let status = gather(context)?;
    if context.json {
        output::json(&status)?;
    } else if status.running {
        show(&status)?;
    } else {
        say!("{}", without_daemon(&status));
        show_overrides(&status)?;
    }
    Ok(match status {
        Status { running: false, .. } => Exit::NotRunning,
        _ if !status.problems.is_empty() => Exit::NotEnforced,
        _ => Exit::Success,
    })
}

fn show_overrides(status: &Status) -> Result<()> {
    for Override { description, until } in &status.overrides {
        say!("override  {NOTABLE}{description}{NOTABLE:#}, {}", time::until(*until));
    }
    Ok(())
}

fn show(status: &Status) -> Result<()> {
    say!("sxnd      {}, running on Linux {}", status.version, status.kernel);
    match status.mode.as_str() {
        "enforce" => say!("mode      {GOOD}enforce{GOOD:#}"),
        "audit" => {
            say!("mode      {NOTABLE}audit{NOTABLE:#}: nothing is refused, but for sxn's own tests")
        }
        other => say!("mode      {NOTABLE}{other}{NOTABLE:#}: nothing is refused"),
    }
    for Protection { name, wanted, proven, lever, hooks } in &status.protections {
        match (proven, wanted) {
            (true, _) => say!(
                "{name:10}{GOOD}attached{GOOD:#} ({lever}, {hooks} hooks); a test attack was just refused"
            ),
            (false, true) => say!("{name:10}{BAD}not attached{BAD:#}"),
            (false, false) => say!("{name:10}not attached, since no policy uses it ({lever})"),
        }
    }
    say!("{:10}{} open", event::TX, output::counted(status.transactions, "transaction"));
    let policies =
        status.policies.iter().map(|policy| format!("{} ({})", policy.name, policy.mode.word()));
    say!("policies  {}", policies.collect::<Vec<_>>().join(", "));
    if !status.twins.is_empty() {
        let twins = status.twins.iter().map(|twin| format!("{} ({})", twin.pid, twin.state));
        say!("twins     {}", twins.collect::<Vec<_>>().join(", "));
    }
    show_overrides(status)?;
    let [hits, delivered, folded, lost] = ["hits", "delivered", "folded", "lost"]
        .map(|name| status.events.get(name).copied().unwrap_or(0));
    say!(
        "events    {}: {delivered} delivered, {folded} folded, {lost} lost",
        output::counted(hits, "hit")
    );
    for (cause, count) in status.blind_spots.iter().filter(|(_, count)| **count != 0) {
        say!("blind     {cause}: {count}");
    }
    for warning in &status.warnings {
        say!("warning   {NOTABLE}{}{NOTABLE:#}", output::lines(warning));
    }
    for problem in &status.problems {
        say!("problem   {BAD}{}{BAD:#}", output::lines(problem));
    }
    Ok(())
}
