//! Honest work at scale: a hundred of Debian's services, the daily jobs, and backups of homes.

use super::system::*;
use crate::harness::prelude::*;

/// The image has these packages, and what they need, in apt's cache.
const PACKAGES: &str = include_str!("../../../xtask/src/machine/services.txt");
const APT: &str = "DEBIAN_FRONTEND=noninteractive apt-get -qq -o Dpkg::Options::=--force-unsafe-io";

pub fn trials() -> Vec<Trial> {
    trials![enforcing: slow_homes_full_of_links_are_backed_up, slow_a_hundred_services_come_and_go]
}

fn run_daily_jobs() {
    let timers = must("systemctl list-unit-files --type timer --no-legend | cut -d ' ' -f 1");
    let jobs: Vec<_> = timers.lines().filter(|timer| !timer.contains('@')).collect();
    assert!(jobs.len() >= 10, "{jobs:?}");
    // Some fail for want of a network or of hardware.
    for timer in jobs.iter().filter(|timer| !timer.starts_with("apt-daily")) {
        sh(ROOT, &format!("timeout 600 systemctl start {}", timer.replace(".timer", ".service")));
    }
    sh(
        ROOT,
        "for period in hourly daily weekly monthly; do run-parts /etc/cron.$period || true; done",
    );
    sh(ROOT, "logrotate --force /etc/logrotate.conf");
}

fn slow_a_hundred_services_come_and_go() {
    let packages: Vec<_> = PACKAGES.split_whitespace().collect();
    let all = packages.join(" ");
    let has_service = |package: &&&str| {
        let units = r"^(/usr)?/lib/systemd/system/.*\.service$|^/etc/init\.d/.";
        sh(ROOT, &format!("dpkg --listfiles {package} | grep -qE '{units}'"))
    };
    let running =
        || must("systemctl list-units --type service --state running --no-legend | wc -l");
    let running = || running().trim().parse::<u32>().unwrap();
    let before = running();
    undisturbed(|| {
        must(&format!("{APT} install --no-download --no-install-recommends {all}"));
        let services = packages.iter().filter(has_service).count();
        let started = running() - before;
        println!("{services} packages have a service, and {started} more services run");
        assert!(services >= 100 && started >= 40);
        run_daily_jobs();
        must(&format!("{APT} purge --autoremove {all}"));
    });
    assert_eq!(must("dpkg --audit"), "");
}

/// Links lead to all that their owners cannot reach, the next home among it.
fn slow_homes_full_of_links_are_backed_up() {
    for user in [MALLORY, SERVICE, PEER] {
        must_as(
            user,
            "cd $(getent passwd $(id -u) | cut -d: -f6); umask 077; mkdir -p links/deep; echo own > own
             for target in /etc/shadow /etc/ssh /root /var/lib / .. . /home/* /home/*/own ../../* \
                 $(find /etc -maxdepth 2 -perm 600 2> /dev/null) /missing; do
                 number=$((number + 1)); ln -s $target links/$number; ln -s $target links/deep/$number
             done
             ln -s ../admin zzz; ln -s /etc/shadow shadow; ln -s /etc/gshadow /tmp/gshadow-$(id -u)",
        );
    }
    root_can(
        "all='/home /tmp /etc /root'; export RESTIC_PASSWORD=x RESTIC_REPOSITORY=$PWD/repository
         tar -c $all | cat > all.tar; mkdir untarred; tar -C untarred -xf all.tar
         for round in 1 2; do rsync -aHAXR --delete $all mirror; done
         restic -q init; restic -q backup $all; restic -q backup $all; restic -q restore latest -t restored >&2
         for copy in untarred mirror restored; do
             diff -r --no-dereference /home $copy/home; cmp /etc/shadow $copy/etc/shadow
         done
         rm -r untarred mirror restored /home/*/links /home/*/zzz /home/*/shadow /tmp/gshadow-*",
        "",
    );
}
