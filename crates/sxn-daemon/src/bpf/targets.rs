//! The part of the kernel's BTF that aya needs to load a program: the id of what it attaches to.
//!
//! Given the whole, aya would parse 140,000 types, and read the names of all functions again for
//! each program.

use std::collections::BTreeMap;

use anyhow::Result;
use sxn_common::component::Component;
use sxn_common::hooks::Attachment;
use sxn_host::btf::{Btf, FUNCTION, TYPEDEF};

const POINTER: u32 = 2;
const LSM_PREFIX: &str = "bpf_lsm_";

/// The kind and the name of each, by its id.
pub struct Targets(BTreeMap<u32, (u32, String)>);

impl Targets {
    pub fn of(btf: &Btf) -> Self {
        // A guard can go to any LSM hook.
        let lsm_hooks = btf.functions(LSM_PREFIX).map(|hook| (Attachment::Lsm, hook));
        let hooks = Component::ALL.iter().flat_map(|component| component.hooks());
        let hooks = hooks.flat_map(|hook| hook.alternatives());
        let mut targets = BTreeMap::new();
        for (attachment, target) in lsm_hooks.chain(hooks.map(|it| (it.attachment, it.target))) {
            let (kind, prefix) = match attachment {
                Attachment::Lsm => (FUNCTION, LSM_PREFIX),
                Attachment::Iterator => (FUNCTION, "bpf_iter_"),
                Attachment::Tracepoint => (TYPEDEF, "btf_trace_"),
                Attachment::Fentry | Attachment::Fexit => (FUNCTION, ""),
            };
            let name = format!("{prefix}{target}");
            if let Some(id) = btf.id(kind, &name) {
                targets.insert(id, (kind, name));
            }
        }
        Self(targets)
    }

    /// A type's id is its position, so every other type leaves a nameless pointer.
    pub fn to_btf(&self) -> Result<aya::Btf> {
        const MAGIC_AND_VERSION: u32 = 0x0001_eb9f;
        const HEADER_BYTES: u32 = 24;
        let last = self.0.keys().last().copied().unwrap_or(0);
        let mut types = vec![[0, POINTER << 24, 0]; last as usize];
        let mut strings = vec![0];
        for (id, (kind, name)) in &self.0 {
            types[*id as usize - 1] = [strings.len() as u32, kind << 24, 0];
            strings.extend(name.bytes().chain([0]));
        }
        let types: &[u8] = bytemuck::cast_slice(&types);
        let length = types.len() as u32;
        let header = [MAGIC_AND_VERSION, HEADER_BYTES, 0, length, length, strings.len() as u32];
        let bytes = [bytemuck::bytes_of(&header), types, &strings].concat();
        Ok(aya::Btf::parse(&bytes, Default::default())?)
    }
}

#[cfg(test)]
mod tests {
    use aya_obj::btf::BtfKind;

    use super::*;

    #[test]
    fn each_target_keeps_its_id() {
        let targets = [(3, (TYPEDEF, "a".into())), (70_000, (FUNCTION, "b".into()))];
        let btf = Targets(targets.into()).to_btf().unwrap();
        assert_eq!(btf.id_by_type_name_kind("a", BtfKind::Typedef).unwrap(), 3);
        assert_eq!(btf.id_by_type_name_kind("b", BtfKind::Func).unwrap(), 70_000);
        assert!(btf.id_by_type_name_kind("a", BtfKind::Func).is_err());
    }
}
