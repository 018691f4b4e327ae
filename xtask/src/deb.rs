//! Builds the Debian package from `packaging/`.

use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use xshell::{Shell, cmd};

use crate::{build, setup};

const VERSION: &str = env!("CARGO_PKG_VERSION");
const MAINTAINER: &str = "sxn maintainers <sxn@example.org>";
const DOC: &str = "usr/share/doc/sxn";

/// From the checkout to the package.
const FILES: &[(&str, &str)] = &[
    ("packaging/sxn.service", "usr/lib/systemd/system/sxn.service"),
    ("packaging/sxn-twin.socket", "usr/lib/systemd/system/sxn-twin.socket"),
    ("packaging/sxn-twin@.service", "usr/lib/systemd/system/sxn-twin@.service"),
    ("packaging/sxn-rebind.socket", "usr/lib/systemd/system/sxn-rebind.socket"),
    ("packaging/sxn-rebind@.service", "usr/lib/systemd/system/sxn-rebind@.service"),
    ("packaging/sxn-tx.socket", "usr/lib/systemd/system/sxn-tx.socket"),
    ("packaging/sxn-tx@.service", "usr/lib/systemd/system/sxn-tx@.service"),
    ("packaging/sxn-tx-recover.service", "usr/lib/systemd/system/sxn-tx-recover.service"),
    ("packaging/sxn-labels.service", "usr/lib/systemd/system/sxn-labels.service"),
    ("packaging/tmpfiles.conf", "usr/lib/tmpfiles.d/sxn.conf"),
    ("packaging/sxnd.toml", "etc/sxn/sxnd.toml"),
    ("packaging/logrotate", "etc/logrotate.d/sxn"),
    ("crates/libsxn/include/sxn.h", "usr/include/sxn.h"),
    ("packaging/debian/lintian-overrides", "usr/share/lintian/overrides/sxn"),
    ("packaging/debian/triggers", "DEBIAN/triggers"),
    ("packaging/debian/shlibs", "DEBIAN/shlibs"),
    ("packaging/debian/conffiles", "DEBIAN/conffiles"),
    ("packaging/debian/postinst", "DEBIAN/postinst"),
    ("packaging/debian/prerm", "DEBIAN/prerm"),
    ("packaging/debian/postrm", "DEBIAN/postrm"),
];
/// A directory of the checkout, the extension of the files to take, and their place under [`DOC`].
const DOCUMENTS: &[(&str, &str, &str)] = &[
    (".", "md", "."),
    ("docs", "md", "docs"),
    ("crates/libsxn/examples", "c", "examples/libsxn"),
    ("crates/libsxn/examples", "rs", "examples/libsxn"),
    ("packaging/prometheus", "yml", "examples/prometheus"),
    ("policies", "toml", "examples/built-in"),
    ("policies/found", "toml", "examples/found"),
    ("policies/presets", "toml", "examples/presets"),
    ("policies/examples", "toml", "examples"),
];

/// `cargo xtask deb`.
pub fn release(sh: &Shell) -> Result<()> {
    setup::packages(sh, &["gcc", "libc6-dev", "lintian"])?;
    setup::toolchain(sh)?;
    build::cargo(sh, "build --release --locked -p sxn-daemon -p sxn-cli -p libsxn").run()?;
    let programs = build::target(sh).join("release");
    let directory = build::target(sh).join("debian");
    sh.remove_path(&directory)?;
    let package = assemble(sh, &programs, &directory)?;
    lint(sh, &package)?;
    println!("{}", package.display());
    Ok(())
}

fn lint(sh: &Shell, package: &Path) -> Result<()> {
    Ok(cmd!(sh, "lintian --allow-root --fail-on error,warning {package}").run()?)
}

/// Packs the programs and the library from the directory `programs`, and gives the package's path
/// in `directory`.
pub fn assemble(sh: &Shell, programs: &Path, directory: &Path) -> Result<PathBuf> {
    setup::packages(sh, &["dpkg-dev", "binutils"])?;
    sh.create_dir(directory)?;
    let work = sh.create_temp_dir()?;
    let tree = work.path().join("debian/sxn");
    sh.create_dir(tree.join("usr/bin"))?;
    sh.create_dir(tree.join("etc/sxn/policy.d"))?;
    for name in ["sxnd", "sxnctl"] {
        let strip = cmd!(sh, "strip --remove-section=.comment -o {tree}/usr/bin/{name}");
        strip.arg(programs.join(name)).quiet().run()?;
    }
    for (from, to) in FILES {
        place(sh, Path::new(from), &tree.join(to))?;
    }
    library(sh, programs, &tree)?;
    manuals(sh, &tree, &work.path().join("manuals"))?;
    documents(sh, &tree.join(DOC))?;
    let architecture = cmd!(sh, "dpkg --print-architecture").read()?;
    control(sh, work.path(), &architecture)?;
    // Whatever the umask was.
    cmd!(sh, "chmod -R u=rwX,go=rX {tree}").quiet().run()?;
    let package = directory.join(format!("sxn_{VERSION}_{architecture}.deb"));
    let pack = cmd!(sh, "dpkg-deb --root-owner-group -Zxz --build {tree} {package}");
    pack.quiet().ignore_stdout().run()?;
    Ok(package)
}

fn place(sh: &Shell, from: &Path, to: &Path) -> Result<()> {
    sh.create_dir(to.parent().context("no parent")?)?;
    Ok(sh.copy_file(from, to)?)
}

fn library(sh: &Shell, programs: &Path, tree: &Path) -> Result<()> {
    let triplet = cmd!(sh, "dpkg-architecture -qDEB_HOST_MULTIARCH").read()?;
    let directory = sh.create_dir(tree.join("usr/lib").join(&triplet))?;
    let library = directory.join(build::LIBRARY);
    let strip = cmd!(sh, "strip --strip-unneeded --remove-section=.comment -o {library}");
    strip.arg(programs.join("libsxn.so")).quiet().run()?;
    cmd!(sh, "chmod 644 {library}").quiet().run()?;
    symlink(build::LIBRARY, directory.join("libsxn.so"))?;
    let description = sh.read_file("crates/libsxn/sxn.pc.in")?.replace("@TRIPLET@", &triplet);
    Ok(sh.write_file(
        directory.join("pkgconfig/sxn.pc"),
        description.replace("@VERSION@", VERSION),
    )?)
}

fn compress(sh: &Shell, file: &Path) -> Result<()> {
    Ok(cmd!(sh, "gzip -9n {file}").quiet().run()?)
}

fn manuals(sh: &Shell, tree: &Path, made: &Path) -> Result<()> {
    cmd!(sh, "{tree}/usr/bin/sxnctl manuals {made}").quiet().run()?;
    let share = tree.join("usr/share");
    for file in sh.read_dir(made)? {
        let name = file.file_name().context("no name")?.to_string_lossy();
        let to = share.join(match &*name {
            "sxnctl.bash" => "bash-completion/completions/sxnctl".into(),
            "_sxnctl" => "zsh/vendor-completions/_sxnctl".into(),
            "sxnctl.fish" => "fish/vendor_completions.d/sxnctl.fish".into(),
            page => format!("man/man1/{page}"),
        });
        place(sh, &file, &to)?;
        if name.ends_with(".1") {
            compress(sh, &to)?;
        }
    }
    Ok(())
}

fn documents(sh: &Shell, doc: &Path) -> Result<()> {
    for (from, extension, to) in DOCUMENTS.iter().filter(|(from, ..)| sh.path_exists(from)) {
        for file in sh.read_dir(from)? {
            if file.extension().is_some_and(|found| found == *extension) {
                place(sh, &file, &doc.join(to).join(file.file_name().context("no name")?))?;
            }
        }
    }
    let copyright = sh.read_file("packaging/debian/copyright")? + &sh.read_file("LICENSE-MIT")?;
    sh.write_file(doc.join("copyright"), copyright)?;
    let moment = sh.var("SOURCE_DATE_EPOCH").map_or("now".into(), |seconds| format!("@{seconds}"));
    let date = cmd!(sh, "date --utc --rfc-email --date {moment}").read()?;
    let entry = format!("sxn ({VERSION}) unstable; urgency=medium\n\n  * Version {VERSION}.");
    sh.write_file(doc.join("changelog"), format!("{entry}\n\n -- {MAINTAINER}  {date}\n"))?;
    compress(sh, &doc.join("changelog"))
}

fn control(sh: &Shell, work: &Path, architecture: &str) -> Result<()> {
    let template = sh.read_file("packaging/debian/control")?;
    // dpkg-shlibdeps insists on the layout of a source package.
    sh.write_file(work.join("debian/control"), "")?;
    let _in_work = sh.push_dir(work);
    let libraries =
        cmd!(sh, "dpkg-shlibdeps -O debian/sxn/usr/bin/sxnd debian/sxn/usr/bin/sxnctl").read()?;
    let _in_tree = sh.push_dir("debian/sxn");
    let size = cmd!(sh, "du --summarize --apparent-size -k .").read()?;
    let values = [
        ("@VERSION@", VERSION),
        ("@ARCHITECTURE@", architecture),
        ("@MAINTAINER@", MAINTAINER),
        ("@SIZE@", size.trim_end_matches(['.', '\t'])),
        ("@LIBRARIES@", libraries.trim_start_matches("shlibs:Depends=")),
    ];
    let text = values.iter().fold(template, |text, (name, value)| text.replace(name, value));
    sh.write_file("DEBIAN/control", text)?;
    let files = cmd!(sh, "find usr -type f").read()?;
    let mut files: Vec<_> = files.lines().collect();
    files.sort_unstable();
    Ok(sh.write_file("DEBIAN/md5sums", cmd!(sh, "md5sum {files...}").read()? + "\n")?)
}
