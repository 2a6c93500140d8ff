//! What each effect does to the model, as the executor and the persister do it to a real host.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use super::commands::{SIGKILL, SIGTERM};
use super::kernel::{HIERARCHY, LOGINS};
use super::store::RETENTION;
use super::world::{Bug, World};
use crate::ledger::*;
use crate::model::*;

const BROKEN: &str = "it has failed";

impl World {
    /// Whether the effect in hand is to fail.
    pub(super) fn fails(&mut self, name: &str) -> Result<(), Failure> {
        let is_due = self.failing.take_if(|failing| failing.is_empty() || *failing == name).is_some();
        if is_due { Err(BROKEN.into()) } else { Ok(()) }
    }

    pub(super) fn check_room(&self) -> Result<(), Failure> {
        if self.store.is_full { Err("the disk is full".into()) } else { Ok(()) }
    }

    fn refuses(&mut self, name: &str) -> Result<(), Refusal> {
        self.fails(name).map_err(|cause| Code::EnforcementFailed.because(cause))
    }

    pub(super) fn run_task(&mut self, record: &Record, task: Task) -> TaskResult {
        let alive = |process: &ProcessId| self.kernel.processes.contains_key(&process.pid);
        let Some(cgroup) = record.cgroup() else {
            let waiter = record.waiters().find(alive).map(|process| process.pid);
            return TaskResult::Observed(Ok(Observation { waiter, ..Observation::default() }));
        };
        let tie = record.tie.filter(alive).map(|tie| tie.pid);
        match task {
            Task::Check => TaskResult::Checked(self.check(record, cgroup)),
            Task::Make => TaskResult::Made(self.make(record, cgroup)),
            Task::LimitGpuMemory => {
                TaskResult::GpuMemoryLimited(self.refuses("limit").map(|()| _ = self.limit_gpu_memory(record)))
            }
            Task::JoinMembers => {
                TaskResult::MembersJoined(record.members.iter().try_for_each(|it| self.join(cgroup, it.process)))
            }
            Task::Undo => TaskResult::Undone(self.fails("undo").map(|()| self.undo(record, cgroup))),
            Task::Join(process) => TaskResult::Joined(process, self.join(cgroup, process)),
            Task::ExamineCgroup { name, path } => TaskResult::CgroupExamined(self.examine(cgroup, name, path)),
            Task::Attach { cgroup, .. } => {
                TaskResult::Attached(self.refuses("attach").map(|()| _ = self.fence_attached(record, &cgroup)))
            }
            Task::MakeLaunchFolder => TaskResult::LaunchFolderMade(self.make_launch_folder(record)),
            Task::Launch { launch, may_start } => TaskResult::Launched(self.launch(record, launch, may_start)),
            Task::Signal(..) => TaskResult::SignalSent(self.fails("signal")),
            Task::Tell(text) => {
                self.told.push(text);
                TaskResult::Told
            }
            Task::ListUids => TaskResult::UidsListed(Ok(self
                .kernel
                .occupants(cgroup)
                .iter()
                .map(|pid| self.kernel.processes[pid].uid)
                .collect())),
            Task::Observe => TaskResult::Observed(self.fails("observe").map(|()| self.observe(record, cgroup, tie))),
            Task::FindEscaped => {
                let escaped = self.kernel.escaped(record).into_iter();
                let escaped =
                    escaped.map(|pid| EscapedProcess { pid, file: "/dev/gpu".into(), may_end: true }).collect();
                TaskResult::EscapedFound(self.fails("find escaped").map(|()| escaped))
            }
            Task::Terminate => TaskResult::Signalled(self.signal(record, cgroup, false)),
            Task::Kill => TaskResult::Signalled(self.signal(record, cgroup, true)),
            Task::Remove => {
                if !self.is_shutting_down {
                    self.removals.push((record.clone(), self.store.saved.records.get(&record.id).cloned()));
                }
                TaskResult::Removed(self.fails("remove").map(|()| self.remove(cgroup)))
            }
            Task::AskDriver(gpus) => {
                TaskResult::DriverAsked { command: self.command_report(record), report: self.kernel.report(&gpus) }
            }
        }
    }

    fn check(&mut self, record: &Record, cgroup: &Cgroup) -> Result<Vec<Member>, Refusal> {
        if self.kernel.folders.contains_key(&cgroup.path) {
            return Err(Code::IdInUse.because("the cgroup exists already"));
        }
        let locate = |member: &Member| {
            Some(Member {
                homes: vec![self.kernel.processes.get(&member.process.pid)?.cgroup.clone()],
                ..member.clone()
            })
        };
        Ok(record.members.iter().filter_map(locate).collect())
    }

    /// Each step can be the last.
    fn make(&mut self, record: &Record, cgroup: &Cgroup) -> Result<(), Refusal> {
        self.kernel.make(&cgroup.path);
        self.refuses("make")?;
        self.kernel.make(&cgroup.path).fence = Some(record.devices().collect());
        if !record.members.is_empty() {
            self.label(record);
        }
        Ok(())
    }

    fn join(&mut self, cgroup: &Cgroup, ProcessId { pid, .. }: ProcessId) -> Result<(), Refusal> {
        let now_in = self.kernel.candidate(pid)?.cgroups;
        if self.ledger.node().allocation_at(&now_in)
            == self.ledger.node().allocation_at(std::slice::from_ref(&cgroup.path))
        {
            return Ok(());
        }
        if self.ledger.node().allocation_at(&now_in).is_some() || !self.kernel.folders.contains_key(&cgroup.path) {
            return Err(Code::WrongState.because("it is in another allocation, or this one has no cgroup"));
        }
        self.refuses("join")?;
        self.kernel.processes.entry(pid).and_modify(|process| process.cgroup = cgroup.path.clone());
        Ok(())
    }

    fn undo(&mut self, record: &Record, cgroup: &Cgroup) -> bool {
        for member in &record.members {
            let moved = self.kernel.processes.get_mut(&member.process.pid).filter(|it| it.cgroup == cgroup.path);
            moved.into_iter().zip(&member.homes).for_each(|(process, home)| process.cgroup = home.clone());
        }
        self.kernel.remove(&cgroup.path)
    }

    fn examine(&self, cgroup: &Cgroup, name: String, path: PathBuf) -> Result<ExaminedCgroup, Refusal> {
        let inode = self
            .kernel
            .folders
            .get(&path)
            .ok_or_else(|| Code::InvalidRequest.because("there is no such cgroup"))?
            .inode;
        let remaining =
            cgroup.attached.iter().filter(|old| self.kernel.folders.contains_key(&old.path)).cloned().collect();
        Ok(ExaminedCgroup { cgroup: Attached { name, path, inode }, remaining })
    }

    /// True if it differed.
    fn set_fence(&mut self, path: &Path, wanted: Option<BTreeSet<DeviceNumber>>) -> bool {
        self.kernel
            .folders
            .get_mut(path)
            .is_some_and(|folder| std::mem::replace(&mut folder.fence, wanted.clone()) != wanted)
    }

    /// True if it differed.
    fn limit_gpu_memory(&mut self, record: &Record) -> bool {
        let (folder, share) =
            (record.cgroup().and_then(|it| self.kernel.folders.get_mut(&it.path)), record.request.share_mib);
        folder.is_some_and(|folder| std::mem::replace(&mut folder.gpu_memory, share) != share)
    }

    fn fence_attached(&mut self, record: &Record, attached: &Attached) -> bool {
        self.kernel.is_same(attached) && self.set_fence(&attached.path, Some(record.devices().collect()))
    }

    fn observe(&self, record: &Record, cgroup: &Cgroup, waiter: Option<u32>) -> Observation {
        let first = self.kernel.occupants(cgroup).first().copied().filter(|_| self.bug != Some(Bug::FreesBeforeEmpty));
        let folder = self.kernel.folders.get(&cgroup.path).filter(|_| first.is_none());
        Observation {
            memory: MemoryReport { oom_kills: folder.map_or(0, |folder| folder.oom_kills), ..Default::default() },
            cpu_time: None,
            occupancy: first.map_or(Occupancy::Empty, |pid| Occupancy::Occupied(Some(pid))),
            waiter,
            is_gone: !self.kernel.folders.contains_key(&cgroup.path),
            has_launched: self.has_started(record),
            is_command_over: self.command_report(record).emptied_at.is_some(),
            may_have_escapes: !record.gpus().is_empty() && self.bug != Some(Bug::OverlooksEscapes),
        }
    }

    fn signal(&mut self, record: &Record, cgroup: &Cgroup, is_kill: bool) -> Result<(), Failure> {
        self.fails("signal")?;
        self.signalled.push((record.clone(), is_kill, self.now));
        let pids = [self.kernel.occupants(cgroup), self.kernel.escaped(record)].concat();
        self.send_to_all(&pids, if is_kill { SIGKILL } else { SIGTERM });
        Ok(())
    }

    fn remove(&mut self, cgroup: &Cgroup) -> bool {
        if !self.kernel.occupants(cgroup).is_empty() {
            return self.bug == Some(Bug::FreesBeforeEmpty);
        }
        for attached in cgroup.attached.iter().filter(|attached| self.kernel.is_same(attached)).collect::<Vec<_>>() {
            self.set_fence(&attached.path, None);
        }
        self.kernel.remove(&cgroup.path)
    }

    fn label(&mut self, record: &Record) {
        if let Some(folder) = record.cgroup().and_then(|cgroup| self.kernel.folders.get_mut(&cgroup.path)) {
            let measured = Measured { idle_for: None, idle_gpus: Default::default(), ..record.measured.clone() };
            folder.label = Some(Record { members: Vec::new(), measured, ..record.clone() })
                .filter(|_| self.bug != Some(Bug::WritesNoLabels));
        }
    }

    pub(super) fn run_on_host(&mut self, effect: HostEffect) -> Option<Event> {
        match effect {
            HostEffect::ListCgroups(purpose) => {
                let listed = if purpose == Listing::AtStart { Ok(()) } else { self.fails("list") };
                return Some(Event::CgroupsListed(purpose, listed.map(|()| self.unknown_cgroups())));
            }
            HostEffect::RemoveCgroup(cgroup) => drop(self.kernel.remove(&cgroup.path)),
            HostEffect::Repair(record) => return Some(Event::Repaired(record.id.clone(), self.repair(&record)?)),
            HostEffect::RepairGpuMemory(record) => {
                let outcome = self.fails("limit").map(|()| self.limit_gpu_memory(&record));
                return Some(Event::GpuMemoryChecked(record.id.clone(), outcome));
            }
            HostEffect::RepairGuard(guard) => {
                let state =
                    if self.kernel.folders.contains_key(&guard) { GuardState::Intact } else { GuardState::Missing };
                return Some(Event::GuardChecked(guard, Ok(state)));
            }
            HostEffect::WatchProcess(id, pid) => {
                self.watched.remove(&id);
                self.watched.extend(pid.map(|pid| (id, pid)));
            }
            HostEffect::SignalEarly(record) => self.early_signals.push((record.id.clone(), self.now)),
            HostEffect::Tell(_, text) => self.told.push(text),
            HostEffect::PollGpus { uncordon, .. } => return Some(Event::GpusPolled(self.round(Some(uncordon)))),
            HostEffect::CheckLaunch(record, fault) => {
                return Some(Event::LaunchChecked(record.id.clone(), fault, self.check_host(&record).err()));
            }
            HostEffect::PrepareHierarchy | HostEffect::LimitCpus | HostEffect::RemoveLaunchFolders(_) => {}
        }
        None
    }

    fn opens(&self, path: &Path) -> BTreeSet<DeviceNumber> {
        let nodes = &self.ledger.node().discovery().classes.gpu_nodes;
        self.kernel.folders[path].fence.as_ref().map_or(nodes.clone(), |fence| fence & nodes)
    }

    fn unknown_cgroups(&self) -> Vec<UnknownCgroup> {
        let node = self.ledger.node();
        let read = |path: &PathBuf| {
            let name: AllocationId = path.file_name().unwrap().to_str().unwrap().parse().unwrap();
            UnknownCgroup {
                cgroup: node.settings().cgroups.plan(&name, &Request::default()),
                label: Ok(self.kernel.folders[path]
                    .label
                    .clone()
                    .filter(|label| label.cgroup().unwrap().path == *path)),
                is_occupied: !self.kernel.inside(path).is_empty(),
                opens: self.opens(path),
                is_name_used: !self.store.saved.archived(&name).is_empty(),
            }
        };
        let in_hierarchy = self.kernel.folders.keys().filter(|path| path.parent() == Some(Path::new(HIERARCHY)));
        in_hierarchy.filter(|path| node.allocation_overlapping(path).is_none()).map(read).collect()
    }

    fn repair(&mut self, record: &Record) -> Option<Findings> {
        let cgroup = record.cgroup()?;
        let own = self.kernel.folders.get(&cgroup.path).cloned().map(|folder| OwnFindings {
            fence: Ok(
                record.origin == Origin::Request && self.set_fence(&cgroup.path, Some(record.devices().collect()))
            ),
            opens: self.opens(&cgroup.path),
            lacks_label: folder.label.is_none(),
        });
        let attached = |attached: &Attached| AttachedFindings {
            cgroup: attached.clone(),
            fence: Ok(self.fence_attached(record, attached)),
            replaced_by: self
                .kernel
                .folders
                .get(&attached.path)
                .map(|it| it.inode)
                .filter(|inode| *inode != attached.inode),
        };
        Some(Findings { own, attached: cgroup.attached.iter().map(attached).collect() })
    }

    pub(super) fn run_on_store(&mut self, effect: StoreEffect) -> Option<Event> {
        Some(match effect {
            StoreEffect::Open => {
                let is_new = !std::mem::replace(&mut self.store.is_open, true);
                Event::StoreOpened(Ok(is_new.then(|| Box::new(self.contents()))))
            }
            StoreEffect::LookUp(lookup) => {
                Event::LookedUp(lookup.id.clone(), self.fails("look up").map(|()| self.store.saved.look_up(&lookup)))
            }
            StoreEffect::Label(record) => {
                let labelled = self.fails("label").map(|()| self.label(&record));
                self.stale_labels.remove(&record.id);
                self.stale_labels.extend(labelled.is_err().then(|| record.id.clone()));
                Event::Labelled(record.id.clone(), labelled)
            }
            StoreEffect::Save(batch) => {
                let saved = self.check_room().and_then(|()| self.fails("save")).map(|()| self.save(&batch));
                self.is_store_behind = saved.is_err();
                Event::Saved(batch, saved)
            }
            StoreEffect::Sync(waiters) => {
                let synced = if self.store.cannot_sync { Err("the disk hangs".into()) } else { self.fails("sync") };
                let is_skipped_for = |waiter: &Waiter| match waiter {
                    Waiter::Work(id) => {
                        self.bug == Some(Bug::StartsBeforeSync) && self.store.synced().jobs.contains_key(id)
                    }
                    Waiter::Reply(_) => self.bug == Some(Bug::AnswersBeforeSync),
                };
                let is_skipped = self.bug == Some(Bug::NeverSyncs) || waiters.iter().any(is_skipped_for);
                self.store.end_sync(synced.is_ok() && !is_skipped);
                Event::Synced(waiters, synced)
            }
            StoreEffect::Prune(now) => Event::Pruned(Ok(self.store.prune(now - RETENTION))),
        })
    }

    fn save(&mut self, batch: &Batch) {
        self.store.save(batch);
        for (id, record) in batch.records.iter().filter(|_| self.bug == Some(Bug::StoresNoQueue)) {
            if record.as_ref().is_some_and(|record| record.phase() == Phase::Queued) {
                self.store.saved.records.remove(id);
            }
        }
    }

    fn contents(&self) -> EarlierRun {
        let saved = &self.store.saved;
        let (jobs, live) = (saved.unfinished_jobs(), saved.records.values().filter(|it| it.phase() != Phase::Released));
        let records = Vec::from_iter(live.map(|record| Record::clone(record)));
        let traces_of =
            |it: &Record| Traces { label: self.kernel.label_of(it).cloned(), command: self.command_report(it) };
        let traces = records.iter().map(traces_of).collect();
        let store = StoreContents {
            records,
            dependencies: saved.dependencies_of(&jobs),
            jobs,
            checkpoint: saved.checkpoint.clone(),
            inventory: saved.inventory.as_deref().cloned(),
            past_use: saved.past_use.clone().into_iter().collect(),
            run_times: saved.run_times.clone().into_iter().collect(),
            ..StoreContents::default()
        };
        EarlierRun { store, traces }
    }

    /// Only a process in a job, or under no guard, can open a GPU.
    pub(super) fn open_gpus(&mut self, pid: u32, mib: Option<u64>) {
        let Some(cgroup) =
            self.kernel.processes.get(&pid).map(|it| it.cgroup.clone()).filter(|it| it != Path::new(LOGINS))
        else {
            return;
        };
        let job = self.ledger.node().allocation_at(std::slice::from_ref(&cgroup)).cloned();
        let nodes = self.kernel.folders.get(&cgroup).and_then(|folder| folder.fence.clone()).unwrap_or_default();
        let process = self.kernel.processes.get_mut(&pid).unwrap();
        process.open.extend(nodes.into_iter().map(|node| (node, mib)));
        process.job = process.job.take().or(job).filter(|_| !process.open.is_empty());
    }
}
