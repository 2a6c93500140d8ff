//! Calls to the API, as plain JSON.

use std::net::TcpListener;
use std::path::Path;
use std::time::Duration;

use reqwest::blocking::{Client, ClientBuilder, RequestBuilder};
use serde_json::Value;

use super::eventually;

/// One way of reaching an agent, with its credentials.
#[derive(Clone)]
pub struct Caller {
    http: Client,
    base: String,
    token: Option<String>,
}

impl Caller {
    /// Each call has a connection of its own, so a restart of the agent does not matter.
    pub fn new(http: ClientBuilder, base: String) -> Self {
        Self {
            http: http.no_proxy().pool_max_idle_per_host(0).timeout(Duration::from_secs(90)).build().unwrap(),
            base,
            token: None,
        }
    }

    pub fn socket(path: &Path) -> Self {
        Self::new(Client::builder().unix_socket(path).tls_certs_only([]), "http://localhost".into())
    }

    pub fn tcp(port: u16) -> Self {
        Self::new(Client::builder().tls_certs_only([]), format!("http://127.0.0.1:{port}"))
    }

    /// With the token of [`super::client`].
    pub fn named(&self, name: &str) -> Self {
        Self { token: Some(format!("token-{name}")), ..self.clone() }
    }

    pub fn request(&self, method: &str, path: &str) -> RequestBuilder {
        let request = self.http.request(method.parse().unwrap(), format!("{}{path}", self.base));
        self.token.iter().fold(request, RequestBuilder::bearer_auth)
    }

    /// Null sends no body. An answer that is not JSON comes back as a string.
    pub fn try_call(&self, method: &str, path: &str, body: Value) -> reqwest::Result<(u16, Value)> {
        let request = self.request(method, path);
        let response = if body.is_null() { request } else { request.json(&body) }.send()?;
        let (status, kind) =
            (response.status().as_u16(), response.headers()["content-type"].to_str().unwrap().to_owned());
        assert_eq!(status >= 400, kind == "application/problem+json", "{method} {path} gave {status} as {kind}");
        Ok((
            status,
            if kind.contains("json") { without_running_time(response.json()?) } else { response.text()?.into() },
        ))
    }

    pub fn call(&self, method: &str, path: &str, body: Value) -> (u16, Value) {
        self.try_call(method, path, body).unwrap()
    }

    #[track_caller]
    pub fn expect(&self, status: u16, method: &str, path: &str, body: Value) -> Value {
        let (got, answer) = self.call(method, path, body);
        assert_eq!(got, status, "{method} {path}: {answer}");
        answer
    }

    /// Returns the problem's detail.
    #[track_caller]
    pub fn refused(&self, code: &str, method: &str, path: &str, body: Value) -> String {
        let (status, problem) = self.call(method, path, body);
        assert_eq!(
            (&problem["code"], &problem["status"]),
            (&code.into(), &status.into()),
            "{method} {path}: {problem}"
        );
        problem["detail"].as_str().unwrap().to_owned()
    }

    #[track_caller]
    pub fn grant(&self, id: &str, request: Value) -> Value {
        self.expect(201, "PUT", &format!("/v1/allocations/{id}"), request)
    }

    #[track_caller]
    pub fn grant_gpus(&self, id: &str, count: u32) -> Value {
        self.grant(id, serde_json::json!({"gpu_count": count}))
    }

    #[track_caller]
    pub fn release(&self, id: &str) -> Value {
        self.expect(200, "DELETE", &format!("/v1/allocations/{id}"), Value::Null)
    }

    #[track_caller]
    pub fn get(&self, path: &str) -> Value {
        self.expect(200, "GET", path, Value::Null)
    }

    #[track_caller]
    pub fn allocation(&self, id: &str) -> Value {
        self.get(&format!("/v1/allocations/{id}"))
    }

    pub fn gpus(&self) -> Vec<Value> {
        self.get("/v1/gpus")["gpus"].as_array().unwrap().clone()
    }

    /// The indexes of the available GPUs.
    pub fn free(&self) -> Vec<u64> {
        self.gpus().iter().filter(|gpu| gpu["available"] == true).map(|gpu| gpu["index"].as_u64().unwrap()).collect()
    }

    /// The codes of the node's warnings.
    pub fn warnings(&self) -> Vec<String> {
        self.get("/v1/node")["warnings"]
            .as_array()
            .unwrap()
            .iter()
            .map(|warning| warning["code"].as_str().unwrap().to_owned())
            .collect()
    }

    /// Waits for an allocation to be there, in this state.
    #[track_caller]
    pub fn becomes(&self, id: &str, state: &str) -> Value {
        let mut allocation = Value::Null;
        eventually(&format!("{id} to be {state}"), || {
            allocation = self.call("GET", &format!("/v1/allocations/{id}"), Value::Null).1;
            allocation["state"] == state
        });
        allocation
    }
}

/// Leaves out the one field of a live allocation that changes by itself, so that two answers can be compared.
pub fn without_running_time(mut answer: Value) -> Value {
    for one in answer.get_mut("allocations").and_then(Value::as_array_mut).into_iter().flatten() {
        *one = without_running_time(one.take());
    }
    if answer.get("stats").is_some() && answer["state"] != "released" {
        answer["stats"]["gpu_seconds"].take();
    }
    answer
}

/// The minor of each GPU's main node.
pub fn minors(allocation: &Value) -> Vec<u32> {
    let main_nodes = allocation["gpus"].as_array().unwrap().iter().map(|gpu| gpu["devices"][0].as_str().unwrap());
    main_nodes.map(|node| node.split_once(':').unwrap().1.parse().unwrap()).collect()
}

/// A free loopback port, below the range that the kernel gives to outgoing connections.
pub fn free_port() -> u16 {
    std::iter::repeat_with(|| fastrand::u16(10000..30000))
        .find(|port| TcpListener::bind(("127.0.0.1", *port)).is_ok())
        .unwrap()
}
