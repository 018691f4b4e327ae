//! The sentence that says who tried what.

use sxn_api::event::{Event, User};
use sxn_common::races::{Operation, Rule};

fn verb(operation: Option<Operation>) -> &'static str {
    use Operation::*;
    match operation {
        Some(Open) => "open",
        Some(Create | Mknod | Mkdir | Symlink) => "create",
        Some(Execute) => "run",
        Some(Link) => "hard-link",
        Some(Unlink | Rmdir) => "remove",
        Some(Rename) => "rename",
        Some(Chmod) => "change the mode of",
        Some(Chown) => "change the owner of",
        Some(Truncate) => "truncate",
        Some(Utimes) => "change the times of",
        Some(Setxattr | Removexattr | Chattr) => "change attributes of",
        Some(Getxattr) => "read attributes of",
        Some(Mount) => "mount on",
        Some(Umount) => "unmount",
        Some(Chroot) => "chroot to",
        Some(Connect) => "connect to",
        Some(Watch) => "watch",
        None => "use",
    }
}

pub fn describe(event: &Event) -> String {
    let process = event.process.clone().unwrap_or_default();
    let unit = process.unit.as_ref().map(|unit| format!(", {unit}")).unwrap_or_default();
    let who = format!("{} ({}{unit})", process.program(), process.effective_user().label());
    let culprit = event.culprit.as_ref().map(User::label).unwrap_or_default();
    let [path, target] =
        [&event.path, &event.target].map(|text| text.as_deref().unwrap_or_default());
    let verb = verb(event.operation.as_deref().and_then(Operation::from_word));
    let there =
        if path == target { "another file".to_owned() } else { format!("a link to {target}") };
    let story = match Rule::from_word(&event.rule) {
        Some(Rule::Tempfile) => {
            format!(
                "saw {path} missing and went to write it, but {culprit} had put {there} in its place"
            )
        }
        Some(Rule::Swap) => {
            format!(
                "checked {path} and went to {verb} it, but {culprit} had swapped it for {there}"
            )
        }
        Some(Rule::Squat) => {
            format!(
                "went to create {path} in a world-writable directory, but {culprit} owns a file of that name"
            )
        }
        Some(Rule::Plant) => {
            let victim = event.victim.as_ref();
            let victim = victim.map(|victim| format!("{} ({})", victim.pid, victim.user.label()));
            let victim = victim.unwrap_or_default();
            format!(
                "went to link {path} to {target} just after process {victim} saw that name missing"
            )
        }
        Some(Rule::Symlink) | None => {
            format!(
                "followed {path}, a link owned by {culprit}, to {verb} {target}, which {culprit} cannot do"
            )
        }
    };
    let planted = event.planted.as_ref().map(|planted| {
        format!("; {} (pid {}) made the link in event {}", planted.exe, planted.pid, planted.id)
    });
    format!("{who} {story}{}", planted.unwrap_or_default())
}
