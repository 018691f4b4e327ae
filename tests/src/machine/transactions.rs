//! Transactions over the real root, with keepers that systemd starts.

use std::process::Stdio;

use nix::unistd::Pid;
use sxn_api::methods::ListTransactions;

use super::system::*;
use crate::harness::prelude::*;
use crate::harness::tracer::Tracer;
use crate::harness::tree::Tree;
use crate::tx::cuts::start_commit;
use crate::tx::has_store;

/// The host kills QEMU when it reads this line.
const CUT: &str = "cut the power";

pub fn trials() -> Vec<Trial> {
    trials![enforcing:
        dpkg_and_useradd_commit,
        a_failing_maintainer_script_leaves_nothing,
        a_packages_service_waits_for_the_commit,
        a_removed_packages_instances_stop_and_come_back,
        no_undo_is_kept_without_the_state_of_its_services,
        units_end_as_without_a_transaction_under_any_name,
        dependent_units_follow_a_commit_and_its_undo,
        an_undo_reaches_the_units_that_no_script_names,
        an_undo_leaves_later_changes_to_units,
        a_scripts_own_systemctl_does_not_pretend,
        a_purges_logs_come_back,
        a_part_without_dpkgs_database_starts_no_service,
        a_dead_keepers_service_is_started,
        a_slow_service_is_not_waited_for_past_a_signal,
        concurrent_useradds_all_land,
        a_user_builds_against_the_library,
        slow_apt_upgrades_a_running_nginx,
        slow_postgresql_is_removed_and_comes_back
    ]
}

pub fn after_power_cuts() -> Vec<Trial> {
    trials![untouched: a_commit_is_finished_before_services_start]
}

fn build_package(version: u32, postinst: &str) {
    must(&format!(
        "rm -rf tree; mkdir -p tree/DEBIAN tree/usr/share/held/v{version}; cd tree
         for file in $(seq 30) v{version}/own; do echo {version} > usr/share/held/$file; done
         find usr -type f | xargs md5sum > DEBIAN/md5sums
         printf '%s\\n' 'Package: held' 'Version: {version}' 'Architecture: all' \
             'Maintainer: sxn <sxn@example.org>' 'Description: a sample' > DEBIAN/control
         printf '#!/bin/sh -e\\n{postinst}\\n' > DEBIAN/postinst; chmod 755 DEBIAN/postinst
         dpkg-deb -Zgzip --build . ../held.deb"
    ));
}

fn dpkg_and_useradd_commit() {
    for version in [1, 2] {
        build_package(version, "id held || useradd -m held");
        root_can(
            "sxnctl tx run -- dpkg -i held.deb >&2; dpkg -V held; cat /usr/share/held/1",
            &format!("{version}\n"),
        );
    }
    assert_eq!(must("stat -c %U /home/held"), "held\n");
    eventually("it is in the journal", || {
        sh(ROOT, "journalctl SXN_KIND=tx SXN_ACTION=committed | grep -q dpkg")
    });
    must("sxnctl tx run -- sh -ec 'dpkg --purge held; userdel -r held'");
    assert!(!exists("/usr/share/held") && !exists("/home/held") && !has_store("/"));
}

fn a_failing_maintainer_script_leaves_nothing() {
    build_package(3, "useradd -m broken; echo running; read _; false");
    let trees = || ["/etc", "/var/lib/dpkg"].map(Tree::of);
    let before = trees();
    let mut sxnctl = command("sxnctl");
    sxnctl.args("tx run -- dpkg -i held.deb".split(' ')).stdin(Stdio::piped());
    let mut running =
        sxnctl.stdout(File::create("output").unwrap()).stderr(Stdio::null()).spawn().unwrap();
    eventually("the script runs", || fs::read_to_string("output").unwrap().contains("running"));
    fs::write("/usr/share/unrelated", "kept").unwrap();
    assert_eq!(running.wait().unwrap().code(), Some(1));
    assert!(trees() == before && !exists("/usr/share/held") && !exists("/home/broken"));
    assert!(holds("/usr/share/unrelated", "kept"));

    assert!(!sh(ROOT, "dpkg -i held.deb") && exists("/usr/share/held") && exists("/home/broken"));
    must("dpkg --purge held; userdel -r broken");
}

/// It notes each of its starts.
const UNIT: &str =
    "[Service]\nExecStart=/bin/sh -c 'cat /usr/share/held/1 >> /run/starts; exec sleep 999'\n";

fn a_packages_service_waits_for_the_commit() {
    fs::write("/etc/systemd/system/held.service", UNIT).unwrap();
    let scripts =
        "systemctl daemon-reload; deb-systemd-invoke stop held; systemctl start held.service";
    build_package(4, scripts);
    must("sxnctl tx run --dry-run -- dpkg -i held.deb");
    assert!(!exists("/run/starts") && !sh(ROOT, "grep 'held:all 4' /var/log/dpkg.log"));
    must("tail -n 1 /var/log/dpkg.log | grep aborted; sxnctl tx run -- dpkg -i held.deb");
    eventually("it has started", || holds("/run/starts", "4\n"));
    build_package(5, scripts);
    must("sxnctl tx run -- dpkg -i held.deb");
    eventually("it has restarted", || holds("/run/starts", "4\n5\n"));
    must("sxnctl tx undo");
    eventually("it has its old files", || holds("/run/starts", "4\n5\n4\n"));
    must(
        "sxnctl tx undo; ! systemctl is-active held; ! dpkg -s held; rm /etc/systemd/system/held.service",
    );
}

fn a_removed_packages_instances_stop_and_come_back() {
    let unit = "[Service]\nExecStart=sleep 999\nExecStop=cat /usr/share/held/1\n";
    fs::write("/etc/systemd/system/held@.service", unit).unwrap();
    build_package(10, "systemctl daemon-reload");
    let prerm = "#!/bin/sh\nsystemctl stop 'held@*.service'\n";
    fs::write("tree/DEBIAN/prerm", prerm).unwrap();
    must(
        "chmod 755 tree/DEBIAN/prerm; dpkg-deb -Zgzip --build tree held.deb; dpkg -i held.deb
         systemctl start held@one held@two",
    );
    let states = || ["held@one", "held@two"].map(|unit| property(unit, "ActiveState"));
    sxnctl("tx run -- dpkg -r held").exits(0).says("held@two.service did not stop cleanly");
    assert_eq!(states(), ["inactive"; 2]);
    must("sxnctl tx undo");
    assert_eq!(states(), ["active"; 2]);
    must("dpkg --purge held; rm /etc/systemd/system/held@.service");
}

fn no_undo_is_kept_without_the_state_of_its_services() {
    let systemctl = "/usr/local/bin/systemctl";
    let without_answers = "#!/bin/sh
        case $* in *is-active* | *list-units*) echo Connection timed out >&2; exit 1; esac
        exec /usr/bin/systemctl \"$@\"";
    fs::write(systemctl, without_answers).unwrap();
    must(&format!("chmod 755 {systemctl}"));
    for order in ["restart held.service", "stop held@*.service"] {
        build_package(11, &format!("systemctl {order}"));
        sxnctl("tx run -- dpkg -i held.deb")
            .exits(0)
            .says("how its units are: Connection timed out");
        sxnctl("tx undo").exits(1).says("how its units are");
        must("dpkg --purge held");
    }
    fs::remove_file(systemctl).unwrap();
}

fn units_end_as_without_a_transaction_under_any_name() {
    let units = ["held", "held@a", "held@.b", "gone@a", "late"];
    must(
        "cd /etc/systemd/system; printf '[Service]\\nExecStart=sleep 999\\n' > held.service
         cp held.service held@.service; cp held.service gone@.service; ln -s held.service nick.service
         (cat held.service; echo Type=oneshot) > late.service; systemctl daemon-reload",
    );
    let scripts = [
        "systemctl start nick; systemctl stop held",
        "systemctl restart held@a; systemctl stop \"held@[a]*\"",
        "systemctl restart held@.b.service; systemctl stop late",
        "systemctl disable --now gone@.service || true",
        "for name in \"\" @held held@.service; do systemctl stop \"$name\" || true; done",
    ];
    build_package(12, &scripts.join("\n"));
    let states = || units.map(|unit| property(unit, "ActiveState"));
    let prepare = "systemctl start held@.b gone@a; systemctl start --no-block late";
    let before = ["inactive", "inactive", "active", "active", "activating"];
    must(&format!("{prepare}; dpkg -i held.deb; dpkg --purge held; systemctl reset-failed"));
    let plain = states();
    assert_eq!(plain, ["inactive", "inactive", "active", "inactive", "inactive"]);

    must(prepare);
    eventually("they are as before", || states() == before);
    sxnctl("tx run -- dpkg -i held.deb").exits(0);
    assert_eq!(states(), plain);
    // It waits for `late`, which never finishes starting.
    let mut undo = command("sh").args(["-c", "sxnctl tx undo > undo.log 2>&1"]).spawn().unwrap();
    eventually("the undo has brought them back", || {
        property("late", "ActiveState") == "activating"
    });
    must("systemctl stop late");
    undo.wait().unwrap();
    assert_eq!(states()[..4], before[..4]);
    must(
        "systemctl stop 'held@*' 'gone@*'; systemctl reset-failed; cd /etc/systemd/system
         rm held.service held@.service gone@.service nick.service late.service",
    );
}

fn dependent_units_follow_a_commit_and_its_undo() {
    let units = ["held", "web", "shop", r"needs\x2dheld", "named"];
    must(
        r"cd /etc/systemd/system; unit() { printf '[Service]\nExecStart=sleep 999\n[Unit]\n%s\n' $2 > $1.service; }
          unit held; unit named; unit web PartOf=app.target; unit shop PartOf=app.target
          unit 'needs\x2dheld' Requires=held.service
          printf '[Unit]\nWants=web.service shop.service\n' > app.target; systemctl daemon-reload",
    );
    let scripts = [
        "systemctl stop web; systemctl start app.target; systemctl try-restart web",
        "systemctl stop held",
        "ln -s named.service /etc/systemd/system/renamed.service",
        "systemctl daemon-reload; systemctl restart renamed",
    ];
    build_package(13, &scripts.join("\n"));
    let running = || units.map(|unit| property(&format!("'{unit}'"), "ActiveState") == "active");
    let prepare = r"systemctl start held web 'needs\x2dheld' named";
    must(prepare);
    let before = running();
    assert_eq!(before, [true, true, false, true, true]);
    must("dpkg -i held.deb; dpkg --purge held");
    let plain = running();
    assert_eq!(plain, [false, true, true, false, true]);

    must(
        "systemctl stop app.target; rm /etc/systemd/system/renamed.service; systemctl daemon-reload",
    );
    must(prepare);
    sxnctl("tx run -- dpkg -i held.deb").exits(0);
    assert_eq!(running(), plain);
    sxnctl("tx undo").exits(0);
    assert_eq!(running(), before);
    must(
        "systemctl stop held web named; cd /etc/systemd/system
         rm held.service web.service shop.service needs*.service named.service app.target",
    );
}

/// Runs a `script`, in which `unit NAME LINES` makes the service `u-NAME`.
fn make_samples(script: &str) {
    let unit =
        r"unit() { printf '[Service]\nExecStart=sleep 999\n[Unit]\n%b\n' $2 > u-$1.service; }";
    must(&format!("cd /etc/systemd/system; {unit}; {script}"));
}

fn active_samples() -> String {
    let list = "systemctl list-units --plain --no-legend --state=active 'u-*'";
    must(&format!("{list} | sed 's/^u-//; s/[.].*//' | sort | xargs"))
}

fn an_undo_reaches_the_units_that_no_script_names() {
    make_samples(
        r"unit frail '[Service]\nExecStartPre=test\0040!\0040-e\0040/usr/share/held/1'
          unit bound 'BindsTo=u-frail.service\nAfter=u-frail.service'
          unit old; unit client Requires=u-old.service; unit rival Conflicts=u-old.service
          unit store; unit cache; unit app 'Requires=u-store.service\nWants=u-cache.service'
          unit later Requires=u-cache.service
          unit web PartOf=u-shop.target; unit job PartOf=u-shop.target
          printf '[Unit]\nWants=u-web.service u-job.service\n' > u-shop.target; systemctl daemon-reload
          systemctl start u-bound u-client u-shop.target; systemctl stop u-job",
    );
    assert_eq!(active_samples(), "bound client frail old shop web\n");
    build_package(
        14,
        "systemctl restart u-frail || true; systemctl start u-rival u-app; systemctl stop u-shop.target",
    );
    sxnctl("tx run -- dpkg -i held.deb").exits(76);
    eventually("the commit has taken effect", || active_samples() == "app cache rival store\n");
    must("systemctl start u-later");
    sxnctl("tx undo").exits(0);
    assert_eq!(active_samples(), "bound cache client frail later old shop web\n");
    must("systemctl stop 'u-*'; rm /etc/systemd/system/u-*");
}

fn an_undo_leaves_later_changes_to_units() {
    make_samples(
        r"unit store; unit worker Requires=u-store.service; unit cache; unit pool; unit served
          unit app 'Wants=u-cache.service\nWants=u-pool.service'; unit site Wants=u-pool.service
          unit batch 'Requires=u-store.service\n[Service]\nType=oneshot'; unit extra; unit proxy
          printf '[Socket]\nListenStream=/run/u-served\n' > u-served.socket
          printf '[Unit]\n' > u-shop.target; systemctl daemon-reload
          systemctl start u-worker u-cache u-proxy u-shop.target; systemctl start --no-block u-batch",
    );
    build_package(
        15,
        "systemctl restart u-store; systemctl try-restart u-proxy; systemctl start u-app u-shop.target u-served.socket",
    );
    sxnctl("tx run -- dpkg -i held.deb").exits(0);
    must(
        "systemctl stop u-worker u-cache u-proxy u-batch; systemctl add-wants --runtime u-shop.target u-extra
         systemctl start u-extra u-site u-served.service",
    );
    assert_eq!(active_samples(), "app extra pool served served shop site store\n");
    sxnctl("tx undo").exits(0);
    assert_eq!(active_samples(), "extra pool shop site store\n");
    must(
        "systemctl stop 'u-*'; systemctl reset-failed; rm -r /etc/systemd/system/u-* /run/systemd/system/u-*",
    );
}

/// Leaves a transaction `t` open, in which a package is installed that starts its service.
fn install_a_service(version: u32) {
    fs::write("/etc/systemd/system/held.service", UNIT).unwrap();
    build_package(version, "systemctl daemon-reload; systemctl start held.service");
    must("rm -f /run/starts; sxnctl tx begin t; sxnctl tx exec t -- dpkg -i held.deb");
}

fn a_part_without_dpkgs_database_starts_no_service() {
    install_a_service(8);
    must("sxnctl tx commit t --only /usr/share/held; ! dpkg -s held");
    assert!(holds("/usr/share/held/1", "8\n"));
    assert_eq!(property("held", "ActiveState"), "inactive");
    must("sxnctl tx undo; rm /etc/systemd/system/held.service");
}

fn a_dead_keepers_service_is_started() {
    install_a_service(9);
    let open = sxnd::call(ListTransactions {}).transactions.remove(0);
    let (keeper, mut client) = start_commit();
    while !exists(&format!("/var/lib/sxn/tx/{}/journal", open.id)) {
        keeper.allow(0);
    }
    keeper.kill();
    client.wait().unwrap();
    eventually("it has started", || holds("/run/starts", "9\n"));
    must("systemctl stop held; dpkg --purge held; rm /etc/systemd/system/held.service");
}

fn a_purges_logs_come_back() {
    build_package(
        6,
        "mkdir -p /var/log/held/old; echo line | tee /var/log/held/old/1 > /var/log/held/0",
    );
    must(
        "printf '#!/bin/sh\\nrm -rf /var/log/held\\n' > tree/DEBIAN/postrm; chmod 755 tree/DEBIAN/postrm
         dpkg-deb -Zgzip --build tree held.deb; dpkg -i held.deb; chown -R daemon:adm /var/log/held",
    );
    let logs =
        || must("find /var/log/held -printf '%p %u %g %m %n\\n' | sort; cat /var/log/held/0");
    let before = logs();
    must("sxnctl tx run --dry-run -- sh -ec 'dpkg --purge held; test ! -e /var/log/held'");
    assert_eq!(logs(), before);
    must("sxnctl tx run -- dpkg --purge held; test ! -e /var/log/held; sxnctl tx undo");
    assert_eq!(logs(), before);
    must("sxnctl tx run --no-undo -- dpkg --purge held");
    assert!(!exists("/var/log/held") && !exists("/var/log/.sxn-tx"));
}

fn a_slow_service_is_not_waited_for_past_a_signal() {
    let unit =
        "[Service]\nType=oneshot\nExecStart=sleep 999\n[Install]\nWantedBy=emergency.target\n";
    fs::write("/etc/systemd/system/tardy.service", unit).unwrap();
    build_package(7, "systemctl enable --now tardy");
    let mut client = command("sxnctl");
    let client = client.args("tx run -- dpkg -i held.deb".split(' ')).stderr(Stdio::piped());
    let client = client.stdout(Stdio::null()).spawn().unwrap();
    eventually("it is starting", || property("tardy", "ActiveState") == "activating");
    must(&format!("systemctl is-enabled tardy; kill {}", client.id()));
    sxnd::Run::from(client.wait_with_output().unwrap()).exits(76).says("was not waited for");
    assert_eq!(property("tardy", "ActiveState"), "activating");
    must("sxnctl tx undo; ! systemctl is-enabled tardy; rm /etc/systemd/system/tardy.service");
}

fn a_scripts_own_systemctl_does_not_pretend() {
    must("systemd-run --unit own sleep 999");
    let inside = |words: &str| sxnctl(&format!("tx run -- env -i /usr/bin/systemctl {words}"));
    inside("stop own").exits(1).says("is refused in a transaction");
    assert_eq!(inside("is-active own missing").exits(0).out, "active\ninactive\n");
    // The first has more to say than a pipe holds.
    must(
        "sxnctl tx run -- sh -c 'systemctl show \\*.service | { read _; systemctl is-active own; }'",
    );
    inside("mask missing").exits(0);
    must("test -L /etc/systemd/system/missing.service; sxnctl tx undo; systemctl stop own");
}

fn concurrent_useradds_all_land() {
    root_can(
        "for number in 1 2 3; do sxnctl tx run --retry 9 -- useradd -m many$number & done; wait
         grep ^many /etc/passwd | cut -d: -f3 | sort -u | wc -l; pwck -qr /etc/passwd /etc/shadow | grep -c many || true
         for number in 1 2 3; do userdel -r many$number 2> /dev/null; done",
        "3\n0\n",
    );
}

/// With what the package has installed.
fn a_user_builds_against_the_library() {
    edit_configuration(r#"s/^#users = .*/users = ["peer"]/"#);
    let script = "cd team; echo 5 > a; echo 0 > b
                  cc /usr/share/doc/sxn/examples/libsxn/transfer.c $(pkg-config --cflags --libs sxn) -o transfer
                  ./transfer a b; sxnctl tx run -- sh -c './transfer a b; cat /proc/self/cgroup > inside'
                  cmp inside /proc/self/cgroup; cat a b";
    assert_eq!(must_as(PEER, script), "3\n2\n");
    edit_configuration("s/^users = .*/#users = []/");
}

/// The recipe is taken from the installed manual.
fn slow_apt_upgrades_a_running_nginx() {
    must(
        "mkdir -p tree/DEBIAN; dpkg -L nginx | tar -C / --no-recursion -cT - 2> /dev/null | tar -C tree -x || true
         for file in /var/lib/dpkg/info/nginx.p*; do cp $file tree/DEBIAN/${file##*.}; done
         dpkg -s nginx | sed '/^Status/d; s/^Version.*/&+1/' > tree/DEBIAN/control
         echo newer >> tree/usr/sbin/nginx; dpkg-deb -Zgzip --build tree nginx.deb
         rm -f /etc/nginx/conf.d/*; systemctl restart nginx",
    );
    let manual = fs::read_to_string("/usr/share/doc/sxn/docs/transactions.md").unwrap();
    let recipe = manual.lines().find(|line| line.starts_with("sxnctl tx run")).unwrap();
    let recipe = format!("{recipe} -y {}", full("nginx.deb"));
    let old = property("nginx", "MainPID");
    undisturbed(|| drop(must(&recipe)));
    let new = property("nginx", "MainPID");
    assert_ne!(old, new);
    must(&format!(
        "cmp /proc/{new}/exe tree/usr/sbin/nginx; dpkg-query -W nginx | grep -q '+1$'
         curl -sSf http://127.0.0.1/; sxnctl tx undo"
    ));
    must(&format!(
        "cmp /proc/{}/exe /usr/sbin/nginx; dpkg-query -W nginx | grep -qv '+1$'
         curl -sSf http://127.0.0.1/; systemctl stop nginx",
        property("nginx", "MainPID")
    ));
}

fn slow_postgresql_is_removed_and_comes_back() {
    let version = must("ls /usr/lib/postgresql");
    let version = version.trim();
    let unit = format!("postgresql@{version}-kept");
    let ask = |query: &str| {
        must(&format!("runuser -u postgres -- psql --cluster {version}/kept -qAtc '{query}'"))
    };
    must(&format!("pg_createcluster {version} kept -- --no-sync; systemctl start {unit}"));
    ask("create table t as select 42");
    must(&format!("sxnctl tx run -- dpkg -r postgresql postgresql-{version}"));
    assert_eq!(property(&unit, "ActiveState"), "inactive");
    must("sxnctl tx undo");
    assert_eq!(ask("table t"), "42\n");
    must(&format!("pg_dropcluster --stop {version} kept"));
}

/// Ends a boot in the middle of a commit over two disks. From the next on, the first ordinary
/// service notes what it finds there. With `synced`, the half that is applied is sure to be on
/// them.
pub fn cut_the_power(name: &str, synced: bool) {
    let witness = "[Service]\nType=oneshot
        ExecStart=/bin/sh -c 'cat /srv/cuts/*/* /mnt/cuts/*/* | sort | uniq -c >> /srv/witness'
        [Install]\nWantedBy=multi-user.target\n";
    fs::write("/etc/systemd/system/witness.service", witness).unwrap();
    let on_both = |script| {
        format!(
            "for top in /srv /mnt; do mkdir -p $top/cuts/{name}; cd $top/cuts/{name}; {script}; done"
        )
    };
    must(&format!(
        "systemctl enable --no-reload witness; echo '/dev/vdb /mnt ext4 defaults' > /etc/fstab
         mountpoint -q /mnt || mount /mnt; {}; sync; sxnctl tx begin cut",
        on_both("for file in $(seq 10 29); do echo old > $file; done")
    ));
    let change = on_both("sed -i s/old/new/ 1*; for file in 2*; do echo new > $file; done");
    assert!(
        command("sxnctl")
            .args(["tx", "exec", "cut", "sh", "-ec", &change])
            .status()
            .unwrap()
            .success()
    );
    let open = sxnd::call(ListTransactions {}).transactions.remove(0);
    let keeper = Tracer::attach(Pid::from_raw(open.keeper_pid as i32));
    let mut client =
        command("sxnctl").args(["tx", "commit", "cut"]).stderr(Stdio::null()).spawn().unwrap();
    while !exists(&format!("/var/lib/sxn/tx/{}/journal", open.id)) {
        keeper.allow(0);
    }
    keeper.allow(12);
    must(&format!(
        "for text in old new; do grep -rq $text /srv/cuts/{name} /mnt/cuts/{name}; done"
    ));
    if synced {
        must("sync");
    }
    println!("{CUT}");
    panic!("the power is still on: {:?}", client.wait());
}

fn a_commit_is_finished_before_services_start() {
    let seen = fs::read_to_string("/srv/witness").unwrap();
    let cuts = fs::read_dir("/srv/cuts").unwrap().count();
    let expected: Vec<_> = (1..=cuts).map(|cuts| format!("{} new", 40 * cuts)).collect();
    assert_eq!(seen.lines().map(str::trim).collect::<Vec<_>>(), expected);
    let events = sxnctl("tail --no-follow --rule recovery --action committed --json").json();
    assert!(!events.is_empty() && !has_store("/ /mnt"));
}
