//! What the scheduler has decided about a ResourceClaim. No I/O.

use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use serde_json::Value;

use super::DRIVER;
use super::protocol::ClaimName;
use super::slice::device_name;
use crate::wire::Gpu;

pub(super) struct Claim<'a> {
    pub uid: String,
    pub pods: Vec<Consumer>,
    /// By index, each after the name of the request that it answers.
    pub gpus: Vec<(String, &'a Gpu)>,
}

#[derive(Clone, PartialEq, Deserialize)]
pub(super) struct Consumer {
    resource: String,
    pub name: String,
    pub uid: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Choice {
    request: String,
    driver: String,
    pool: String,
    device: String,
    admin_access: Option<bool>,
}

impl<'a> Claim<'a> {
    /// `object` is what the API server has under `name`, and `gpus` are those of `node`.
    pub(super) fn read(name: &ClaimName, object: &Value, node: &str, gpus: &'a [Gpu]) -> Result<Self> {
        ensure!(object["metadata"]["uid"] == name.uid, "it has been replaced by another of the same name");
        let status = &object["status"];
        let choices = Vec::<Choice>::deserialize(&status["allocation"]["devices"]["results"]);
        let find = |choice: Choice| {
            ensure!(choice.admin_access != Some(true), "it asks for adminAccess, and no GPU is granted twice");
            let gpu = gpus.iter().find(|gpu| choice.pool == node && device_name(&gpu.id) == choice.device);
            let gpu = gpu.with_context(|| format!("the node {node} has no GPU {}/{}", choice.pool, choice.device))?;
            // Containers know one of `firstAvailable` by the name of the request that it is part of.
            Ok((choice.request.split('/').next().unwrap_or_default().to_owned(), gpu))
        };
        let ours = choices.context("it has no devices yet")?.into_iter().filter(|choice| choice.driver == DRIVER);
        let mut gpus = ours.map(find).collect::<Result<Vec<_>>>()?;
        gpus.sort_by_key(|(_, gpu)| gpu.index);
        let mut pods = Vec::<Consumer>::deserialize(&status["reservedFor"]).context("it is reserved for no pod")?;
        pods.retain(|consumer| consumer.resource == "pods");
        Ok(Self { uid: name.uid.clone(), pods, gpus })
    }
}
