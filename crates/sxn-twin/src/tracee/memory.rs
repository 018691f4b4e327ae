//! What a tracee has: its memory, its descriptors and its status.

use std::fs::File;
use std::os::unix::fs::FileExt;

use rustix::process::{Pid, PidfdFlags, PidfdGetfdFlags, pidfd_getfd, pidfd_open};
use sxn_common::secrets::pair::Obstacle;

use super::{Tracee, remote};
use crate::areas::{Area, PAGE};
use crate::end::{End, Outcome, end};
use crate::vdso::{self, JUMP_BYTES};

/// The most that one call may carry.
pub const MOST_BYTES: u64 = 64 << 20;

impl Tracee {
    /// Again after an exec.
    pub fn open(&mut self) -> Outcome {
        let path = format!("/proc/{}/mem", self.tid);
        self.memory = Some(File::options().read(true).write(true).open(path)?.into());
        self.remote_device.set(None);
        for (device, _) in Area::all(self.tid)?.into_iter().filter_map(|area| area.file) {
            self.note_mapped_device(device)?;
        }
        self.process =
            Pid::from_raw(self.pid).map(|pid| pidfd_open(pid, PidfdFlags::empty())).transpose()?;
        self.vdso = vdso::address(self.tid)?;
        if self.read(self.vdso, 64)? != self.tracer.vdso.image[..64] {
            self.memory = None;
            return end(Obstacle::Unsupported, "it has another vDSO");
        }
        Ok(())
    }

    fn note_mapped_device(&self, device: u32) -> Outcome {
        if self.devices.borrow_mut().may_stall(device, self.tid)? {
            self.remote_device.set(Some(device));
        }
        Ok(())
    }

    /// It has just mapped the file that it has open as `number`.
    pub fn note_mapping(&self, number: u64) -> Outcome {
        self.note_mapped_device(remote::device_of(&self.descriptor(number)?)?)
    }

    /// Its memory, with these bytes at hand. Another thread fetches them if a file's server has
    /// them. It cannot do the access itself, since only the tracing thread may write where a tracee
    /// only reads.
    fn memory(&self, address: u64, length: usize) -> Outcome<&File> {
        let Some(memory) = &self.memory else {
            return end(Obstacle::Unsupported, "its memory is not open");
        };
        let is_in_vdso = address.wrapping_sub(self.vdso) < self.tracer.vdso.image.len() as u64;
        if let Some(device) = self.remote_device.get()
            && !is_in_vdso
        {
            let memory = memory.clone();
            remote::limit(device, move || {
                // The real access reports any error.
                _ = memory.read_at(&mut vec![0; length], address);
                Ok(())
            })?;
        }
        Ok(memory)
    }

    pub fn read(&self, address: u64, length: u64) -> Outcome<Vec<u8>> {
        if length > MOST_BYTES {
            return end(Obstacle::Limit, "a call carries too much");
        }
        let mut bytes = vec![0; length as usize];
        self.memory(address, bytes.len())?.read_exact_at(&mut bytes, address)?;
        Ok(bytes)
    }

    /// As much as can be read, as from a mapping that goes on past its file's end.
    pub fn read_some(&self, address: u64, length: u64) -> Outcome<Vec<u8>> {
        let mut bytes = vec![0; length.min(MOST_BYTES) as usize];
        let length = self.memory(address, bytes.len())?.read_at(&mut bytes, address).unwrap_or(0);
        bytes.truncate(length);
        Ok(bytes)
    }

    pub fn word(&self, address: u64) -> Outcome<u64> {
        let mut bytes = [0; 8];
        self.memory(address, bytes.len())?.read_exact_at(&mut bytes, address)?;
        Ok(u64::from_ne_bytes(bytes))
    }

    /// With its zero byte.
    pub fn text(&self, address: u64) -> Outcome<Vec<u8>> {
        const LONGEST: usize = 128 << 10;
        let mut text = Vec::new();
        while text.len() <= LONGEST {
            let at = address.wrapping_add(text.len() as u64);
            let part = self.read(at, (PAGE - at % PAGE).min(256 + text.len() as u64))?;
            match part.iter().position(|byte| *byte == 0) {
                Some(zero) => return Ok([&text[..], &part[..=zero]].concat()),
                None => text.extend(part),
            }
        }
        end(Obstacle::Limit, "a string has no end")
    }

    /// Even where it may only read, unless that is shared.
    pub fn write(&self, address: u64, bytes: &[u8]) -> Outcome {
        Ok(self.memory(address, bytes.len())?.write_all_at(bytes, address)?)
    }

    /// The very file that it has open, with its position.
    pub fn descriptor(&self, number: u64) -> Outcome<File> {
        let process = self
            .process
            .as_ref()
            .ok_or_else(|| End::new(Obstacle::Unsupported, "it is not open"))?;
        let file = File::from(pidfd_getfd(process, number as i32, PidfdGetfdFlags::empty())?);
        let device = remote::device_of(&file)?;
        if self.devices.borrow_mut().may_stall(device, self.tid)? {
            return Ok(remote::if_it_answers(file, device)?);
        }
        Ok(file)
    }

    /// The kernel puts a pair's state into effect whenever the tracer asks for access to its
    /// process.
    pub fn settle(&self) {
        _ = File::open(format!("/proc/{}/mem", self.tid));
    }

    /// Whether it has stopped within the bytes that [`Self::route_clocks`] replaces.
    pub fn is_entering_clock(&self, vdso_of: &Self) -> bool {
        let offset = self.registers.rip.wrapping_sub(vdso_of.vdso);
        self.tracer
            .vdso
            .beginnings()
            .any(|(at, _)| (at + 1..at + JUMP_BYTES as u64).contains(&offset))
    }

    pub fn route_clocks(&self) -> Outcome {
        self.tracer
            .vdso
            .patches()
            .iter()
            .try_for_each(|(at, code)| self.write(self.vdso + at, code))
    }

    pub fn restore_clocks(&self) -> Outcome {
        self.tracer.vdso.beginnings().try_for_each(|(at, code)| self.write(self.vdso + at, code))
    }
}
