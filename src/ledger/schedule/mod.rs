//! The queue. It keeps the records in the terms of [the plan](crate::schedule), asks that, and says what its answers
//! mean for the records. It has no rules of its own about who goes next.
//!
//! | File | Has |
//! |---|---|
//! | `entries` | What the plan knows of each record, kept up with every change |
//! | `inputs` | The rest of what the plan depends on, gathered for one question |
//! | `limits` | Which requests and changes are refused outright |
//! | `forecast` | Positions, reasons and estimated starts, for readers |
//! | `standing` | One owner's limits and recent use, for readers |

mod entries;
mod forecast;
mod inputs;
mod limits;
mod standing;

pub(super) use entries::Schedule;
pub(crate) use forecast::Forecast;
use inputs::Inputs;

use super::NodeState;
use super::allocation::WorkList;
use crate::model::{AllocationId, Cause, Ending, GpuId, Grant, Now, Record, Waiting, words};
use crate::schedule::Step;

pub(super) enum Decision {
    Start(Box<Record>, Vec<Grant>),
    /// Keep these GPUs for the waiter, in place of any others, and end the jobs that are in its way.
    Earmark {
        waiter: AllocationId,
        gpus: Vec<GpuId>,
        to_end: Vec<(AllocationId, Ending)>,
    },
    /// It keeps its start, whoever else comes.
    Pin(AllocationId),
    /// The one whose turn it is has work under way, such as storing it, which ends in a moment.
    Later,
}

/// The next thing to do for those who wait, if there is any.
pub(super) fn decide(node: &NodeState, work: &WorkList, now: Now) -> Option<Decision> {
    let step = Inputs::new(node, now).ask(node, None, |plan| plan.next_step())?;
    let record = node.planned(step.job())?;
    if work.is_busy(&record.id) {
        return Some(Decision::Later);
    }
    let waiter = record.id.clone();
    Some(match step {
        Step::Start { gpus, .. } => Decision::Start(Box::new(Record::clone(record)), node.place(record, &gpus)),
        Step::Preempt { gpus, to_end, .. } => {
            let to_end = to_end.into_iter().filter_map(|serial| node.planned(serial));
            Decision::Earmark {
                waiter,
                gpus: node.place(record, &gpus).into_iter().map(|grant| grant.id).collect(),
                to_end: to_end.map(|other| (other.id.clone(), ending_for(node, other, record, now))).collect(),
            }
        }
        Step::Withdraw { .. } => Decision::Earmark { waiter, gpus: Vec::new(), to_end: Vec::new() },
        Step::Pin { .. } => Decision::Pin(waiter),
    })
}

fn ending_for(node: &NodeState, ended: &Record, waiter: &Record, now: Now) -> Ending {
    let whose = waiter.owner.as_ref().map(|owner| format!(" of {}", owner.in_words())).unwrap_or_default();
    let what = if waiter.request.count() > 0 { "GPUs" } else { "CPUs or memory" };
    let needed = format!("{}{whose} needed its {what}", waiter.id);
    match node.accounts.idle_time_to_end(ended, &node.policy, &node.settings, now) {
        Some(time) => Ending::new(Cause::Idle, now)
            .with_detail(format!("It was idle for {}, and {needed}.", words::duration(time))),
        None => Ending::new(Cause::Preempted, now).with_detail(format!("It was preemptible, and {needed}.")),
    }
}

/// The GPUs that a new request gets now, or why it would have to wait.
pub(super) fn try_newcomer(node: &NodeState, newcomer: &Record, now: Now) -> Result<Vec<Grant>, Waiting> {
    let job = node.newcomer(newcomer, now);
    let inputs = Inputs::for_newcomer(node, &job, now);
    match inputs.ask(node, Some(newcomer), |plan| plan.try_newcomer(&job)) {
        Ok(gpus) => Ok(node.place(newcomer, &gpus)),
        Err(reason) => Err(node.explain(newcomer, &job, &reason, now.wall)),
    }
}
