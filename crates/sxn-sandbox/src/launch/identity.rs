//! Who the sandbox runs as.

use anyhow::{Context, Result};
use nix::unistd::{Group, User, getegid, geteuid, setgroups, setresgid, setresuid};
use rustix::thread::{
    CapabilitySet, CapabilitySets, capabilities, set_capabilities, set_keep_capabilities,
};
use sxn_api::text::printable;
use sxn_policy::model::Account;
use sxn_policy::sandbox::Sandbox;

use crate::Unenforceable;

/// Each is a user and a group.
#[derive(Clone, Copy)]
pub struct Identity {
    pub real: [u32; 2],
    pub start: [u32; 2],
    pub are_emulated: bool,
}

fn unknown(key: &str, name: &str) -> Unenforceable {
    Unenforceable(format!("{key} {}: this machine has no such {key}", printable(name)))
}

/// A user brings their own group, unless the policy names one.
fn wanted(sandbox: &Sandbox, own: [u32; 2]) -> Result<[u32; 2]> {
    let [user, group] = match &sandbox.user {
        None => own,
        Some(Account::Id(id)) => {
            [*id, User::from_uid((*id).into()).ok().flatten().map_or(*id, |user| user.gid.as_raw())]
        }
        Some(Account::Name(name)) => {
            let user = User::from_name(name).ok().flatten().ok_or_else(|| unknown("user", name))?;
            [user.uid.as_raw(), user.gid.as_raw()]
        }
    };
    Ok(match &sandbox.group {
        None => [user, group],
        Some(Account::Id(id)) => [user, *id],
        Some(Account::Name(name)) => [
            user,
            Group::from_name(name)
                .ok()
                .flatten()
                .ok_or_else(|| unknown("group", name))?
                .gid
                .as_raw(),
        ],
    })
}

pub fn keep_only(kept: CapabilitySet) -> rustix::io::Result<()> {
    let kept = kept & capabilities(None)?.permitted;
    set_capabilities(
        None,
        CapabilitySets { effective: kept, permitted: kept, inheritable: CapabilitySet::empty() },
    )
}

/// Root becomes the policy's user here, so the agent never acts with more rights than the command
/// has.
pub fn assume(sandbox: &Sandbox) -> Result<Identity> {
    let own = [geteuid().as_raw(), getegid().as_raw()];
    let start = wanted(sandbox, own)?;
    let is_asked = sandbox.user.is_some() || sandbox.group.is_some();
    let is_root = own[0] == 0;
    if is_root && is_asked {
        let user = start[0].into();
        let group = start[1].into();
        set_keep_capabilities(true)?;
        let change = setgroups(&[group])
            .and_then(|()| setresgid(group, group, group))
            .and_then(|()| setresuid(user, user, user));
        change.with_context(|| format!("cannot become user {user} and group {group}"))?;
    }
    let real = if is_root { start } else { own };
    // The first is for the ports under `listen`. Root needs the second to be itself in a user
    // namespace.
    let for_root = if real[0] == 0 { CapabilitySet::SETFCAP } else { CapabilitySet::empty() };
    keep_only(CapabilitySet::NET_BIND_SERVICE | for_root).context("cannot give up capabilities")?;
    Ok(Identity { real, start, are_emulated: is_asked && !is_root })
}
