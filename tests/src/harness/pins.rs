//! sxn's pins.

use super::stage::must;

pub const PINS: &str = "/sys/fs/bpf/sxn";

/// Gives the pins that a stopped daemon has left the names of another version's, whose programs
/// differ and whose maps have other layouts. The next daemon then makes an upgrade.
pub fn make_outdated() {
    must(&format!(
        r#"cd {PINS}
           for map in EVENTS TALLIES POLICY MEMBERS NAMES CALLS FILES; do
               for pin in maps/${{map}}_V*; do [ ! -e $pin ] || mv $pin $pin-$$; done
           done
           for set in links-* calls-* secrets-*; do
               [ ! -e $set ] || mv $set $(echo $set | sed -E 's/-[0-9a-f]{{16}}/-0000000000000001/')
           done"#
    ));
}
