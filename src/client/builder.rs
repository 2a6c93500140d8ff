//! Addresses and credentials.

use std::sync::Arc;
use std::time::Duration;

use reqwest::header::{AUTHORIZATION, HeaderMap, HeaderValue};
use reqwest::{Certificate, Identity, Url};

use super::ssh::{Destination, Tunnel};
use super::{Cause, Client, Error};

/// Sets up a [`Client`].
#[must_use]
pub struct Builder {
    address: String,
    token: Option<String>,
    ca: Option<Vec<u8>>,
    identity: Option<Vec<u8>>,
    timeout: Duration,
    may_ask: bool,
}

impl Builder {
    pub(super) fn new(address: String) -> Self {
        Self { address, token: None, ca: None, identity: None, timeout: Duration::from_secs(90), may_ask: true }
    }

    /// Sends this bearer token. Space around it is dropped, so it may be a file's whole text.
    pub fn token(mut self, token: impl Into<String>) -> Self {
        self.token = Some(token.into());
        self
    }

    /// Trusts these PEM certificates, in place of the system's.
    pub fn ca(mut self, pem: impl AsRef<[u8]>) -> Self {
        self.ca = Some(pem.as_ref().to_vec());
        self
    }

    /// Presents this PEM certificate, with its PEM key.
    pub fn identity(mut self, cert: &[u8], key: &[u8]) -> Self {
        self.identity = Some([cert, b"\n", key].concat());
        self
    }

    /// Gives up on a silent agent after this long; 90 seconds by default.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = timeout;
        self
    }

    /// Has ssh fail where it would ask for a password, or whether to trust a host.
    pub(crate) fn without_prompts(mut self) -> Self {
        self.may_ask = false;
        self
    }

    /// Checks the address and the credentials. It does not connect yet, but for `ssh://` it logs in. That login ends
    /// with the last clone of the client.
    pub fn build(self) -> Result<Client, Error> {
        let address = self.address.clone();
        self.client().map_err(|source| Error::Setup { address, source })
    }

    fn client(self) -> Result<Client, Cause> {
        if !Destination::is_meant_by(&self.address) {
            let (http, base) = self.http()?;
            return Ok(Client { http, base, address: self.address, tunnel: None });
        }
        let tunnel = Tunnel::open(&self.address.parse()?, self.timeout, self.may_ask)?;
        // The login says who the caller is, so no other credentials go there.
        let (http, base) = Self::new(tunnel.socket_path()).timeout(self.timeout).http()?;
        Ok(Client { http, base, address: self.address, tunnel: Some(Arc::new(tunnel)) })
    }

    /// The HTTP client, and the URL that the address stands for.
    pub(crate) fn http(&self) -> Result<(reqwest::blocking::Client, Url), Cause> {
        let mut http = reqwest::blocking::Client::builder()
            .no_proxy()
            .redirect(reqwest::redirect::Policy::none())
            .timeout(self.timeout)
            // Shorter than the agent's patience, so that no request meets a closing connection.
            .pool_idle_timeout(Duration::from_secs(5));
        let base = if self.address.contains("://") {
            Url::parse(&self.address)?
        } else {
            http = http.unix_socket(self.address.as_str());
            Url::parse("http://localhost")?
        };
        http = match (base.scheme(), &self.ca) {
            // Reading the system's certificates takes longer than a whole grant.
            ("http", _) => http.tls_certs_only([]),
            ("https", None) => http,
            ("https", Some(pem)) => match Certificate::from_pem_bundle(pem)? {
                roots if roots.is_empty() => return Err("the CA file has no PEM certificate".into()),
                roots => http.tls_certs_only(roots),
            },
            _ => return Err("a URL must start with ssh://, http:// or https://".into()),
        };
        if let Some(pem) = &self.identity {
            http = http.identity(Identity::from_pem(pem)?);
        }
        if let Some(token) = &self.token {
            http = http.default_headers(HeaderMap::from_iter([(AUTHORIZATION, bearer(token)?)]));
        }
        Ok((http.build()?, base))
    }
}

/// The `Authorization` header for a token, as an editor may have saved it.
pub(crate) fn bearer(token: impl AsRef<[u8]>) -> Result<HeaderValue, &'static str> {
    let token = crate::model::text::decode(token.as_ref());
    let mut value =
        HeaderValue::from_str(&format!("Bearer {}", token.trim())).map_err(|_| "a token must be one line")?;
    value.set_sensitive(true);
    Ok(value)
}
