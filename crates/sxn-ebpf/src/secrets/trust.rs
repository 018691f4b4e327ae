//! Which policies trust the current process.

use sxn_common::record::Part;
use sxn_common::secrets::rows::List;

use super::patterns::matching_among;
use super::scratch::Scratch;
use super::scripts;

global! {
    /// Gives those of `policies` that do. The process has been described.
    pub fn trusted_by(scratch: &mut Scratch; policies: u64) -> u64 {
        if policies == 0 {
            return 0;
        }
        let mut others = policies;
        // A container chooses its own paths, but not its unit.
        if scratch.hit.header.container == 0 {
            others &= !matching_among(scratch, List::TrustedPrograms, scratch.program(), others);
            if scratch.hit.header.euid == 0 {
                let program = scratch.program();
                others &= !matching_among(scratch, List::TrustedRootPrograms, program, others);
            }
            if let Some(script) = scripts::own() {
                others &= !matching_among(scratch, List::TrustedJobs, script.path(), others);
                if script.is_running != 0 {
                    others &= !matching_among(scratch, List::TrustedPrograms, script.path(), others);
                }
            }
        }
        let unit = scratch.query.unit_of(scratch.hit.texts[Part::Cgroup as usize]);
        others &= !matching_among(scratch, List::TrustedUnits, unit, others);
        policies & !others
    }
}
