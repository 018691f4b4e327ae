//! Where a view differs from the real filesystem, a commit is right or is refused with the cause.

use nix::sys::inotify::{AddWatchFlags, InitFlags, Inotify};

use super::disks::Disk;
use super::*;
use crate::harness::tree::Tree;

pub fn trials() -> Vec<Trial> {
    trials![
        a_cleaner_cannot_reach_the_store,
        space_and_flags,
        slow_space_and_flags_elsewhere,
        layers_of_images,
        a_mapping_from_before_a_write,
        make_notices_a_commit,
        watchers_hear_of_a_commit,
    ]
}

fn a_cleaner_cannot_reach_the_store() {
    let _disk = Disk::new("tmpfs", "disk");
    begin_with("mv etc/config disk/moved");
    for cleaner in [
        "find disk -type f -delete",
        "rm -r disk/.sxn-tx",
        "truncate -s 0 disk/.sxn-tx/*/upper/moved",
    ] {
        assert!(!sh(ROOT, cleaner), "{cleaner}");
    }
    sxnctl("tx commit t").exits(0);
    assert!(holds("disk/moved", CONFIG));
}

fn space_and_flags() {
    compare_space_and_flags("ext4");
    must("chattr +d etc/config");
    tx("run", "echo more >> etc/config; chattr +A etc/config").exits(125).says("did not see");
    must("chattr +i etc");
    let run = tx("run", "chattr -i etc");
    must("chattr -i etc");
    run.exits(125).says("immutable");
}

fn slow_space_and_flags_elsewhere() {
    ["tmpfs", "xfs", "btrfs"].into_iter().for_each(compare_space_and_flags);
}

fn compare_space_and_flags(kind: &'static str) {
    let _disk = Disk::new(kind, "disk");
    let inherited = if kind == "btrfs" { "dC" } else { "d" };
    let before = format!(
        "mkdir plain marked; chattr +{inherited} marked; echo x | tee grow keep flag unflag appended
         fallocate -l 256K written; fallocate -n -l 256K appended; chattr +d unflag appended
         head -c 256K /dev/zero > dug"
    );
    let change = "fallocate -l 256K grow; fallocate -n -l 256K keep; fallocate -p -l 256K dug; echo y >> appended
                  echo y | dd of=written conv=notrunc status=none; chattr +d flag plain; chattr -d unflag
                  mkdir marked/new; echo z > marked/new/file";
    let show = |top: &str| {
        must(&format!(
            "cd disk/{top}; sync -f .; for name in * marked/*/ marked/*/*; do
                 echo $(lsattr -d $name || echo $name) $(( $(stat -c %b $name) / 256 )); done 2> /dev/null"
        ))
    };
    must(&format!(
        "for top in bare held; do mkdir disk/$top; (cd disk/$top; {before}); done; cd disk/bare; {change}"
    ));
    tx("run", &format!("cd disk/held; {change}")).exits(0);
    assert_eq!(show("held"), show("bare"), "on {kind}");
    sxnctl("tx undo").exits(0);
    let flagged =
        must("cd disk/held; lsattr -d flag unflag plain | grep '^[^ ]*d' | cut -d' ' -f2");
    assert_eq!(flagged, "unflag\n");
}

fn layers_of_images() {
    must(
        "mkdir -p layer/etc opaque; mknod layer/etc/gone c 0 0; setfattr -n trusted.overlay.opaque -v y opaque",
    );
    let before = Tree::of(".");
    tx("run", "touch layer/etc/added; cp -a layer copy").exits(125).says("gone is a whiteout");
    tx("run", "cp -a opaque copy").exits(125).says("opaque has trusted.overlay");
    tx("run", "getfattr -n trusted.overlay.opaque opaque || touch clear")
        .exits(125)
        .says("opaque has");
    Tree::of(".").assert_is(&before, "after the refusals");

    tx("run", "mv layer opaque").exits(0);
    must("test -c opaque/layer/etc/gone; getfattr -n trusted.overlay.opaque opaque");
    // Before Linux 6.7 the program is told that it cannot.
    let run = tx("run", "mkdir new; setfattr -n trusted.overlay.opaque -v y new etc");
    assert_eq!(sh(ROOT, "getfattr -n trusted.overlay.opaque new etc"), run.code == 0);
}

fn a_mapping_from_before_a_write() {
    let map = "view = mmap.mmap(old, 0, prot=mmap.PROT_READ)";
    let write = "os.pwrite(os.open('etc/config', os.O_WRONLY), b'THE', 0)";
    let job = |steps: &[&str]| {
        let steps = steps.join("\n");
        format!(
            "python3 -ISc \"import mmap, os\nold = os.open('etc/config', os.O_RDONLY)\n{steps}\""
        )
    };
    for steps in [[map, write], [write, map]] {
        tx("run", &job(&steps)).exits(125).says("was mapped before its first change");
    }
    tx("run", &job(&[map, "os.rename('etc/config', 'moved')", "os.rename('moved', 'etc/config')"]))
        .exits(0);
    tx("run", &job(&[map, "view.close()", "os.close(old)", write])).exits(0);
    assert!(holds("etc/config", "THE configuration\n"));
}

fn make_notices_a_commit() {
    fs::write("Makefile", "out: $(wildcard etc/*.txt)\n\tcat $^ > $@\n").unwrap();
    must("echo a > etc/a.txt");
    for (change, built) in [
        ("echo b > etc/a.txt", "b\n"),
        ("sed -i s/b/c/ etc/a.txt", "c\n"),
        ("echo d > etc/d.txt", "c\nd\n"),
    ] {
        begin_with(&format!("{change}; touch -d 2001-01-01 tmp/dated"));
        must("sleep 0.1; make -B; sxnctl tx commit t; make");
        assert!(holds("out", built), "{change}");
        assert_eq!(must("date -r tmp/dated +%Y"), "2001\n");
    }
    // What nobody has looked at keeps its time, which caches such as Python's have recorded.
    let inside = tx("run", "echo e > etc/a.txt; make -s; stat -c %y etc/a.txt").exits(0).out;
    assert_eq!(must("make -q; stat -c %y etc/a.txt"), inside);
}

fn watchers_hear_of_a_commit() {
    let cases = [
        ("etc", AddWatchFlags::IN_MODIFY, "echo new > etc/config"),
        ("etc", AddWatchFlags::IN_ATTRIB, "chmod 600 etc/config"),
        ("etc", AddWatchFlags::IN_CLOSE_WRITE, "echo new > etc/made"),
        ("etc/config", AddWatchFlags::IN_DELETE_SELF, "sed -i s/new/newer/ etc/config"),
    ];
    for (path, awaited, change) in cases {
        let watcher = Inotify::init(InitFlags::IN_NONBLOCK).unwrap();
        watcher.add_watch(path, awaited).unwrap();
        tx("run", change).exits(0);
        let heard = watcher.read_events().unwrap_or_default();
        let is_it = |event: &nix::sys::inotify::InotifyEvent| {
            event.mask.contains(awaited) && (event.name.is_some() || path != "etc")
        };
        assert!(heard.iter().any(is_it), "{change}: {heard:?}");
    }
}
