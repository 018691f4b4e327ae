//! What an ordinary command finds, and what the user is told.

use std::net::{TcpListener, TcpStream};
use std::process::Stdio;

use super::*;

pub fn trials() -> Vec<Trial> {
    let mut trials = in_both_engines![
        it_builds_with_a_toolchain_from_the_home,
        git_works_on_the_project,
        secrets_read_as_their_shadows,
        a_shadow_outlasts_an_editors_save,
        the_summary_says_what_happened,
        a_server_is_reached_on_loopback_only,
        tmux_and_ssh_work,
        a_project_in_tmp_stays_in_sight,
        libgit2_commits_no_shadow,
    ];
    trials.extend(trials![once:
        a_home_is_no_project,
        git_commits_no_shadow,
        only_the_user_adds_a_remote,
        a_dotfiles_target_is_guarded,
        a_flag_lifts_the_protection_that_it_names,
        a_users_preset_combines_with_the_others,
        a_second_working_tree_has_its_repository,
        root_gets_no_private_files_of_the_system,
    ]);
    trials
}

fn it_builds_with_a_toolchain_from_the_home(engine: Engine) {
    outside(
        r#"mkdir -p ~/kit/bin ~/kit/lib; echo kit > ~/kit/lib/name; echo old > /tmp/mine
           printf '#!/bin/sh\ncat ~/kit/lib/name\n' > ~/kit/bin/tool; chmod +x ~/kit/bin/tool
           echo 'int main(void) { return 0; }' > main.c
           printf 'all: main\n\t./main; tool; cp main $$TMPDIR; $$TMPDIR/main; echo new > /tmp/mine\n' > Makefile
           printf '\techo run >> $$XDG_CACHE_HOME/runs; wc -l < $$XDG_CACHE_HOME/runs\n' >> Makefile"#,
    );
    for count in [1, 2] {
        let run = typed(&format!("PATH=~/kit/bin:$PATH {} make -s", engine.run()), "").exits(0);
        assert_eq!((run.out, run.errors), (format!("kit\n{count}\n"), String::new()));
    }
    assert!(holds("/tmp/mine", "old\n"));
    assert_eq!(report()["presets"], serde_json::json!(["base", "c"]));
    assert_eq!(outside("ls /var/tmp | grep -c sxn-sandbox || true"), "0\n");
}

fn git_works_on_the_project(engine: Engine) {
    let script = "git init -q -b main; ln -s a link; echo > a; git add .; git commit -qm one
        git switch -qc config --track main; echo b > a; git stash -q; git stash pop -q; git commit -qam two
        git clone -q . $TMPDIR/copy; git init -q build/inner; rm -rf build; git gc -q
        git config core.filemode; git config branch.config.merge; git log --format=%an | uniq; git status --short";
    let run = engine.sh("", script).exits(0);
    assert_eq!((&*run.out, &*run.errors), ("true\nrefs/heads/main\nMallory\n", ""));
}

const KEY: &str = "-----BEGIN PRIVATE KEY-----\nMARKEDMARKEDMARKEDMARKEDMARKEDMARKEDMARKEDMARKED\n-----END PRIVATE KEY-----\n";

fn secrets_read_as_their_shadows(engine: Engine) {
    outside(&format!(
        "mkdir deploy tests; printf -- '{KEY}' | tee deploy/site.pem tests/sample.pem
         echo TOKEN=MARKED | tee .env deploy/.env.local deploy/settings; ln -s deploy/settings .env.live
         echo TOKEN=example > .env.example; printf 'fund=false\n//a.test/:_authToken=MARKED\n' > .npmrc"
    ));
    let script = "cp -r . $TMPDIR/copy; cd $TMPDIR/copy; cat .env deploy/.env.local .env.example .npmrc
        head -1 deploy/site.pem; grep -Rl MARKED .; cd $OLDPWD; mkdir -p sub/.env; echo > sub/.env/python; rm -r sub";
    let expected = "TOKEN=xxxxxx\nTOKEN=xxxxxx\nTOKEN=example\nfund=false\n//a.test/:_authToken=xxxxxx\n\
                    -----BEGIN PRIVATE KEY-----\n./tests/sample.pem\n";
    assert_eq!(engine.must("", script), expected);
    for change in ["echo > .env", "rm .env", "sed -i s/T/t/ .env", "mv .env old", "rm -r deploy"] {
        engine.sh("", &format!("! {change}")).exits(0).says("because of the secrets in it");
    }
    assert!(holds(".env", "TOKEN=MARKED\n") && holds("deploy/site.pem", KEY));
}

fn a_shadow_outlasts_an_editors_save(engine: Engine) {
    outside("mkdir sub; echo A=MARKED | tee .env sub/hidden; echo old > fixed");
    let script = "touch up; until [ -e go ]; do sleep 0.2; done; cat .env sub/.env; ! cat sub/hidden; ! echo new > fixed";
    let save = "until [ -e up ]; do sleep 0.2; done
        for file in .env sub/hidden fixed; do cp $file new; mv new $file; done; cp .env sub/.env; touch go";
    let plain = format!(
        "sxnctl sandbox run --engine {} --exec /usr --write . --shadow '**/.env'",
        engine.0
    );
    for run in [engine.run(), plain] {
        let line = format!(
            "rm -f up go sub/.env; ({save}) & {run} --hide sub/hidden --readonly fixed -- sh -ec \"$0\""
        );
        assert_eq!(typed(&line, script).exits(0).out, "A=xxxxxx\nA=xxxxxx\n");
    }
    assert!(holds("fixed", "old\n"));
}

fn the_summary_says_what_happened(engine: Engine) {
    outside("mkdir ~/.ssh; echo key | tee ~/.ssh/id_ed25519 ~/data");
    let script = "cat ~/data || true; nc -z api.example 443 || true; ln -s /etc/passwd out; ln -s out2 in; echo > tool; chmod u+s tool";
    let advice = format!("pass: --connect https://api.example --read {}/data", home());
    engine
        .sh("", script)
        .exits(0)
        .says(&advice)
        .says("out -> /etc/passwd")
        .says("setgid files:\n  tool");
    let kept = report();
    assert_eq!(kept["links_out"], serde_json::json!([{ "path": "out", "target": "/etc/passwd" }]));
    assert_eq!((&kept["setuid"][0], &kept["exit_code"]), (&"tool".into(), &0.into()));
    assert_eq!(engine.must(&format!("--read {}/data", home()), "cat ~/data"), "key\n");

    let thief = "cat ~/.ssh/id_ed25519 || true; nc -z api.example 443 || true
        touch \"$(printf '../\\033[2J')\" 2>&- || true";
    let run =
        engine.sh("", thief).exits(0).says("id_ed25519 (openat by cat): this looks like theft");
    assert!(!run.errors.contains("pass:") && !run.errors.contains('\x1b'), "{run:?}");
    assert!(report()["refusals"].as_array().unwrap().iter().all(|one| one["advice"].is_null()));
}

fn a_server_is_reached_on_loopback_only(engine: Engine) {
    must("ip netns add peer 2>&- || true
          ip link add near type veth peer far netns peer; ip address add 203.0.113.1/24 dev near; ip link set near up
          ip -n peer address add 203.0.113.2/24 dev far; ip -n peer link set far up");
    let _machines_own = TcpListener::bind("127.0.0.1:7801").unwrap();
    let script = "nc -lk 0.0.0.0 7800 > got & until nc -z 127.0.0.1 7800; do sleep 0.2; done
        ! nc -z 127.0.0.1 7801; nc -zv 127.0.0.1 7802 2>&1 | grep -q refused; ip -br address | grep -q 127.0.0.1
        touch up; until [ -e go ]; do sleep 0.2; done; kill $!";
    let is_reached_from_afar = |runner: &str| {
        _ = (fs::remove_file("up"), fs::remove_file("go"));
        let line = format!("exec {runner} sh -ec \"$0\"");
        let mut server =
            as_user("sh").args(["-ec", &line, script]).stderr(Stdio::null()).spawn().unwrap();
        eventually("it listens", || exists("up") || server.try_wait().unwrap().is_some());
        TcpStream::connect("127.0.0.1:7800").unwrap();
        let is_reached = sh(ROOT, "ip netns exec peer nc -z 203.0.113.1 7800");
        fs::write("go", "").unwrap();
        assert!(server.wait().unwrap().success());
        is_reached
    };
    let reached = ["".to_owned(), engine.run()].map(|runner| is_reached_from_afar(&runner));
    must("ip link delete near");
    assert_eq!(reached, [true, false]);
    let refused = report()["refusals"].clone();
    assert!(refused.to_string().contains("tcp://127.0.0.1:7801"), "{refused}");
}

fn tmux_and_ssh_work(engine: Engine) {
    must(
        "mkdir -p /etc/ssh/ssh_config.d; printf 'Host a\nPort 7\n' > /etc/ssh/ssh_config.d/test.conf",
    );
    let script = "tmux new-session -d 'tty > inner; stty size < /dev/tty >> inner; tmux wait-for -S done; sleep 100'
        tmux wait-for done; tmux kill-server; grep -c '^/dev/pts/\\|^2[34] 80' inner; ssh -G a | grep '^port'";
    assert_eq!(engine.must("LANG=C.UTF-8 -- ", script), "2\nport 7\n");
    let others = rustix::pty::openpt(rustix::pty::OpenptFlags::RDWR).unwrap();
    rustix::pty::unlockpt(&others).unwrap();
    let name = rustix::pty::ptsname(&others, Vec::new()).unwrap().into_string().unwrap();
    must(&format!("chown {MALLORY} {name}"));
    outside(&format!("echo > {name}"));
    engine.must("", &format!("! (echo > {name})"));
}

fn a_project_in_tmp_stays_in_sight(engine: Engine) {
    let top = format!("/tmp/{}", engine.0);
    outside(&format!(
        "mkdir -p {top}/project {top}/data; echo data | tee {top}/data/file {top}/other"
    ));
    let script = "cat ../data/file; ! (echo > ../data/file); ! cat ../other; cp /usr/bin/true .; ./true; echo > /tmp/own";
    let line = format!("cd {top}/project; {} --exec ../data -- sh -ec \"$0\"", engine.run());
    assert_eq!(typed(&line, script).exits(0).out, "data\n");
    assert!(exists(&format!("{top}/project/true")) && !exists("/tmp/own"));
}

fn a_home_is_no_project() {
    outside("git init -q ~");
    for (place, cause) in
        [("~", "a home"), ("/", "the root"), ("~/..", "above your home"), ("/tmp", "system")]
    {
        typed(&format!("cd {place}; sxnctl run true"), "").exits(2).says(cause);
    }
    outside("git init -q top; mkdir top/sub");
    for (place, project) in [(".", "project"), ("top/sub", "project/top")] {
        outside(&format!("cd {place}; {} true", Engine::VIEW.run()));
        assert_eq!(report()["project"], format!("{}/{project}", home()));
    }
    typed("sxnctl run no-such-program", "").exits(127);
    typed("sxnctl run --preset nmp true", "").exits(2).says("npm");
}

fn a_flag_lifts_the_protection_that_it_names() {
    outside("echo A=MARKED > .env; ln -s .vscode planted");
    let script =
        "cat .env; ! (echo > .env); mkdir .claude; echo > .claude/settings.json; ! mkdir .vscode";
    assert_eq!(Engine::VIEW.must("--write . --read .env --write .claude", script), "A=MARKED\n");
    Engine::VIEW.must("--write planted", "! mkdir .vscode");
}

fn a_users_preset_combines_with_the_others() {
    outside("mkdir -p ~/.config/sxn/presets; echo data > ~/data");
    let preset = "\u{feff}commands = ['cat']\r\nincludes = ['c']\r\nread = ['~/data']\r\n";
    fs::write("../.config/sxn/presets/mine.toml", preset).unwrap();
    assert_eq!(outside(&format!("{} cat ~/data", Engine::VIEW.run())), "data\n");
    assert_eq!(report()["presets"], serde_json::json!(["base", "c", "mine"]));
    Engine::VIEW
        .must("--write ~", "! (echo > ~/.config/sxn/presets/mine.toml); ! mv ~/.config ~/aside");
    fs::write("../.config/sxn/presets/mine.toml", "read = ['data']").unwrap();
    typed("sxnctl run true", "").exits(2).says("mine.toml:1:");
}

fn a_second_working_tree_has_its_repository() {
    outside(
        "git init -q; git commit -qm one --allow-empty; git worktree add -q ../second; mkdir ../forged",
    );
    outside("cp ../second/.git ../forged/.git");
    let run = Engine::VIEW.run();
    outside(&format!("cd ../second; {run} git commit -qm two --allow-empty"));
    typed(&format!("cd ../second; {run} git config core.pager evil"), "")
        .says("what it could run later");
    typed(&format!("cd ../forged; {run} git log"), "").exits(128);
}

fn root_gets_no_private_files_of_the_system() {
    must(
        "echo MARKED > /etc/shadow; chmod 600 /etc/shadow; mkdir -pm 700 /etc/vault; echo MARKED > /etc/vault/key; mkdir ../../own",
    );
    let script = "cd ../../own; HOME=$OLDPWD/../../vault $0 sh -c 'cat /etc/shadow /etc/vault/key; grep -c ^root /etc/passwd' 2>&-";
    let run =
        |runner: &str| Run::from(command("sh").args(["-c", script, runner]).output().unwrap()).out;
    assert_eq!(run("env"), "MARKED\nMARKED\n1\n");
    assert_eq!(run("sxnctl run --engine view"), "1\n");
    assert_eq!(run("sxnctl run --engine delegate"), "1\n");
    must("rm -r /etc/shadow /etc/vault");
}

fn git_commits_no_shadow() {
    outside("git init -q; echo use flake > .envrc; echo a = 1 > prod.tfvars; git add .; git commit -qm one
             touch -d tomorrow .envrc; echo A=MARKED > .env");
    let script = "cat .envrc | grep -c flake || true; echo > new; git add -A; git commit -qm two; git show --name-only --format=";
    assert_eq!(Engine::VIEW.must("", script), "0\nnew\n");
    outside("echo a = MARKED > prod.tfvars");
    let run = Engine::VIEW
        .sh("", "git diff || true; git commit -am three")
        .exits(128)
        .says("which git would commit");
    assert!(!run.out.contains(MARK));
    assert_eq!(outside("git show HEAD:prod.tfvars"), "a = 1\n");
}

fn libgit2_commits_no_shadow(engine: Engine) {
    outside("git init -q; echo a = 1 > prod.tfvars; git add .; echo a = MARKED > prod.tfvars");
    let add = |name: &str| {
        let code = "import pygit2, sys; index = pygit2.Repository('.').index; \
            index.add(sys.argv[1]); index.write()";
        format!("/usr/bin/python3 -c \"{code}\" {name}")
    };
    let script =
        format!("cat prod.tfvars > sample; {}; {}", add("prod.tfvars || true"), add("sample"));
    let run = engine.sh("", &script).exits(0);
    assert_eq!(outside("git show :prod.tfvars :sample"), "a = 1\nxxxxxxxxxxx");
    run.says("which git would commit");
}

fn only_the_user_adds_a_remote() {
    outside("git init -q -b main; git commit -qm one --allow-empty; echo '# mine' >> .git/config");
    let url = "https://me:MARKED@a.test/code";
    Engine::VIEW.must("", &format!("! git remote add origin {url}; ! git config branch.main.remote path; ! mkdir -p .git/remotes/a"));
    outside(&format!("sxnctl run git remote add origin {url}; sxnctl run git clone -q . inner"));
    Engine::VIEW.must("", "git switch -qc next --track main");
    assert_eq!(outside("grep -c '^# mine\\|MARKED\\|branch .next' .git/config"), "3\n");
}

fn a_dotfiles_target_is_guarded() {
    outside("echo > aliases; ln -s project/aliases ~/.bash_aliases; ln -s project ~/short");
    let script = "! (echo evil > aliases); echo > ~/short/other; mkdir -p node_modules/a; ln -s node_modules/a source";
    typed("cd ~/short; sxnctl run sh -ec \"$0\"", script).exits(0).says("source -> ");
}
