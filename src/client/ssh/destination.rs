//! `ssh://[USER@]HOST[:PORT]`.

use std::fmt;
use std::net::Ipv6Addr;
use std::str::FromStr;

const SCHEME: &str = "ssh://";

/// Where ssh logs in. No part can be an option of ssh's, or mean anything to the shell of a `ProxyCommand`.
#[derive(Debug, PartialEq)]
pub(crate) struct Destination {
    user: Option<String>,
    host: String,
    port: Option<u16>,
}

impl Destination {
    /// Whether an agent's address is meant to be one.
    pub(crate) fn is_meant_by(address: &str) -> bool {
        address.get(..SCHEME.len()).is_some_and(|start| start.eq_ignore_ascii_case(SCHEME))
    }

    /// The options that name it, and then the word for the host.
    pub(super) fn arguments(&self) -> (Vec<String>, String) {
        let options = self.port.map(|port| vec!["-p".into(), port.to_string()]).unwrap_or_default();
        (options, self.user.as_ref().map_or_else(|| self.host.clone(), |user| format!("{user}@{}", self.host)))
    }
}

impl FromStr for Destination {
    type Err = String;

    fn from_str(address: &str) -> Result<Self, String> {
        let bad = |what: &str, text: &str| format!("{text:?} is no {what}; write ssh://[USER@]HOST[:PORT]");
        let rest = address.split_once("://").map_or(address, |(_, rest)| rest).trim_end_matches('/');
        let (user, rest) = rest.rsplit_once('@').map_or((None, rest), |(user, rest)| (Some(user), rest));
        let (host, port) = match rest.rsplit_once(':') {
            Some((host, port)) if !rest.ends_with(']') => (host, Some(port)),
            _ => (rest, None),
        };
        let in_brackets = host.strip_prefix('[').and_then(|host| host.strip_suffix(']'));
        let host = match in_brackets {
            Some(inner) if inner.parse::<Ipv6Addr>().is_ok() => inner,
            _ if is_name(host, "._-+") => host,
            _ => return Err(bad("host's name", host)),
        };
        // Accounts of a directory service are often called ada@example.org.
        if let Some(user) = user.filter(|user| !is_name(user, "._-+@")) {
            return Err(bad("user's name", user));
        }
        let port = port.map(|text| text.parse().ok().filter(|port| *port > 0).ok_or_else(|| bad("port", text)));
        Ok(Self { user: user.map(Into::into), host: host.into(), port: port.transpose()? })
    }
}

fn is_name(text: &str, signs: &str) -> bool {
    !text.is_empty() && !text.starts_with('-') && text.chars().all(|c| c.is_alphanumeric() || signs.contains(c))
}

/// As it is typed after `ssh`.
impl fmt::Display for Destination {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (options, host) = self.arguments();
        f.write_str(&[options, vec![host]].concat().join(" "))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_has_a_host_and_may_have_a_user_and_a_port() {
        for (address, typed) in [
            ("ssh://gpu-01", "gpu-01"),
            ("SSH://Ada@Gpu_01.lab/", "Ada@Gpu_01.lab"),
            ("ssh://ada@example.org@gpu-01:2222", "-p 2222 ada@example.org@gpu-01"),
            ("ssh://[::1]", "::1"),
            ("ssh://[::1]:22", "-p 22 ::1"),
        ] {
            assert!(Destination::is_meant_by(address));
            assert_eq!(address.parse::<Destination>().unwrap().to_string(), typed);
        }
    }

    #[test]
    fn nothing_in_an_address_can_be_an_option_or_a_command() {
        for (rest, cause) in [
            ("", "host"),
            ("-oProxyCommand=id", "host"),
            ("-V", "host"),
            ("a b", "host"),
            ("$(id)", "host"),
            ("[$(id)]", "host"),
            ("gpu-01/run/api.sock", "host"),
            ("-F@gpu-01", "user"),
            ("`id`@gpu-01", "user"),
            ("@gpu-01", "user"),
            ("gpu-01:0", "port"),
            ("gpu-01:-v", "port"),
        ] {
            let error = format!("ssh://{rest}").parse::<Destination>().unwrap_err();
            assert!(error.contains(&format!("is no {cause}")), "{rest}: {error}");
        }
    }
}
