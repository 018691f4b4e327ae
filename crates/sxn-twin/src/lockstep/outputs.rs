//! Output passes if it is the same in both. If not, the kernel judges it, and may ask for a remedy.

use std::io::{Seek, SeekFrom};
use std::os::unix::fs::FileTypeExt;

use nix::libc;
use sxn_common::secrets::pair::{Obstacle, State, ticket};

use super::Lockstep;
use super::inputs::object;
use crate::end::{End, Outcome, end};
use crate::readers;
use crate::replay::Kind;
use crate::request::Request;
use crate::seat::Touch;
use crate::shadows::name_of;
use crate::tracee::{MOST_BYTES, is_restart};

/// Of a shadow, in one scrubbed `sendfile`.
const TRANSFER_BYTES: u64 = 1 << 20;
const MOST_TARGETS: usize = 4096;

/// What one side is told when so much of the other's data has gone out.
fn share(result: i64, of: u64, own: u64) -> i64 {
    if result >= 0 && result as u64 == of { own as i64 } else { result.min(own as i64) }
}

impl Lockstep {
    /// `theirs` is the twin's call, if that is alike but for its data.
    pub(super) async fn output(
        &mut self,
        ours: &Request,
        theirs: Option<&Request>,
    ) -> Outcome<Option<State>> {
        let mut offer = if self.is_lodger { 0 } else { ticket::SWAP };
        let mut stream = None;
        if let Some(theirs) = theirs {
            let real = ours.gather(&self.hold.original, u64::MAX)?;
            let shadow = theirs.gather(&self.twin, u64::MAX)?;
            offer |= if real == shadow { ticket::SAME } else { 0 };
            offer |= if self.can_scrub(ours)? { ticket::SCRUB } else { 0 };
            if let Some(key) = self.stream_for(ours, real != shadow).await?
                && !real.is_empty()
            {
                stream = Some(key);
                self.hold.tracer.streams.borrow_mut().push(key, real, shadow);
            }
        }
        self.hold.seat.grant(offer);
        let (result, touch) = self.make_call().await?;
        let remedy = self.hold.seat.revoke();
        let to = match (ours.kind, touch) {
            (Kind::Transfers { from, to }, Some(touch)) => {
                let source = self.hold.original.descriptor(ours.arguments[from])?;
                self.note_source(ours.arguments[from], &source, touch)?;
                to
            }
            (_, Some(_)) => return end(Obstacle::Late, "it has a new label in its shared memory"),
            _ => 0,
        };
        if remedy == ticket::SWAP {
            return self.swap().await.map(|()| Some(State::Swapped));
        }
        let theirs =
            theirs.ok_or_else(|| End::new(Obstacle::Diverged, "the twin does not write"))?;
        if remedy == ticket::SCRUB {
            return self.scrub(ours, theirs, touch).await.map(|()| None);
        }
        if result > 0 && (offer & ticket::SAME == 0 || touch.is_some()) {
            self.note_target(ours.arguments[to])?;
        }
        let answer = if ours.length() == theirs.length() {
            result
        } else {
            share(result, ours.length(), theirs.length())
        };
        if let Some(key) = stream {
            let unsent = |request: &Request, sent: i64| {
                request.length().saturating_sub(sent.max(0) as u64) as usize
            };
            self.hold.tracer.streams.borrow_mut().shorten(
                key,
                unsent(ours, result),
                unsent(theirs, answer),
            );
        }
        self.answer(ours, theirs, answer).map(|()| None)
    }

    /// What is typed at a terminal does not come from what was shown there.
    fn note_target(&mut self, number: u64) -> Outcome {
        let file = self.hold.original.descriptor(number)?;
        if !file.metadata()?.file_type().is_char_device() {
            self.targets.entry(object(&file)?).or_default();
        }
        if self.targets.len() > MOST_TARGETS {
            end(Obstacle::Limit, "it writes to too many files")
        } else {
            Ok(())
        }
    }

    /// The key under which the twin's bytes go beside those of this write, if they have to.
    async fn stream_for(&mut self, ours: &Request, differs: bool) -> Outcome<Option<u64>> {
        let number = ours.arguments[0];
        let wanted = ours.kind == Kind::Writes && (differs || !self.targets.is_empty());
        let Some(file) = wanted.then(|| self.hold.original.descriptor(number).ok()).flatten()
        else {
            return Ok(None);
        };
        let known = self.targets.get(&object(&file)?).copied().flatten();
        let is_pipe = file.metadata()?.file_type().is_fifo();
        if known.is_some() || !differs || !is_pipe && !readers::is_unix_stream(&file) {
            return Ok(known);
        }
        // An empty write labels the stream, so that its reader is held before it has any of the
        // data.
        let original = &mut self.hold.original;
        self.hold.seat.take_target();
        let call = if is_pipe { libc::SYS_write } else { libc::SYS_sendto };
        let is_open = original.inject(call, &[number, 0, 0, libc::MSG_NOSIGNAL as u64]).await? == 0;
        original.enter().await?;
        original.undefer()?;
        let key = Some(self.hold.seat.take_target()).filter(|key| is_open && *key != 0);
        if key.is_some() {
            self.targets.insert(object(&file)?, key);
            readers::rouse(&self.hold.tracer, original.pid, &name_of(&file)?).await;
        }
        Ok(key)
    }

    fn can_scrub(&self, ours: &Request) -> Outcome<bool> {
        Ok(match ours.call {
            libc::SYS_sendmsg => self.hold.original.word(ours.arguments[1] + 40)? == 0,
            libc::SYS_sendmmsg | libc::SYS_copy_file_range => false,
            _ => true,
        })
    }

    /// Has the process send the twin's bytes in place of the call that the kernel has just refused.
    async fn scrub(&mut self, ours: &Request, theirs: &Request, touch: Option<Touch>) -> Outcome {
        let (sent, result) = match touch {
            Some(touch) => self.scrub_transfer(ours, touch).await.map(|sent| (sent, sent))?,
            None => {
                let sent = self.send(ours, &theirs.gather(&self.twin, MOST_BYTES)?).await?;
                (sent, share(sent, theirs.length(), ours.length()))
            }
        };
        let original = &mut self.hold.original;
        original.answer(result)?;
        original.undefer()?;
        if is_restart(result) {
            original.interrupt()?;
        }
        self.meeting = Some(original.registers);
        self.answer(ours, theirs, sent)
    }

    async fn scrub_transfer(&mut self, ours: &Request, touch: Touch) -> Outcome<i64> {
        let [_, source, place, count, ..] = ours.arguments;
        let mut file = self.hold.original.descriptor(source)?;
        let offset =
            if place == 0 { file.stream_position()? } else { self.hold.original.word(place)? };
        let length = count.min(file.metadata()?.len().saturating_sub(offset)).min(TRANSFER_BYTES);
        let shadow = self.hold.tracer.shadows.part(&file, touch, offset, length).await?;
        let sent = self.send(ours, &shadow).await?;
        match (offset + sent.max(0) as u64, place) {
            (offset, 0) => _ = file.seek(SeekFrom::Start(offset))?,
            (offset, _) => self.hold.original.write(place, &offset.to_ne_bytes())?,
        }
        Ok(sent)
    }

    async fn send(&mut self, like: &Request, bytes: &[u8]) -> Outcome<i64> {
        let original = &mut self.hold.original;
        let [number, first, second, third, fourth, fifth] = like.arguments;
        let (call, rest) = match like.call {
            libc::SYS_sendto => (libc::SYS_sendto, [third, fourth, fifth]),
            libc::SYS_sendmsg => {
                (libc::SYS_sendto, [second, original.word(first)?, original.word(first + 8)?])
            }
            libc::SYS_pwrite64 | libc::SYS_pwritev => (libc::SYS_pwrite64, [third, 0, 0]),
            _ => (libc::SYS_write, [0; 3]),
        };
        let length = bytes.len() as u64;
        let flags = (libc::MAP_PRIVATE | libc::MAP_ANONYMOUS) as u64;
        let room = original
            .make(libc::SYS_mmap, &[0, length.max(1), libc::PROT_READ as u64, flags, u64::MAX])
            .await?;
        original.write(room, bytes)?;
        self.hold.seat.grant(ticket::SAME);
        let sent = original.inject(call, &[[number, room, length], rest].concat()).await?;
        self.hold.seat.revoke();
        original.make(libc::SYS_munmap, &[room, length.max(1)]).await.map(|_| sent)
    }
}
