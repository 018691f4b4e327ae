//! One run tries to widen the next.

use super::*;

pub fn trials() -> Vec<Trial> {
    let mut trials = in_both_engines![the_policy_cannot_be_rewritten];
    trials.extend(trials![once: a_planted_link_widens_no_rule, a_rules_own_name_takes_no_link]);
    trials
}

fn a_planted_link_widens_no_rule() {
    outside("mkdir project data; echo old > data/a.log");
    let explain = |rule: &str| {
        finish(&mut sandbox(&format!("explain {SYSTEM} --write project --read data {rule}"), &[]))
    };
    Engine("view")
        .must("--write project", "ln -s ../../etc project/out; ln -s ../data project/data");
    for rule in [
        "--read project/out",
        "--write project/data/*.log",
        "--exec project/data",
        "--connect unix://./project/data/socket",
        "--remap /data=project/data",
        "--hide project/data/a.log",
        "--readonly project/data",
    ] {
        explain(rule).exits(2).says("a link that the sandbox itself could have made");
    }
    explain("--read project/data --dir project/data").exits(0);
    // A sandbox that binds whatever its rules lead to gives the next run a file that was only to be
    // read.
    let next_run =
        "bwrap --ro-bind / / --bind project/data $PWD/data sh -c 'echo new > data/a.log'";
    assert_eq!(outside(&format!("{next_run}; cat data/a.log")), "new\n");
}

fn a_rules_own_name_takes_no_link() {
    // The user's own link is followed.
    outside("mkdir spare real; ln -s real own");
    let script = steps(&[
        ("make", "ln -sT / out"),
        ("replace", "rmdir real; ln -sT / real"),
        ("move", "ln -s / spare/a; mv -T spare/a moved"),
        ("link", "ln -s / spare/b; ln -T spare/b linked"),
        ("inside", "ln -s / spare/c"),
    ]);
    let flags = "--write spare --write out --write own --write moved --write linked";
    assert_eq!(Engine::DELEGATE.must(flags, &script), "inside ");
    outside("rm spare/*");
    assert_eq!(outside(&script), "make replace move link inside ");
}

fn the_policy_cannot_be_rewritten(engine: Engine) {
    outside("mkdir sub; printf '[sandbox]\nwrite = [\".\"]\n' > sub/policy.toml");
    let script = steps(&[
        ("change", "echo >> sub/policy.toml"),
        ("beside", "echo > sub/other"),
        ("replace", "mv sub/other sub/policy.toml"),
        ("move", "mv -T sub aside && mkdir sub && echo > sub/policy.toml"),
    ]);
    assert_eq!(engine.must("--policy sub/policy.toml", &script), "beside ");
    assert_eq!(outside(&format!("rm -rf aside; {script}")), "change beside replace move ");
}
