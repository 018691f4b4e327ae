//! The one table of x86-64 system calls and their arguments.

#![forbid(unsafe_code)]

pub mod constants;
pub mod groups;
pub mod guard;
pub mod memory;
pub mod ways;

use std::cmp::Ordering;
use std::collections::BTreeMap;
use std::fmt;
use std::hash::{Hash, Hasher};
use std::sync::LazyLock;

use sxn_common::calls::index::I386;

use crate::constants::Set;
use crate::memory::Memory;

#[derive(Clone, Copy, Debug)]
pub enum Kind {
    /// 32 bits with a sign.
    Int,
    Long,
    Size,
    Hex,
    Ptr,
    /// Permission bits.
    Mode,
    /// A string, which the kernel reads for itself.
    Text,
    /// A string that names a file, whose object an LSM hook gets.
    Path,
    /// 32 bits that say what the call is to do: one of several values, flags, or both.
    Selector(&'static Set),
}

#[derive(Clone, Copy, Debug)]
pub struct Argument {
    pub name: &'static str,
    pub kind: Kind,
    /// For a pointer, where the table says.
    pub memory: Option<Memory>,
}

/// Calls compare by name.
pub struct Call {
    pub number: u32,
    pub name: &'static str,
    pub arguments: Vec<Argument>,
    entry: &'static str,
    hooks: &'static str,
}

/// The lines of a table, without its comments.
fn lines(table: &'static str) -> impl Iterator<Item = &'static str> {
    table.lines().filter(|line| !line.starts_with('#'))
}

static CALLS: LazyLock<Vec<Call>> =
    LazyLock::new(|| lines(include_str!("x86_64.txt")).map(Call::parse).collect());
static BY_NAME: LazyLock<BTreeMap<&str, &Call>> =
    LazyLock::new(|| all().iter().map(|call| (call.name, call)).collect());

static UNNAMED: LazyLock<Vec<Call>> = LazyLock::new(|| {
    let is_free = |number: &u32| all().binary_search_by_key(number, |call| call.number).is_err();
    (0..I386).filter(is_free).map(Call::unnamed).collect()
});

/// In the order of their numbers.
pub fn all() -> &'static [Call] {
    &CALLS
}

/// Also takes what strace calls a call that it does not know, such as `syscall_0x1d9`.
pub fn by_name(name: &str) -> Option<&'static Call> {
    match name.strip_prefix("syscall_0x") {
        Some(digits) => by_number(u64::from_str_radix(digits, 16).ok()?),
        None => BY_NAME.get(name).copied(),
    }
}

/// A number that is not in the table, but that a later kernel may use, gives a call with no
/// arguments.
pub fn by_number(number: u64) -> Option<&'static Call> {
    let find = |calls: &'static [Call]| {
        let index = calls.binary_search_by_key(&number, |call| call.number.into());
        index.ok().map(|index| &calls[index])
    };
    find(all()).or_else(|| find(&UNNAMED))
}

impl Call {
    fn parse(line: &'static str) -> Self {
        let (line, hooks) = line.split_once(" | ").unwrap_or((line, ""));
        let mut words = line.split(' ');
        let number = words.next().and_then(|word| word.parse().ok()).expect("a call has a number");
        let name = words.next().expect("a call has a name");
        let (name, entry) = name.split_once('=').unwrap_or((name, name));
        let words: Vec<_> =
            words.map(|word| word.split_once(':').unwrap_or((word, "int"))).collect();
        let names: Vec<_> = words.iter().map(|(name, _)| *name).collect();
        let arguments = words.iter().map(|(name, kind)| Argument::parse(name, kind, &names));
        Self { number, name, entry, hooks, arguments: arguments.collect() }
    }

    fn unnamed(number: u32) -> Self {
        let name = format!("syscall_{number:#x}").leak();
        Self { number, name, entry: "", hooks: "", arguments: Vec::new() }
    }

    /// False for a call that is known only by its number.
    pub fn is_named(&self) -> bool {
        !self.entry.is_empty()
    }

    /// The position of the argument called `name`.
    pub fn position(&self, name: &str) -> Option<usize> {
        self.arguments.iter().position(|argument| argument.name == name)
    }

    /// The positions of the arguments that a path pattern can constrain.
    pub fn paths(&self) -> impl Iterator<Item = usize> {
        (0..self.arguments.len()).filter(|at| matches!(self.arguments[*at].kind, Kind::Path))
    }

    pub fn is_in(&self, group: &[&str]) -> bool {
        group.contains(&self.name)
    }
}

impl Argument {
    /// `names` are those of all its call's arguments.
    fn parse(name: &'static str, kind: &str, names: &[&str]) -> Self {
        let memory = Memory::parse(kind, names);
        let kind = match kind {
            _ if memory.is_some() => {
                assert!(constants::set(kind).is_none(), "{kind} has two meanings");
                Kind::Ptr
            }
            "int" => Kind::Int,
            "long" => Kind::Long,
            "size" => Kind::Size,
            "hex" => Kind::Hex,
            "ptr" => Kind::Ptr,
            "mode" => Kind::Mode,
            "text" => Kind::Text,
            "path" => Kind::Path,
            set => Kind::Selector(constants::set(set).expect("the table names only known sets")),
        };
        Self { name, kind, memory }
    }
}

impl Kind {
    /// The bits of the register that the kernel reads. The rest may hold anything.
    pub fn mask(self) -> u64 {
        match self {
            Self::Int | Self::Selector(_) => u32::MAX.into(),
            Self::Mode => u16::MAX.into(),
            _ => u64::MAX,
        }
    }

    pub fn is_string(self) -> bool {
        matches!(self, Self::Text | Self::Path)
    }

    /// A value as C would spell it.
    pub fn show(self, value: u64) -> String {
        match (self, value & self.mask()) {
            (Self::Selector(set), value) => set.show(value as u32),
            (Self::Int, value) => (value as i32).to_string(),
            (Self::Long, value) => (value as i64).to_string(),
            (Self::Ptr | Self::Text | Self::Path, 0) => "NULL".into(),
            (Self::Size, value) | (_, value @ 0) => value.to_string(),
            (Self::Mode, value) => format!("0{value:o}"),
            (_, value) => format!("{value:#x}"),
        }
    }

    /// Reads what [`Self::show`] writes. The error is the word that has no meaning.
    pub fn read(self, text: &str) -> Result<u64, &str> {
        let part = |word: &str| match self {
            Self::Selector(set) if let Some(value) = set.value(word) => Some(value.into()),
            _ if word.eq_ignore_ascii_case("NULL") => Some(0),
            _ if let Some(digits) = word.strip_prefix("0x") => u64::from_str_radix(digits, 16).ok(),
            _ if word.starts_with('0') => u64::from_str_radix(word, 8).ok(),
            _ => word.parse().ok().or(word.parse::<i64>().ok().map(|value| value as u64)),
        };
        let mut words = text.split('|').map(str::trim);
        words.try_fold(0, |all, word| part(word).map(|value| all | value).ok_or(word))
    }
}

impl fmt::Debug for Call {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(self.name)
    }
}

impl Ord for Call {
    fn cmp(&self, other: &Self) -> Ordering {
        self.name.cmp(other.name)
    }
}

impl PartialOrd for Call {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for Call {
    fn eq(&self, other: &Self) -> bool {
        self.number == other.number
    }
}

impl Eq for Call {}

impl Hash for Call {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.number.hash(state);
    }
}
