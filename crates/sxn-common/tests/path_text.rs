//! The shape of a path, against one that is split at its slashes.

use proptest::prelude::*;
use sxn_common::races::path_text::{Extent, Shape};

proptest! {
    #[test]
    fn a_shape_is_that_of_the_components(text in "[/.ab]{0,14}") {
        let mut shape = Shape::default();
        for (index, byte) in text.bytes().chain([0]).enumerate() {
            shape.step(index as u32, byte);
        }
        let parts: Vec<_> = text.split('/').filter(|part| !["", "."].contains(part)).collect();
        let names = parts.iter().filter(|part| **part != "..").count();
        let leading = parts.iter().take_while(|part| **part == "..").count();
        let trailing = parts[leading..].iter().rev().take_while(|part| **part == "..").count();
        let mut from_the_end = parts[leading..].iter().rev().skip(trailing).copied();
        let name = |Extent { start, length }| &text[start as usize..][..length as usize];

        prop_assert_eq!(shape.is_absolute != 0, text.starts_with('/'));
        prop_assert_eq!(shape.names as usize, names);
        prop_assert_eq!(shape.leading_ups as usize, leading);
        prop_assert_eq!(shape.trailing_ups as usize, trailing);
        prop_assert_eq!(shape.winds != 0, parts[leading..].contains(&".."));
        prop_assert_eq!(name(shape.first), parts.get(leading).copied().unwrap_or_default());
        prop_assert_eq!(name(shape.last), from_the_end.next().unwrap_or_default());
        let previous = from_the_end.next().filter(|part| *part != "..");
        prop_assert_eq!(name(shape.previous), previous.unwrap_or_default());
    }
}
