//! Hosts and ports: the one spelling of each that is accepted, and which addresses are public.

use crate::text::quoted;
use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Host {
    /// In lower case.
    Name(String),
    /// Every name that ends in a dot and this.
    Below(String),
    Address(IpAddr),
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Endpoint {
    pub host: Host,
    pub port: u16,
}

impl fmt::Display for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Host::Name(name) => f.write_str(name),
            Host::Below(name) => write!(f, "*.{name}"),
            Host::Address(IpAddr::V4(address)) => write!(f, "{address}"),
            Host::Address(IpAddr::V6(address)) => write!(f, "[{address}]"),
        }
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.host, self.port)
    }
}

impl serde::Serialize for Endpoint {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> serde::Deserialize<'de> for Endpoint {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Self::pattern(&String::deserialize(deserializer)?).map_err(serde::de::Error::custom)
    }
}

impl From<SocketAddr> for Endpoint {
    fn from(address: SocketAddr) -> Self {
        Self { host: Host::Address(address.ip()), port: address.port() }
    }
}

impl Host {
    fn parse(text: &str) -> Result<Self, &'static str> {
        let address = match text.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')) {
            Some(inside) => IpAddr::V6(inside.parse().map_err(|_| "brackets hold an IPv6 address")?),
            None => match (text.parse(), text.strip_prefix("*.")) {
                (Ok(address), _) => IpAddr::V4(address),
                (Err(_), Some(domain)) => return name(domain).map(Host::Below),
                (Err(_), None) => return name(text).map(Host::Name),
            },
        };
        match address {
            _ if address.to_canonical() != address => Err("an IPv4 address is written as four numbers"),
            _ if address.is_unspecified() || address.is_multicast() => Err("that address is no one host's"),
            _ => Ok(Host::Address(address)),
        }
    }
}

fn name(text: &str) -> Result<String, &'static str> {
    let is_label = |label: &str| {
        (1..=63).contains(&label.len())
            && label.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte))
            && !label.starts_with('-')
            && !label.ends_with('-')
    };
    Err(match text.rsplit('.').next().unwrap_or_default() {
        _ if text.is_empty() => "the host is missing",
        _ if text.contains('*') => "`*.` can stand only at the start, before a domain",
        _ if text.contains(':') => "an IPv6 address goes in brackets",
        _ if !text.is_ascii() => "an international name is written in its xn-- form",
        "" => "a name has no dot at its end",
        _ if text.len() > 253 || !text.split('.').all(is_label) => {
            "a name is labels of letters, digits and hyphens, joined by dots"
        }
        // A resolver would read 127.1, 0x7f.1 and 2130706433 as addresses.
        last if !last.starts_with(|c: char| c.is_ascii_alphabetic()) => {
            "an address is four decimal numbers without leading zeros"
        }
        _ => return Ok(text.to_ascii_lowercase()),
    })
}

impl Endpoint {
    /// An entry of `network.allow`.
    pub fn pattern(text: &str) -> Result<Self, String> {
        let hint = "write host:port, such as \"api.example.com:443\"";
        Self::parse(text.trim(), None).map_err(|cause| format!("{}: {cause}; {hint}", quoted(text)))
    }

    /// One host, as a request or a URL names it.
    pub fn single(text: &str, usual_port: Option<u16>) -> Result<Self, &'static str> {
        let found = Self::parse(text, usual_port)?;
        if matches!(found.host, Host::Below(_)) { Err("a `*` is no host") } else { Ok(found) }
    }

    fn parse(text: &str, usual_port: Option<u16>) -> Result<Self, &'static str> {
        if text.contains(['/', '@']) {
            return Err("a scheme, a user, a path or a range of addresses has no place here");
        }
        let (host, port) = match text.rsplit_once(':').filter(|_| !text.ends_with(']')) {
            Some((host, port)) => {
                let number =
                    port.parse().ok().filter(|number: &u16| *number > 0 && number.to_string() == port);
                (host, number.ok_or("a port is one number from 1 to 65535")?)
            }
            None => (text, usual_port.ok_or("the port is missing")?),
        };
        Ok(Self { host: Host::parse(host)?, port })
    }

    /// Whether all that `other` stands for is among what this does.
    pub fn covers(&self, other: &Self) -> bool {
        let is_below = match (&self.host, &other.host) {
            (Host::Below(domain), Host::Name(name) | Host::Below(name)) => {
                name.strip_suffix(domain).is_some_and(|start| start.ends_with('.'))
            }
            _ => false,
        };
        self.port == other.port && (is_below || self.host == other.host)
    }

    /// As a `Host` header has it.
    pub fn authority(&self, usual_port: u16) -> String {
        if self.port == usual_port { self.host.to_string() } else { self.to_string() }
    }
}

/// What kind of address this is, unless it is one of the public internet.
///
/// IANA calls a few anycast addresses in 192.0.0.0/24 and 2001::/23 global. They stay closed, since they reach
/// the nearest router or relay.
pub fn special(address: IpAddr) -> Option<&'static str> {
    match address {
        IpAddr::V4(address) => special_v4(address),
        IpAddr::V6(address) => special_v6(address),
    }
}

fn special_v4(address: Ipv4Addr) -> Option<&'static str> {
    Some(match address.octets() {
        [127, ..] => "loopback",
        [169, 254, ..] => "link-local",
        // The last is Azure's service for its own machines.
        [10, ..] | [172, 16..=31, ..] | [192, 168, ..] | [100, 64..=127, ..] | [168, 63, 129, 16] => {
            "private"
        }
        [192, 0, 2, _] | [198, 51, 100, _] | [203, 0, 113, _] => "documentation",
        [0, ..] | [192, 0, 0, _] | [192, 88, 99, _] | [198, 18..=19, ..] | [224..=255, ..] => "reserved",
        _ => return None,
    })
}

fn special_v6(address: Ipv6Addr) -> Option<&'static str> {
    let inner = |high: u16, low: u16| special_v4(Ipv4Addr::from(u32::from(high) << 16 | u32::from(low)));
    Some(match address.segments() {
        [0, 0, 0, 0, 0, 0, 0, 1] => "loopback",
        // Mapped, NAT64 and 6to4 addresses lead to the IPv4 address inside them.
        [0, 0, 0, 0, 0, 0xffff, high, low]
        | [0x64, 0xff9b, 0, 0, 0, 0, high, low]
        | [0x2002, high, low, ..] => {
            return inner(high, low);
        }
        [0xfe80..=0xfebf, ..] => "link-local",
        [0xfc00..=0xfdff | 0xfec0..=0xfeff, ..] => "private",
        [0x2001, 0xdb8, ..] | [0x3fff, 0..=0xfff, ..] => "documentation",
        [0x2001, 0..=0x1ff, ..] => "reserved",
        [0x2000..=0x3fff, ..] => return None,
        _ => "reserved",
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    #[test]
    fn only_one_spelling_of_a_host_is_accepted() {
        let odd = "2130706433:80 0x7f.1:80 127.1:80 0177.0.0.1:80 127.0.0.01:80 0x7f000001:80 [::ffff:127.0.0.1]:80 \
            [::1%lo]:80 ::1:80 0.0.0.0:80 [::]:80 a.test.:80 a..test:80 .a.test:80 a.test:080 a.test:+80 a.test:0 \
            a.test:65536 a.test: a.test :80 u@a.test:80 a.test/x:80 a%2etest:80 a.test\0:80 a.test#:80 a\\b:80 \
            ａ.test:80 -a.test:80 *:80 a.*.test:80 *a.test:80 *.1.2.3.4:80 http://a.test:80 10.0.0.0/8:80";
        for text in odd.split(' ') {
            assert!(Endpoint::pattern(text).is_err(), "{text}");
        }
        assert_eq!(Endpoint::pattern(" API.Example.com:443 ").unwrap().to_string(), "api.example.com:443");
    }

    #[test]
    fn a_wildcard_covers_whole_labels_below_its_domain() {
        let wide = Endpoint::pattern("*.example.org:443").unwrap();
        let covered = |text| wide.covers(&Endpoint::pattern(text).unwrap());
        assert!(["a.example.org:443", "a.b.example.org:443", "*.a.example.org:443"].into_iter().all(covered));
        let apart = [
            "example.org:443",
            "badexample.org:443",
            "a.example.org:80",
            "a.example.org.evil:443",
            "*.org:443",
        ];
        assert!(!apart.into_iter().any(covered));
    }

    #[test]
    fn private_and_metadata_addresses_are_not_public() {
        let kind = |text: &str| special(text.parse().unwrap());
        let closed = "127.0.0.1 127.255.0.9 0.0.0.0 10.1.2.3 172.16.0.1 172.31.255.255 192.168.0.1 169.254.169.254 \
            100.100.100.200 192.0.0.192 168.63.129.16 224.0.0.1 255.255.255.255 :: ::1 fe80::1 fd00:ec2::254 ff02::1 \
            ::127.0.0.1 64:ff9b:1::1 2001::1";
        closed.split(' ').for_each(|text| assert!(kind(text).is_some(), "{text}"));
        let open = "172.15.255.255 172.32.0.0 100.63.0.1 100.128.0.1 169.253.0.1 192.0.1.255 192.0.3.0 198.51.99.255 \
            198.51.101.0 203.0.112.255 203.0.114.0 2001:200:: 2001:db7:ffff:: 2001:db9:: 64:ff9b::192.175.48.1";
        open.split(' ').for_each(|text| assert_eq!(kind(text), None, "{text}"));
    }

    #[test]
    fn ianas_special_purpose_blocks_are_closed_from_end_to_end_unless_they_are_public_services() {
        let closed = "0.0.0.0/8 10.0.0.0/8 100.64.0.0/10 127.0.0.0/8 169.254.0.0/16 172.16.0.0/12 192.0.0.0/24 \
            192.0.2.0/24 192.88.99.0/24 192.168.0.0/16 198.18.0.0/15 198.51.100.0/24 203.0.113.0/24 240.0.0.0/4 \
            ::/127 64:ff9b:1::/48 100::/64 100:0:0:1::/64 2001::/23 2001:db8::/32 3fff::/20 5f00::/16 fc00::/7 fe80::/10";
        let open = "192.31.196.0/24 192.52.193.0/24 192.175.48.0/24 2620:4f:8000::/48";
        for (blocks, is_closed) in [(closed, true), (open, false)] {
            for (first, length) in blocks.split(' ').map(|block| block.split_once('/').unwrap()) {
                let (first, length): (IpAddr, u32) = (first.parse().unwrap(), length.parse().unwrap());
                let last = match first {
                    IpAddr::V4(first) => IpAddr::V4((first.to_bits() | u32::MAX >> length).into()),
                    IpAddr::V6(first) => IpAddr::V6((first.to_bits() | u128::MAX >> length).into()),
                };
                assert_eq!(
                    [first, last].map(|end| special(end).is_some()),
                    [is_closed; 2],
                    "{first}/{length}"
                );
            }
        }
    }

    proptest! {
        #![proptest_config(crate::testing::seeded(2000))]
        #[test]
        fn no_wrapping_makes_an_address_public(first in prop::sample::select(vec![0u8, 10, 100, 127, 169, 172, 192, 203]), rest: [u8; 3]) {
            let address = Ipv4Addr::new(first, rest[0], rest[1], rest[2]);
            prop_assert!(!(address.is_private() || address.is_loopback() || address.is_link_local()) || special_v4(address).is_some());
            let bits = u128::from(address.to_bits());
            for wrapped in [0xffff << 32 | bits, 0x64_ff9b << 96 | bits, 0x2002 << 112 | bits << 80] {
                prop_assert_eq!(special_v6(wrapped.into()), special_v4(address));
            }
        }

        #[test]
        fn what_is_accepted_is_written_back_the_same(text in r"(\*\.)?[aX0x1.\[\]:_-]{1,8}:[018]{1,3}") {
            if let Ok(endpoint) = Endpoint::pattern(&text) {
                prop_assert_eq!(Endpoint::pattern(&endpoint.to_string()), Ok(endpoint));
            }
        }
    }
}
