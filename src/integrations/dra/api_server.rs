//! Blocking calls to the Kubernetes API server.

use std::fs;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use reqwest::header::AUTHORIZATION;
use reqwest::{Method, StatusCode, Url};
use serde_json::Value;

use crate::client::{Client, bearer};

pub(super) const RESOURCES: &str = "apis/resource.k8s.io/v1";

#[derive(Clone)]
pub(crate) struct ApiServer {
    http: reqwest::blocking::Client,
    base: Url,
    /// Read for each call, since the kubelet renews a pod's token.
    token_file: PathBuf,
}

impl ApiServer {
    pub(crate) fn new(url: &str, token_file: PathBuf, ca_file: PathBuf) -> Result<Self> {
        ensure!(url.starts_with("https://"), "the API server's address is {url:?}, and must start with https://");
        let ca = fs::read(&ca_file).with_context(|| format!("cannot read the cluster's CA {}", ca_file.display()))?;
        let (http, base) = (Client::builder(url).ca(ca).timeout(Duration::from_secs(10)).http())
            .map_err(anyhow::Error::from_boxed)
            .with_context(|| format!("cannot set up a connection to {url} with the CA {}", ca_file.display()))?;
        let server = Self { http, base, token_file };
        server.token().map(|_| server)
    }

    /// `None` if there is no such object.
    pub(super) fn get(&self, path: &str) -> Result<Option<Value>> {
        self.call(Method::GET, path, None)
    }

    /// Answers with the object as it is stored.
    pub(super) fn write(&self, method: Method, path: &str, object: &Value) -> Result<Value> {
        self.call(method, path, Some(object))?
            .with_context(|| format!("the API server has no {path}; the driver needs Kubernetes 1.34 or later"))
    }

    fn call(&self, method: Method, path: &str, body: Option<&Value>) -> Result<Option<Value>> {
        let what = format!("{method} {}/{path}", self.base.as_str().trim_end_matches('/'));
        let mut url = self.base.clone();
        url.path_segments_mut().expect("an HTTP URL has a path").pop_if_empty().extend(path.split('/'));
        let request = self.http.request(method, url).header(AUTHORIZATION, self.token()?);
        let answer = body.into_iter().fold(request, |request, body| request.json(body)).send();
        let answer = answer.map_err(reqwest::Error::without_url).with_context(|| format!("cannot {what}"))?;
        match (answer.status(), answer.json::<Value>()) {
            (StatusCode::NOT_FOUND, _) => Ok(None),
            (status, object) if status.is_success() => Ok(Some(object.with_context(|| format!("cannot {what}"))?)),
            (status, refusal) => {
                bail!(
                    "cannot {what}: {status}: {}",
                    refusal.unwrap_or_default()["message"].as_str().unwrap_or_default()
                )
            }
        }
    }

    fn token(&self) -> Result<reqwest::header::HeaderValue> {
        let token = fs::read_to_string(&self.token_file).map_err(anyhow::Error::from);
        let header = token.and_then(|token| bearer(&token).map_err(anyhow::Error::msg));
        header.with_context(|| format!("cannot read the API server's token from {}", self.token_file.display()))
    }
}
