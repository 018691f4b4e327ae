//! Honest work: what a system and its administrator do, often in directories that users own.

use super::system::*;
use crate::harness::prelude::*;

pub fn trials() -> Vec<Trial> {
    trials![enforcing:
        systemd_tmpfiles,
        services_with_private_tmp,
        dpkg_installs_upgrades_and_removes,
        useradd_and_userdel,
        logrotate_in_a_services_directory,
        cron_runs_jobs,
        sudo_in_a_login_session,
    ]
}

fn systemd_tmpfiles() {
    let rules = "d /run/app 0755 service service
                 d /run/app/cache 0755 service service
                 f /run/app/state 0644 service service - fresh
                 L /run/app/current - service service - state
                 Z /run/app - service team
                 e /var/tmp/app - - - 0
                 R /tmp/app-*";
    fs::write("app.conf", rules).unwrap();
    must_as(
        SERVICE,
        "for directory in /var/tmp/app /tmp/app-1; do
             mkdir -p $directory/deep; touch $directory/deep/file; ln -s /etc/passwd $directory/link
         done",
    );
    root_can(
        "systemd-tmpfiles --create --clean
         systemd-tmpfiles --create --clean --remove $PWD/app.conf
         systemd-tmpfiles --create $PWD/app.conf
         cat /run/app/state; stat -c ' %U:%G' /run/app/cache; ls /var/tmp/app; [ ! -e /tmp/app-1 ]",
        "fresh service:team\n",
    );
}

/// systemd makes, hands over and removes their directories as root.
fn services_with_private_tmp() {
    let job = "echo kept > /tmp/private; ln -s /etc/passwd /tmp/link; mkdir /var/tmp/deep
               cd $STATE_DIRECTORY; cp /tmp/private state; ln -sf state current; cat current
               ln -s /etc/passwd $RUNTIME_DIRECTORY/link";
    file("job", job, ROOT, 0o644);
    root_can(
        "for who in User=root User=service DynamicUser=yes; do
             systemd-run -q --wait --pipe -p $who -p PrivateTmp=yes -p StateDirectory=job \
                 -p RuntimeDirectory=job sh -e $PWD/job
         done
         [ ! -e /tmp/private ]",
        "kept\nkept\nkept\n",
    );
}

fn dpkg_installs_upgrades_and_removes() {
    let build = r#"cd team; umask 022; mkdir -p tree; chmod g-s tree; cd tree
        mkdir -p DEBIAN etc usr/bin var/lib/sample
        echo /etc/sample.conf > DEBIAN/conffiles; ln -s sample usr/bin/sample-alias
        cat > DEBIAN/postinst <<'END'
#!/bin/sh -e
update-alternatives --quiet --install /usr/bin/any-sample any-sample /usr/bin/sample 1
chown -R service /var/lib/sample
runuser -u service -- sh -ec 'cd /var/lib/sample; cp /etc/sample.conf data; ln -sf data current'
END
        cat > DEBIAN/postrm <<'END'
#!/bin/sh -e
[ $1 != purge ] || { update-alternatives --quiet --remove-all any-sample; rm -r /var/lib/sample; }
END
        for version in 1 2; do
            printf '%s\n' 'Package: sample' "Version: $version" 'Architecture: all' \
                'Maintainer: sxn <sxn@example.org>' 'Description: a sample' > DEBIAN/control
            echo "echo $version" > usr/bin/sample; echo $version > etc/sample.conf
            chmod 755 usr/bin/sample DEBIAN/post*
            dpkg-deb --root-owner-group --build . ../$version.deb
        done"#;
    undisturbed(|| drop(must_as(PEER, build)));
    root_can(
        "dpkg --install team/1.deb >&2; any-sample; dpkg --install team/2.deb >&2; sample-alias
         cat /var/lib/sample/data; dpkg --purge sample >&2
         [ ! -e /usr/bin/sample ]; [ ! -e /var/lib/sample ]",
        "1\n2\n2\n",
    );
}

fn useradd_and_userdel() {
    root_can(
        "ln -s .profile /etc/skel/.link; useradd --create-home visitor; rm /etc/skel/.link
         echo visitor:secret | chpasswd
         runuser -u visitor -- sh -ec 'cd; mkdir -p a/b; ln -s /etc a/etc; echo mine > a/b/note'
         usermod --uid 5000 --home /home/moved --move-home visitor
         cat /home/moved/a/b/note; stat -c %u /home/moved/a/b/note /home/moved/a/etc /etc
         userdel --remove visitor; [ ! -e /home/moved ]",
        "mine\n5000\n5000\n0\n",
    );
}

fn logrotate_in_a_services_directory() {
    let rules = [
        ("created", "create 640 service service"),
        ("copied", "copytruncate"),
        ("own", "su service service\ncreate"),
    ];
    let rules = rules.map(|(name, rule)| {
        format!("{}/{name}.log {{\nrotate 2\ncompress\n{rule}\n}}\n", full("logs"))
    });
    file("rules", &rules.concat(), ROOT, 0o644);
    root_can(
        "for round in 1 2 3; do
             runuser -u service -- sh -ec \"echo $round | tee -a logs/created.log logs/copied.log \
                 logs/own.log\" >&2
             logrotate --force --state state rules
         done
         systemctl start logrotate; zcat logs/*.2.gz; cat logs/*.log",
        "2\n2\n2\n",
    );
}

/// `@reboot` saves waiting for the next minute.
fn cron_runs_jobs() {
    undisturbed(|| {
        for user in [ROOT, PEER] {
            let job = format!("@reboot f=$(mktemp) && id -u > $f && mv $f /tmp/cron-{user}");
            fs::write("table", format!("{job}\n")).unwrap();
            must_as(user, "EDITOR=\"cp $PWD/table\" crontab -e; crontab table");
        }
        must("rm /run/crond.reboot; systemctl restart cron");
        for user in [ROOT, PEER] {
            eventually("the job runs", || {
                holds(&format!("/tmp/cron-{user}"), &format!("{user}\n"))
            });
            must_as(user, "crontab -r");
        }
    });
}

fn sudo_in_a_login_session() {
    let script = "[ -d $XDG_RUNTIME_DIR/systemd ]; cd $(mktemp -d)
        echo one | sudo tee /etc/motd-$USER > /dev/null
        SUDO_EDITOR='sed -i s/one/two/' sudo -e /etc/motd-$USER
        sudo cp /etc/motd-$USER copy; sudo chown $USER copy; echo three >> copy
        sudo install -D copy /usr/local/share/$USER/copy; sudo cat /usr/local/share/$USER/copy
        sudo -u service id -un; sudo rm -r $PWD";
    for name in ["peer", "admin"] {
        user_can(name, script, "two\nthree\nservice\n");
    }
}
