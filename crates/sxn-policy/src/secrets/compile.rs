//! Compiles `[secrets]` tables to the rows of `sxn_common::secrets::rows`.

use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv6Addr};

use bytemuck::{Pod, Zeroable};
use ipnet::IpNet;
use sxn_common::secrets::pair::ticket;
use sxn_common::secrets::rows::{self, ALWAYS, List, Network, Terms, place};
use sxn_common::table::{Kind, Row};
use sxn_common::verdict::Action;

use super::{HISTORIES, OnLeak, OnRead, Pattern, SINKS, Secrets, Standing};
use crate::compile::Table;
use crate::host::Host;

fn push(table: &mut Table, list: List, row: &impl Pod) {
    let key = |index| (Kind::Secret, place(list as u32, index));
    let last = table.rows.range(key(0)..key(u32::MAX)).next_back();
    let index = last.map_or(0, |((_, place), _)| *place as u32 + 1);
    table.rows.insert(key(index), Row::holding(row));
    if let Some(count) = table.header.secrets.get_mut(list as usize) {
        *count += 1;
    }
}

fn push_forms(table: &mut Table, list: List, forms: BTreeSet<Vec<u8>>, bits: u64, policy: u32) {
    for form in forms {
        let mut row = rows::Pattern { bits, policy: policy.into(), ..Zeroable::zeroed() };
        row.text.iter_mut().zip(form).for_each(|(to, byte)| *to = byte);
        push(table, list, &row);
    }
}

pub(super) fn forms<'a>(
    patterns: impl IntoIterator<Item = &'a Pattern>,
    host: &impl Host,
) -> BTreeSet<Vec<u8>> {
    patterns
        .into_iter()
        .flat_map(|pattern| pattern.spellings(host))
        .flat_map(|pattern| pattern.forms())
        .collect()
}

/// An IPv4 network is the IPv6 one that maps it.
pub fn network(network: &IpNet, bits: u64, policy: u32) -> Network {
    let words = |address: Ipv6Addr| bytemuck::cast(address.octets());
    let (address, length) = match network.addr() {
        IpAddr::V4(address) => (address.to_ipv6_mapped(), 96 + network.prefix_len()),
        IpAddr::V6(address) => (address, network.prefix_len()),
    };
    let mask = u128::MAX.checked_shl(128 - u32::from(length)).unwrap_or(0);
    Network { bits, policy: policy.into(), address: words(address), mask: words(mask.into()) }
}

pub fn add(
    table: &mut Table,
    policy: u32,
    secrets: &Secrets,
    standing: &Standing,
    host: &impl Host,
) {
    if table.header.secrets[List::Policies as usize] == 0 {
        let sinks = SINKS.iter().flat_map(|sink| Pattern(sink.as_bytes().into()).forms());
        push_forms(table, List::Sinks, sinks.collect(), u64::MAX, ALWAYS);
        let histories = HISTORIES.iter().map(|history| history.as_bytes().into());
        push_forms(table, List::Histories, histories.collect(), u64::MAX, ALWAYS);
    }
    let bits = standing.bit;
    let paths = forms(secrets.paths.iter().chain(&standing.directories), host);
    for (list, forms) in [
        (List::Directories, paths.iter().map(|form| Pattern::directory_form(form)).collect()),
        (List::Links, paths.iter().flat_map(|form| Pattern::link_forms(form)).collect()),
        (List::Paths, paths),
        (List::Excluded, forms(&secrets.exclude, host)),
        (List::TrustedPrograms, forms(&secrets.trusted_programs, host)),
        (List::TrustedRootPrograms, forms(&secrets.trusted_root_programs, host)),
        (List::TrustedJobs, forms(&secrets.trusted_jobs, host)),
        (
            List::TrustedUnits,
            secrets.trusted_units.iter().map(|unit| unit.clone().into()).collect(),
        ),
        (List::Sinks, forms(&secrets.sinks, host)),
    ] {
        push_forms(table, list, forms, bits, policy);
    }
    secrets
        .trusted_hosts
        .iter()
        .for_each(|hosts| push(table, List::TrustedHosts, &network(hosts, bits, policy)));
    let action = match secrets.on_leak {
        OnLeak::Audit => Action::Audit,
        OnLeak::Deny | OnLeak::Close | OnLeak::Scrub | OnLeak::Swap => Action::Deny,
        OnLeak::Kill => Action::Kill,
    };
    // A policy that refuses nothing leaves the choice to the others.
    let remedies = match secrets.on_leak {
        OnLeak::Audit | OnLeak::Swap => ticket::SCRUB | ticket::SWAP,
        OnLeak::Scrub => ticket::SCRUB,
        OnLeak::Deny | OnLeak::Close | OnLeak::Kill => 0,
    };
    let terms = Terms {
        bits,
        policy,
        action: action as u16,
        closes: (secrets.on_leak == OnLeak::Close).into(),
        remedies: remedies as u32,
        has_twins: secrets.twin.into(),
        swaps_at_read: secrets.swaps_at_read.into(),
        guards: (secrets.on_read == OnRead::Deny).into(),
        refuses_servers: secrets.cuts_off().into(),
    };
    push(table, List::Policies, &terms);
}
