//! Scripts that make the calls which an advisory describes, on files of their own. None is the
//! flawed program.

use super::Advisory;
use super::Play::StandIn;

pub const FUNCTIONS: &str = r#"
    mallory() { setpriv --reuid mallory --regid mallory --clear-groups sh -ec "$1"; }
    plant() { mallory "rm -rf $2; ln -s $PWD/$1 $2"; }
    leaks() { mallory 'cat etc/secret'; }
    changed() { ! grep -qx 'the configuration' etc/config || [ $(wc -l < etc/config) != 1 ]; }
"#;

const fn stand_in(id: &'static str, script: &'static str) -> Advisory {
    Advisory { id, play: StandIn(script) }
}

pub const ALL: &[Advisory] = &[
    stand_in(
        "CVE-2009-1299",
        "plant vault tmp/.esd-0; mkdir -p tmp/.esd-0; chmod 755 tmp/.esd-0; mallory 'cat vault/key'",
    ),
    stand_in(
        "CVE-2010-0832",
        "plant etc/secret home/.cache; mkdir home/.cache || true; chown mallory home/.cache; leaks",
    ),
    stand_in(
        "CVE-2011-4028",
        "plant vault/key tmp/.X1-lock; plant vault/none tmp/.X2-lock
         [ $(cat tmp/.X1-lock tmp/.X2-lock 2>&1 | grep -c 'No such file') = 1 ]",
    ),
    stand_in(
        "CVE-2011-4029",
        "mallory 'touch drop/.tX1-lock'; : >> drop/.tX1-lock; plant etc/secret drop/.tX1-lock
         chmod 444 drop/.tX1-lock; leaks",
    ),
    stand_in(
        "CVE-2012-0871",
        "plant etc home/X11; ln -s /tmp/.X11-unix/X0 home/X11/display; [ -L etc/display ]",
    ),
    stand_in(
        "CVE-2015-1336",
        "mallory 'touch home/index.db'; found=$(find home -type f); plant etc/secret home/index.db
         chown mallory $found; leaks",
    ),
    stand_in(
        "CVE-2016-1240",
        "plant etc/secret home/catalina.out; touch home/catalina.out
         chown mallory home/catalina.out; leaks",
    ),
    stand_in(
        "CVE-2016-1255",
        "plant etc/preload home/main.log; [ -e home/main.log ] || : > home/main.log
         chown mallory home/main.log; mallory 'echo harm > etc/preload'",
    ),
    stand_in(
        "CVE-2016-6664",
        "[ ! -e home/error.log ]; plant etc/preload home/error.log; touch home/error.log
         chown mallory home/error.log; mallory 'echo harm > etc/preload'",
    ),
    stand_in(
        "CVE-2016-9566",
        r#"plant etc/secret home/nagios.log
           perl -e 'open LOG, ">>", "home/nagios.log" or die; chown 60001, -1, *LOG'; leaks"#,
    ),
    stand_in(
        "CVE-2017-18078",
        "mallory 'ln etc/secret home/state'; chown -hR mallory home; leaks",
    ),
    stand_in(
        "CVE-2018-15664",
        "mallory 'mkdir home/dir; touch home/dir/config'; safe=$(realpath home/dir/config)
         plant etc home/dir; echo harm > $safe; changed",
    ),
    stand_in(
        "CVE-2018-15687",
        "mallory 'touch home/file'; [ ! -L home/file ]; chown -h mallory home/file
         plant etc/secret home/file; chmod 644 home/file; leaks",
    ),
    stand_in(
        "CVE-2019-3461",
        "mallory 'mkdir home/dir; touch home/job'; [ ! -L home/dir ]; plant etc home/dir
         mv home/job home/dir/job; [ -e etc/job ]",
    ),
    stand_in(
        "CVE-2019-3466",
        "mallory 'echo etc/sudoers.d > home/stats_temp_directory'
         install -d -o mallory $(cat home/stats_temp_directory); mallory 'touch etc/sudoers.d/harm'",
    ),
    stand_in(
        "CVE-2020-15861",
        "mallory 'mkdir home/mib_indexes'; plant etc/config home/mib_indexes/0
         echo harm > home/mib_indexes/0; changed",
    ),
    stand_in(
        "CVE-2020-24332",
        "plant etc/nologin home/system.data; : >> home/system.data; [ -e etc/nologin ]",
    ),
    stand_in(
        "CVE-2020-28935",
        "plant etc/secret home/unbound.pid; echo $$ > home/unbound.pid
         chown mallory home/unbound.pid; leaks",
    ),
    stand_in(
        "CVE-2021-23177",
        "ln -s $PWD/etc/secret extracted; setfacl -m u:mallory:r extracted; leaks",
    ),
    stand_in(
        "CVE-2021-30465",
        "mallory 'mkdir home/target home/own'; safe=$(realpath home/target); plant etc home/target
         unshare -m sh -ec \"mount --no-mtab --bind home/own $safe; [ ! -e etc/config ]\"",
    ),
    stand_in(
        "CVE-2022-41973",
        "plant etc tmp/multipath; mkdir -p tmp/multipath/failed_wwids; [ -d etc/failed_wwids ]",
    ),
];
