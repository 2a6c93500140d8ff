//! The fields of `sacct`: all that Slurm has.

use super::row::Row;
use super::state::JobState;
use crate::slurm_commands::CLUSTER;
use crate::slurm_commands::values::{self, long_duration};
use crate::wire::{Stats, Timestamp};

/// A job's line, or that of its batch script.
pub(super) struct Line<'a> {
    pub row: &'a Row,
    pub is_step: bool,
    /// What sizes are written in, if not each in its own.
    pub unit: Option<char>,
}

/// Its name, its width, which is negative if it is left-aligned, and its value.
pub(super) type Field = (&'static str, isize, fn(&Line<'_>) -> String);

/// The fields that are read from a job's command.
pub(super) const FROM_COMMAND: [&str; 4] = ["StdErr", "StdIn", "StdOut", "WorkDir"];

/// The start of a name means the first that has it.
pub(super) static FIELDS: &[Field] = &[
    ("Account", 10, |line| line.row.option_or("account", "")),
    ("AllocCPUS", 10, |line| line.row.cpus().to_string()),
    ("AllocNodes", 10, |_| "1".into()),
    ("AllocTRES", 10, |line| line.row.start().map(|_| line.resources()).unwrap_or_default()),
    ("Cluster", 10, |_| CLUSTER.into()),
    ("Comment", 14, |line| line.of_job(line.row.option_or("comment", ""))),
    ("Constraints", 19, |line| line.of_job(line.row.option_or("constraint", ""))),
    ("ConsumedEnergy", 14, |line| line.energy()),
    ("ConsumedEnergyRaw", 17, |line| line.energy()),
    ("CPUTime", 10, |line| long_duration(line.row.cpus() * line.row.elapsed())),
    ("CPUTimeRAW", 10, |line| (line.row.cpus() * line.row.elapsed()).to_string()),
    ("DerivedExitCode", 15, |line| line.of_job("0:0".into())),
    ("Elapsed", 10, |line| long_duration(line.row.elapsed())),
    ("ElapsedRaw", 10, |line| line.row.elapsed().to_string()),
    ("Eligible", 19, |line| time(line.row.eligible())),
    ("End", 19, |line| time(line.row.job.ended_at)),
    ("ExitCode", 8, |line| line.exit_code()),
    ("GID", 6, |line| line.of_job(line.row.identity()[1].clone())),
    ("Group", 9, |line| line.of_job(line.row.identity()[2].clone())),
    ("JobID", -12, |line| line.with_step(line.row.id())),
    ("JobIDRaw", -12, |line| line.with_step(line.row.job.number.to_string())),
    ("JobName", 10, |line| if line.is_step { "batch".into() } else { line.row.name() }),
    ("MaxRSS", 10, |line| line.peak_memory()),
    ("McsLabel", 12, |line| line.of_job(line.row.option_or("mcs-label", ""))),
    ("NCPUS", 10, |line| line.row.cpus().to_string()),
    ("NNodes", 8, |_| "1".into()),
    ("NodeList", 15, |line| line.row.start().map_or("None assigned".into(), |_| line.row.node())),
    ("NTasks", 8, |line| if line.is_step { "1".into() } else { String::new() }),
    ("Partition", 10, |line| line.of_job(line.row.partition())),
    ("Priority", 10, |line| line.of_job(line.row.priority().to_string())),
    ("QOS", 10, |line| line.of_job(line.row.option_or("qos", "normal"))),
    ("Reason", 22, |line| line.of_job(line.row.reason().into())),
    ("ReqCPUS", 8, |line| line.row.cpus().to_string()),
    ("ReqMem", 10, |line| line.of_job(line.row.memory_mib().map(|mib| line.size(mib)).unwrap_or_default())),
    ("ReqNodes", 8, |_| "1".into()),
    ("ReqTRES", 10, |line| line.of_job(line.resources())),
    ("Reservation", 20, |line| line.of_job(line.row.option_or("reservation", ""))),
    ("Reserved", 10, |line| line.time_waited()),
    ("ResvCPU", 10, |line| line.of_job(long_duration(line.row.cpus() * line.row.time_waited()))),
    ("ResvCPURAW", 10, |line| line.of_job((line.row.cpus() * line.row.time_waited()).to_string())),
    ("Planned", 10, |line| line.time_waited()),
    ("Restarts", 8, |line| line.of_job(line.row.restarts().to_string())),
    ("Start", 19, |line| time(line.row.start())),
    ("State", 10, |line| line.state().0.into()),
    ("StdErr", 20, |line| line.of_job(line.row.files()[2].clone())),
    ("StdIn", 20, |line| line.of_job(line.row.files()[0].clone())),
    ("StdOut", 20, |line| line.of_job(line.row.files()[1].clone())),
    ("Submit", 19, |line| values::time(line.row.job.created_at)),
    ("Suspended", 10, |_| long_duration(0)),
    ("SystemCPU", 10, |line| line.cpu_time(|stats| stats.system_cpu_seconds)),
    ("Timelimit", 10, |line| line.of_job(line.row.time_limit(long_duration))),
    ("TimelimitRaw", 10, |line| line.of_job(line.row.time_limit(|seconds| seconds.div_ceil(60).to_string()))),
    ("TotalCPU", 10, |line| line.cpu_time(Stats::cpu_seconds)),
    ("UID", 6, |line| line.of_job(line.row.identity()[0].clone())),
    ("User", 9, |line| line.of_job(line.row.user().into())),
    ("UserCPU", 10, |line| line.cpu_time(|stats| stats.user_cpu_seconds)),
    ("WCKey", 10, |line| line.of_job(line.row.option_or("wckey", ""))),
    ("WorkDir", 20, |line| line.of_job(line.row.folder())),
    // These are not measured, or there is no such thing here.
    ("AdminComment", 15, |_| String::new()),
    ("AssocID", 7, |_| String::new()),
    ("AveCPU", 10, |_| String::new()),
    ("AveCPUFreq", 10, |_| String::new()),
    ("AveDiskRead", 14, |_| String::new()),
    ("AveDiskWrite", 14, |_| String::new()),
    ("AvePages", 10, |_| String::new()),
    ("AveRSS", 10, |_| String::new()),
    ("AveVMSize", 10, |_| String::new()),
    ("BlockID", 16, |_| String::new()),
    ("Container", 19, |_| String::new()),
    ("DBIndex", 10, |_| String::new()),
    ("Flags", 19, |_| String::new()),
    ("Layout", 9, |_| String::new()),
    ("MaxDiskRead", 12, |_| String::new()),
    ("MaxDiskReadNode", 15, |_| String::new()),
    ("MaxDiskReadTask", 15, |_| String::new()),
    ("MaxDiskWrite", 12, |_| String::new()),
    ("MaxDiskWriteNode", 16, |_| String::new()),
    ("MaxDiskWriteTask", 16, |_| String::new()),
    ("MaxPages", 8, |_| String::new()),
    ("MaxPagesNode", 12, |_| String::new()),
    ("MaxPagesTask", 14, |_| String::new()),
    ("MaxRSSNode", 10, |_| String::new()),
    ("MaxRSSTask", 10, |_| String::new()),
    ("MaxVMSize", 10, |_| String::new()),
    ("MaxVMSizeNode", 14, |_| String::new()),
    ("MaxVMSizeTask", 14, |_| String::new()),
    ("MinCPU", 10, |_| String::new()),
    ("MinCPUNode", 10, |_| String::new()),
    ("MinCPUTask", 10, |_| String::new()),
    ("QOSRAW", 6, |_| String::new()),
    ("ReqCPUFreq", 10, |_| String::new()),
    ("ReqCPUFreqGov", 13, |_| String::new()),
    ("ReqCPUFreqMax", 13, |_| String::new()),
    ("ReqCPUFreqMin", 13, |_| String::new()),
    ("ReservationId", 8, |_| String::new()),
    ("SubmitLine", 20, |_| String::new()),
    ("SystemComment", 15, |_| String::new()),
    ("TRESUsageInAve", 14, |_| String::new()),
    ("TRESUsageInMax", 14, |_| String::new()),
    ("TRESUsageInMaxNode", 18, |_| String::new()),
    ("TRESUsageInMaxTask", 18, |_| String::new()),
    ("TRESUsageInMin", 14, |_| String::new()),
    ("TRESUsageInMinNode", 18, |_| String::new()),
    ("TRESUsageInMinTask", 18, |_| String::new()),
    ("TRESUsageInTot", 14, |_| String::new()),
    ("TRESUsageOutAve", 15, |_| String::new()),
    ("TRESUsageOutMax", 15, |_| String::new()),
    ("TRESUsageOutMaxNode", 19, |_| String::new()),
    ("TRESUsageOutMaxTask", 19, |_| String::new()),
    ("TRESUsageOutMin", 15, |_| String::new()),
    ("TRESUsageOutMinNode", 19, |_| String::new()),
    ("TRESUsageOutMinTask", 19, |_| String::new()),
    ("TRESUsageOutTot", 15, |_| String::new()),
    ("WCKeyID", 10, |_| String::new()),
];

fn time(moment: Option<Timestamp>) -> String {
    moment.map_or("Unknown".into(), values::time)
}

impl Line<'_> {
    fn of_job(&self, value: String) -> String {
        if self.is_step { String::new() } else { value }
    }

    fn with_step(&self, id: String) -> String {
        if self.is_step { id + ".batch" } else { id }
    }

    fn state(&self) -> JobState {
        match self.row.state() {
            JobState::COMPLETING => JobState::RUNNING,
            JobState::TIMEOUT if self.is_step => JobState::CANCELLED,
            JobState::FAILED if self.is_step && self.row.attempt().is_some_and(|it| it.signal.is_some()) => {
                JobState::CANCELLED
            }
            other => other,
        }
    }

    fn exit_code(&self) -> String {
        let was_ended = [JobState::CANCELLED, JobState::TIMEOUT].contains(&self.state());
        if was_ended && !self.is_step { "0:0".into() } else { self.row.exit_code() }
    }

    fn size(&self, mib: u64) -> String {
        let Some(unit) = self.unit else { return values::size(mib) };
        let amount = mib as f64 * 1024.0 / 1024f64.powi("KMGTP".find(unit).unwrap_or(0) as i32);
        if amount.fract() == 0.0 { format!("{amount}{unit}") } else { format!("{amount:.2}{unit}") }
    }

    fn peak_memory(&self) -> String {
        let is_shown = self.is_step || !self.row.is_batch();
        let peak = self.row.attempt().and_then(|attempt| attempt.stats.peak_memory_mib).filter(|_| is_shown);
        peak.map(|mib| if self.unit.is_some() { self.size(mib) } else { format!("{}K", mib * 1024) })
            .unwrap_or_default()
    }

    /// Until it is known, clients need the zero that Slurm has then.
    fn cpu_time(&self, seconds: fn(&Stats) -> Option<f64>) -> String {
        values::cpu_time(self.row.attempt().and_then(|attempt| seconds(&attempt.stats)).unwrap_or(0.0))
    }

    fn energy(&self) -> String {
        self.row
            .attempt()
            .and_then(|it| it.stats.energy_joules)
            .map(|joules| format!("{joules:.0}"))
            .unwrap_or_default()
    }

    fn time_waited(&self) -> String {
        self.of_job(long_duration(self.row.time_waited()))
    }

    fn resources(&self) -> String {
        let mut all = self.row.resources();
        all.retain(|item| !(item.starts_with("mem=") || self.is_step && item.starts_with("billing=")));
        all.extend(self.row.memory_mib().map(|mib| format!("mem={}", self.size(mib))));
        all.sort();
        all.join(",")
    }
}
