//! The origins in `allow_http`, and which addresses a wildcard may reach.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::str::FromStr;

use http::Uri;

use crate::task::Invalid;

/// An entry of `allow_http`.
#[derive(Debug, Clone, PartialEq)]
pub struct Origin {
    https: bool,
    /// In lower case. `*` is any host, and `*.example.com` any below that one.
    host: String,
    /// `None` for any.
    port: Option<u16>,
}

/// How far an allowed request may go.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Reach {
    PublicAddresses,
    /// The operator named this very host.
    AnyAddress,
}

impl Origin {
    /// The origin of a request, unless it has credentials or is not HTTP.
    pub fn of(uri: &Uri) -> Option<Self> {
        let https = match uri.scheme_str()? {
            "https" => true,
            "http" => false,
            _ => return None,
        };
        let authority = uri.authority().filter(|authority| !authority.as_str().contains('@'))?;
        let port = match authority.as_str()[authority.host().len()..].strip_prefix(':') {
            Some(port) => port.parse().ok()?,
            None if https => 443,
            None => 80,
        };
        Some(Self { https, host: authority.host().to_ascii_lowercase(), port: Some(port) })
            .filter(|origin| !origin.host.is_empty())
    }

    pub fn reach(&self, allowed: &[Self]) -> Option<Reach> {
        let same_service =
            |rule: &&Self| rule.https == self.https && rule.port.is_none_or(|port| Some(port) == self.port);
        let reaches = allowed.iter().filter(same_service).filter_map(|rule| match rule.host.strip_prefix('*') {
            Some(suffix) => {
                (self.host.len() > suffix.len() && self.host.ends_with(suffix)).then_some(Reach::PublicAddresses)
            }
            None => (rule.host == self.host).then_some(Reach::AnyAddress),
        });
        reaches.max()
    }

    /// Such a host is dialled without a look-up.
    pub fn address(&self) -> Option<IpAddr> {
        self.host.trim_start_matches('[').trim_end_matches(']').parse().ok()
    }
}

impl FromStr for Origin {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let read = || {
            let text = text.trim().strip_suffix('/').unwrap_or(text.trim()).to_ascii_lowercase();
            let (text, any_port) = text.strip_suffix(":*").map_or((text.as_str(), false), |text| (text, true));
            let uri: Uri =
                text.parse().ok().filter(|_| text.matches('/').count() == 2 && !text.contains(['?', '#']))?;
            let origin = Self::of(&uri)?;
            let is_sound = origin.host == "*" || !origin.host.strip_prefix("*.").unwrap_or(&origin.host).contains('*');
            is_sound.then(|| Self { port: origin.port.filter(|_| !any_port), ..origin })
        };
        read().ok_or_else(|| {
            Invalid(format!(
                "{text:?} is not an origin: write it with no path, like https://api.example.com, http://127.0.0.1:8080, \
                 https://*.example.com or https://*"
            ))
        })
    }
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}://{}", if self.https { "https" } else { "http" }, self.host)?;
        match (self.https, self.port) {
            (true, Some(443)) | (false, Some(80)) => Ok(()),
            (_, Some(port)) => write!(f, ":{port}"),
            (_, None) => f.write_str(":*"),
        }
    }
}

/// Whether an address is on the public internet, by IANA's registries of special-purpose addresses.
pub fn is_public(address: IpAddr) -> bool {
    match address.to_canonical() {
        IpAddr::V4(address) => is_public_v4(address),
        IpAddr::V6(address) => is_public_v6(address),
    }
}

fn is_public_v4(address: Ipv4Addr) -> bool {
    // This network, carrier-grade NAT, protocol assignments, benchmarking, and multicast and above.
    let special = matches!(
        address.octets(),
        [0, ..] | [100, 64..=127, ..] | [192, 0, 0, _] | [198, 18..=19, ..] | [224..=255, ..]
    );
    !(special || address.is_loopback() || address.is_private() || address.is_link_local() || address.is_documentation())
}

fn is_public_v6(address: Ipv6Addr) -> bool {
    match address.segments() {
        // NAT64 leads to the IPv4 address in the last 32 bits.
        [0x64, 0xff9b, 0, 0, 0, 0, ..] => is_public_v4(Ipv4Addr::from_bits(address.to_bits() as u32)),
        // Teredo and other protocol assignments, documentation, and 6to4.
        [0x2001, 0..0x200 | 0xdb8, ..] | [0x2002 | 0x3fff, ..] => false,
        [first, ..] => (0x2000..0x4000).contains(&first),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn reach(rule: &str, url: &str) -> Option<Reach> {
        Origin::of(&url.parse().unwrap())?.reach(&[rule.parse().unwrap()])
    }

    #[test]
    fn a_rule_allows_its_scheme_host_and_port_only() {
        assert_eq!(reach("https://API.example.com/", "https://api.EXAMPLE.com:443/x"), Some(Reach::AnyAddress));
        assert_eq!(reach("http://[::1]:*", "http://[::1]:9/"), Some(Reach::AnyAddress));
        assert_eq!(reach("https://*.example.com", "https://a.b.example.com/"), Some(Reach::PublicAddresses));
        assert_eq!(reach("https://*", "https://*/"), Some(Reach::PublicAddresses));
        for url in [
            "http://a.example.com/",
            "https://a.example.com:8443/",
            "https://a.example.com:99999/",
            "https://example.com/",
            "https://badexample.com/",
            "https://a.example.com.evil.test/",
            "https://a.example.com@evil.test/",
            "https://user@a.example.com/",
        ] {
            assert_eq!(reach("https://*.example.com", url), None, "{url}");
        }
    }

    #[test]
    fn a_rule_that_is_not_an_origin_is_refused() {
        for rule in
            ["example.com", "https://example.com/hooks", "https://a*.example.com", "ftp://example.com", "*", "https://"]
        {
            assert!(rule.parse::<Origin>().is_err(), "{rule}");
        }
    }

    #[test]
    fn only_addresses_on_the_internet_are_public() {
        let private = "127.0.0.1 0.0.0.0 10.1.2.3 172.16.0.1 192.168.1.1 169.254.1.1 100.64.0.1 255.255.255.255 :: ::1 \
                       ::ffff:127.0.0.1 ::127.0.0.1 fe80::1 fd00::1 64:ff9b::10.0.0.1 2002:7f00:1:: ff02::1";
        for address in private.split_whitespace() {
            assert!(!is_public(address.parse().unwrap()), "{address}");
        }
        for address in ["93.184.215.14", "172.32.0.1", "2606:2800:21f::1", "64:ff9b::93.184.215.14"] {
            assert!(is_public(address.parse().unwrap()), "{address}");
        }
    }
}
