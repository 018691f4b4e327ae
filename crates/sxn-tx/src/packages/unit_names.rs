//! What a unit's name stands for, as `systemctl` reads it.

#[rustfmt::skip]
const SUFFIXES: [&str; 11] = [
    ".automount", ".device", ".mount", ".path", ".scope", ".service", ".slice", ".socket", ".swap",
    ".target", ".timer",
];

pub fn is_pattern(name: &str) -> bool {
    name.contains(['*', '?', '['])
}

/// If `name` is a template, the pattern for its instances.
pub fn instances(name: &str) -> Option<String> {
    let (prefix, rest) = name.split_once('@')?;
    let suffix = if rest.is_empty() { ".service" } else { rest };
    SUFFIXES.contains(&suffix).then(|| format!("{prefix}@*{suffix}"))
}

/// `systemctl` refuses an order for any other name, and does nothing.
pub fn takes_orders(name: &str) -> bool {
    let is_template = !is_pattern(name) && instances(name).is_some();
    !name.is_empty() && !name.starts_with('@') && !is_template
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn templates_are_told_from_instances() {
        for name in ["app", "app@a", "app@.hid.service", "app@a@.b", "app@*", "*@.service"] {
            assert!(takes_orders(name), "{name}");
        }
        for name in ["", "@app", "app@", "app@.service", "app@.socket"] {
            assert!(!takes_orders(name), "{name}");
        }
        assert_eq!(instances("app@").unwrap(), "app@*.service");
        assert_eq!(instances("app@.timer").unwrap(), "app@*.timer");
    }
}
