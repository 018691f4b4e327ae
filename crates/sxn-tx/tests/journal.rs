//! Journals: what released versions wrote is read, and its steps can be cut off anywhere.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::process::Command;
use std::time::Instant;

use anyhow::ensure;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::subsequence;
use sxn_api::tx::State;
use sxn_host::mounts::Mount;
use sxn_tx::apply::apply;
use sxn_tx::journal::{self, Journal, Name};
use sxn_tx::node::Node;
use sxn_tx::record::Record;
use sxn_tx::salvage::{Salvage, Timing, data_fingerprint, fingerprint};

const JOURNAL: &str = include_str!("released/journal-1.json");
/// The tree and the store that it is for.
const BEFORE: &str = "
    mkdir -p root/d/sub root/e store/upper/d; cd root
    echo old | tee edited replaced gone d/sub/kept; ln edited ../store/link-0; cd ../store/upper
    echo new | tee edited replaced d/fresh; touch -d @1000 edited";
const DESTROYED: [&str; 3] = ["edited", "gone", "replaced"];
const AFTER: &str =
    "./d/fresh:new\n./d/sub/kept:old\n./edited:new\n./replaced:new\n./e/d\n600 1000\n";

fn sh(directory: &Path, script: &str) -> String {
    let output = Command::new("sh").current_dir(directory).args(["-ec", script]).output().unwrap();
    assert!(output.status.success());
    String::from_utf8(output.stdout).unwrap()
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(60))]

    #[test]
    fn steps_that_are_cut_off_and_taken_again_give_the_same_tree(
        cuts in vec(1..10, 0..4),
        // The released journal has no fingerprints. With them, others may have written some files.
        written in proptest::option::of(subsequence(&DESTROYED, 0..=3)),
        // And someone may write just after the last step, before a recovery takes them again.
        is_written_at_once: bool,
    ) {
        let directory = tempfile::tempdir().unwrap();
        let directory = directory.path().canonicalize().unwrap();
        sh(&directory, BEFORE);
        let (mut journal, own): (Journal, _) =
            (journal::parse(JOURNAL.as_bytes()).unwrap(), directory.metadata().unwrap());
        let steps = &mut journal.layers[0].steps;
        for step in &mut steps.detach {
            step.inode = fs::metadata(directory.join("root").join(&*step.path)).unwrap().ino();
        }
        let edited = Node::at(&directory.join("root/edited")).unwrap();
        let attributes = &mut steps.rewrite[0].attributes;
        attributes.uid = own.uid();
        attributes.gid = own.gid();
        attributes.xattrs = journal::Attributes::of(&edited).unwrap().xattrs;

        let [root, store] = ["root", "store"].map(|name| Node::at(&directory.join(name)).unwrap());
        if let Some(written) = &written {
            let original = |name| fingerprint(&root.child(name).unwrap().unwrap(), Path::new(name));
            let originals = [data_fingerprint(&edited), original("gone"), original("replaced")];
            steps.originals = Some(originals.into());
            for name in written {
                sh(&directory, &format!("echo NEW > root/{name}; touch -d 2001-01-01 root/{name}"));
            }
        }
        // File times come from a coarser clock than `SystemTime::now`.
        sh(&directory, "touch journal");
        let commit_point = fs::metadata(directory.join("journal")).unwrap().modified().unwrap();
        let timing = Timing { commit_point, guarded_until: Instant::now() };
        let salvage = &Salvage::new(&root, "id", steps, timing);
        for mut left in cuts {
            _ = apply(steps, &root, &store, salvage, || {
                left -= 1;
                ensure!(left > 0);
                Ok(())
            });
        }
        apply(steps, &root, &store, salvage, || Ok(())).unwrap();
        if is_written_at_once {
            sh(&directory, "echo late >> root/edited");
            apply(steps, &root, &store, salvage, || Ok(())).unwrap();
        }
        sh(&directory, "mkdir -p root/.sxn-tx; mv root/.sxn-tx saved");
        let late = sh(&directory, "grep -rl late saved | xargs -r rm -v");
        prop_assert_eq!(late.lines().count(), usize::from(is_written_at_once && written.is_some()));
        let saved = sh(&directory, "grep -rc NEW saved | sort");
        let line = |name| format!("saved/saved-id/{name}:1\n");
        prop_assert_eq!(saved, written.into_iter().flatten().map(line).collect::<String>());
        let listing = "grep -r . . | LC_ALL=C sort; find . -empty; stat -c '%a %Y' edited";
        prop_assert_eq!(sh(&directory.join("root"), listing), AFTER);
    }
}

proptest! {
    #[test]
    fn any_name_is_stored_whole(bytes in vec(any::<u8>(), 0..12)) {
        let name =
            Name(<std::ffi::OsString as std::os::unix::ffi::OsStringExt>::from_vec(bytes).into());
        let read: Name = serde_json::from_str(&serde_json::to_string(&name).unwrap()).unwrap();
        prop_assert_eq!(read.as_os_str(), name.as_os_str());
    }

    #[test]
    fn any_mount_point_is_read(path in "/[a \t\n\\\\0-4-]{0,8}") {
        let escape =
            |c: char| if " \t\n\\".contains(c) { format!("\\{:03o}", c as u8) } else { c.into() };
        let line = format!(
            "7 1 8:2 / {} rw,nosuid shared:1 - ext4 /dev/a ro",
            path.chars().map(escape).collect::<String>()
        );
        let mount = Mount::parse(line.as_bytes()).unwrap();
        prop_assert_eq!((mount.path.to_str(), mount.is_writable()), (Some(&*path), false));
    }

    #[test]
    fn what_is_committed_is_never_aborted(tries in vec(0..6usize, 0..40)) {
        use State::*;
        let mut record = Record::default();
        let mut path = vec![Active];
        for next in
            tries.into_iter().map(|at| [Active, Sealed, Prepared, Committed, Applied, Aborted][at])
        {
            path.extend(record.advance(next).ok().map(|()| next));
        }
        let forward = path
            .strip_suffix(&[Aborted])
            .filter(|rest| !rest.contains(&Committed))
            .unwrap_or(&path);
        prop_assert!([Active, Sealed, Prepared, Committed, Applied].starts_with(forward));
    }
}

#[test]
fn a_released_record_is_read_and_a_later_version_is_left_alone() {
    let record: Record = journal::parse(include_bytes!("released/record-1.json")).unwrap();
    assert_eq!((record.transaction.state, record.roots.len()), (State::Committed, 1));
    let later =
        journal::parse::<Journal>(JOURNAL.replace("\"version\": 1", "\"version\": 2").as_bytes());
    assert!(later.unwrap_err().to_string().contains("version 2"));
}
