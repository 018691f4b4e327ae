//! `sxnd`. The kernel decides; this program feeds it policies and explains what it did.
//!
//! One thread holds all state. What may wait for a filesystem, the name service or a helper runs on
//! another; see `stall`. Each module imports only those that come after it here.

mod service;

pub mod helpers;

mod control;

mod daemon;

mod reconcile;

mod protections;

mod sinks;

mod policies;

pub mod events;

mod bpf;

pub mod store;

pub mod machine;

mod files;

mod stall;

mod launcher;

pub mod logging;

pub mod errors;

mod peer;

#[allow(unsafe_code)]
mod sys;

pub use service::serve;
pub use sxn_host::options::DaemonOptions as Options;

#[cfg(test)]
mod tests {
    use std::process::Command;

    #[test]
    fn each_module_imports_only_those_after_it() {
        let declared = regex::Regex::new(r"(?m)^(?:pub )?mod (\w+);").unwrap();
        let source = include_str!("lib.rs");
        let modules: Vec<_> =
            declared.captures_iter(source).map(|found| found[1].to_owned()).collect();
        assert!(modules.len() > 10);
        for (index, module) in modules.iter().enumerate() {
            let mut cat = Command::new("sh");
            cat.current_dir(env!("CARGO_MANIFEST_DIR")).arg("-c");
            cat.arg(format!("cat $(find src/{module} src/{module}.rs -name '*.rs')"));
            let text = String::from_utf8(cat.output().unwrap().stdout).unwrap();
            assert!(!text.is_empty(), "{module}");
            for above in &modules[..index] {
                let import = regex::Regex::new(&format!(r"crate::(\{{[^;]*\b)?{above}\b")).unwrap();
                let mut found = import.find_iter(&text).map(|found| found.as_str());
                // In `crate::{a, b::c}`, `c` is no module of the crate's.
                assert_eq!(found.find(|path| !path[7..].contains("::")), None, "in {module}");
            }
        }
    }
}
