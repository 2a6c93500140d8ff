//! From a request about a reservation to an event, with its users and groups looked up.

use super::requests::wrong_answer;
use super::{Agent, Caller, blocking, gpu_name};
use crate::ledger::{Answer, Event, ReservationCall};
use crate::model::{AllocationId, Code, Refusal, Reservation, ReservationRequest};
use crate::process::users;

impl Agent {
    /// Makes one, or with `None` removes it. Also gives whether anything has changed.
    pub(crate) async fn reserve(
        &self,
        caller: Caller,
        id: AllocationId,
        request: Option<ReservationRequest>,
    ) -> Result<(Reservation, bool), Refusal> {
        caller.may_administer("change a reservation")?;
        let wanted = blocking(move || request.map(look_up).transpose()).await?;
        match self.ask(|ticket| Event::Reservation(Box::new(ReservationCall { ticket, caller, id, wanted }))).await? {
            Answer::Reservation { reservation, is_new } => Ok((*reservation, is_new)),
            _ => Err(wrong_answer()),
        }
    }
}

fn look_up(request: ReservationRequest) -> Result<(Reservation, Option<Vec<String>>), Refusal> {
    request.check()?;
    let users = request.users.iter().filter(|name| !name.starts_with("client:"));
    let uids = users.map(|name| Ok(users::find_user(name)?.uid.as_raw())).collect::<Result<_, Refusal>>()?;
    let gid = |name: &String| {
        users::gid_of(name).ok_or_else(|| Code::InvalidRequest.because(format!("this host has no group {name:?}")))
    };
    let gids = request.groups.iter().map(gid).collect::<Result<_, _>>()?;
    let gpu_names = request.gpu_ids.as_ref().map(|names| names.iter().map(|name| gpu_name(name)).collect());
    Ok((Reservation { request, gpus: Vec::new(), from: Default::default(), uids, gids }, gpu_names))
}
