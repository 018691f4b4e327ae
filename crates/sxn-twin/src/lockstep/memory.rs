//! The two memories: keeping them apart, finding that they agree, and making one into the other.

use std::fs::File;
use std::os::unix::fs::FileExt;

use nix::libc::{self, PROT_NONE, PROT_WRITE};
use rustix::fs::{OFlags, fcntl_getfl};
use sxn_common::secrets::pair::Obstacle;

use super::Lockstep;
use super::inputs::object;
use crate::areas::{self, Area, PAGE, Piece};
use crate::end::{Outcome, end};
use crate::tracee::Tracee;
use crate::{substitute, sys};

const MOST_MEMORY: u64 = 16 << 30;
const MOST_SHARED: u64 = 256 << 20;
/// What is dealt with at once.
const STRIDE: u64 = 2 << 20;
/// The size of the words in which the kernel tells a thread its CPU, for `rseq`.
const CPU_WORDS: usize = 32;

/// A reservation of addresses, as runtimes make them by the gigabyte.
fn is_void(area: &Area) -> bool {
    area.protection == PROT_NONE && area.bytes() > MOST_SHARED
}

fn check_size(areas: &[Area]) -> Outcome {
    let sum =
        |counts: fn(&&Area) -> bool| areas.iter().filter(counts).map(Area::bytes).sum::<u64>();
    if sum(|area| !is_void(area)) > MOST_MEMORY || sum(|area| area.is_shared) > MOST_SHARED {
        end(Obstacle::Limit, "it has too much memory")
    } else {
        Ok(())
    }
}

/// Whether a process can have a twin.
pub fn check(process: &Tracee) -> Outcome {
    let areas = Area::all(process.tid)?;
    // Its requests could run within any call, and so under that call's ticket.
    if areas.iter().any(|area| area.name.starts_with(b"anon_inode:[io_uring]")) {
        return end(Obstacle::Unsupported, "it uses io_uring");
    }
    check_size(&areas)
}

async fn map_afresh(process: &mut Tracee, start: u64, end: u64, protection: i32) -> Outcome {
    let flags =
        (libc::MAP_FIXED | libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE) as u64;
    process
        .make(libc::SYS_mmap, &[start, end - start, protection as u64, flags, u64::MAX])
        .await
        .map(drop)
}

fn page(process: &Tracee, address: u64) -> Outcome<Vec<u8>> {
    let mut bytes = process.read_some(address, PAGE)?;
    bytes.resize(PAGE as usize, 0);
    Ok(bytes)
}

/// For each page: zero if it is as it was mapped, and otherwise its frame; `None` if that is
/// hidden.
fn frames(table: &File, start: u64, end: u64) -> Outcome<Vec<Option<u64>>> {
    let present = 1 << 63;
    let swapped = 1 << 62;
    let of_file = 1 << 61;
    let frame = (1 << 55) - 1;
    let mut entries = vec![0; ((end - start) / PAGE * 8) as usize];
    table.read_exact_at(&mut entries, start / PAGE * 8)?;
    let meaning = |entry: &[u8; 8]| match u64::from_ne_bytes(*entry) {
        entry if entry & of_file != 0 || entry & (present | swapped) == 0 => Some(0),
        entry => (entry & frame != 0).then_some(entry & (present | swapped | frame)),
    };
    Ok(entries.as_chunks().0.iter().map(meaning).collect())
}

impl Lockstep {
    pub(super) async fn unshare_memory(&mut self) -> Outcome {
        for area in Area::all(self.twin.tid)?.iter().filter(|area| area.is_shared) {
            map_afresh(&mut self.twin, area.start, area.end, area.protection).await?;
            for start in (area.start..area.end).step_by(STRIDE as usize) {
                let bytes = self.hold.original.read_some(start, STRIDE.min(area.end - start))?;
                let pages = (start..).step_by(PAGE as usize).zip(bytes.chunks(PAGE as usize));
                for (address, page) in pages.filter(|(_, page)| page.iter().any(|byte| *byte != 0))
                {
                    self.twin.write(address, page)?;
                }
            }
        }
        Ok(())
    }

    fn is_secret(&self, area: &Area) -> bool {
        area.file.as_ref().is_some_and(|file| self.mapped.contains(file))
    }

    /// A look below a stack makes it grow, so both are as deep afterwards.
    fn layouts(&self) -> Outcome<[Vec<Area>; 2]> {
        let original = &self.hold.original;
        let twin = &self.twin;
        let look = || Outcome::Ok([Area::all(original.tid)?, Area::all(twin.tid)?]);
        let both = look()?;
        both.iter().try_for_each(|areas| check_size(areas))?;
        let bottom = |areas: &Vec<Area>| {
            areas.iter().find(|area| area.name == b"[stack]").map(|area| area.start)
        };
        match both.each_ref().map(bottom) {
            [Some(ours), Some(theirs)] if ours != theirs => {
                if ours < theirs {
                    twin.read_some(ours, 1)
                } else {
                    original.read_some(theirs, 1)
                }?;
                look()
            }
            _ => Ok(both),
        }
    }

    /// The twin's page at this address, if it differs from the process's. It comes with the
    /// process's CPU words: the two may run on different CPUs, and a recent kernel kills a thread
    /// whose words are not what it has written there.
    fn difference(&self, address: u64) -> Outcome<Option<Vec<u8>>> {
        let real = page(&self.hold.original, address)?;
        let mut shadow = page(&self.twin, address)?;
        if real == shadow {
            return Ok(None);
        }
        let cpu_words = sys::cpu_words(self.hold.original.tid)?;
        if cpu_words != 0 && cpu_words / PAGE == address / PAGE {
            let offset = (cpu_words % PAGE) as usize;
            let words = offset..real.len().min(offset + CPU_WORDS);
            shadow[words.clone()].copy_from_slice(&real[words]);
        }
        Ok((real != shadow).then_some(shadow))
    }

    /// Shows `visit` the address and the twin's bytes of each page of these pieces that differs,
    /// for as long as it says so. Gives whether it always has.
    fn each_difference<'a>(
        &self,
        pieces: impl IntoIterator<Item = &'a Piece<'a>>,
        mut visit: impl FnMut(u64, &[u8]) -> Outcome<bool>,
    ) -> Outcome<bool> {
        let original = &self.hold.original;
        let twin = &self.twin;
        let table = |process: &Tracee| File::open(format!("/proc/{}/pagemap", process.tid));
        let tables = (table(original)?, table(twin)?);
        for piece in pieces {
            let Some((ours, theirs)) =
                piece.ours.zip(piece.theirs).filter(|(ours, _)| !is_void(ours))
            else {
                continue;
            };
            let is_kin = ours.has_source_of(theirs);
            for start in (piece.start..piece.end).step_by(STRIDE as usize) {
                let end = piece.end.min(start + STRIDE);
                let frames =
                    frames(&tables.0, start, end)?.into_iter().zip(frames(&tables.1, start, end)?);
                for (address, (one, other)) in (start..).step_by(PAGE as usize).zip(frames) {
                    if is_kin && one.is_some() && one == other {
                        continue;
                    }
                    if let Some(shadow) = self.difference(address)?
                        && !visit(address, &shadow)?
                    {
                        return Ok(false);
                    }
                }
            }
        }
        Ok(true)
    }

    /// Whether all that the process can have stored for others is what its twin has.
    fn shares_nothing(&self, pieces: &[Piece]) -> Outcome<bool> {
        let is_outlet = |area: &Area| area.is_shared && area.protection & PROT_WRITE != 0;
        let outlets = || pieces.iter().filter(|piece| piece.ours.is_some_and(is_outlet));
        let agree = outlets().all(|piece| piece.theirs.is_some())
            && self.each_difference(outlets(), |_, _| Ok(false))?;
        self.hold.seat.set_areas_agree(agree);
        Ok(agree)
    }

    /// Whether the process holds nothing that its twin does not. What lies below the stack pointer
    /// counts too: a coroutine may be going to return there.
    pub(super) fn agree(&mut self) -> Outcome<bool> {
        let original = &self.hold.original;
        let twin = &self.twin;
        let still_differs = |address| Outcome::Ok(self.difference(address)?.is_some());
        if original.registers != twin.registers
            || self.witness.map(still_differs).transpose()? == Some(true)
            || sys::vectors(original.tid)? != sys::vectors(twin.tid)?
        {
            return Ok(false);
        }
        let [ours, theirs] = self.layouts()?;
        let pieces = areas::overlay(&ours, &theirs);
        let is_alike = |piece: &Piece| {
            piece.ours.zip(piece.theirs).is_some_and(|(ours, theirs)| {
                ours.protection == theirs.protection && !self.is_secret(ours)
            })
        };
        let mut witness = None;
        let visit = |address: u64, _: &[u8]| {
            witness = Some(address);
            Ok(false)
        };
        let private = pieces.iter().filter(|piece| piece.ours.is_some_and(|area| !area.is_shared));
        let agree = pieces.iter().all(is_alike)
            && self.each_difference(private, visit)?
            && self.shares_nothing(&pieces)?;
        self.witness = witness;
        Ok(agree)
    }

    /// Makes the process into its twin, just before the twin's call. One that is left half done is
    /// killed.
    pub(super) async fn swap(&mut self) -> Outcome {
        for (number, (known, touch)) in std::mem::take(&mut self.sources) {
            let Ok(file) = self.hold.original.descriptor(number) else { continue };
            if object(&file)? == known
                && file.metadata()?.is_file()
                && fcntl_getfl(&file)? & OFlags::RWMODE == OFlags::RDONLY
            {
                let shadow = self.hold.tracer.shadows.whole(&file, touch).await?;
                substitute::descriptor(&mut self.hold.original, number, &shadow).await?;
            }
        }
        self.twin.rewind()?;
        let layouts = self.layouts()?;
        self.hold.original.bind()?;
        let done = self.take_on_twin(layouts).await;
        if done.is_err() {
            self.hold.original.kill().await;
        }
        done
    }

    async fn take_on_twin(&mut self, [mut ours, theirs]: [Vec<Area>; 2]) -> Outcome {
        let heap =
            |areas: &[Area]| areas.iter().rfind(|area| area.name == b"[heap]").map(|area| area.end);
        if heap(&ours) != heap(&theirs) {
            let end = self.twin.make(libc::SYS_brk, &[0]).await?;
            self.hold.original.make(libc::SYS_brk, &[end]).await?;
            ours = Area::all(self.hold.original.tid)?;
        }
        let mut has_changed = false;
        for Piece { start, end, ours, theirs } in areas::overlay(&ours, &theirs) {
            let ours = ours.filter(|area| theirs.is_none() || !self.is_secret(area));
            let original = &mut self.hold.original;
            match (ours.map(|area| area.protection), theirs.map(|area| area.protection)) {
                (_, None) => _ = original.make(libc::SYS_munmap, &[start, end - start]).await?,
                (None, Some(wanted)) => map_afresh(original, start, end, wanted).await?,
                (Some(has), Some(wanted)) if has == wanted => continue,
                (_, Some(wanted)) => {
                    _ = original
                        .make(libc::SYS_mprotect, &[start, end - start, wanted as u64])
                        .await?
                }
            }
            has_changed = true;
        }
        if has_changed {
            ours = Area::all(self.hold.original.tid)?;
        }
        let pieces = areas::overlay(&ours, &theirs);
        let private = pieces.iter().filter(|piece| piece.ours.is_some_and(|area| !area.is_shared));
        self.each_difference(private, |address, shadow| {
            self.hold.original.write(address, shadow).map(|()| true)
        })?;
        self.shares_nothing(&pieces)?;
        sys::set_vectors(self.hold.original.tid, sys::vectors(self.twin.tid)?)?;
        self.hold.original.set_registers(self.twin.registers)
    }
}
