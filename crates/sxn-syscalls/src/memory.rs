//! What a call does with the memory that an argument points to.

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Size {
    Bytes(u64),
    /// So many bytes for each that the argument at this position counts.
    Each(usize, u64),
    /// A bit for each descriptor that the first argument counts.
    Bits,
}

/// The table spells each in lower case, as in `status:out(144)` or `groups:in(4*count)`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Memory {
    In(Size),
    /// Written on success.
    Out(Size),
    InOut(Size),
    /// On success, so many bytes for each that the result counts, up to the next argument.
    Filled(u64),
    /// The same for directory entries.
    Entries,
    /// The same as `Filled`, up to the argument before.
    Counted(u64),
    /// So many bytes are written if the result is more than zero.
    Found(u64),
    /// So many bytes are written if it is interrupted.
    Left(u64),
    /// A place whose length the next argument points to.
    Sized,
    /// The call's data, whose length is the next argument.
    Buffer,
    /// The same as `iovec`s, which the next argument counts.
    Vectors,
    /// Spelt `msghdr`, and `mmsghdrs` for several.
    Message,
    Messages,
    Polls,
    /// Strings, as in `argv`.
    Texts,
}

impl Size {
    fn parse(text: &str, names: &[&str]) -> Option<Self> {
        if text == "bits" {
            return Some(Self::Bits);
        }
        if let Ok(bytes) = text.parse() {
            return Some(Self::Bytes(bytes));
        }
        let (bytes, name) = text.split_once('*').unwrap_or(("1", text));
        let position = names.iter().position(|other| *other == name)?;
        Some(Self::Each(position, bytes.parse().ok()?))
    }
}

impl Memory {
    /// `names` are those of the call's arguments.
    pub(crate) fn parse(text: &str, names: &[&str]) -> Option<Self> {
        let (word, size) = text.trim_end_matches(')').split_once('(').unwrap_or((text, ""));
        Some(match word {
            "in" => Self::In(Size::parse(size, names)?),
            "out" => Self::Out(Size::parse(size, names)?),
            "inout" => Self::InOut(Size::parse(size, names)?),
            "filled" => Self::Filled(size.parse().ok()?),
            "entries" => Self::Entries,
            "counted" => Self::Counted(size.parse().ok()?),
            "found" => Self::Found(size.parse().ok()?),
            "left" => Self::Left(size.parse().ok()?),
            "sized" => Self::Sized,
            "buffer" => Self::Buffer,
            "vectors" => Self::Vectors,
            "msghdr" => Self::Message,
            "mmsghdrs" => Self::Messages,
            "polls" => Self::Polls,
            "texts" => Self::Texts,
            _ => return None,
        })
    }
}
