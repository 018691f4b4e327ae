//! What the kernel programs and user space share: map and record types, limits, and the verdicts
//! as pure functions.
//!
//! Code here also compiles to BPF, so it neither panics nor allocates.

#![no_std]
#![forbid(unsafe_code)]

pub mod areas;
pub mod btrfs;
pub mod budget;
pub mod calls;
pub mod component;
pub mod control;
pub mod hash;
pub mod hooks;
pub mod layout;
pub mod limits;
pub mod pattern;
pub mod permission;
pub mod races;
pub mod record;
pub mod secrets;
pub mod table;
pub mod tx;
pub mod verdict;

/// In a field that holds a user id: no user.
pub const NO_USER: u32 = u32::MAX;

/// Owns the links with which sxnd proves a denial. Its attacks are always refused, in silence.
pub const PROOF_USER: u32 = u32::MAX - 2;

/// Declares an enum that crosses the kernel boundary as a number and reaches users as a word.
#[macro_export]
macro_rules! words {
    ($(#[$meta:meta])* $name:ident {
        $($(#[$variant_meta:meta])* $variant:ident = $number:literal $word:literal,)+
    }) => {
        $(#[$meta])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        #[repr(u32)]
        pub enum $name {
            $($(#[$variant_meta])* $variant = $number,)+
        }

        impl $name {
            pub const ALL: &[Self] = &[$(Self::$variant),+];

            pub fn from_number(number: u32) -> Option<Self> {
                Self::ALL.iter().copied().find(|known| *known as u32 == number)
            }

            pub fn from_word(word: &str) -> Option<Self> {
                Self::ALL.iter().copied().find(|known| known.word() == word)
            }

            pub const fn word(self) -> &'static str {
                match self {
                    $(Self::$variant => $word,)+
                }
            }
        }
    };
}
