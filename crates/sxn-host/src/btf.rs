//! Finds field offsets and function parameters in the kernel's BTF.
//!
//! Only an index is built, because the daemon wants a hundred facts out of 140,000 types.

use std::collections::HashMap;
use std::fs;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use sxn_common::btrfs;
use sxn_common::hooks::{Attachment, Hook};
use sxn_common::layout::{ABSENT, Field};

pub const PATH: &str = "/sys/kernel/btf/vmlinux";
/// Missing where overlayfs is built into the kernel, and until its module is loaded.
const OVERLAYFS_PATH: &str = "/sys/kernel/btf/overlay";
const BTRFS_PATH: &str = "/sys/kernel/btf/btrfs";

const STRUCT: u32 = 4;
const UNION: u32 = 5;
pub const TYPEDEF: u32 = 8;
pub const FUNCTION: u32 = 12;
/// typedef, volatile, const, restrict and type tag.
const ALIASES: [u32; 5] = [8, 9, 10, 11, 18];
/// About how much of a kernel's types there is for each that is indexed.
const BYTES_PER_NAME: usize = 48;

/// The bytes of a kernel's BTF, and of its overlayfs module's.
pub struct Files {
    pub kernel: Vec<u8>,
    pub overlayfs: Option<Vec<u8>>,
}

impl Files {
    pub fn of_running_kernel() -> Result<Self> {
        Ok(Self { kernel: fs::read(PATH)?, overlayfs: fs::read(OVERLAYFS_PATH).ok() })
    }

    pub fn parse(&self) -> Result<Btf<'_>> {
        let kernel = Btf::parse(&self.kernel)?;
        match &self.overlayfs {
            Some(module) => kernel.with_module(module),
            None => Ok(kernel),
        }
    }
}

/// Whether Btrfs is built into the kernel, or its module is loaded.
pub fn has_btrfs() -> bool {
    Path::new("/sys/fs/btrfs").exists()
}

/// Fails on a kernel that was built without BTF for its modules.
pub fn btrfs_layout() -> Result<btrfs::Layout> {
    let kernel = fs::read(PATH)?;
    let module = fs::read(BTRFS_PATH).ok();
    let mut btf = Btf::parse(&kernel)?;
    if let Some(module) = &module {
        btf = btf.with_module(module)?;
    }
    let offset = |source| {
        let offset =
            btf.locate(source).with_context(|| format!("the kernel's BTF lacks {source}"))?;
        anyhow::Ok(u16::try_from(offset)?)
    };
    let distance = offset("btrfs_inode.vfs_inode")?.checked_sub(offset("btrfs_inode.root")?);
    Ok(btrfs::Layout::new(
        distance.context("btrfs_inode has an unknown layout")?,
        offset("btrfs_root.root_key.objectid")?,
        offset("btrfs_root.root_item")?,
    ))
}

pub struct Btf<'a> {
    /// The kernel's, and then a module's, whose offsets go on from those.
    strings: Vec<&'a [u8]>,
    /// By type id, less one.
    types: Vec<Type<'a>>,
    named: HashMap<(u32, &'a [u8]), u32>,
}

#[derive(Clone, Copy)]
struct Type<'a> {
    kind: u32,
    /// The type that an alias or a function refers to, or the size of a struct.
    inner: u32,
    /// Members or parameters.
    items: &'a [u8],
}

fn word(bytes: &[u8], index: usize) -> Option<u32> {
    Some(u32::from_ne_bytes(*bytes.get(4 * index..)?.first_chunk()?))
}

impl<'a> Btf<'a> {
    pub fn parse(bytes: &'a [u8]) -> Result<Self> {
        Self { strings: Vec::new(), types: Vec::new(), named: HashMap::new() }.with_module(bytes)
    }

    fn with_module(self, bytes: &'a [u8]) -> Result<Self> {
        ensure!(bytes.starts_with(&0xeb9f_u16.to_ne_bytes()), "this is not BTF");
        Self::index(self, bytes)
            .context("the BTF is cut short, is only a module's, or has a kind of type that is newer than sxn")
    }

    fn index(mut btf: Self, bytes: &'a [u8]) -> Option<Self> {
        let body = bytes.get(word(bytes, 1)? as usize..)?;
        let section =
            |at| body.get(word(bytes, at)? as usize..)?.get(..word(bytes, at + 1)? as usize);
        let mut rest = section(2)?;
        btf.strings.push(section(4)?);
        btf.named.reserve(rest.len() / BYTES_PER_NAME);
        while !rest.is_empty() {
            let name = word(rest, 0)?;
            let info = word(rest, 1)?;
            let inner = word(rest, 2)?;
            let kind = info >> 24 & 0x1f;
            let count = info as usize & 0xffff;
            let length = match kind {
                1 | 14 | 17 => 4,
                3 => 12,
                STRUCT | UNION | 15 | 19 => 12 * count,
                6 | 13 => 8 * count,
                2 | 7..=12 | 16 | 18 => 0,
                _ => return None,
            };
            let items;
            (items, rest) = rest[12..].split_at_checked(length)?;
            btf.types.push(Type { kind, inner, items });
            if matches!(kind, STRUCT | TYPEDEF | FUNCTION) {
                let key = (kind, btf.string(name)?);
                btf.named.entry(key).or_insert(btf.types.len() as u32);
            }
        }
        Some(btf)
    }

    fn string(&self, offset: u32) -> Option<&'a [u8]> {
        let kernel = self.strings.first()?;
        let offset = offset as usize;
        let rest = match offset.checked_sub(kernel.len()) {
            Some(beyond) => self.strings.get(1)?.get(beyond..)?,
            None => &kernel[offset..],
        };
        rest.split(|byte| *byte == 0).next()
    }

    fn get(&self, id: u32) -> Option<Type<'a>> {
        self.types.get(id.checked_sub(1)? as usize).copied()
    }

    /// A member's offset in bytes and its type, looking into unnamed unions and structs too.
    fn member(&self, id: u32, name: &str, depth: u32) -> Option<(u32, u32)> {
        let outer = self.get(id)?;
        let depth = depth.checked_sub(1)?;
        if ALIASES.contains(&outer.kind) {
            return self.member(outer.inner, name, depth);
        }
        let members = matches!(outer.kind, STRUCT | UNION).then_some(outer.items)?;
        members.chunks(12).find_map(|member| {
            let id = word(member, 1)?;
            let offset = (word(member, 2)? & 0xff_ffff) / 8;
            match self.string(word(member, 0)?)? {
                b"" => self.member(id, name, depth).map(|(inner, id)| (offset + inner, id)),
                found => (found == name.as_bytes()).then_some((offset, id)),
            }
        })
    }

    /// The names of a function's parameters, if the kernel has that function.
    pub fn parameters(&self, function: &str) -> Option<Vec<&'a [u8]>> {
        let function = self.get(*self.named.get(&(FUNCTION, function.as_bytes()))?)?;
        self.get(function.inner)?.items.chunks(8).map(|item| self.string(word(item, 0)?)).collect()
    }

    /// The id of a struct, a typedef or a function.
    pub fn id(&self, kind: u32, name: &str) -> Option<u32> {
        self.named.get(&(kind, name.as_bytes())).copied()
    }

    pub fn can_override(&self) -> bool {
        self.parameters("bpf_override_return").is_some()
    }

    /// Resolves one of [`Field::sources`].
    fn locate(&self, source: &str) -> Option<u32> {
        if source.is_empty() {
            return Some(ABSENT);
        }
        if let Some((keyword, name)) = source.split_once(' ') {
            let kind = if keyword == "fn" { FUNCTION } else { STRUCT };
            return self.id(kind, name);
        }
        if let Some((function, wanted)) = source.strip_suffix(')').and_then(|s| s.split_once('(')) {
            let position =
                self.parameters(function)?.iter().position(|name| *name == wanted.as_bytes());
            return position.map(|position| position as u32);
        }
        let mut names = source.split('.');
        let root = *self.named.get(&(STRUCT, names.next()?.as_bytes()))?;
        if !source.contains('.') {
            return Some(self.get(root)?.inner);
        }
        let found = names.try_fold((0, root), |(offset, id), name| {
            self.member(id, name, 16).map(|(inner, id)| (offset + inner, id))
        });
        found.map(|(offset, _)| offset)
    }

    /// `None` if the kernel has none of the field's sources, and it is not optional.
    pub fn offset(&self, field: Field) -> Option<u32> {
        field.sources().iter().find_map(|source| self.locate(source))
    }

    /// The names of all functions that start with `prefix`, without it.
    pub fn functions(&self, prefix: &str) -> impl Iterator<Item = &'a str> {
        let names = self.named.keys().filter(|(kind, _)| *kind == FUNCTION);
        names.filter_map(move |(_, name)| str::from_utf8(name).ok()?.strip_prefix(prefix))
    }

    /// Fails, with the cause, if no program can be attached to `hook`.
    pub fn check(&self, hook: &Hook) -> Result<()> {
        let prefix = match hook.attachment {
            Attachment::Lsm => "bpf_lsm_",
            Attachment::Iterator => "bpf_iter_",
            Attachment::Tracepoint => "__traceiter_",
            Attachment::Fentry | Attachment::Fexit => "",
        };
        let function = format!("{prefix}{}", hook.target);
        let Some(found) = self.parameters(&function) else {
            bail!("this kernel has no {function}");
        };
        match hook.arguments {
            Some(expected) if found.len() != expected => {
                bail!("this kernel's {function} takes {} arguments, not {expected}", found.len())
            }
            _ => Ok(()),
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    /// `struct outer { int a; union { struct inner b; }; }`, `struct inner { int a; int c; }`
    /// and `int f(int a, int c)`.
    fn sample() -> Vec<u8> {
        let strings = b"\0outer\0inner\0a\0b\0c\0f\0";
        let outer = 1;
        let inner = 7;
        let a = 13;
        let b = 15;
        let c = 17;
        let f = 19;
        #[rustfmt::skip]
        let types = [
            0, 1 << 24, 4, 32,
            outer, STRUCT << 24 | 2, 16, a, 1, 0, 0, 3, 64,
            0, UNION << 24 | 1, 8, b, 4, 0,
            0, 10 << 24, 5,
            inner, STRUCT << 24 | 2, 8, a, 1, 0, c, 1, 32,
            0, 13 << 24 | 2, 1, a, 1, c, 1,
            f, FUNCTION << 24, 6,
        ];
        let length = size_of_val(&types) as u32;
        let header = [0x1_eb9f, 24, 0, length, length, strings.len() as u32];
        let words = header.iter().chain(&types).flat_map(|word| word.to_ne_bytes());
        words.chain(*strings).collect()
    }

    #[test]
    fn finds_members_through_unions_and_qualifiers() {
        let bytes = sample();
        let btf = Btf::parse(&bytes).unwrap();
        assert_eq!(btf.locate("outer.b.c"), Some(12));
        assert_eq!(btf.locate("f(c)"), Some(1));
        assert_eq!(btf.locate("outer.c"), None);
        assert_eq!(btf.locate("outer"), Some(16));
        assert_eq!(btf.locate("struct inner"), Some(5));
        assert_eq!(btf.locate("fn f"), Some(7));
        assert_eq!(btf.offset(Field::TaskStorage), None);
        assert_eq!(btf.offset(Field::InodeAcl), Some(ABSENT));
    }

    proptest! {
        #[test]
        fn damaged_btf_is_an_error_or_parses(at in 0usize..180, byte: u8, cut in 0usize..40) {
            let mut bytes = sample();
            bytes[at] = byte;
            let parsed = Btf::parse(&bytes[..bytes.len() - cut]);
            prop_assert!(cut == 0 || at < 24 || parsed.is_err());
            if let Ok(btf) = parsed {
                prop_assert!(btf.locate("outer.b.c").is_none_or(|offset| offset < 1 << 24));
            }
        }
    }
}
