//! Asks systemd how its units are.

use super::Call;

pub fn is_pattern(unit: &str) -> bool {
    unit.contains(['*', '?', '['])
}

pub fn is_active(unit: &str) -> bool {
    let asked = Call::of(&["is-active", "--quiet", "--", unit]).run();
    asked.is_ok_and(|output| output.status.success())
}

/// `arguments` are options and patterns.
fn list(arguments: &[&str]) -> Vec<String> {
    let words = [&["list-units", "--plain", "--no-legend", "--full"], arguments].concat();
    let Ok(output) = Call::of(&words).run() else { return Vec::new() };
    let text = String::from_utf8_lossy(&output.stdout);
    text.lines().filter_map(|line| line.split_whitespace().next()).map(str::to_owned).collect()
}

/// The units that a name or a pattern stands for now.
pub fn expand(unit: &str) -> Vec<String> {
    if is_pattern(unit) { list(&["--", unit]) } else { vec![unit.to_owned()] }
}

/// Those of `units` that have failed, by their full names.
pub fn failed(units: &[&str]) -> Vec<String> {
    if units.is_empty() {
        return Vec::new();
    }
    // Unlike an order, a listing does not add this to a name.
    let services: Vec<_> = units.iter().map(|unit| format!("{unit}.service")).collect();
    let mut arguments = vec!["--state=failed", "--"];
    arguments.extend(units);
    arguments.extend(services.iter().map(String::as_str));
    list(&arguments)
}
