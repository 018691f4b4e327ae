//! The hash behind name and policy keys. Its secret seed keeps users from choosing collisions.

/// Folds `value` into `state`.
#[inline(always)]
pub const fn mix(state: u64, value: u64) -> u64 {
    let product = (state ^ value).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    let product = (product ^ (product >> 32)).wrapping_mul(0xd6e8_feb8_6659_fd93);
    product ^ (product >> 29)
}

/// The hash of a text, as the kernel computes it a byte at a time.
pub fn text(seed: u64, bytes: &[u8]) -> u64 {
    bytes.iter().fold(seed, |state, byte| mix(state, u64::from(*byte)))
}
