CREATE TABLE events (
    number INTEGER PRIMARY KEY,
    origin TEXT UNIQUE,
    account INTEGER NOT NULL,
    owner INTEGER,
    size INTEGER NOT NULL,
    body TEXT NOT NULL
) STRICT;
CREATE INDEX by_account ON events (account, number, size);
CREATE TABLE numbers (name TEXT PRIMARY KEY, value INTEGER NOT NULL) STRICT, WITHOUT ROWID;
INSERT INTO numbers VALUES ('prefix', 32570), ('newest', 4);
INSERT INTO events VALUES (1, NULL, 0, NULL, 288, '{"version":1,"id":"7f3a-1","time":"2026-01-05T10:00:01.123456Z","host":"web1","count":1,"kind":"daemon","rule":"mode","action":"changed","prevented":false,"policy":null,"operation":null,"path":null,"target":null,"process":null,"culprit":null,"message":"sxn is in audit mode until reboot"}');
INSERT INTO events VALUES (2, '0000abcd/1', 998, 998, 629, '{"version":1,"id":"7f3a-2","time":"2026-01-05T10:00:02.123456Z","host":"web1","count":1,"kind":"races","rule":"plant","action":"audited","would":"allowed","prevented":false,"policy":"containers","operation":"symlink","path":"/var/log/app/caf\\xe9","target":"/etc/shadow…","process":{"pid":900,"ppid":1,"uid":998,"euid":998,"user":"app","loginuid":1000,"exe":"/usr/bin/ln","argv":["ln"],"unit":null,"cgroup":"/docker/0123","container":{"id":"0123","runtime":"docker"},"pid_namespace":4026532201},"culprit":{"uid":998,"user":"app"},"victim":{"pid":812,"uid":0,"user":"root"},"truncated":["target"],"message":"a link was planted"}');
INSERT INTO events VALUES (3, '0000abcd/2', 998, 0, 594, '{"version":1,"id":"7f3a-3","time":"2026-01-05T10:00:03.123456Z","host":"web1","count":1,"kind":"races","rule":"symlink","action":"denied","prevented":true,"policy":"default","operation":"chown","path":"/var/log/app/caf\\xe9","target":"/etc/shadow","process":{"pid":812,"ppid":1,"uid":0,"euid":0,"user":"root","loginuid":null,"exe":"/usr/bin/chown","argv":["chown","app","error.log"],"unit":"logrotate.service","cgroup":"/system.slice/logrotate.service","container":null},"culprit":{"uid":998,"user":"app"},"planted":{"id":"7f3a-2","pid":900,"exe":"/usr/bin/ln"},"message":"a link was followed"}');
INSERT INTO events VALUES (4, '0000abcd/TALLIES_V1-16-24-8192/1/0/5e', 998, 0, 614, '{"version":1,"id":"7f3a-4","time":"2026-01-05T10:00:04.123456Z","host":"web1","count":41,"kind":"races","rule":"symlink","action":"denied","prevented":true,"policy":"default","operation":"chown","path":"/var/log/app/caf\\xe9","target":"/etc/shadow","process":{"pid":812,"ppid":1,"uid":0,"euid":0,"user":"root","loginuid":null,"exe":"/usr/bin/chown","argv":["chown","app","error.log"],"unit":"logrotate.service","cgroup":"/system.slice/logrotate.service","container":null},"culprit":{"uid":998,"user":"app"},"planted":{"id":"7f3a-2","pid":900,"exe":"/usr/bin/ln"},"repeats":"7f3a-3","message":"a link was followed"}');
PRAGMA user_version = 1;
