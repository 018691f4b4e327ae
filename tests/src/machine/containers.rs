//! Honest work: namespaces, overlays and volumes, where owners are not what they seem.

use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;

use super::system::*;
use crate::harness::prelude::*;
use crate::harness::sys;

pub fn trials() -> Vec<Trial> {
    trials![enforcing:
        bubblewrap_with_overlayfs,
        idmapped_mount,
        kubernetes_volume,
        slow_podman,
    ]
}

fn bubblewrap_with_overlayfs() {
    everyone_can(
        "mkdir lower upper work merged; echo old > lower/file; ln -s file lower/link; : > lower/gone
         bwrap --unshare-user --unshare-pid --uid 0 --gid 0 --cap-add ALL --ro-bind / / --dev /dev \
             --proc /proc --tmpfs /tmp --bind $PWD /tmp/box --chdir /tmp/box sh -ec '
             mount -t overlay -o userxattr,lowerdir=lower,upperdir=upper,workdir=work none merged
             cd merged; echo new >> link; rm gone; mv link moved; [ ! -e made ]; : > made; ls'
         cat lower/file upper/file",
        "file\nmade\nmoved\nold\nold\nnew\n",
    );
}

/// As systemd-homed mounts a home: on the disk its files have another owner.
fn idmapped_mount() {
    const STORED: u32 = 70000;
    directory("stored", STORED, 0o755);
    directory("mapped", ROOT, 0o755);
    let holder = |pause: &dyn Fn()| {
        fs::write("holder", std::process::id().to_string())?;
        nix::sched::unshare(nix::sched::CloneFlags::CLONE_NEWUSER)?;
        pause();
        Ok(())
    };
    undisturbed(|| {
        assert!(race(ROOT, holder, || {
            let process = format!("/proc/{}", fs::read_to_string("holder").unwrap());
            for map in ["uid_map", "gid_map"] {
                fs::write(format!("{process}/{map}"), format!("{STORED} {PEER} 1")).unwrap();
            }
            let ids = File::open(format!("{process}/ns/user")).unwrap();
            sys::bind_mount(c"stored", "mapped", Some(ids.as_fd())).unwrap();
        }));
        let work = "cd mapped; mkdir -m 700 own; ln -s own link; [ ! -e link/note ]
                    echo old > link/note; sed -i s/old/new/ link/note; chmod 600 link/note";
        must_as(PEER, work);
        assert_eq!(must("cp -a mapped copy; umount mapped; cat copy/own/note"), "new\n");
    });
    assert_eq!(metadata("stored/own/note").uid(), STORED);
    assert_eq!(metadata("copy/own/note").uid(), PEER);
}

/// The kubelet, as root, swaps `..data` in a directory that anyone can write.
fn kubernetes_volume() {
    let publish = |version: &str| {
        must(&format!(
            "cd drop; mkdir ..{version}; echo {version} > ..{version}/token
             chgrp -R team ..{version}; old=$(readlink ..data || true)
             ln -s ..{version} ..data_tmp; mv -T ..data_tmp ..data
             [ -L token ] || ln -s ..data/token token; [ -z \"$old\" ] || rm -r $old"
        ));
    };
    for mode in ["777", "3777"] {
        undisturbed(|| {
            must(&format!("chgrp team drop; chmod {mode} drop"));
            publish("first");
            for reader in [ROOT, SERVICE] {
                let watcher = |pause: &dyn Fn()| {
                    fs::metadata("drop/token")?;
                    pause();
                    check(holds("drop/token", &format!("for-{reader}\n")))
                };
                assert!(race(reader, watcher, || publish(&format!("for-{reader}"))));
            }
            let pod = "unshare --pid --fork setpriv --reuid service cat drop/token";
            assert_eq!(must(pod), format!("for-{SERVICE}\n"));
        });
    }
}

/// Rootless and as root, with an image in which one user's files are used by another.
fn slow_podman() {
    let script = r#"cd $(mktemp -d); mkdir -p image/bin volume; cp /bin/busybox image/bin
        for name in sh mkdir chown ln cat; do ln -s busybox image/bin/$name; done
        tar -C image --owner 0 --group 0 -c . | podman import -q - localhost/base >&2
        run='podman run --network none --pull never'
        $run --name first localhost/base sh -ec '
            mkdir /app; echo built > /app/data; ln -s data /app/current; chown -hR 1000:1000 /app'
        podman commit -q first localhost/app >&2; podman rm first >&2
        $run --rm --user 1000 localhost/app sh -ec 'echo used >> /app/current; cat /app/current'
        $run --rm --volume $PWD/volume:/volume localhost/app sh -ec '
            echo shared > /volume/file; ln -s file /volume/link; cat /app/data'
        cat volume/link; podman info --format '{{.Store.GraphDriverName}}'; podman rmi --all >&2"#;
    let expected = "built\nused\nbuilt\nshared\noverlay\n";
    user_can("peer", &format!("export STORAGE_DRIVER=overlay; {script}"), expected);
    root_can(script, expected);
}
