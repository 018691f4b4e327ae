//! The directories that the programs on `PATH` need, wherever they are installed.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use super::project::Project;

/// A directory that has one of these is all one toolchain.
const MARKS: [&str; 7] =
    ["pyvenv.cfg", "conda-meta", "go.env", "release", "include", "lib/rustlib", "lib/node_modules"];
/// Of any other above a `bin`, only these are given.
const PARTS: [&str; 3] = ["lib", "lib64", "libexec"];

fn around(programs: &Path, project: &Project) -> Vec<PathBuf> {
    let mut directories = vec![programs.to_owned()];
    let Some(prefix) = programs.parent().filter(|_| programs.ends_with("bin")) else {
        return directories;
    };
    if prefix == project.home || prefix == "/" {
        return directories;
    }
    // A repository with a `bin` is one of the user's other projects.
    let is_whole = MARKS.iter().any(|mark| prefix.join(mark).exists())
        && !prefix.join(".git").exists()
        && prefix != project.home.join(".local");
    if is_whole {
        directories.push(prefix.to_owned());
    } else {
        directories.extend(PARTS.map(|part| prefix.join(part)));
    }
    directories
}

/// The real file of a program that lies outside the project.
fn locate(program: &OsStr, project: &Project) -> Option<PathBuf> {
    let path = if program.as_bytes().contains(&b'/') {
        program.into()
    } else {
        let mut candidates =
            project.trusted_path().into_iter().map(|directory| directory.join(program));
        candidates.find(|path| path.is_file())?
    };
    Some(project.real(&path)).filter(|real| !project.has(real) && real.is_file())
}

/// The paths that may be run. Some may be missing.
pub fn find(program: &OsStr, project: &Project) -> Vec<PathBuf> {
    let on_path =
        project.trusted_path().into_iter().filter(|directory| !directory.starts_with("/usr"));
    let mut paths: Vec<_> = on_path.flat_map(|directory| around(&directory, project)).collect();
    if let Some(file) = locate(program, project).filter(|file| !file.starts_with("/usr")) {
        let programs = file.parent().filter(|directory| directory.ends_with("bin"));
        paths.extend(programs.into_iter().flat_map(|programs| around(programs, project)));
        // npm links a global program to a file in its package.
        paths.extend(
            file.ancestors().filter(|above| above.ends_with("node_modules")).last().map(Into::into),
        );
        paths.push(file);
    }
    paths
}
