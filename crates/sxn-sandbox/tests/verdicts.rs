//! The verdicts on names and addresses.

use std::net::{Ipv4Addr, SocketAddr};

use proptest::prelude::*;
use sxn_policy::sandbox::{Endpoint, Pattern, Protocol, Rights};
use sxn_sandbox::plan::network::Network;
use sxn_sandbox::plan::rules::Rules;

fn patterns(rights: Vec<Rights>) -> impl Strategy<Value = Vec<(Pattern, Rights)>> {
    let pattern = r"(/[ab]){0,2}(/(\*|\*\*|a\*))?(/[ab])?(/\.)?"
        .prop_filter_map("empty", |text| Pattern::parse(&text).ok());
    prop::collection::vec((pattern, prop::sample::select(rights)), 0..4)
}

fn rules() -> impl Strategy<Value = Rules> {
    let grants = patterns(Rights::KEYS.map(|(_, rights)| rights).into());
    (grants, patterns(vec![Rights::ALL, Rights::CHANGE])).prop_map(|(grants, limits)| Rules {
        grants,
        limits,
        ..Rules::default()
    })
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(5000))]

    #[test]
    fn an_allowed_move_gives_nothing_new(
        rules in rules(),
        from in "(/[ab]){1,2}",
        to in "(/[ab]){1,2}",
        rest in "(/[ab]){0,3}",
    ) {
        if !rules.directory_gains(from.as_bytes(), to.as_bytes()) {
            let [before, after] =
                [from, to].map(|directory| rules.rights((directory + &rest).as_bytes()));
            prop_assert!(before.has(after - Rights::EXEC));
        }
    }

    #[test]
    fn a_limit_only_takes_away(rules in rules(), name in "(/[ab]){0,4}") {
        let unlimited = Rules { limits: Vec::new(), ..rules.clone() };
        prop_assert!(unlimited.rights(name.as_bytes()).has(rules.rights(name.as_bytes())));
    }

    #[test]
    fn an_address_is_judged_the_same_in_both_families(last in any::<u8>(), port in 78..84_u16) {
        let connect =
            ["tcp://10.0.0.64/26:80-81", "tcp://[::]/0:*"].map(|url| Endpoint::parse(url).unwrap());
        let network = Network::new(connect.into(), Vec::new(), Vec::new()).unwrap();
        let address = Ipv4Addr::new(10, 0, 0, last);
        for to in [SocketAddr::from((address, port)), (address.to_ipv6_mapped(), port).into()] {
            prop_assert_eq!(
                network.may_connect(Protocol::Tcp, to),
                (64..128).contains(&last) && (80..82).contains(&port)
            );
            prop_assert!(
                !network.may_connect(Protocol::Udp, to) && !network.may_listen(Protocol::Tcp, to)
            );
        }
    }
}
