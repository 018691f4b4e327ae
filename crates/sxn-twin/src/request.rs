//! A call as one side makes it: what is compared, and where its results go.

use sxn_common::secrets::pair::Obstacle;
use sxn_syscalls::memory::{Memory, Size};

use crate::end::{Outcome, end};
use crate::padding;
use crate::replay::{self, Argument, Kind};
use crate::tracee::{MOST_BYTES, Tracee, arguments, is_restart};

/// The kernel's own limit on vectors and messages.
const MOST_PARTS: u64 = 1024;
const MESSAGE_BYTES: u64 = 64;

/// How much of a place the kernel has written. No more may be copied: the rest can hold an old
/// secret.
#[derive(Clone, Copy, Debug)]
enum Written {
    OnSuccess,
    IfFound,
    IfInterrupted,
    /// It was compared beforehand.
    Always,
    ByResult(u64),
    /// On success, as much as the 32 bits at this address say.
    ByLength(u64),
}

#[derive(Debug)]
struct Output {
    address: u64,
    room: u64,
    written: Written,
    /// Clears what the kernel has skipped within it.
    tidy: Option<fn(&mut [u8])>,
}

#[derive(Debug)]
pub struct Request {
    pub call: i64,
    pub arguments: [u64; 6],
    pub kind: Kind,
    /// All that it tells the kernel, but for the data that it writes.
    print: Vec<u8>,
    /// The address and length of each part of its data.
    parts: Vec<(u64, u64)>,
    outputs: Vec<Output>,
}

fn number(bytes: &[u8], at: usize, length: usize) -> u64 {
    bytes[at..at + length].iter().rev().fold(0, |all, byte| all << 8 | u64::from(*byte))
}

fn vectors(tracee: &Tracee, address: u64, count: u64) -> Outcome<Vec<(u64, u64)>> {
    let all = tracee.read(address, 16 * count.min(MOST_PARTS))?;
    Ok(all.chunks(16).map(|one| (number(one, 0, 8), number(one, 8, 8))).collect())
}

fn describe(tracee: &Tracee, call: i64) -> Option<(Kind, Vec<Argument>)> {
    if !tracee.is_native() {
        return None;
    }
    replay::describe(call, &arguments(&tracee.registers))
}

impl Request {
    /// Only its kind, which takes no look at its memory.
    pub fn kind(tracee: &Tracee) -> Option<Kind> {
        Some(describe(tracee, tracee.registers.orig_rax as i64)?.0)
    }

    pub fn of(tracee: &Tracee, call: i64) -> Outcome<Self> {
        let arguments = arguments(&tracee.registers);
        let Some((kind, shape)) = describe(tracee, call) else {
            return end(Obstacle::Unsupported, format_args!("call {call} ({:#x})", arguments[1]));
        };
        let mut request = Self {
            call,
            arguments,
            kind,
            print: Vec::new(),
            parts: Vec::new(),
            outputs: Vec::new(),
        };
        for (index, argument) in shape.iter().enumerate() {
            request.take(tracee, index, *argument)?;
        }
        if matches!(kind, Kind::Reads(_)) {
            request.note(&request.length().to_ne_bytes())?;
        }
        Ok(request)
    }

    pub fn is_like(&self, other: &Self) -> bool {
        self.call == other.call && self.print == other.print
    }

    fn note(&mut self, bytes: &[u8]) -> Outcome {
        self.print.extend(bytes.len().to_ne_bytes().iter().chain(bytes));
        if self.print.len() as u64 > MOST_BYTES {
            end(Obstacle::Limit, "a call says too much")
        } else {
            Ok(())
        }
    }

    fn expect(&mut self, address: u64, room: u64, written: Written) {
        self.outputs.push(Output { address, room, written, tidy: None });
    }

    fn expect_records(&mut self, address: u64, room: u64, written: Written, tidy: fn(&mut [u8])) {
        self.outputs.push(Output { address, room, written, tidy: Some(tidy) });
    }

    fn size(&self, size: Size) -> u64 {
        match size {
            Size::Bytes(bytes) => bytes,
            Size::Each(index, bytes) => u64::from(self.arguments[index] as u32) * bytes,
            Size::Bits => u64::from(self.arguments[0] as u32).div_ceil(64) * 8,
        }
    }

    fn take(&mut self, tracee: &Tracee, index: usize, argument: Argument) -> Outcome {
        let value = self.arguments[index];
        let next = self.arguments.get(index + 1).copied().unwrap_or(0);
        match argument {
            Argument::Any => {}
            Argument::Int => self.note(&(value as u32).to_ne_bytes())?,
            Argument::Long => self.note(&value.to_ne_bytes())?,
            Argument::Place(Memory::Buffer) => self.parts.push((value, next)),
            Argument::Place(Memory::Vectors) => self.parts = vectors(tracee, value, next)?,
            _ if value == 0 => self.note(&[])?,
            Argument::Text => self.note(&tracee.text(value)?)?,
            Argument::Place(Memory::Counted(each)) => {
                self.take_place(tracee, Memory::Filled(each), value, self.arguments[index - 1])?;
            }
            Argument::Place(memory) => {
                self.note(&[1])?;
                self.take_place(tracee, memory, value, next)?;
            }
        }
        Ok(())
    }

    fn take_place(&mut self, tracee: &Tracee, memory: Memory, address: u64, next: u64) -> Outcome {
        match memory {
            Memory::Texts => {
                // The tracer serves nobody else meanwhile.
                const MOST_TEXTS: usize = 1 << 16;
                for (count, at) in (address..).step_by(8).enumerate() {
                    match tracee.word(at)? {
                        0 => break,
                        _ if count == MOST_TEXTS => {
                            return end(Obstacle::Limit, "a call says too much");
                        }
                        text => self.note(&tracee.text(text)?)?,
                    }
                }
                self.note(&[])?;
            }
            Memory::In(size) => self.note(&tracee.read(address, self.size(size))?)?,
            Memory::InOut(size) => {
                self.note(&tracee.read(address, self.size(size))?)?;
                self.expect(address, self.size(size), Written::Always);
            }
            Memory::Out(size) => self.expect(address, self.size(size), Written::OnSuccess),
            Memory::Filled(each) => {
                self.expect(address, u64::from(next as u32) * each, Written::ByResult(each))
            }
            Memory::Entries => {
                let room = u64::from(next as u32);
                self.expect_records(address, room, Written::ByResult(1), padding::clear_entries)
            }
            Memory::Found(bytes) => self.expect(address, bytes, Written::IfFound),
            Memory::Left(bytes) => self.expect(address, bytes, Written::IfInterrupted),
            Memory::Sized => {
                let room = tracee.read(next, 4)?;
                self.note(&room)?;
                self.expect(address, number(&room, 0, 4), Written::ByLength(next));
                self.expect(next, 4, Written::OnSuccess);
            }
            Memory::Polls => {
                let all = tracee.read(address, 8 * u64::from(next as u32))?;
                self.note(&all.chunks(8).flat_map(|one| &one[..6]).copied().collect::<Vec<_>>())?;
                self.expect(address, all.len() as u64, Written::OnSuccess);
            }
            Memory::Message => self.parts = self.take_message(tracee, address)?,
            Memory::Messages => {
                for at in (0..u64::from(next as u32).min(MOST_PARTS))
                    .map(|index| address + MESSAGE_BYTES * index)
                {
                    for (part, length) in self.take_message(tracee, at)? {
                        self.note(&tracee.read(part, length)?)?;
                    }
                    self.expect(at + 56, 4, Written::OnSuccess);
                }
            }
            _ => {}
        }
        Ok(())
    }

    /// A `msghdr`. Gives its data.
    fn take_message(&mut self, tracee: &Tracee, address: u64) -> Outcome<Vec<(u64, u64)>> {
        let header = tracee.read(address, 56)?;
        for (at, length_bytes) in [(0, 4), (32, 8)] {
            let place = number(&header, at, 8);
            let length_at = address + at as u64 + 8;
            let room = if place == 0 { 0 } else { number(&header, at + 8, length_bytes) };
            if self.kind == Kind::Writes {
                self.note(&tracee.read(place, room)?)?;
            } else {
                self.note(&room.to_ne_bytes())?;
                let written = Written::ByLength(length_at);
                match at {
                    0 => self.expect(place, room, written),
                    _ => self.expect_records(place, room, written, padding::clear_controls),
                }
                self.expect(
                    length_at,
                    if room == 0 && at == 0 { 0 } else { length_bytes as u64 },
                    Written::OnSuccess,
                );
            }
        }
        if self.kind != Kind::Writes {
            self.expect(address + 48, 4, Written::OnSuccess);
        }
        vectors(tracee, number(&header, 16, 8), number(&header, 24, 8))
    }

    /// Of its data, or of the room for that.
    pub fn length(&self) -> u64 {
        self.parts.iter().fold(0, |all, (_, length)| all.saturating_add(*length))
    }

    /// At most so much of its data.
    pub fn gather(&self, tracee: &Tracee, most: u64) -> Outcome<Vec<u8>> {
        if self.length().min(most) > MOST_BYTES {
            return end(Obstacle::Limit, "a call carries too much");
        }
        let mut all = Vec::new();
        for (address, length) in &self.parts {
            all.append(&mut tracee.read(*address, (*length).min(most - all.len() as u64))?);
        }
        Ok(all)
    }

    pub fn scatter(&self, tracee: &Tracee, mut bytes: &[u8]) -> Outcome {
        for (address, length) in &self.parts {
            let part;
            (part, bytes) = bytes.split_at((*length).min(bytes.len() as u64) as usize);
            tracee.write(*address, part)?;
        }
        Ok(())
    }

    /// Gives the twin, whose like call is `theirs`, all that this one has written besides its data.
    pub fn share_results(
        &self,
        original: &Tracee,
        theirs: &Self,
        twin: &Tracee,
        result: i64,
    ) -> Outcome {
        let is_interrupted = is_restart(result) || result == -i64::from(nix::libc::EINTR);
        for (ours, theirs) in self.outputs.iter().zip(&theirs.outputs) {
            let length = match ours.written {
                Written::Always => u64::MAX,
                Written::OnSuccess if result >= 0 => u64::MAX,
                Written::IfFound if result > 0 => u64::MAX,
                Written::IfInterrupted if is_interrupted => u64::MAX,
                Written::ByResult(each) if result >= 0 => result as u64 * each,
                Written::ByLength(at) if result >= 0 => number(&original.read(at, 4)?, 0, 4),
                _ => 0,
            };
            let mut bytes = original.read(ours.address, length.min(ours.room))?;
            if let Some(tidy) = ours.tidy {
                tidy(&mut bytes);
                original.write(ours.address, &bytes)?;
            }
            twin.write(theirs.address, &bytes)?;
        }
        Ok(())
    }
}
