//! From credentials to a caller and its role.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use axum::http::request::Parts;
use axum::http::{HeaderMap, header};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::WebPkiClientVerifier;
use rustls::{RootCertStore, ServerConfig};
use tokio::net::unix::UCred;
use tokio_rustls::TlsAcceptor;
use webpki::EndEntityCert;

use super::local;
use crate::agent::Caller;
use crate::config::{ApiClient, Config, Tls, TokenDigest};
use crate::model::{Code, Owner, Refusal, Role};
use crate::process::users;

/// What the kernel, or a TLS handshake, says of the other end of a connection.
#[derive(Clone)]
pub(super) enum Peer {
    Local(UCred),
    /// With the DNS and URI names of its verified certificate, and the authorities that verified it.
    Remote {
        names: Arc<[String]>,
        verified_by: Arc<[CertificateDer<'static>]>,
    },
}

/// The settings that SIGHUP reloads.
pub(super) struct Access {
    clients: Vec<ApiClient>,
    anonymous_read: bool,
    group: Arc<str>,
    pub tls: Option<TlsAcceptor>,
    pub client_cas: Arc<[CertificateDer<'static>]>,
}

impl Access {
    pub(super) fn new(settings: &Config) -> Result<Self> {
        let api = &settings.api;
        let client_cas = api
            .tls
            .iter()
            .filter_map(|tls| tls.client_ca.as_deref())
            .map(certificates)
            .next()
            .transpose()?
            .unwrap_or_default();
        users::learn_group(&settings.users.group);
        Ok(Self {
            clients: api.clients.clone(),
            anonymous_read: api.anonymous_read,
            group: settings.users.group.as_str().into(),
            tls: api.tls.as_ref().map(|tls| acceptor(tls, &client_cas)).transpose()?,
            client_cas: client_cas.into(),
        })
    }

    pub(super) async fn caller(self: Arc<Self>, peer: &Peer, request: &Parts) -> Result<Caller, Refusal> {
        match peer {
            Peer::Local(peer) => local::caller(*peer, self.group.clone(), !request.method.is_safe()).await,
            Peer::Remote { names, verified_by } => {
                let still_trusted = verified_by.iter().all(|authority| self.client_cas.contains(authority));
                self.remote(if still_trusted { names } else { &[] }, &request.headers)
            }
        }
    }

    fn remote(&self, names: &[String], headers: &HeaderMap) -> Result<Caller, Refusal> {
        let refuse = |detail: &str| Code::Unauthenticated.because(detail);
        let client = if let Some(value) = headers.get(header::AUTHORIZATION) {
            let (_, token) = value
                .to_str()
                .ok()
                .and_then(|value| value.split_once(' '))
                .filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"))
                .ok_or_else(|| refuse("the Authorization header must be: Bearer TOKEN"))?;
            // The time that comparing digests takes tells nothing about a token.
            let digest = Some(TokenDigest::of(token.trim()));
            Some(self.clients.iter().find(|client| client.token_sha256 == digest).ok_or_else(|| {
                refuse("the agent does not know this token; `gpufence token` makes one for api.clients")
            })?)
        } else {
            // DNS names ignore letter case, and the paths of URIs do not.
            let is_named = |wanted: &String| {
                names
                    .iter()
                    .any(|name| if name.contains(':') { name == wanted } else { name.eq_ignore_ascii_case(wanted) })
            };
            self.clients.iter().find(|client| client.cert_name.as_ref().is_some_and(is_named))
        };
        let (owner, role) = match client {
            Some(client) => (Owner::Client(client.name.as_str().into()), client.role.0),
            None if self.anonymous_read => (Owner::Anonymous, Role::Read),
            None if names.is_empty() => return Err(refuse("send a bearer token or a client certificate")),
            None => return Err(refuse("no name of the client certificate is in api.clients")),
        };
        Ok(Caller { owner, role, pid: None })
    }
}

/// The DNS and URI subject alternative names of a certificate.
pub(super) fn names(certificate: &CertificateDer<'_>) -> Vec<String> {
    let Ok(certificate) = EndEntityCert::try_from(certificate) else { return Vec::new() };
    certificate.valid_dns_names().chain(certificate.valid_uri_names()).map(str::to_owned).collect()
}

fn acceptor(tls: &Tls, client_cas: &[CertificateDer<'static>]) -> Result<TlsAcceptor> {
    let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
    let verifier = if client_cas.is_empty() {
        WebPkiClientVerifier::no_client_auth()
    } else {
        let mut roots = RootCertStore::empty();
        client_cas
            .iter()
            .try_for_each(|authority| roots.add(authority.clone()))
            .context("cannot use api.tls.client_ca")?;
        // Callers with tokens, and health checks, come without a certificate.
        WebPkiClientVerifier::builder_with_provider(roots.into(), provider.clone()).allow_unauthenticated().build()?
    };
    let key = PrivateKeyDer::from_pem_file(&tls.key)
        .with_context(|| format!("cannot read a private key from {}", tls.key.display()))?;
    let config = ServerConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()?
        .with_client_cert_verifier(verifier)
        .with_single_cert(certificates(&tls.cert)?, key);
    Ok(Arc::new(config.with_context(|| format!("cannot use {} with {}", tls.cert.display(), tls.key.display()))?)
        .into())
}

fn certificates(file: &Path) -> Result<Vec<CertificateDer<'static>>> {
    let read = CertificateDer::pem_file_iter(file).and_then(Iterator::collect::<Result<Vec<_>, _>>);
    let chain = read.with_context(|| format!("cannot read certificates from {}", file.display()))?;
    ensure!(!chain.is_empty(), "{} has no PEM certificate", file.display());
    Ok(chain)
}
