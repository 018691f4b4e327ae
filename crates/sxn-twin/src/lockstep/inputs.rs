//! What the twin gets when its process reads or maps: the same, unless that is labelled.

use std::fs::File;
use std::io::Seek;
use std::os::unix::fs::MetadataExt;

use nix::libc;
use sxn_common::secrets::pair::Obstacle;
use sxn_shadow::FILLER;

use super::{Lockstep, Object};
use crate::areas::{self, Area};
use crate::end::{Outcome, end};
use crate::request::Request;
use crate::seat::Touch;
use crate::tracee::MOST_BYTES;

pub fn object(file: &File) -> Outcome<Object> {
    Ok(file.metadata().map(|about| (about.dev(), about.ino()))?)
}

impl Lockstep {
    pub(super) fn note_source(&mut self, number: u64, file: &File, touch: Touch) -> Outcome {
        self.sources.insert((number as u32).into(), (object(file)?, touch));
        Ok(())
    }

    pub(super) async fn read(
        &mut self,
        ours: &Request,
        theirs: &Request,
        offset: Option<usize>,
    ) -> Outcome {
        let (result, touch) = self.make_call().await?;
        let length = (result.max(0) as u64).min(ours.length());
        let original = &self.hold.original;
        let bytes = match touch {
            _ if length == 0 => Vec::new(),
            Some(touch) => self.shadow(ours, touch, offset, length).await?,
            // A trusted host, a sink or the kernel's ciphers can give back what they were sent.
            None if !self.targets.is_empty()
                && self
                    .targets
                    .contains_key(&object(&original.descriptor(ours.arguments[0])?)?) =>
            {
                return end(
                    Obstacle::Diverged,
                    "it reads from where it has written what its twin has not",
                );
            }
            None => ours.gather(original, length)?,
        };
        if bytes.len() as u64 > theirs.length() || bytes.is_empty() != (length == 0) {
            return end(Obstacle::Diverged, "the twin's stream has another length");
        }
        theirs.scatter(&self.twin, &bytes)?;
        self.answer(ours, theirs, result + bytes.len() as i64 - length as i64)
    }

    async fn shadow(
        &mut self,
        ours: &Request,
        touch: Touch,
        offset: Option<usize>,
        length: u64,
    ) -> Outcome<Vec<u8>> {
        let tracer = self.hold.tracer.clone();
        let number = ours.arguments[0];
        let mut file = self.hold.original.descriptor(number)?;
        if !file.metadata()?.is_file() {
            let real = ours.gather(&self.hold.original, length)?;
            let carried = tracer.streams.borrow_mut().take(touch.key, &real);
            return Ok(carried.unwrap_or_else(|| vec![FILLER; real.len()]));
        }
        self.note_source(number, &file, touch)?;
        let offset = match offset {
            Some(index) => ours.arguments[index],
            None => file.stream_position()?.saturating_sub(length),
        };
        tracer.shadows.part(&file, touch, offset, length).await
    }

    /// The twin has no descriptors and shares nothing, so it gets a private copy.
    pub(super) async fn map(&mut self, ours: &Request, theirs: &Request) -> Outcome {
        let [_, length, protection, flags, number, offset] = ours.arguments;
        if length > MOST_BYTES {
            return end(Obstacle::Limit, "it maps too much");
        }
        let (address, touch) = self.make_call().await?;
        if address < 0 {
            return self.answer(ours, theirs, address);
        }
        let original = &self.hold.original;
        let is_anonymous = flags as i32 & libc::MAP_ANONYMOUS != 0;
        if !is_anonymous {
            original.note_mapping(number)?;
        }
        let content = match touch {
            None if is_anonymous => Vec::new(),
            None => original.read_some(address as u64, length.next_multiple_of(areas::PAGE))?,
            Some(touch) => {
                let file = original.descriptor(number)?;
                let all = Area::all(original.tid)?;
                self.mapped.extend(areas::at(&all, address as u64).and_then(|area| area.file));
                self.note_source(number, &file, touch)?;
                let rest = file.metadata()?.len().saturating_sub(offset);
                let length = rest.min(length.next_multiple_of(areas::PAGE));
                self.hold.tracer.shadows.part(&file, touch, offset, length).await?
            }
        };
        let fixed = flags as i32 & (libc::MAP_FIXED | libc::MAP_FIXED_NOREPLACE);
        let wish = if fixed == 0 { address as u64 } else { theirs.arguments[0] };
        let call = self.twin.registers;
        let flags = (fixed | libc::MAP_PRIVATE | libc::MAP_ANONYMOUS) as u64;
        let place =
            self.twin.make(libc::SYS_mmap, &[wish, length, protection, flags, u64::MAX]).await?;
        self.twin.write(place, &content)?;
        self.twin.set_registers(call)?;
        self.twin.answer(place as i64)
    }
}
