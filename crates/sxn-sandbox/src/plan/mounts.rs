//! The mounts that this process sees.

use anyhow::{Context, Result};

use super::names::Name;

pub struct Mount {
    pub name: Name,
    /// The type of its filesystem.
    pub kind: Vec<u8>,
}

pub fn all() -> Result<Vec<Mount>> {
    let table = std::fs::read("/proc/self/mounts").context("cannot read /proc/self/mounts")?;
    Ok(table.split(|byte| *byte == b'\n').filter_map(parse).collect())
}

fn parse(line: &[u8]) -> Option<Mount> {
    let mut fields = line.split(|byte| *byte == b' ').skip(1);
    let name = sxn_proc::from_octal(fields.next()?);
    let kind = fields.next()?.to_vec();
    Some(Mount { name, kind })
}
