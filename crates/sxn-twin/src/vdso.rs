//! The vDSO is the one piece of code that every process has. Its spare end holds the tracer's code,
//! and its clocks are made into calls, so that a process and its twin see the same time.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;

use anyhow::{Context, ensure};
use nix::libc;
use object::{Object, ObjectSymbol};

use crate::areas::Area;
use crate::sys::Registers;

const FUNCTIONS: [(&str, i64); 5] = [
    ("__vdso_clock_gettime", libc::SYS_clock_gettime),
    ("__vdso_gettimeofday", libc::SYS_gettimeofday),
    ("__vdso_time", libc::SYS_time),
    ("__vdso_getcpu", libc::SYS_getcpu),
    ("__vdso_getrandom", libc::SYS_getrandom),
];
/// The spare end holds a call of eight bytes for each function, then [`NAME`], then the [`stub`].
const SPARE: usize = 192;
pub const NAME: &[u8; 16] = b"sxn-twin\0\0\0\0\0\0\0\0";
pub const JUMP_BYTES: usize = 5;
pub const SYSCALL: [u8; 2] = [0x0f, 0x05];
/// Where in the stub its call is.
pub const STUB_CALL: u64 = 7;

pub struct Vdso {
    pub image: Vec<u8>,
    /// The offset of each function, and its call.
    functions: Vec<(usize, i64)>,
}

/// Where a process has it.
pub fn address(tid: i32) -> std::io::Result<u64> {
    let words = fs::read(format!("/proc/{tid}/auxv"))?;
    let (words, _) = words.as_chunks::<8>();
    let entry =
        words.chunks_exact(2).find(|entry| u64::from_ne_bytes(entry[0]) == libc::AT_SYSINFO_EHDR);
    Ok(entry.map_or(0, |entry| u64::from_ne_bytes(entry[1])))
}

impl Vdso {
    pub fn own() -> anyhow::Result<Self> {
        let areas = Area::all("self")?;
        let area = areas.iter().find(|area| area.name == b"[vdso]").context("there is no vDSO")?;
        let mut image = vec![0; area.bytes() as usize];
        File::open("/proc/self/mem")?.read_exact_at(&mut image, area.start)?;
        let has_room = image.iter().rev().take(SPARE).all(|byte| *byte == 0);
        ensure!(has_room, "this kernel's vDSO has no {SPARE} bytes to spare");
        let elf = object::File::parse(&*image).map_err(anyhow::Error::msg)?;
        let offset = |name| elf.dynamic_symbols().find(|symbol| symbol.name() == Ok(name));
        let found = FUNCTIONS
            .iter()
            .filter_map(|(name, call)| Some((offset(*name)?.address() as usize, *call)));
        Ok(Self { functions: found.collect(), image })
    }

    fn spare(&self) -> usize {
        self.image.len() - SPARE
    }

    pub fn name_offset(&self) -> u64 {
        (self.spare() + 8 * FUNCTIONS.len()) as u64
    }

    pub fn stub_offset(&self) -> u64 {
        self.name_offset() + NAME.len() as u64
    }

    /// Offsets and bytes, in the order in which to write them. Only a jump replaces any code, so a
    /// thread can be within a function when that is undone.
    pub fn patches(&self) -> Vec<(u64, Vec<u8>)> {
        let patch = |(index, (function, call)): (usize, &(usize, i64))| {
            let target = self.spare() + 8 * index;
            let distance = (target - function - JUMP_BYTES) as u32;
            let code = [&[0xb8][..], &(*call as u32).to_le_bytes(), &SYSCALL, &[0xc3]].concat();
            [
                (target as u64, code),
                (*function as u64, [&[0xe9][..], &distance.to_le_bytes()].concat()),
            ]
        };
        self.functions.iter().enumerate().flat_map(patch).collect()
    }

    /// What the jumps have replaced.
    pub fn beginnings(&self) -> impl Iterator<Item = (u64, &[u8])> {
        self.functions.iter().map(|(at, _)| (*at as u64, &self.image[*at..][..JUMP_BYTES]))
    }
}

/// [`NAME`], and code that makes one call and then goes on with the registers `after`. The tracer
/// stops it right after the call, so the rest runs only if the tracer has died. A child of the call
/// then exits.
pub fn stub(after: &Registers, is_clone: bool) -> Vec<u8> {
    const EXIT: [u8; STUB_CALL as usize] = [0xb8, libc::SYS_exit as u8, 0, 0, 0, 0x0f, 0x05];
    // mov rcx, rax; jrcxz EXIT. Neither changes a flag.
    const IF_CHILD: [u8; 5] = [0x48, 0x89, 0xc1, 0xe3, -14i8 as u8];
    const JUMP_TO_NEXT_WORD: [u8; 6] = [0xff, 0x25, 0, 0, 0, 0];
    let mut code = [&NAME[..], &EXIT, &SYSCALL, if is_clone { &IF_CHILD } else { &[] }].concat();
    let Registers { rax, rcx, rdx, rsi, rdi, r8, r9, r10, r11, rip, .. } = *after;
    for (number, value) in
        [(0, rax), (1, rcx), (2, rdx), (6, rsi), (7, rdi), (8, r8), (9, r9), (10, r10), (11, r11)]
    {
        code.extend([0x48 + number / 8, 0xb8 + number % 8].into_iter().chain(value.to_le_bytes()));
    }
    [&code[..], &JUMP_TO_NEXT_WORD, &rip.to_le_bytes()].concat()
}
