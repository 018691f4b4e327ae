//! The room for one operation that has met a label or a taint, and its verdict.

use sxn_common::NO_USER;
use sxn_common::btrfs::Origin;
use sxn_common::control::{Counter, Mode, Word};
use sxn_common::hash::mix;
use sxn_common::limits::SECRET_POLICIES;
use sxn_common::record::Part;
use sxn_common::secrets::pair::{Obstacle, State, ticket};
use sxn_common::secrets::rows::{List, Terms, place};
use sxn_common::secrets::spread::Process;
use sxn_common::secrets::{Identity, Label, Leak, Mark, Object, Operation, Rule, Taint};
use sxn_common::table::Kind;
use sxn_common::verdict::Action;

use super::long_paths::Climb;
use super::marks::{identity, own_taint};
use super::patterns::Matcher;
use super::{copies, losses, scripts, twins, views};
use crate::control::{self, INSTANCE, SEED};
use crate::events::process::{ProcessTexts, describe_process};
use crate::events::{self, Hit};
use crate::kernel::clock::now;
use crate::kernel::fs::{Dentry, FIFO, FILE_TYPE, File, Inode, Mount, Place};
use crate::kernel::maps::TaskStorage;
use crate::kernel::memory::{assign, copy};
use crate::kernel::program::{PASS, errno, repeat};
use crate::kernel::signals::kill_current;
use crate::kernel::task::Task;
use crate::kernel::text::{Bytes, Text};
use crate::policy::Query;

map! {
    static SECRET_CASES: TaskStorage<Scratch>;
}

/// What is read or written.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Thing {
    pub identity: Identity,
    pub place: Place,
    pub key: u64,
    /// Its inode, or for a socket its `sock`.
    pub inner: u64,
    /// The number of an [`Object`].
    pub object: u32,
    pub owner: u32,
}

/// Sets of policies, by what they say of the current process.
#[derive(Default)]
#[repr(C)]
pub struct Stances {
    pub in_force: u64,
    pub out_of_scope: u64,
    pub guarding: u64,
    pub refusing_servers: u64,
}

#[repr(C)]
pub struct Scratch {
    pub hit: Hit,
    pub query: Query,
    pub thing: Thing,
    /// What is read, while `thing` is what that would spread to.
    pub source: Thing,
    /// What is on the move, and where that came from.
    pub mark: Mark,
    pub from: Mark,
    /// The policies with which `thing` would taint this process, were it clean.
    pub carried: u64,
    pub stances: Stances,
    /// The bits of a ticket that every accusing policy accepts.
    remedies: u64,
    /// The number of the [`Rule`] that it would break, or zero; and which of its policies say so.
    pub rule: u32,
    pub operation: u32,
    pub violated: u64,
    pub leak: Leak,
    /// The result of a loop.
    pub bits: u64,
    /// Drafts for the maps.
    pub label: Label,
    pub taint: Taint,
    /// The path of `thing`, once it is needed.
    pub path: Bytes,
    pub matcher: Matcher,
    pub climb: Climb,
    /// Whether the last walk over the mappings has come to their end.
    pub has_met_all: u64,
    /// The snapshot that a search for a label has come to.
    pub origin: Origin,
    /// A hash of the process, once it has been described.
    dedup_key: u64,
    process: ProcessTexts,
    pub text: Text,
}

/// Refuses a call for which the kernel has given no memory.
#[inline(always)]
pub fn no_memory() -> u32 {
    control::count(Counter::NoStorage);
    if control::mode(now()) == Mode::Enforce as u32 { errno::ENOMEM } else { PASS }
}

/// Does `work` in a fresh scratch. With no room for one, the call is refused.
#[inline(always)]
pub fn with(work: impl FnOnce(&'static mut Scratch) -> u32) -> u32 {
    let Some(scratch) = SECRET_CASES.make(Task::current()) else { return no_memory() };
    if reset(scratch) == 0 { PASS } else { work(scratch) }
}

global! {
    fn reset(scratch: &mut Scratch;) -> u32 {
        scratch.dedup_key = 0;
        scratch.rule = 0;
        scratch.path = Bytes::NOTHING;
        scratch.hit.header.time = now();
        // An address that is not mapped reads as zeros.
        copy(bytemuck::bytes_of_mut(&mut scratch.leak), 0);
        scratch.query.open().into()
    }
}

/// Inline, since the verifier allows only eight nested calls.
#[inline(always)]
pub fn describe(scratch: &mut Scratch) {
    if scratch.dedup_key == 0 {
        scratch.dedup_key = describe_process(&mut scratch.hit, &mut scratch.process) | 1;
        take_own_ids(scratch);
    }
}

global! {
    /// Behind an overlay a process acts as the one who mounted that.
    fn take_own_ids(scratch: &mut Scratch;) -> u32 {
        let own = Task::current_untyped().own();
        scratch.hit.header.uid = own.uid();
        scratch.hit.header.euid = own.effective_uid();
        0
    }
}

/// The current scratch once more. Linux 6.1 copies into a map from this, but not from an argument.
#[inline(always)]
pub fn stored() -> Option<&'static mut Scratch> {
    SECRET_CASES.of(Task::current())
}

global! {
    /// Makes a file, or a pipe, the thing at hand.
    pub fn take_up(scratch: &mut Scratch; dentry: u64, mount: u64, inode: u64) -> u32 {
        let thing = &mut scratch.thing;
        let inode = views::real(Inode(inode), Mount(mount));
        thing.identity = identity(inode);
        thing.inner = inode.0;
        thing.owner = inode.uid();
        thing.key = thing.identity.key(SEED.load());
        thing.place = Place { dentry: Dentry(dentry), mount: Mount(mount) };
        thing.object =
            if inode.mode() & FILE_TYPE == FIFO { Object::Pipe } else { Object::File } as u32;
        scratch.path = Bytes::NOTHING;
        0
    }
}

global! {
    /// Sets `scratch.path`. What has no name has no path.
    pub fn name(scratch: &mut Scratch;) -> u32 {
        let place = scratch.thing.place;
        if scratch.path.length == 0
            && place.dentry.parent() != place.dentry
            && !place.dentry.is_null()
        {
            scratch.text.clear();
            let span = scratch.text.path(place);
            scratch.path = scratch.text.bytes(span);
        }
        0
    }
}

impl Scratch {
    #[inline(always)]
    pub fn take_up_file(&mut self, file: File) {
        let place = views::place_in_view(file).unwrap_or_else(|| file.place());
        take_up(self, place.dentry.0, place.mount.0, file.inode().0);
    }

    /// For something that has no label of its own.
    #[inline(always)]
    pub fn take_up_other(&mut self, object: Object, number: u64) {
        self.thing.object = object as u32;
        self.thing.place.dentry = Dentry(0);
        self.path = Bytes::NOTHING;
        self.thing.identity = Identity { inode: number, ..Identity::default() };
    }

    /// Once it has been described.
    #[inline(always)]
    pub fn process(&self) -> Process {
        let header = &self.hit.header;
        Process { uid: header.uid, euid: header.euid, loginuid: header.loginuid }
    }

    #[inline(always)]
    pub fn program(&self) -> Bytes {
        self.hit.texts[Part::Program as usize]
    }

    #[inline(always)]
    pub fn add_finding(&mut self, rule: Rule, operation: Operation, policies: u64) {
        self.rule = rule as u32;
        self.operation = operation as u32;
        self.violated = policies;
    }

    #[inline(always)]
    pub fn row<T: bytemuck::Pod>(&self, list: u32, index: u32) -> Option<&'static T> {
        self.query.row(Kind::Secret as u32, place(list, index))?.held()
    }

    #[inline(always)]
    pub fn is_in_force(&self, policy: u32) -> bool {
        policy == sxn_common::secrets::rows::ALWAYS
            || self.query.policy(policy).is_some_and(|policy| policy.in_force(self.hit.header.time))
    }

    #[inline(always)]
    pub fn each_policy(&mut self, mut visit: impl FnMut(&mut Self, &Terms)) {
        // A timed policy and the one that it stands in for share a bit.
        let table = &self.query.table;
        let count = table.secrets[List::Policies as usize] | table.secret_policies;
        let count = count.min(2 * SECRET_POLICIES as u32);
        repeat(count, move |index| {
            self.row(List::Policies as u32, index).inspect(|terms| visit(self, terms));
            true
        });
    }

    /// Gives the verdict on its finding, if it has one, and reports that.
    #[inline(always)]
    pub fn judge(&mut self) -> u32 {
        if self.rule == 0 {
            return PASS;
        }
        describe(self);
        name(self);
        find_scopes(self, self.rule);
        apply_action(self);
        close(self)
    }
}

global! {
    /// Finds the scopes and exceptions that apply to the process, which has been described.
    pub fn find_scopes(scratch: &mut Scratch; rule: u32) -> u32 {
        let query = &mut scratch.query;
        query.rule = rule;
        query.culprit = NO_USER;
        query.path = scratch.path;
        query.target = scratch.path;
        query.select(&mut scratch.hit);
        0
    }
}

global! {
    fn apply_action(scratch: &mut Scratch;) -> u32 {
        let (offer, state) = twins::ticketed().map_or((0, 0), |pair| (pair.ticket, pair.state));
        // `mv` would take a shadow in a file for a good copy, and delete the secret.
        let is_saving = scratch.thing.object == Object::File as u32
            && scratch.operation != Operation::Read as u32;
        scratch.remedies = if scratch.rule == Rule::Leak as u32 && !is_saving { offer } else { 0 };
        scratch.leak.obstacle = if scratch.operation == Operation::Read as u32 {
            scratch.taint.obstacle as u16
        } else if state == State::Paired as u64 {
            Obstacle::Differs as u16
        } else {
            own_taint().map_or(0, |taint| taint.obstacle as u16)
        };
        scratch.each_policy(|scratch, terms| {
            if terms.bits & scratch.violated != 0 {
                scratch.query.apply_action(terms.policy, terms.action.into());
                scratch.leak.closes |=
                    u32::from(terms.closes != 0 && scratch.is_in_force(terms.policy));
                if scratch.is_in_force(terms.policy) {
                    scratch.remedies &= u64::from(terms.remedies);
                }
            }
        });
        scratch.query.ceiling =
            if scratch.rule == Rule::Leak as u32 { Action::Kill } else { Action::Deny } as u32;
        scratch.query.conclude();
        0
    }
}

global! {
    fn close(scratch: &mut Scratch;) -> u32 {
        let verdict = scratch.query.verdict;
        let rule = core::mem::take(&mut scratch.rule);
        let header = &mut scratch.hit.header;
        if verdict.action == Action::Allow as u32 {
            return PASS;
        }
        // A refusal ends the call, but during an upgrade two sets of programs see an audit.
        let reporter = control::word(Word::SecretReporter);
        let is_reporter = reporter == 0 || reporter == INSTANCE.load();
        if !verdict.refuses() && (!is_reporter || scratch.query.table.secret_policies == 0) {
            return PASS;
        }
        header.rule = rule;
        header.operation = scratch.operation;
        header.victim_uid = NO_USER;
        header.action = verdict.action;
        header.would = verdict.would;
        header.culprit = header.euid;
        if verdict.action == Action::Kill as u32 && !kill_current() {
            header.action = Action::Deny as u32;
        }
        scratch.query.policy_name(&mut header.policy);
        let leak = &mut scratch.leak;
        leak.closes &= u32::from(
            rule == Rule::Leak as u32 && leak.family != 0 && verdict.would == Action::Deny as u32,
        );
        leak.remedy = if verdict.would == Action::Deny as u32 {
            ticket::remedy(scratch.remedies) as u16
        } else {
            0
        };
        if leak.remedy != 0
            && verdict.refuses()
            && let Some(pair) = twins::ticketed()
        {
            pair.remedy = leak.remedy.into();
            losses::note_shadow(Task::current().leader(), scratch.violated, header.time);
            copies::hold(scratch.mark.secret);
        }
        leak.from = scratch.mark;
        leak.object = scratch.thing.object;
        leak.number = scratch.thing.identity.inode;
        scratch.hit.texts[Part::Target as usize] = Bytes::NOTHING;
        if let Some(script) = scripts::own() {
            scratch.hit.texts[Part::Target as usize] = script.path();
            leak.runs_script = script.is_running;
        }
        header.victim_pid = Task::current_untyped().session();
        assign(bytemuck::cast_mut(&mut header.call), leak);
        scratch.hit.texts[Part::Path as usize] = scratch.path;
        // A server that keeps trying with new connections raises one event, unless each is to be
        // closed.
        let destination = match u32::from(leak.has_address) & !leak.closes {
            0 => leak.number,
            _ => mix(leak.address[0], leak.address[1]),
        };
        let finding = u64::from(leak.remedy) << 32
            | u64::from(verdict.policy << 16 | verdict.severity() << 8 | rule);
        scratch.hit.identity =
            mix(mix(mix(scratch.dedup_key, finding), destination), scratch.mark.secret);
        events::report(&mut scratch.hit);
        match verdict.refuses() {
            false => PASS,
            true if scratch.leak.closes != 0 => errno::ECONNRESET,
            true if rule == Rule::Quota as u32 => errno::EDQUOT,
            true => errno::EACCES,
        }
    }
}
