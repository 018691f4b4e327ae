//! Honest work: everyday tools, run by root, by a user, and by root on a user's files.

use super::system::*;
use crate::harness::prelude::*;

/// Makes a directory `tree` with links of every kind.
const TREE: &str = "mkdir -p tree/a/b; echo data > tree/a/b/file; ln tree/a/b/file tree/hard
    ln -s a/b tree/directory; ln -s /etc/passwd tree/absolute; ln -s missing tree/dangling";

pub fn trials() -> Vec<Trial> {
    trials![enforcing: make_with_gcc, git, vim, rsync, tar, slow_python_venv]
}

/// Puts a user's [`TREE`] in `logs/`.
fn services_tree() {
    must_as(SERVICE, &format!("cd logs; {TREE}"));
}

fn make_with_gcc() {
    everyone_can(
        r#"echo 'int one(void) { return 1; }' > one.c
           echo 'int one(void); int main(void) { return one() + 41; }' > main.c
           printf '%s\n' 'main: main.o libone.so; $(CC) -o $@ main.o -L. -lone' \
               'libone.so: one.o; $(CC) -shared -o $@.1 $^ && ln -sf $@.1 $@' > Makefile
           make -s -j4; LD_LIBRARY_PATH=. ./main || echo $?"#,
        "42\n",
    );
}

fn git() {
    everyone_can(
        &format!(
            "git config --global user.name sxn; git config --global user.email sxn@example.org
             {TREE}; cd tree; git init -q -b main; git add .; git commit -qm first
             git checkout -qb other; rm directory; mkdir directory; echo more > directory/file
             git add .; git commit -qm second; git checkout -q main; cat directory/file
             git merge -q other; git gc -q; git clone -q . ../clone; cat ../clone/directory/file"
        ),
        "data\nmore\n",
    );
}

fn vim() {
    let edit = "vim -u NONE -i $PWD/viminfo -N -es --cmd 'set backup backupskip= undofile' -c s/data/text/ -c wq";
    everyone_can(
        &format!(
            "{TREE}; {edit} tree/directory/file; echo data > plain; {edit} plain; cat tree/hard plain*"
        ),
        "text\ntext\ndata\n",
    );
    must_as(SERVICE, "echo data > logs/settings");
    root_can(
        &format!("{edit} logs/settings; cat logs/settings; stat -c %U logs/settings"),
        "text\nservice\n",
    );
}

fn rsync() {
    everyone_can(
        &format!(
            "{TREE}; rsync -aH tree/ copy; echo newer > tree/hard; rm tree/dangling
             rsync -aH --delete tree/ copy; cat copy/directory/file; [ ! -L copy/dangling ]"
        ),
        "newer\n",
    );
    services_tree();
    root_can(
        "rsync -aH logs/ backup; rm -r logs/tree/a; rsync -aH --delete backup/ logs
         cat logs/tree/a/b/file; stat -c %U logs/tree/absolute",
        "data\nservice\n",
    );
}

fn tar() {
    everyone_can(
        &format!(
            "{TREE}; tar -czf tree.tgz tree; mkdir out
             tar -C out -xf tree.tgz; tar -C out -xf tree.tgz; cat out/tree/directory/file"
        ),
        "data\n",
    );
    services_tree();
    root_can(
        "tar -cf backup.tar logs; rm -r logs/tree/a; tar -xf backup.tar; tar -C tmp -xf backup.tar
         cat logs/tree/a/b/file; stat -c %U tmp/logs/tree/absolute",
        "data\nservice\n",
    );
}

fn slow_python_venv() {
    everyone_can(
        r#"python3 -m venv env
           env/bin/pip install -q --no-index --force-reinstall /usr/share/python-wheels/setuptools-*
           env/bin/python -c 'import os, setuptools; print(setuptools.__file__.startswith(os.getcwd()))'"#,
        "True\n",
    );
}
