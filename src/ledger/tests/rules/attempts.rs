use std::sync::Arc;

use super::*;

fn on_terms(program: &'static str, terms: Terms) -> Ask {
    submission(program, Request { terms, time_limit_seconds: Some(5), ..Request::gpus(1) })
}

impl World {
    fn requeue(&mut self, name: &str, scope: RequeueScope) -> Result<bool, Code> {
        let call = RequeueCall { job: Arc::new(self.job(name)), index: None, scope, hold: false };
        self.call(user(1000), name, Command::Requeue(call))
    }
}

#[test]
fn a_job_is_continued_after_its_time_limit_only_as_often_as_it_has_asked() {
    let mut world = World::new();
    world.submit("job", on_terms("saves", Terms { continuations: 2, ..Terms::default() })).unwrap();
    world.pass(seconds(60));
    assert_eq!((world.runs.len(), world.outcome("job")), (3, Some(Outcome::TimedOut)));
}

#[test]
fn a_job_that_reaches_its_limit_while_the_store_fails_is_continued_even_after_a_crash() {
    for program in ["saves", "stubborn"] {
        let mut world = World::new();
        world.submit("job", on_terms(program, Terms { continuations: 1, ..Terms::default() })).unwrap();
        world.pass(MOMENT);
        world.store.is_full = true;
        world.pass(seconds(60));
        assert_eq!(world.phase("job"), Phase::Releasing, "{program}");
        world.crash();
        world.store.is_full = false;
        world.start();
        world.pass(seconds(60));
        assert_eq!((world.runs.len(), world.outcome("job")), (2, Some(Outcome::TimedOut)), "{program}");
    }
}

#[test]
fn a_job_that_waits_for_the_store_to_take_its_end_gives_way_to_a_cancel() {
    let mut world = World::new();
    world.submit("job", on_terms("saves", Terms { continuations: 1, ..Terms::default() })).unwrap();
    world.pass(MOMENT);
    world.store.is_full = true;
    world.pass(seconds(60));
    assert_eq!(world.call(root(), "job", Command::Cancel { grace: GRACE, reason: None }), Err(Code::StoreUnavailable));
    world.pass(MOMENT);
    assert_eq!((world.phase("job"), world.runs.len()), (Phase::Released, 1));
}

#[test]
fn a_job_that_was_cancelled_while_it_waited_or_ran_cannot_be_requeued() {
    for waits in [false, true] {
        let mut world = World::new();
        world.cordon(None, waits);
        world.submit("job", job("true")).unwrap();
        world.cancel("job");
        assert_eq!(world.requeue("job", RequeueScope::All), Err(Code::WrongState));
    }
}

#[test]
fn a_requeue_of_what_has_failed_leaves_a_running_job_alone() {
    let mut world = World::new();
    world.submit("job", job("true")).unwrap();
    let _ = world.requeue("job", RequeueScope::Failed);
    world.pass(MOMENT);
    assert_eq!((world.phase("job"), world.runs.len()), (Phase::Active, 1));
}

#[test]
fn a_job_of_an_earlier_boot_that_is_requeued_runs_in_this_one() {
    let mut world = World::new();
    world.submit("job", job("false")).unwrap();
    world.end_command_of("job");
    world.reboot();
    world.restart();
    world.requeue("job", RequeueScope::Failed).unwrap();
    assert_eq!(world.runs[1].record.boot_id, world.settings.boot_id);
}

#[test]
fn the_notice_of_a_jobs_end_runs_once() {
    let mut world = World::new();
    world.submit("job", on_terms("true", Terms { notice: Some(NoticeWhen::Always), ..Terms::default() })).unwrap();
    assert_eq!(world.runs.len(), 1);
    world.end_command_of("job");
    world.exit(world.runs[1].pid);
    world.restart();
    assert_eq!(world.runs.len(), 2);
}

#[test]
fn a_requeue_of_an_array_leaves_out_the_member_that_was_cancelled() {
    let mut world = World::new();
    world.submit("sweep", Ask { indexes: Some("0-1".parse().unwrap()), ..job("false") }).unwrap();
    world.cancel("sweep-0");
    world.end_command_of("sweep-1");
    world.requeue("sweep", RequeueScope::Failed).unwrap();
    assert_eq!((world.runs.len(), world.runs[2].record.first_id()), (3, id("sweep-1")));
}
