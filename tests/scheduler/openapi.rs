//! The OpenAPI document: committed, printed and served.

use crate::support::*;

fn printed(host: &Host) -> Value {
    serde_json::from_str(&host.cli(&["openapi"]).1).unwrap()
}

#[test]
fn the_committed_document_is_the_one_that_the_code_gives() {
    let committed = std::fs::read(crate::in_repository("docs/openapi.json")).unwrap();
    assert!(
        serde_json::from_slice::<Value>(&committed).unwrap() == printed(&Host::mock()),
        "it has drifted: cargo run -- openapi > docs/openapi.json"
    );
}

#[test]
fn the_agent_serves_it_and_every_reference_leads_somewhere() {
    let mut host = Host::mock();
    host.start();
    let document = host.get("/openapi.json");
    assert!(document == printed(&host) && document["openapi"] == "3.1.0");
    for rest in document.to_string().split(r##""$ref":"#"##).skip(1) {
        let pointer = rest.split('"').next().unwrap();
        assert!(document.pointer(pointer).is_some(), "{pointer} is not defined");
    }
}
