//! Shows a recording to people, much as strace does.

use std::collections::BTreeMap;

use nix::errno::Errno;
use serde::Serialize;
use sxn_syscalls::groups;

use super::{Line, RecordedCall};

/// Lines of any thread but the first begin with its id.
#[derive(Default)]
pub struct Printer {
    first: Option<u32>,
}

fn seconds(nanoseconds: u64) -> String {
    format!("{:.6}", nanoseconds as f64 / 1e9)
}

fn name(call: &RecordedCall) -> String {
    if call.abi == "x86_64" { call.name.clone() } else { format!("{}:{}", call.abi, call.name) }
}

fn call(call: &RecordedCall) -> String {
    let result = match (call.result, &call.error) {
        (None, _) => "?".into(),
        (Some(..=-512), Some(error)) => format!("? {error} (To be restarted)"),
        (Some(number), Some(error)) => {
            format!("-1 {error} ({})", Errno::from_raw(-number as i32).desc())
        }
        (Some(address), None) if groups::GIVE_ADDRESSES.contains(&call.name.as_str()) => {
            format!("{address:#x}")
        }
        (Some(number), None) => number.to_string(),
    };
    let site = call.site.as_ref().map(|site| {
        let symbol = site.symbol.as_ref().map(|symbol| format!(" {symbol}")).unwrap_or_default();
        let object = site.object.rsplit('/').next().unwrap_or_default();
        format!(" [{object}+{:#x}{symbol}]", site.offset)
    });
    let arguments = call.arguments.join(", ");
    let duration = seconds(call.duration_ns);
    format!("{}({arguments}) = {result} <{duration}>{}", name(call), site.unwrap_or_default())
}

impl Printer {
    pub fn line(&mut self, line: &Line) -> Option<String> {
        let (tid, text) = match line {
            Line::Call(made) => (made.tid, call(made)),
            Line::Signal { tid, signal, .. } => (*tid, format!("--- {signal} ---")),
            Line::Exit { tid, .. } => (*tid, "+++ exited +++".into()),
            _ => return None,
        };
        Some(if *self.first.get_or_insert(tid) == tid {
            text
        } else {
            format!("[pid {tid:5}] {text}")
        })
    }
}

#[derive(Clone, Default, Serialize)]
pub struct Total {
    pub name: String,
    pub calls: u64,
    pub errors: u64,
    pub duration_ns: u64,
}

#[derive(Default)]
pub struct Summary(BTreeMap<String, Total>);

impl Summary {
    pub fn add(&mut self, call: &RecordedCall) {
        let total = self.0.entry(name(call)).or_default();
        total.calls += 1;
        total.errors += u64::from(call.error.is_some());
        total.duration_ns += call.duration_ns;
    }

    /// Those that took longest first.
    pub fn totals(&self) -> Vec<Total> {
        let named =
            self.0.iter().map(|(name, total)| Total { name: name.clone(), ..total.clone() });
        let mut totals: Vec<_> = named.collect();
        totals.sort_by_key(|total| std::cmp::Reverse(total.duration_ns));
        totals
    }

    pub fn table(&self) -> String {
        let totals = self.totals();
        let sum = |part: fn(&Total) -> u64| totals.iter().map(part).sum::<u64>();
        let calls = sum(|one| one.calls);
        let errors = sum(|one| one.errors);
        let duration_ns = sum(|one| one.duration_ns);
        let row = |Total { name, calls, errors, duration_ns: own }: &Total| {
            let share = 100.0 * *own as f64 / duration_ns.max(1) as f64;
            let each = own / 1000 / calls.max(&1);
            format!("{share:6.2} {:>11} {each:11} {calls:9} {errors:9} {name}\n", seconds(*own))
        };
        let rule = "------ ----------- ----------- --------- --------- ----------------\n";
        let rows = totals.iter().map(row).collect::<String>();
        let total = Total { name: "total".into(), calls, errors, duration_ns };
        format!(
            "% time     seconds  usecs/call     calls    errors syscall\n{rule}{rows}{rule}{}",
            row(&total).trim_end()
        )
    }
}
