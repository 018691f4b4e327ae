//! Turns what the kernel's recorder writes into the lines of a recording.

use std::collections::{BTreeMap, HashMap};
use std::fs::{self, File};
use std::os::unix::fs::OpenOptionsExt;
use std::path::PathBuf;

use nix::errno::Errno;
use nix::libc::O_PATH;
use sxn_api::text::{ELLIPSIS, escape};
use sxn_common::calls::index::I386;
use sxn_common::calls::trace::{CUT, Kind, Trace, UNREAD};
use sxn_proc::{Area, is_nameless};
use sxn_syscalls::{constants, ways};

use super::{ANONYMOUS, Line, RecordedCall, Site, UNKNOWN, VDSO};
use crate::elf::root::{from_bytes, reopen};
use crate::elf::{Elf, Symbols};

#[derive(Clone, Copy)]
enum Backing {
    /// A build, and the address at which its file would start.
    File(usize, u64),
    Named(&'static str),
}

#[derive(Clone, Default)]
struct Process {
    /// By their start: their end, and what is there.
    code: BTreeMap<u64, (u64, Backing)>,
    threads: u32,
    /// False between the recorder's own fork and the exec of the command.
    started: bool,
}

struct Build {
    path: String,
    size: u64,
    /// Opened when it is first seen, and read when it is first needed.
    file: Option<File>,
    contents: Option<(Elf, Symbols)>,
}

#[derive(Default)]
pub struct Tracker {
    processes: HashMap<u32, Process>,
    /// For each thread, the objects of the call under way.
    paths: HashMap<u32, Vec<Option<String>>>,
    builds: Vec<Build>,
    /// By path, size and inode number.
    known: HashMap<(Vec<u8>, u64, u64), usize>,
    start: Option<u64>,
    pub calls: u64,
}

impl Build {
    fn contents(&mut self) -> Option<&(Elf, Symbols)> {
        if let Some(elf) = self.file.take().and_then(|file| Elf::read(&file).ok()) {
            let symbols = elf.symbols();
            self.contents = Some((elf, symbols));
        }
        self.contents.as_ref()
    }
}

impl Process {
    fn map(&mut self, start: u64, end: u64, backing: Backing) {
        let touched = self.code.range(..end).rev().take_while(|(_, (until, _))| *until > start);
        for (from, (until, old)) in touched.map(|(from, old)| (*from, *old)).collect::<Vec<_>>() {
            self.code.remove(&from);
            self.code.extend((from < start).then_some((from, (start, old))));
            self.code.extend((end < until).then_some((end, (until, old))));
        }
        self.code.insert(start, (end, backing));
    }

    fn at(&self, address: u64) -> Option<Backing> {
        let (_, (end, backing)) = self.code.range(..=address).next_back()?;
        (address < *end).then_some(*backing)
    }
}

/// A trace's texts, each with whether it is cut.
fn texts<'a>(trace: &Trace, mut bytes: &'a [u8]) -> [Option<(&'a [u8], bool)>; 2] {
    trace.lengths.map(|length| {
        let text = bytes.split_off(..usize::from(length & !(CUT | UNREAD)))?;
        (length & UNREAD == 0).then_some((text, length & CUT != 0))
    })
}

fn path_text((path, is_cut): (&[u8], bool)) -> String {
    format!("{}{}", if is_cut { ELLIPSIS } else { "" }, escape(path))
}

fn error_name(result: i64) -> Option<String> {
    Some(match result.checked_neg().filter(|number| (1..4096).contains(number))? {
        512 => "ERESTARTSYS".into(),
        513 => "ERESTARTNOINTR".into(),
        514 => "ERESTARTNOHAND".into(),
        516 => "ERESTART_RESTARTBLOCK".into(),
        number => format!("{:?}", Errno::from_raw(number as i32)),
    })
}

impl Tracker {
    pub fn take(&mut self, trace: &Trace, bytes: &[u8]) -> Option<Line> {
        let Trace { pid, tid, values, .. } = *trace;
        let texts = texts(trace, bytes);
        let line = match Kind::from_number(trace.kind.into())? {
            Kind::Call | Kind::Unfinished => return self.call(trace, texts),
            Kind::Mapping => self.mapping(pid, values, texts[0]?.0)?,
            Kind::Path => {
                let paths = self.paths.entry(tid).or_default();
                let which = values[0] as usize & 1;
                paths.resize(paths.len().max(which + 1), None);
                paths[which] = texts[0].map(path_text);
                return None;
            }
            Kind::Fork => {
                let child_pid = values[0] as u32;
                let child_tid = values[1] as u32;
                if child_pid != pid {
                    let copy = self.processes.get(&pid).cloned().unwrap_or_default();
                    self.processes.insert(child_pid, Process { threads: 0, ..copy });
                }
                self.processes.entry(child_pid).or_default().threads += 1;
                Line::Fork { pid, child_pid, child_tid }
            }
            Kind::Program => {
                let process = self.processes.entry(pid).or_default();
                let running = values[0] != 0;
                if !running {
                    *process = Process::default();
                }
                process.started = true;
                process.threads += 1;
                Line::Program { pid, tid, path: path_text(texts[0]?), running }
            }
            Kind::Signal => {
                Line::Signal { pid, tid, signal: constants::set("signal")?.show(values[0] as u32) }
            }
            Kind::Exit => {
                let process = self.processes.get_mut(&pid)?;
                process.threads = process.threads.saturating_sub(1);
                let started = process.started;
                if process.threads == 0 {
                    self.processes.remove(&pid);
                }
                return started.then_some(Line::Exit { pid, tid });
            }
        };
        self.processes.get(&pid)?.started.then_some(line)
    }

    fn mapping(&mut self, pid: u32, values: [u64; 9], path: &[u8]) -> Option<Line> {
        let [start, end, offset, size, is_special, inode, ..] = values;
        let backing = match path {
            [] if is_special != 0 => Backing::Named(VDSO),
            _ if path.is_empty() || is_nameless(path) => Backing::Named(ANONYMOUS),
            _ => {
                let build =
                    *self.known.entry((path.to_vec(), size, inode)).or_insert(self.builds.len());
                if build == self.builds.len() {
                    // The process may have gone, and the file may have been replaced.
                    let places: [PathBuf; 3] = [
                        format!("/proc/{pid}/map_files/{start:x}-{end:x}").into(),
                        from_bytes(&[format!("/proc/{pid}/root").as_bytes(), path].concat()).into(),
                        from_bytes(path).into(),
                    ];
                    let open = |place| {
                        reopen(&File::options().read(true).custom_flags(O_PATH).open(place).ok()?)
                            .ok()
                    };
                    let mut files = places.iter().filter_map(open);
                    let file =
                        files.find(|file| file.metadata().is_ok_and(|found| found.len() == size));
                    self.builds.push(Build { path: escape(path), size, file, contents: None });
                }
                Backing::File(build, start.wrapping_sub(offset))
            }
        };
        self.processes.get_mut(&pid)?.map(start, end, backing);
        if let Backing::File(build, _) = backing { Some(Line::Load { pid, build }) } else { None }
    }

    /// For an address whose mapping went unseen: the kernel may skip that program, and `mremap`
    /// does not run it.
    fn read_mapping(&mut self, pid: u32, address: u64) -> Option<()> {
        let area = Area::all(pid)
            .ok()?
            .into_iter()
            .find(|area| (area.start..area.end).contains(&address))?;
        let size = fs::metadata(area.link(pid)).map_or(0, |file| file.len());
        let inode = area.file.unwrap_or_default().1;
        let values = [
            area.start,
            area.end,
            area.offset,
            size,
            (area.name == VDSO.as_bytes()).into(),
            inode,
            0,
            0,
            0,
        ];
        self.mapping(pid, values, if area.name.starts_with(b"/") { &area.name } else { b"" });
        Some(())
    }

    fn site(&mut self, pid: u32, address: u64) -> Site {
        let find = |this: &Self| this.processes.get(&pid)?.at(address);
        let backing =
            find(self).or_else(|| self.read_mapping(pid, address).and_then(|()| find(self)));
        match backing.unwrap_or(Backing::Named(UNKNOWN)) {
            Backing::Named(name) => {
                Site { object: name.into(), offset: address, symbol: None, build: None }
            }
            Backing::File(index, base) => {
                let build = &mut self.builds[index];
                let offset = address.wrapping_sub(base);
                let symbol =
                    build.contents().and_then(|(elf, symbols)| symbols.at(elf.address(offset)?));
                Site {
                    symbol: symbol.map(str::to_owned),
                    object: build.path.clone(),
                    offset,
                    build: Some(index),
                }
            }
        }
    }

    fn call(&mut self, trace: &Trace, texts: [Option<(&[u8], bool)>; 2]) -> Option<Line> {
        let Trace { pid, tid, values, .. } = *trace;
        let index = u32::from(trace.index);
        let paths = self.paths.remove(&tid).unwrap_or_default();
        let name = ways::name(index, trace.number as u32);
        let returned = u32::from(trace.kind) == Kind::Call as u32;
        let started = self.processes.get(&pid).is_some_and(|process| process.started);
        if !started && (!name.starts_with("execve") || values[7] != 0 || !returned) {
            return None;
        }
        let registers = values.first_chunk()?;
        let mut arguments = ways::show_arguments(index, registers);
        let kinds = match ways::by_index(index) {
            Some(way) if index < I386 => &way.native.arguments[..],
            _ => &[],
        };
        let strings =
            arguments.iter_mut().zip(kinds).filter(|(_, argument)| argument.kind.is_string());
        for ((shown, _), text) in strings.zip(texts) {
            if returned && let Some((text, is_cut)) = text {
                *shown = format!(
                    "\"{}\"{}",
                    escape(text).replace('"', "\\x22"),
                    if is_cut { "..." } else { "" }
                );
            }
        }
        // The 32-bit entry's result has only that many bits.
        let result =
            if ways::abi(index) == "i386" { i64::from(values[7] as i32) } else { values[7] as i64 };
        self.calls += 1;
        Some(Line::Call(Box::new(RecordedCall {
            pid,
            tid,
            time_ns: trace.time.saturating_sub(*self.start.get_or_insert(trace.time)),
            name,
            number: trace.number as u32,
            abi: ways::abi(index).into(),
            values: registers[..arguments.len()].to_vec(),
            arguments,
            paths,
            result: returned.then_some(result),
            error: if returned { error_name(result) } else { None },
            duration_ns: values[8],
            site: started.then(|| self.site(pid, values[6].wrapping_sub(2))),
        })))
    }

    /// The objects' lines. This reads every file that has been mapped.
    pub fn objects(&mut self) -> impl Iterator<Item = Line> {
        self.builds.iter_mut().enumerate().map(|(index, build)| {
            let elf = build.contents.take().map(|(elf, _)| elf);
            let elf = elf.or_else(|| Elf::read(&build.file.take()?).ok());
            let sha256 = elf.map(|elf| hex::encode(elf.sha256()));
            Line::Object { build: index, path: build.path.clone(), size: build.size, sha256 }
        })
    }
}
