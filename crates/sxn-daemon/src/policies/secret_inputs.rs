//! What compiling needs for secrets besides the policies: what `secret add` has added, and each
//! policy's bit in the kernel's labels.

use std::collections::BTreeMap;

const BITS: usize = u64::BITS as usize;

/// Its path is escaped as in events.
#[derive(Clone, Debug, PartialEq)]
pub struct Added {
    pub path: String,
    pub policy: String,
    pub is_directory: bool,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Bit {
    /// A policy keeps its bit while it is not loaded, since labels still have that.
    pub policy: Option<String>,
    /// Higher for a bit that was given out later.
    pub used: i64,
}

#[derive(Clone, Debug, PartialEq)]
pub struct SecretInputs {
    /// By their paths.
    pub added: BTreeMap<String, Added>,
    pub bits: [Bit; BITS],
}

impl Default for SecretInputs {
    fn default() -> Self {
        Self { added: BTreeMap::new(), bits: std::array::from_fn(|_| Bit::default()) }
    }
}

impl SecretInputs {
    /// As a mask; zero if the policy has none.
    pub fn bit_of(&self, policy: &str) -> u64 {
        let index = self.bits.iter().position(|bit| bit.policy.as_deref() == Some(policy));
        index.map_or(0, |index| 1 << index)
    }

    /// Gives `policy` a bit that is not `in_use`, unless it has one. Free ones go first, and then
    /// the oldest.
    pub fn assign(&mut self, policy: &str, in_use: u64) {
        if self.bit_of(policy) != 0 {
            return;
        }
        let used = self.bits.iter().map(|bit| bit.used).max().unwrap_or(0) + 1;
        let others = self.bits.iter_mut().enumerate().filter(|(index, _)| in_use >> index & 1 == 0);
        // There is none only past the limit on policies with secrets, which compiling reports.
        if let Some((_, bit)) = others.min_by_key(|(_, bit)| (bit.policy.is_some(), bit.used)) {
            *bit = Bit { policy: Some(policy.to_owned()), used };
        }
    }

    /// Frees a policy's bit. Its labels go with that.
    pub fn release(&mut self, policy: &str) {
        for bit in self.bits.iter_mut().filter(|bit| bit.policy.as_deref() == Some(policy)) {
            bit.policy = None;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bit_is_given_again_only_when_no_other_is_left() {
        let mut inputs = SecretInputs::default();
        let mut assign = |policy: &str, in_use| {
            inputs.assign(policy, in_use);
            let bit = inputs.bit_of(policy);
            if policy == "freed" {
                inputs.release(policy);
            }
            bit
        };
        let kept = assign("kept", 0);
        let freed = assign("freed", 0);
        let others = (0..62).fold(0, |all, number| all | assign(&number.to_string(), all));
        assert_eq!(others, !(kept | freed));
        assert_eq!(assign("next", others), freed);
        assert_eq!(assign("last", others | freed), kept);
        assert_eq!(assign("one more", u64::MAX), 0);
    }
}
