//! The room for one operation that has met a label or a taint, and its verdict.

use sxn_common::NO_USER;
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

use super::marks::{identity, own_taint};
use super::patterns::Matcher;
use super::{twins, views};
use crate::control::{self, INSTANCE, SEED};
use crate::events::process::{ProcessTexts, describe_process};
use crate::events::{self, Hit};
use crate::kernel::fs::{Dentry, FIFO, FILE_TYPE, File, Inode, Mount, Place};
use crate::kernel::maps::TaskStorage;
use crate::kernel::memory::{assign, copy};
use crate::kernel::program::{PASS, errno, repeat};
use crate::kernel::task::{Task, kill_current, now};
use crate::kernel::text::{Bytes, Text};
use crate::policy::Query;

map! {
    static SECRET_CASES: TaskStorage<Case>;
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

#[repr(C)]
pub struct Case {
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
    /// The bits of a ticket that every accusing policy accepts.
    remedies: u64,
    /// The number of the [`Rule`] that it would break, or zero; and which of its policies say so.
    pub rule: u32,
    pub operation: u32,
    pub accused: u64,
    pub leak: Leak,
    /// The result of a loop.
    pub bits: u64,
    /// Drafts for the maps.
    pub label: Label,
    pub taint: Taint,
    /// The path of `thing`, once it is needed.
    pub path: Bytes,
    pub matcher: Matcher,
    /// A hash of the process, once it has been described.
    scene: u64,
    process: ProcessTexts,
    pub text: Text,
}

/// Does `work` in a fresh case. With no room for one, the call is refused.
#[inline(always)]
pub fn with(work: impl FnOnce(&'static mut Case) -> u32) -> u32 {
    let Some(case) = SECRET_CASES.make(Task::current()) else {
        control::count(Counter::NoStorage);
        return if control::mode(now()) == Mode::Enforce as u32 { errno::ENOMEM } else { PASS };
    };
    if reset(case) == 0 { PASS } else { work(case) }
}

global! {
    fn reset(case: &mut Case;) -> u32 {
        (case.scene, case.rule, case.path, case.hit.header.time) = (0, 0, Bytes::NOTHING, now());
        // An address that is not mapped reads as zeros.
        copy(bytemuck::bytes_of_mut(&mut case.leak), 0);
        case.query.open().into()
    }
}

/// Inline, since the verifier allows only eight nested calls.
#[inline(always)]
pub fn describe(case: &mut Case) {
    if case.scene == 0 {
        case.scene = describe_process(&mut case.hit, &mut case.process) | 1;
        take_own_ids(case);
    }
}

global! {
    /// Behind an overlay a process acts as the one who mounted that.
    fn take_own_ids(case: &mut Case;) -> u32 {
        let own = Task::current_untyped().own();
        (case.hit.header.uid, case.hit.header.euid) = (own.uid(), own.effective_uid());
        0
    }
}

/// The current case once more. Linux 6.1 copies into a map from this, but not from an argument.
#[inline(always)]
pub fn stored() -> Option<&'static mut Case> {
    SECRET_CASES.of(Task::current())
}

global! {
    /// Makes a file, or a pipe, the thing at hand.
    pub fn take_up(case: &mut Case; dentry: u64, mount: u64, inode: u64) -> u32 {
        let (thing, inode) = (&mut case.thing, views::real(Inode(inode), Mount(mount)));
        (thing.identity, thing.inner, thing.owner) = (identity(inode), inode.0, inode.uid());
        (thing.key, thing.place) = (thing.identity.key(SEED.load()), Place { dentry: Dentry(dentry), mount: Mount(mount) });
        thing.object = if inode.mode() & FILE_TYPE == FIFO { Object::Pipe } else { Object::File } as u32;
        case.path = Bytes::NOTHING;
        0
    }
}

global! {
    /// Sets `case.path`. What has no name has no path.
    pub fn name(case: &mut Case;) -> u32 {
        let place = case.thing.place;
        if case.path.length == 0 && place.dentry.parent() != place.dentry && !place.dentry.is_null() {
            case.text.clear();
            let span = case.text.path(place);
            case.path = case.text.bytes(span);
        }
        0
    }
}

impl Case {
    #[inline(always)]
    pub fn take_up_file(&mut self, file: File) {
        let place = views::place_in_view(file).unwrap_or_else(|| file.place());
        take_up(self, place.dentry.0, place.mount.0, file.inode().0);
    }

    /// For something that has no label of its own.
    #[inline(always)]
    pub fn take_up_other(&mut self, object: Object, number: u64) {
        (self.thing.object, self.thing.place.dentry, self.path) =
            (object as u32, Dentry(0), Bytes::NOTHING);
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
    pub fn accuse(&mut self, rule: Rule, operation: Operation, policies: u64) {
        (self.rule, self.operation, self.accused) = (rule as u32, operation as u32, policies);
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

    /// Gives the verdict on what it is accused of, if anything, and reports that.
    #[inline(always)]
    pub fn judge(&mut self) -> u32 {
        if self.rule == 0 {
            return PASS;
        }
        describe(self);
        name(self);
        find_scopes(self, self.rule);
        vote(self);
        close(self)
    }
}

global! {
    /// Finds the scopes and exceptions that apply to the process, which has been described.
    pub fn find_scopes(case: &mut Case; rule: u32) -> u32 {
        let query = &mut case.query;
        (query.rule, query.culprit, query.path, query.target) = (rule, NO_USER, case.path, case.path);
        query.select(&mut case.hit);
        0
    }
}

global! {
    fn vote(case: &mut Case;) -> u32 {
        let (offer, state) = twins::ticketed().map_or((0, 0), |pair| (pair.ticket, pair.state));
        // `mv` would take a shadow in a file for a good copy, and delete the secret.
        let is_saving = case.thing.object == Object::File as u32 && case.operation != Operation::Read as u32;
        case.remedies = if case.rule == Rule::Leak as u32 && !is_saving { offer } else { 0 };
        case.leak.obstacle = match state == State::Paired as u64 {
            true => Obstacle::Differs as u16,
            false => own_taint().map_or(0, |taint| taint.obstacle as u16),
        };
        case.each_policy(|case, terms| {
            if terms.bits & case.accused != 0 {
                case.query.vote(terms.policy, terms.action.into());
                case.leak.closes |= u32::from(terms.closes != 0 && case.is_in_force(terms.policy));
                if case.is_in_force(terms.policy) {
                    case.remedies &= u64::from(terms.remedies);
                }
            }
        });
        case.query.ceiling = if case.rule == Rule::Leak as u32 { Action::Kill } else { Action::Deny } as u32;
        case.query.conclude();
        0
    }
}

global! {
    fn close(case: &mut Case;) -> u32 {
        let (verdict, rule, header) = (case.query.verdict, core::mem::take(&mut case.rule), &mut case.hit.header);
        if verdict.action == Action::Allow as u32 {
            return PASS;
        }
        // A refusal ends the call, but during an upgrade two sets of programs see an audit.
        let reporter = control::word(Word::SecretReporter);
        let is_reporter = reporter == 0 || reporter == INSTANCE.load();
        if !verdict.refuses() && (!is_reporter || case.query.table.secret_policies == 0) {
            return PASS;
        }
        (header.rule, header.operation, header.victim_uid) = (rule, case.operation, NO_USER);
        (header.action, header.would, header.culprit) = (verdict.action, verdict.would, header.euid);
        if verdict.action == Action::Kill as u32 && !kill_current() {
            header.action = Action::Deny as u32;
        }
        case.query.policy_name(&mut header.policy);
        let leak = &mut case.leak;
        leak.closes &= u32::from(rule == Rule::Leak as u32 && leak.family != 0 && verdict.would == Action::Deny as u32);
        leak.remedy = if verdict.would == Action::Deny as u32 { ticket::remedy(case.remedies) as u16 } else { 0 };
        if leak.remedy != 0 && verdict.refuses() && let Some(pair) = twins::ticketed() {
            pair.remedy = leak.remedy.into();
        }
        (leak.from, leak.object, leak.number) = (case.mark, case.thing.object, case.thing.identity.inode);
        assign(bytemuck::cast_mut(&mut header.call), leak);
        (case.hit.texts[Part::Path as usize], case.hit.texts[Part::Target as usize]) = (case.path, Bytes::NOTHING);
        // A server that keeps trying with new connections raises one event, unless each is to be closed.
        let destination = match leak.has_address & !leak.closes {
            0 => leak.number,
            _ => mix(leak.address[0], leak.address[1]),
        };
        let finding = u64::from(leak.remedy) << 32 | u64::from(verdict.policy << 16 | verdict.severity() << 8 | rule);
        case.hit.identity = mix(mix(mix(case.scene, finding), destination), case.mark.secret);
        events::report(&mut case.hit);
        match verdict.refuses() {
            false => PASS,
            true if case.leak.closes != 0 => errno::ECONNRESET,
            true if rule == Rule::Quota as u32 => errno::EDQUOT,
            true => errno::EACCES,
        }
    }
}
