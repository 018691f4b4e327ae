//! Reads a DNS query, and writes its answer.

use std::net::IpAddr;

pub const PACKET_BYTES: usize = 512;
const HEADER: usize = 12;
pub const A: u16 = 1;
pub const AAAA: u16 = 28;

/// Why a query gets no addresses, as DNS numbers it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Failure {
    /// SERVFAIL. The asker may try again.
    Server = 2,
    /// NXDOMAIN. The asker gives up, and may remember that.
    NoSuchName = 3,
}

#[derive(Debug, PartialEq)]
pub struct Query<'a> {
    /// The header and the question.
    start: &'a [u8],
    /// In lower case.
    pub name: String,
    pub kind: u16,
}

impl<'a> Query<'a> {
    pub fn parse(packet: &'a [u8]) -> Option<Self> {
        let [_, _, 0..8, _, 0, 1, ..] = packet else { return None };
        let mut at = HEADER;
        let mut labels = Vec::new();
        while let length @ 1.. = usize::from(*packet.get(at)?) {
            if length >= 64 || at + length >= HEADER + 254 {
                return None;
            }
            let label = packet.get(at + 1..at + 1 + length)?;
            let is_plain =
                label.iter().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(byte));
            if !is_plain {
                return None;
            }
            labels.push(str::from_utf8(label).ok()?.to_ascii_lowercase());
            at += 1 + length;
        }
        let start = packet.get(..at + 5)?;
        Some(Self {
            start,
            name: labels.join("."),
            kind: u16::from_be_bytes([start[at + 1], start[at + 2]]),
        })
    }

    pub fn answer(&self, addresses: Result<Vec<IpAddr>, Failure>) -> Vec<u8> {
        let mut packet = self.start.to_vec();
        packet[2] |= 0x80;
        packet[3] = 0x80 | addresses.as_ref().err().map_or(0, |failure| *failure as u8);
        packet[6..HEADER].fill(0);
        for address in addresses.unwrap_or_default() {
            let data = match (address, self.kind) {
                (IpAddr::V4(four), A) => four.octets().to_vec(),
                (IpAddr::V6(six), AAAA) => six.octets().to_vec(),
                _ => continue,
            };
            // The name in the question, the kind, the class IN, 60 seconds to live, and the length.
            let record = [
                &[0xc0, HEADER as u8, 0, self.kind as u8, 0, 1, 0, 0, 0, 60, 0, data.len() as u8],
                &data[..],
            ]
            .concat();
            if packet.len() + record.len() <= PACKET_BYTES {
                packet.extend(record);
                packet[7] += 1;
            }
        }
        packet
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const START: [u8; HEADER] = [7, 7, 1, 0, 0, 1, 0, 0, 0, 0, 0, 0];

    proptest! {
        #[test]
        fn a_query_is_read_as_it_was_asked(
            labels in prop::collection::vec("[a-zA-Z0-9-]{1,40}", 1..5),
            count in 0..60_usize,
        ) {
            let name =
                labels.iter().flat_map(|label| [&[label.len() as u8], label.as_bytes()].concat());
            let packet: Vec<_> = START.into_iter().chain(name).chain([0, 0, 1, 0, 1]).collect();
            let query = Query::parse(&packet).unwrap();
            prop_assert_eq!(&query.name, &labels.join(".").to_lowercase());
            let answer = query.answer(Ok(vec![IpAddr::from([192, 0, 2, 1]); count]));
            prop_assert_eq!(usize::from(answer[7]), count.min((PACKET_BYTES - packet.len()) / 16));
            prop_assert_eq!(Query::parse(&answer), None);
        }

        #[test]
        fn no_name_holds_anything_else(
            rest in prop::collection::vec(prop_oneof![0..4_u8, Just(b'.'), Just(b'a'), any::<u8>()], 0..40),
        ) {
            if let Some(query) = Query::parse(&[&START[..], &rest].concat()) {
                prop_assert!(
                    query.name.bytes().all(|byte| byte.is_ascii_graphic())
                        && !query.name.contains("..")
                );
            }
        }
    }
}
