//! Fetches real projects, and what they depend on in the layout of each registry. Nothing of theirs
//! runs on this machine.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde_json::{Value, json};
use xshell::{Shell, cmd};

use crate::archive::Archive;
use crate::{cache, setup};

const C: [&str; 2] = ["tinycdb", "libinih"];
const NPM: [&str; 2] = ["concat-map@0.0.1", "deep-is@0.1.4"];
/// The last is what the benchmark installs.
const NPM_PACKAGES: [&str; 2] = ["minimist@1.2.8", "express@4.21.2"];
/// As Debian's source packages, which have their tests.
const PYTHON: [&str; 2] = ["six", "python-colorama"];
const WHEELS: [&str; 4] = ["setuptools", "wheel", "hatchling", "pytest"];
const CRATES: [(&str, &str); 2] = [("memoffset", "0.9.1"), ("same-file", "1.0.6")];
const GO: [&str; 2] = ["github.com/pkg/errors@v0.9.1", "github.com/mattn/go-isatty@v0.0.20"];
const PNPM: &str = "pnpm@10";
const UV: &str = "uv";

fn unpack(sh: &Shell, archive: &Path, directory: &Path) -> Result<()> {
    sh.create_dir(directory)?;
    let options = ["--extract", "--no-same-owner", "--strip-components=1"];
    Ok(cmd!(sh, "tar {options...} --file {archive} --directory {directory}").quiet().run()?)
}

fn debians(sh: &Shell, mirror: &Path) -> Result<()> {
    let archive = Archive::open(sh)?;
    for package in C.into_iter().chain(PYTHON) {
        let downloads = sh.create_temp_dir()?;
        let _inside = sh.push_dir(downloads.path());
        archive.download_source(sh, &format!("{package}/trixie"))?;
        let is_upstreams = |file: &PathBuf| {
            let name = file.to_string_lossy();
            name.contains(".tar.") && !name.contains(".debian.") && !name.ends_with(".asc")
        };
        let source =
            sh.read_dir(".")?.into_iter().find(is_upstreams).context("it has no source")?;
        let name = package.trim_start_matches("lib").trim_start_matches("python-");
        unpack(sh, &source, &mirror.join("projects").join(name))?;
    }
    Ok(())
}

/// The name and version of each package that the project in the current directory would install.
fn npm_closure(sh: &Shell, more: &[&str]) -> Result<Vec<String>> {
    cmd!(sh, "npm install --silent --package-lock-only --ignore-scripts {more...}").run()?;
    let lock: Value = serde_json::from_str(&sh.read_file("package-lock.json")?)?;
    sh.remove_path("package-lock.json")?;
    let packages = lock["packages"].as_object().context("the lock has no packages")?;
    let spec = |(path, package): (&String, &Value)| {
        Some(format!("{}@{}", path.rsplit_once("node_modules/")?.1, package["version"].as_str()?))
    };
    Ok(packages.iter().filter_map(spec).collect())
}

fn npm(sh: &Shell, mirror: &Path) -> Result<()> {
    let scratch = sh.create_temp_dir()?;
    let _inside = sh.push_dir(scratch.path());
    sh.write_file("package.json", "{}")?;
    let mut wanted = npm_closure(sh, &NPM_PACKAGES)?;
    for spec in NPM {
        let archive = cmd!(sh, "npm pack --silent {spec}").read()?;
        let project = mirror.join("projects").join(spec.split('@').next().unwrap_or(spec));
        unpack(sh, &scratch.path().join(archive), &project)?;
        let _inside = sh.push_dir(project);
        wanted.extend(npm_closure(sh, &[])?);
    }
    let archives = sh.create_dir(mirror.join("npm/-"))?;
    let packed = cmd!(sh, "npm pack --silent --json --pack-destination {archives} {wanted...}");
    let mut documents = BTreeMap::<String, Value>::new();
    for package in serde_json::from_str::<Vec<Value>>(&packed.quiet().read()?)? {
        let text = |key: &str| package[key].as_str().context("npm has left a field out");
        let file = text("filename")?;
        unpack(sh, &archives.join(file), &scratch.path().join(file))?;
        let mut manifest: Value =
            serde_json::from_str(&sh.read_file(format!("{file}/package.json"))?)?;
        let url = format!("https://registry.test/npm/-/{file}");
        manifest["dist"] = json!({ "tarball": url, "integrity": text("integrity")? });
        let document = documents.entry(text("name")?.into()).or_default();
        document["name"] = text("name")?.into();
        document["dist-tags"]["latest"] = text("version")?.into();
        document["versions"][text("version")?] = manifest;
    }
    for (name, document) in documents {
        sh.write_file(mirror.join("npm").join(name), document.to_string())?;
    }
    let tools = mirror.join("tools");
    Ok(cmd!(sh, "npm install --global --silent --ignore-scripts --prefix {tools} {PNPM}").run()?)
}

fn pypi(sh: &Shell, mirror: &Path) -> Result<()> {
    let scratch = sh.create_temp_dir()?;
    let _inside = sh.push_dir(scratch.path());
    let pip = setup::virtme(sh)?.join("pip");
    let options = ["--quiet", "--only-binary=:all:", "--python-version=3.13"];
    cmd!(sh, "{pip} download {options...} {WHEELS...}").run()?;
    for wheel in sh.read_dir(".")? {
        let file = wheel.file_name().unwrap_or_default().to_string_lossy().into_owned();
        let name = file.split('-').next().unwrap_or_default().replace('_', "-").to_lowercase();
        sh.copy_file(&wheel, sh.create_dir(mirror.join("pypi").join(name))?)?;
    }
    cmd!(sh, "{pip} install {options...} --target uv {UV}").run()?;
    Ok(sh.copy_file("uv/bin/uv", sh.create_dir(mirror.join("tools/bin"))?)?)
}

/// Takes what cargo has fetched for a project from its own cache.
fn add_crates(sh: &Shell, project: &Path, mirror: &Path) -> Result<()> {
    let _inside = sh.push_dir(project);
    let metadata = cmd!(sh, "cargo metadata --quiet --format-version=1 --all-features").read()?;
    let metadata: Value = serde_json::from_str(&metadata)?;
    let packages = metadata["packages"].as_array().context("cargo has listed no packages")?;
    for package in packages.iter().filter(|package| !package["source"].is_null()) {
        let [name, version, manifest] = ["name", "version", "manifest_path"]
            .map(|key| package[key].as_str().unwrap_or_default());
        // registry/src/ID/NAME-VERSION/Cargo.toml
        let sources = Path::new(manifest).ancestors().nth(2).context("it is in no registry")?;
        let id = sources.file_name().unwrap_or_default();
        let registry = sources.join("../..");
        let archive = registry.join("cache").join(id).join(format!("{name}-{version}.crate"));
        sh.copy_file(archive, sh.create_dir(mirror.join("cargo/dl"))?)?;
        let path = match name.len() {
            1 | 2 => format!("{}/{name}", name.len()),
            3 => format!("3/{}/{name}", &name[..1]),
            _ => format!("{}/{}/{name}", &name[..2], &name[2..4]),
        };
        let cached =
            sh.read_binary_file(registry.join("index").join(id).join(".cache").join(&path))?;
        let entries = cached.split(|byte| *byte == 0).filter(|entry| entry.starts_with(b"{"));
        sh.write_file(mirror.join("cargo").join(path), entries.collect::<Vec<_>>().join(&b'\n'))?;
    }
    Ok(())
}

fn crates(sh: &Shell, mirror: &Path) -> Result<()> {
    for (name, version) in CRATES {
        let scratch = sh.create_temp_dir()?;
        let manifest = format!(
            "[package]\nname = 'user'\nedition = '2021'\n[dependencies]\n{name} = '={version}'"
        );
        sh.write_file(scratch.path().join("Cargo.toml"), manifest)?;
        sh.write_file(scratch.path().join("src/lib.rs"), "")?;
        add_crates(sh, scratch.path(), mirror)?;
        let project = mirror.join("projects").join(name);
        unpack(sh, &mirror.join(format!("cargo/dl/{name}-{version}.crate")), &project)?;
        add_crates(sh, &project, mirror)?;
    }
    Ok(())
}

fn go(sh: &Shell, mirror: &Path) -> Result<()> {
    let scratch = sh.create_temp_dir()?;
    let _inside = sh.push_dir(scratch.path());
    let _cache = sh.push_env("GOMODCACHE", scratch.path().join("modules"));
    let _flags = sh.push_env("GOFLAGS", "-modcacherw");
    for module in GO {
        cmd!(sh, "go mod download {module}").run()?;
        let path = module.split('@').next().unwrap_or(module);
        let project = mirror.join("projects").join(path.rsplit('/').next().unwrap_or(path));
        cmd!(sh, "cp -r modules/{module} {project}").quiet().run()?;
        let _inside = sh.push_dir(project);
        if !sh.path_exists("go.mod") {
            sh.write_file("go.mod", format!("module {path}\n"))?;
        }
        cmd!(sh, "go mod download").run()?;
    }
    Ok(cmd!(sh, "cp -r modules/cache/download {mirror}/go").quiet().run()?)
}

pub fn fetch(sh: &Shell) -> Result<PathBuf> {
    let key = cache::keyed("mirror", (C, NPM, NPM_PACKAGES, PYTHON, WHEELS, CRATES, GO, PNPM, UV));
    cache::entry(sh, &key, |mirror| {
        for (program, package) in [("npm", "npm"), ("go", "golang-go")] {
            if !setup::on_path(program) {
                setup::packages(sh, &[package])?;
            }
        }
        [debians, npm, pypi, crates, go].iter().try_for_each(|add| add(sh, mirror))?;
        Ok(cmd!(sh, "chmod -R a+rX {mirror}").quiet().run()?)
    })
}
