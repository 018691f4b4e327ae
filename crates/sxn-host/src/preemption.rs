//! Whether the kernel can preempt a task inside one of sxn's programs.

use std::fs;

use crate::release::{self, Series};

/// Later kernels on x86 have no mode without preemption, and ignore an argument that asks for one.
const LAST_WITH_VOLUNTARY: Series = Series(6, 18);

/// None if nothing tells: debugfs is closed to users and under lockdown, and `/boot` may hold no
/// configuration.
pub fn is_full() -> Option<bool> {
    if Series::running().is_some_and(|series| series > LAST_WITH_VOLUNTARY) {
        return Some(true);
    }
    let read = |file: &str| fs::read_to_string(file).unwrap_or_default();
    let sources = ["/proc/sys/kernel/version", "/proc/cmdline", "/sys/kernel/debug/sched/preempt"];
    by_settings(&sources.map(read).join(" "))
        .or_else(|| by_default(&read(&format!("/boot/config-{}", release::name()))))
}

pub fn is_real_time() -> bool {
    fs::read_to_string("/proc/sys/kernel/version")
        .is_ok_and(|version| version.contains("PREEMPT_RT"))
}

/// By how it was built, booted and set since. A caller may not see the latest, so any sign of full
/// preemption counts.
fn by_settings(text: &str) -> Option<bool> {
    let has = |words: &[&str]| text.split_whitespace().any(|word| words.contains(&word));
    if has(&["PREEMPT", "PREEMPT_RT", "preempt=full", "preempt=lazy", "(full)", "(lazy)"]) {
        return Some(true);
    }
    let is_limited = has(&["preempt=none", "preempt=voluntary", "(none)", "(voluntary)"]);
    (is_limited || !has(&["PREEMPT_DYNAMIC"])).then_some(false)
}

fn by_default(configuration: &str) -> Option<bool> {
    configuration.lines().find_map(|line| match line {
        "CONFIG_PREEMPT=y" | "CONFIG_PREEMPT_LAZY=y" => Some(true),
        "CONFIG_PREEMPT_NONE=y" | "CONFIG_PREEMPT_VOLUNTARY=y" => Some(false),
        _ => None,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_dynamic_kernel_leaves_it_open() {
        for (text, expected) in [
            ("#1 SMP Mon quiet", Some(false)),
            ("#1 SMP PREEMPT Mon quiet", Some(true)),
            ("#1 SMP PREEMPT_DYNAMIC Mon quiet", None),
            ("#1 SMP PREEMPT_DYNAMIC Mon preempt=voluntary", Some(false)),
            ("#1 SMP PREEMPT_DYNAMIC Mon quiet none (voluntary) full \n", Some(false)),
            ("#1 SMP PREEMPT_DYNAMIC Mon preempt=none none voluntary full (lazy) \n", Some(true)),
        ] {
            assert_eq!(by_settings(text), expected, "{text}");
        }
    }

    #[test]
    fn the_configuration_gives_the_default() {
        let with =
            |line| by_default(&format!("CONFIG_PREEMPT_BUILD=y\n{line}\nCONFIG_PREEMPTION=y"));
        assert_eq!(with("CONFIG_PREEMPT_VOLUNTARY=y"), Some(false));
        assert_eq!(with("CONFIG_PREEMPT=y"), Some(true));
        assert_eq!(with("# CONFIG_PREEMPT is not set"), None);
    }
}
