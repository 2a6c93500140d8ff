//! The two services that the kubelet calls.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};

use tonic::{Request, Response};

use super::DRIVER;
use super::preparer::Preparer;
use super::protocol::dra_plugin_server::DraPlugin;
use super::protocol::registration_server::Registration;
use super::protocol::{Claims, Introduction, PreparedClaims, Unprepared, UnpreparedClaims, Verdict};
use crate::client;
use crate::integrations::kubernetes::{Answer, blocking, is_restart, with_retries};
use crate::wire::Code;

pub(super) struct Service {
    pub preparer: Mutex<Preparer>,
    /// Where it serves `DraPlugin`.
    pub socket: String,
    /// Set at each registration. A kubelet that starts has removed the node's slices by then.
    pub has_registered: AtomicBool,
}

impl Service {
    pub(super) fn preparer(&self) -> MutexGuard<'_, Preparer> {
        self.preparer.lock().expect("no panic is survived")
    }
}

#[tonic::async_trait]
impl Registration for Service {
    async fn get_info(self: Arc<Self>, _: Request<()>) -> Answer<Introduction> {
        let (socket, services) = (self.socket.clone(), vec!["v1.DRAPlugin".into()]);
        Ok(Response::new(Introduction { kind: "DRAPlugin".into(), driver: DRIVER.into(), socket, services }))
    }

    async fn notify_registration_status(self: Arc<Self>, verdict: Request<Verdict>) -> Answer<()> {
        match verdict.into_inner() {
            Verdict { is_registered: true, .. } => tracing::info!("registered with the kubelet"),
            Verdict { refusal, .. } => tracing::error!(refusal, "the kubelet has refused the driver"),
        }
        self.has_registered.store(true, Ordering::Relaxed);
        Ok(Response::new(()))
    }
}

#[tonic::async_trait]
impl DraPlugin for Service {
    /// After a refusal, the kubelet may take over a minute to try again.
    async fn node_prepare_resources(self: Arc<Self>, request: Request<Claims>) -> Answer<PreparedClaims> {
        let prepare = move || with_retries(may_pass, || self.preparer().prepare(&request.get_ref().claims));
        blocking(move || Ok(PreparedClaims { by_uid: prepare()? })).await
    }

    async fn node_unprepare_resources(self: Arc<Self>, request: Request<Claims>) -> Answer<UnpreparedClaims> {
        let claims = request.into_inner().claims;
        blocking(move || {
            with_retries(is_restart, || self.preparer().unprepare(&claims))?;
            Ok(UnpreparedClaims { by_uid: claims.into_iter().map(|claim| (claim.uid, Unprepared {})).collect() })
        })
        .await
    }
}

/// The GPUs' last pod may be about to end.
fn may_pass(error: &anyhow::Error) -> bool {
    is_restart(error) || error.downcast_ref().and_then(client::Error::code) == Some(Code::InsufficientGpus)
}
