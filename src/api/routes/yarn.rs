//! The GPU view of a YARN NodeManager, as in Hadoop 3.2.

use axum::Json;
use serde_json::{Value, json};

use crate::api::extract::{Call, Segment};
use crate::model::{KnownGpu, Reading};

/// The YARN NodeManager's GPU view
#[utoipa::path(get, path = "/ws/v1/node/resources/{name}", tag = "yarn",
    params(("name" = String, Path, description = "Any other name than this one gives `{}`.", example = "yarn.io/gpu")),
    responses((status = 200, description = "gpuDeviceInformation, totalGpuDevices and assignedGpuDevices", body = Object, content_type = "application/json")))]
pub(super) async fn yarn_resource(call: Call, Segment(name): Segment<String>) -> Json<Value> {
    if name != "yarn.io/gpu" {
        return Json(json!({}));
    }
    let snapshot = call.agent.snapshot();
    let ledger = &snapshot.node;
    let present = || ledger.inventory().gpus.iter().enumerate().filter(|(_, card)| !card.missing);
    let gpus = present()
        .map(|(_, card)| information(card, &snapshot.node.readings().get(&card.gpu.id).cloned().unwrap_or_default()));
    let offered = present().filter(|(_, card)| card.excluded.is_none());
    let assigned = present().flat_map(|(index, card)| {
        ledger.holders(card).map(move |(id, _)| json!({"index": index, "minorNumber": minor(card), "containerId": id}))
    });
    Json(json!({
        "gpuDeviceInformation": {"driverVersion": snapshot.node.discovery().driver_version, "gpus": Value::from_iter(gpus)},
        "totalGpuDevices": Value::from_iter(offered.map(|(index, card)| json!({"index": index, "minorNumber": minor(card)}))),
        "assignedGpuDevices": Value::from_iter(assigned),
    }))
}

fn information(card: &KnownGpu, reading: &Reading) -> Value {
    let (total, used) = (card.gpu.memory_mib, reading.memory_used_mib);
    json!({
        "productName": card.gpu.model,
        "uuid": card.gpu.id,
        "minorNumber": minor(card),
        "gpuUtilizations": {"overallGpuUtilization": reading.utilization_percent},
        "gpuMemoryUsage": {
            "usedMemoryMiB": used,
            "availMemoryMiB": total.zip(used).map(|(total, used)| total.saturating_sub(used)),
            "totalMemoryMiB": total,
        },
        "temperature": {
            "currentGpuTemp": reading.temperature_celsius,
            "maxGpuTemp": reading.shutdown_celsius,
            "slowThresholdGpuTemp": reading.slowdown_celsius,
        },
    })
}

fn minor(card: &KnownGpu) -> Option<u32> {
    card.gpu.devices.first().map(|device| device.minor)
}
