//! Slurm's commands, as alice types them into a shell.

use std::process::{Command, Stdio};

use crate::commands::prints;
use crate::lab::*;
use crate::support::*;

/// `until_true COMMAND` waits for a condition. `opens` prints the numbers of the GPUs that really open.
const FUNCTIONS: &str = r#"
until_true() { for _ in $(seq 1200); do eval "$1" && return; sleep 0.05; done; echo "gave up on $1" >&2; exit 1; }
opens() {
    local gpu opened=
    for gpu in 0 1 2 3 4 5 6 7; do
        [[ $( (: <> "$NODES/node-195-$gpu") 2>&1) == *"not permitted"* ]] || opened+=$gpu
    done
    echo "opens=$opened"
}
export -f until_true opens
"#;

struct Cluster(Lab);

impl Cluster {
    fn open(mode: Mode) -> Option<Self> {
        let mut host = Host::real(mode)?;
        host.set(json!({"node": {"cpus": 8, "labels": {"network": "infiniband"}}}));
        let lab = Lab::on(host);
        lab.alice(&["slurm-commands", "bin"]);
        for gpu in EIGHT {
            lab.node(gpu);
        }
        Some(Self(lab))
    }

    fn command(&self, script: &str) -> Command {
        let lab = &self.0;
        let with_names = r#"mount --bind "$0/passwd" /etc/passwd && exec "$@""#;
        let mut command = Command::new("unshare");
        command.args(["--mount", "sh", "-c", with_names]).arg(&lab.dir).arg("setpriv");
        command.args([format!("--reuid={ALICE}"), format!("--regid={USERS_GROUP}"), "--clear-groups".into()]);
        command
            .args(["bash", "-ec", &format!("exec 2>&1\n{FUNCTIONS}{script}")])
            .current_dir(&lab.home)
            .stdin(Stdio::null());
        command.env_clear().env("PATH", format!("{}/bin:/usr/bin:/bin", lab.home.display()));
        command.env("GPUFENCE_AGENT", lab.dir.join("api.sock")).env("NODES", &lab.dir);
        command
    }

    /// What a script prints, with its errors. It must succeed.
    #[track_caller]
    fn shell(&self, script: &str) -> String {
        let done = self.command(script).output().unwrap();
        let printed = String::from_utf8(done.stdout).unwrap();
        assert!(done.status.success(), "{script}\n{printed}{}", String::from_utf8_lossy(&done.stderr));
        printed.trim_end().to_owned()
    }

    /// The digits of a job's GPUs, as the agent has them.
    fn gpus_of(&self, number: &str) -> String {
        let job = self.0.job(number);
        job["attempts"][0]["gpus"].as_array().unwrap().iter().map(|gpu| gpu["index"].to_string()).collect()
    }
}

#[test]
fn gpufences_own_commands_name_a_batch_script_and_lead_to_its_output() {
    let Some(cluster) = Cluster::open(Mode::V2) else { return };
    let job = cluster.shell("printf '#!/bin/sh\\necho hello\\n' > job.sh; sbatch --parsable --wait -o my.out job.sh a");
    let home = cluster.0.home.display();
    let shown = cluster.0.alice(&["show", &job]);
    assert!(shown.contains(&format!("Command     sbatch {home}/job.sh a\n")), "{shown}");
    let printed = cluster.shell(&format!("$(realpath bin/sbatch) logs {job}"));
    assert!(
        printed.ends_with(" goes to my.out") && shown.contains(&format!("Folder      {home}\n")),
        "{printed}{shown}"
    );
}

#[test]
fn what_a_batch_job_submits_does_not_take_itself_for_that_job() {
    let Some(cluster) = Cluster::open(Mode::V2) else { return };
    let printed = cluster.shell(
        r#"
        export SLURM_TIME_FORMAT=%H gpufence=$(realpath bin/sbatch)
        echo 'env | grep -o "^[A-Z_]*SLURM[A-Z_]*"; srun sh -c "echo \$SLURM_JOB_ID/\$SLURM_NTASKS"' > next.sh
        sbatch -Q -W -n2 -a 3 --wrap '$gpufence submit --id next --output out -- sh next.sh'
        $gpufence wait next; cat out"#,
    );
    assert_eq!(printed, format!("SLURM_TIME_FORMAT\n{}/1", cluster.0.job("next")["number"]));
}

#[test]
fn exec_has_a_batch_jobs_variables() {
    let Some(cluster) = Cluster::open(Mode::V2) else { return };
    let printed = cluster.shell(
        r#"
        export report='env | grep ^SLURM | grep -v ^SLURM_TASK_PID | sort'
        job=$(sbatch --parsable -G1 -n2 -a 3 -o out --wrap "$report; touch ready; sleep 600"); until_true 'test -e ready'
        $(realpath bin/sbatch) exec $job -- sh -c "$report" 2>/dev/null | diff - out
        grep ARRAY_TASK_ID out"#,
    );
    assert_eq!(printed, "SLURM_ARRAY_TASK_ID=3");
}

#[test]
fn sacct_and_show_have_the_cpu_time_of_all_of_a_jobs_processes_also_after_a_restart() {
    let Some(mut cluster) = Cluster::open(Mode::V2) else { return };
    // The kernel ends each rank once it has had a second.
    let job = cluster.shell("sbatch --parsable -W -n2 --wrap 'ulimit -t 1; srun sh -c \"while :; do :; done\"; true'");
    let ask = format!("sacct -nP -j {job} -o TotalCPU,UserCPU");
    let printed = cluster.shell(&ask);
    let seconds = printed.split(['|', '\n']).map(|time| time.rsplit(':').next().unwrap().parse::<f64>().unwrap());
    assert_eq!(seconds.filter(|seconds| (1.5..3.0).contains(seconds)).count(), 4, "{printed}");
    cluster.0.restart();
    assert_eq!(cluster.shell(&ask), printed);
    assert!(["2s", "3s"].contains(&row(&cluster.0.alice(&["show", &job]), "CPU time")));
}

#[test]
fn a_batch_job_waits_for_a_folder_that_has_gone_since_it_was_submitted() {
    let Some(cluster) = Cluster::open(Mode::V2) else { return };
    let printed = cluster.shell(
        r#"
        mkdir -p work mount/ada
        sbatch -Q -H -J folder -D work -o out --wrap 'echo in $(basename $PWD)'
        sbatch -Q -H -J output -o mount/ada/%x/out --wrap 'echo written'
        mv work work.away; mv mount mount.away; mkdir -m 555 mount
        scontrol release name=folder name=output
        until_true '[ $(squeue -h -o %r | grep -c ReqNodeNotAvail) = 2 ]'
        mv work.away work; rmdir mount; mv mount.away mount
        until_true '! squeue -h | grep -q .'
        cat work/out mount/ada/output/out; sacct -nXP -o State,Restarts"#,
    );
    assert_eq!(printed, "in work\nwritten\nCOMPLETED|0\nCOMPLETED|0");
}

#[test]
fn a_batch_job_waits_for_an_input_that_has_gone_and_fails_for_one_that_was_never_there() {
    let Some(cluster) = Cluster::open(Mode::V2) else { return };
    let printed = cluster.shell(
        r#"
        mkdir data; echo one > data/1; echo two > data/2
        sbatch -Q -H -J single -i data/1 -o out --wrap cat
        sbatch -Q -H -J array -a 1-2 -i data/%a -o out-%a --wrap cat
        sbatch -Q -H -J never -i data/3 -o out-never --wrap cat
        mv data data.away
        scontrol release name=single name=array name=never
        until_true '[ "$(squeue -hr -o %r | sort | uniq -c | xargs)" = "3 ReqNodeNotAvail" ]'
        mv data.away data
        until_true '! squeue -h | grep -q .'
        cat out out-1 out-2; grep -o 'cannot read data/3' out-never; sacct -nXP -o State | xargs"#,
    );
    assert_eq!(printed, "one\none\ntwo\ncannot read data/3\nCOMPLETED COMPLETED COMPLETED FAILED");
}

#[test]
fn members_wait_for_their_inputs_although_another_member_never_had_one() {
    let Some(cluster) = Cluster::open(Mode::V2) else { return };
    let printed = cluster.shell(
        r#"
        mkdir data; echo one > data/1; echo three > data/3
        array=$(sbatch --parsable -H -a 1-3 -i data/%a -o out-%a --wrap cat)
        mv data data.away
        scontrol release "$array"
        until_true '[ "$(squeue -hr -o "%K %r" | xargs)" = "1 ReqNodeNotAvail 3 ReqNodeNotAvail" ]'
        mv data.away data
        until_true '! squeue -h | grep -q .'
        cat out-1 out-3; grep -o 'cannot read data/2' out-2; sacct -nXP -o State | xargs"#,
    );
    assert_eq!(printed, "one\nthree\ncannot read data/2\nCOMPLETED FAILED COMPLETED");
}

#[test]
fn a_batch_job_whose_folder_was_never_there_fails_and_says_why() {
    let Some(cluster) = Cluster::open(Mode::V2) else { return };
    let job = cluster.shell("sbatch --parsable -H -D never --wrap true");
    let state =
        cluster.shell(&format!("scontrol release {job}; until_true '! squeue -h | grep -q .'; sacct -nXP -o State"));
    let shown = cluster.0.alice(&["show", &job]);
    assert!(state == "FAILED" && shown.contains("cannot enter") && shown.contains("/never"), "{state} {shown}");
}

#[test]
fn an_srun_that_is_interrupted_while_it_waits_is_listed_as_cancelled() {
    let Some(cluster) = Cluster::open(Mode::V2) else { return };
    cluster.0.grant_gpus("all", 8);
    let script = r#"
        srun -Q -G1 true & until_true 'squeue -h --me | grep -q .'
        kill $!; until_true '! squeue -h --me | grep -q .'; sacct -nXP -o State"#;
    assert!(cluster.shell(script).ends_with("CANCELLED"));
}

#[test]
fn each_job_and_its_ranks_can_open_only_the_jobs_gpus() {
    for mode in [Mode::V1, Mode::V2] {
        let Some(cluster) = Cluster::open(mode) else { continue };
        let printed = cluster.shell(
            r#"
            report='echo $SLURM_JOB_ID $(opens)'
            printf '#!/bin/bash\n%s\nsrun bash -c %q\n' "$report" "$report" > job.sh
            holder=$(sbatch --parsable --gres=gpu:3 --wrap 'touch ready; sleep 600')
            until_true 'test -e ready'
            sbatch -Q -W -o out --gres=gpu:2 -n2 job.sh; cat out
            sbatch -Q -W -o out job.sh; cat out
            srun -Q -G1 bash -c "$report"
            salloc -Q -G4 srun bash -c "$report"
            srun --jobid $holder bash -c "$report"
            scancel $holder"#,
        );
        let lines = Vec::from_iter(printed.lines().map(|line| line.split_once(" opens=").expect(&printed)));
        assert_eq!(Vec::from_iter(lines.iter().map(|line| line.1.len())), [2, 2, 2, 0, 0, 1, 4, 3], "{printed}");
        for (job, opened) in lines {
            assert_eq!(opened, cluster.gpus_of(job), "{printed}");
        }
    }
}

#[test]
fn an_array_runs_the_script_as_it_was_submitted_and_is_listed_as_slurm_lists_it() {
    let Some(cluster) = Cluster::open(Mode::V2) else { return };
    let printed = cluster.shell(
        r#"
        cat > job.sh <<'END'
#!/bin/bash
#SBATCH -J "my sweep" --array=1-3%2 -t 1:30:00 -p gpu
#SBATCH -o logs/%A/%2a.out  # the folders are made
echo $SLURM_JOB_NAME $SLURM_ARRAY_TASK_ID/$SLURM_ARRAY_TASK_COUNT ${SLURM_NTASKS-unset} $1
sleep 600 &
exit $((SLURM_ARRAY_TASK_ID / 3 * 7))
END
        job=$(sbatch --parsable --hold job.sh word); rm job.sh
        squeue --me -h -o '%i|%j|%P|%t|%l|%R'
        squeue -hr -j ${job}_2 -O ArrayTaskID:,UserName:.6
        scontrol release $job
        until_true '! squeue -h | grep -q .'
        sacct -XnP -o JobID,State,ExitCode -j $job
        cat logs/$job/03.out"#,
    );
    let job = printed.split('_').next().unwrap();
    let expected = format!(
        "{job}_[1-3%2]|my sweep|gpu|PD|1:30:00|(JobHeldUser)\n2 alice\n\
         {job}_1|COMPLETED|0:0\n{job}_2|COMPLETED|0:0\n{job}_3|FAILED|7:0\nmy sweep 3/3 unset word"
    );
    assert_eq!(printed, expected);
}

#[test]
fn ranks_get_labels_input_and_gpus_of_their_own_and_the_worst_exit_code_counts() {
    let Some(cluster) = Cluster::open(Mode::V2) else { return };
    let printed = cluster.shell(
        r#"
        echo hello | srun -Q -l -n2 --gpus-per-task=2 bash -c 'echo $(cat) $CUDA_VISIBLE_DEVICES' | sort
        srun -Q -n3 bash -c 'exit $SLURM_PROCID' 2>/dev/null || echo status $?
        srun -Q -n2 -K bash -c '[ $SLURM_PROCID = 0 ] && exit 1; sleep 600' 2>/dev/null || echo status $?"#,
    );
    assert_eq!(printed, "0: hello 0,1\n1: hello 2,3\nstatus 2\nstatus 143");
}

#[test]
fn only_a_single_rank_can_do_without_pmi() {
    let Some(cluster) = Cluster::open(Mode::V2) else { return };
    let printed = cluster.shell("srun --mpi=pmix echo one; ! srun -n2 --mpi=pmix echo two");
    assert!(printed.starts_with("one\nsrun: error: --mpi=pmix: there is no PMI server"), "{printed}");
}

#[test]
fn steps_that_run_side_by_side_take_turns_on_the_jobs_gpus() {
    let Some(cluster) = Cluster::open(Mode::V2) else { return };
    let printed = cluster.shell(
        r#"
        cat > job.sh <<'END'
#!/bin/bash
#SBATCH --gres=gpu:2 -n2 -o out
step='mkdir busy$CUDA_VISIBLE_DEVICES && touch seen$CUDA_VISIBLE_DEVICES && echo $SLURM_STEP_ID
      until_true "test -e seen0 -a -e seen1"; rmdir busy$CUDA_VISIBLE_DEVICES'
for _ in 1 2 3 4; do srun -Q --exclusive -n1 --gres=gpu:1 bash -c "$step" & done
wait
END
        sbatch -Q -W job.sh; sort out"#,
    );
    assert_eq!(printed, "0\n1\n2\n3");
}

#[test]
fn a_rank_gets_a_signal_once_and_its_requeue_keeps_the_id() {
    let Some(cluster) = Cluster::open(Mode::V2) else { return };
    let printed = cluster.shell(
        r#"
        cat > rank.sh <<'END'
echo run ${SLURM_RESTART_COUNT-first}
[ -n "$SLURM_RESTART_COUNT" ] && exit
trap 'echo got USR1; scontrol requeue $SLURM_JOB_ID; echo got status $?; exit' USR1
trap : TERM
sleep 600 & touch ready
while true; do wait; done
END
        job=$(sbatch --parsable --open-mode=append -o out --wrap 'trap : TERM; srun bash rank.sh 2>/dev/null')
        until_true 'test -e ready'
        scancel -s USR1 $job
        until_true "sacct -nX -o State -j $job | grep -q COMPLETED"
        grep -E '^(run|got)' out"#,
    );
    assert_eq!(printed, "run first\ngot USR1\ngot status 0\nrun 1");
}

#[test]
fn jobs_wait_for_their_dependencies_and_scancel_picks_by_name_and_state() {
    let Some(cluster) = Cluster::open(Mode::V2) else { return };
    let printed = cluster.shell(
        r#"
        first=$(sbatch --parsable -H -J first --wrap false)
        sbatch -Q -J ok -d afterok:$first --wrap true
        sbatch -Q -J notok -d afternotok:$first --wrap true
        sbatch -Q -J first -d singleton --wrap true
        sbatch -Q -J later --begin=now+1hour -a 0-1 --wrap true
        squeue -h -S i -o '%j %r'
        scancel -n later -t pending; scontrol release $first
        until_true '! squeue -h | grep -q .'
        sacct -XnP -S now-1hour -o JobName,State"#,
    );
    let expected = "first JobHeldUser\nok Dependency\nnotok Dependency\nfirst Dependency\nlater BeginTime\n\
                    first|FAILED\nok|CANCELLED\nnotok|COMPLETED\nfirst|COMPLETED\nlater|CANCELLED\nlater|CANCELLED";
    assert_eq!(printed, expected);
}

#[test]
fn a_bad_script_is_refused_with_the_cause_and_one_of_four_mebibytes_runs() {
    let Some(cluster) = Cluster::open(Mode::V2) else { return };
    for (script, cause) in [
        (r"printf '#!/bin/sh\r\ntrue\r\n'", "DOS line breaks"),
        ("echo true", "must start with #!"),
        (r"printf '\xef\xbb\xbf#!/bin/sh\n'", "byte order mark"),
        (r"printf '#!/bin/sh\n\n#SBATCH --time=soon\n'", "line 3 of the script: --time=soon"),
        (r"printf '#!/bin/sh\n#SBATCH --nodes 2\n'", "line 2 of the script: --nodes=2: there is only one node"),
        (r"printf '#!/bin/sh\n#SBATCH -o /usr/out\n'", "cannot write the output"),
        (r"printf '#!/bin/sh\n#SBATCH -d afterok:999\n'", "there is no job 999"),
        ("echo '#!/bin/sh'; yes", "may have 4 MiB"),
    ] {
        let said = cluster.shell(&format!("({script}) | sbatch && exit 1; squeue -h -t all"));
        assert!(said.starts_with("sbatch: error: ") && said.contains(cause) && said.lines().count() == 1, "{said}");
    }
    let largest = r"(printf '#!/bin/sh\nwc -c < $0; exit\n'; yes) | head -c 4M | sbatch -Q -W -o out; cat out";
    assert_eq!(cluster.shell(largest), "4194304");
}

#[test]
fn a_listing_has_each_job_of_several_pages_once() {
    let Some(cluster) = Cluster::open(Mode::V2) else { return };
    let printed = cluster.shell(
        r#"
        job=$(sbatch --parsable -H -a 1-2100 --wrap true); scancel $job
        until_true '! squeue -h | grep -q .'
        sacct -XnP -j $job -o JobID | cut -d_ -f2"#,
    );
    assert_eq!(Vec::from_iter(printed.lines()), Vec::from_iter((1..=2100).map(|index| index.to_string())));
}

#[test]
fn squeue_sorts_the_jobs_of_all_pages_and_has_their_folders_if_asked() {
    let Some(cluster) = Cluster::open(Mode::V2) else { return };
    let printed = cluster.shell(
        r#"
        seq 1001 | xargs -P4 -I_ sbatch -Q -H -J _ --wrap true
        squeue -h -S -j -o %j | cmp - <(seq 1001 -1 1)
        squeue -h -o %Z | uniq -c"#,
    );
    assert_eq!(printed.trim(), format!("1001 {}", cluster.0.home.display()));
}

#[test]
fn squeue_waits_for_an_agent_that_restarts_and_else_says_what_slurms_clients_know() {
    let Some(mut cluster) = Cluster::open(Mode::V2) else { return };
    let job = cluster.shell("sbatch --parsable --wrap 'touch ready; sleep 600'; until_true 'test -e ready'");
    let printed = cluster.shell("squeue -j 999999 || echo failed");
    assert_eq!(printed, "slurm_load_jobs error: Invalid job id specified\nfailed");

    cluster.0.crash();
    let poll = format!("squeue -h -j {job} -o %T");
    let printed = cluster.shell(&format!("! {poll}"));
    assert!(printed.starts_with("slurm_load_jobs error: Unable to contact slurm controller: no agent"), "{printed}");
    let asking = cluster.command(&format!("touch asking; {poll}")).stdout(Stdio::piped()).spawn().unwrap();
    cluster.0.awaits("asking");
    cluster.0.start();
    assert_eq!(asking.wait_with_output().unwrap().stdout, b"RUNNING\n");
}

#[test]
fn a_jobs_srun_waits_for_an_agent_that_is_down_for_longer() {
    let Some(mut cluster) = Cluster::open(Mode::V2) else { return };
    let script = "touch ready; until test -e go; do sleep 0.05; done; srun echo ran";
    let job = cluster.shell(&format!("sbatch --parsable -o out --wrap '{script}'; until_true 'test -e ready'"));
    cluster.0.crash();
    cluster.shell("touch go; until_true 'grep -q waiting out'");
    cluster.0.start();
    assert_eq!(cluster.0.ended(&job)["outcome"], "succeeded");
    assert_eq!(cluster.0.lines("out").last().unwrap(), "ran");
}

#[test]
fn a_job_runs_whose_sbatch_was_upgraded_while_it_ran() {
    let Some(cluster) = Cluster::open(Mode::V2) else { return };
    let printed = cluster.shell(
        r#"
        mkdir own; cp $(realpath bin/sbatch) own/gpufence; cp own/gpufence own/new; ln -s gpufence own/sbatch; mkfifo script
        own/sbatch -Q -W -o out script & exec 3>script
        mv own/new own/gpufence; printf '#!/bin/sh\necho ran\n' >&3; exec 3>&-
        wait $!; cat out"#,
    );
    assert_eq!(printed, "ran");
}

#[test]
fn scontrol_names_a_jobs_gpus_and_scancel_the_job_that_it_ends() {
    let Some(cluster) = Cluster::open(Mode::V2) else { return };
    let job = cluster.shell("sbatch --parsable -G2 --wrap 'touch ready; sleep 600'; until_true 'test -e ready'");
    let indexes = Vec::from_iter(cluster.gpus_of(&job).chars().map(String::from)).join(",");
    let printed = cluster.shell(&format!("scontrol -d show job {job} | grep -o 'GRES=.*IDX.*'; scancel -v {job}"));
    assert_eq!(printed, format!("GRES=gpu:2(IDX:{indexes})\nscancel: Terminating job {job}"));
}

#[test]
fn with_pty_the_first_rank_has_the_terminal() {
    let Some(cluster) = Cluster::open(Mode::V2) else { return };
    let printed = cluster.shell(
        r#"
        echo 'test -t 0 -a -t 1 -a -t 2 && echo $SLURM_PROCID $CUDA_VISIBLE_DEVICES >> seen; exit 3' > rank.sh
        script -qec 'srun -Q -n2 -G1 --pty bash rank.sh' /dev/null > /dev/null || echo status $?
        cat seen"#,
    );
    assert_eq!(printed, "status 3\n0 0");
}

#[test]
fn mail_is_sent_for_the_endings_that_were_asked_for() {
    let Some(cluster) = Cluster::open(Mode::V2) else { return };
    let printed = cluster.shell(
        r#"
        printf '#!/bin/sh\necho "$3" $(grep -o "failed\\|succeeded" | head -1) >> %s/mails\n' "$PWD" > bin/sendmail
        chmod +x bin/sendmail; touch mails
        sbatch -Q -W --mail-type=FAIL --mail-user=unasked@example.org --wrap true
        sbatch -Q -W --mail-type=FAIL --mail-user=ada@example.org --wrap false || true
        sbatch -Q -W --mail-type=END --wrap true
        until_true '[ $(wc -l < mails) -ge 2 ]'; sort mails"#,
    );
    assert_eq!(printed, "ada@example.org failed\nalice succeeded");
}

#[test]
fn a_constraint_and_a_reservation_must_be_this_hosts() {
    let Some(cluster) = Cluster::open(Mode::V2) else { return };
    prints(&cluster.0, &["reserve", "deadline", "--gpu", "7", "--user", &ALICE.to_string(), "--for", "2h"]);
    let printed = cluster.shell(
        r#"
        sbatch -Q -W -o out -G8 -t 5 -C 'ethernet|infiniband' --reservation deadline --wrap 'squeue -ho "%f %v"'; cat out
        sbatch -C ethernet --wrap true || sbatch --reservation other --wrap true || squeue -h"#,
    );
    let [shown, feature, reservation] = Vec::from_iter(printed.lines())[..] else { panic!("{printed}") };
    assert_eq!(shown, "ethernet|infiniband deadline");
    assert!(feature.contains("Invalid feature") && reservation.contains("no such reservation"), "{printed}");
}

#[test]
fn the_listings_tell_of_a_drain_and_of_a_reserved_host() {
    let Some(cluster) = Cluster::open(Mode::V2) else { return };
    cluster.shell("sbatch -Q -G1 -t 6:00:00 --wrap 'touch ready; sleep 600'; until_true 'test -e ready'");
    cluster.0.expect(200, "POST", "/v1/node/cordon", json!({"kill_after_seconds": 1800}));
    let left = cluster.shell("squeue -ho %L");
    assert!(left.len() == 5 && ("20:00".."30:01").contains(&left.as_str()), "{left}");
    cluster.shell("scancel --me; until_true '! squeue -h | grep -q .'");
    prints(&cluster.0, &["uncordon", "--all"]);
    prints(&cluster.0, &["reserve", "fans", "--all", "--for", "2h"]);
    assert_eq!(cluster.shell("sinfo -ho %t"), "resv");
    let shown = cluster.shell("scontrol -o show reservation");
    assert!(shown.starts_with("ReservationName=fans ") && shown.contains(" Duration=02:00:00 "), "{shown}");
}

#[test]
fn the_links_neither_replace_nor_hide_another_slurm() {
    let Some(cluster) = Cluster::open(Mode::V2) else { return };
    cluster.shell(r#"mkdir real; printf '#!/bin/sh\necho real "$@"\n' > real/squeue; chmod +x real/squeue"#);
    assert!(cluster.0.refuses(&["slurm-commands", "real"]).contains("real/squeue is there already"));
    assert_eq!(cluster.shell("ls real; PATH=$PATH:$PWD/real squeue -h"), "squeue\nreal -h");
    cluster.0.alice(&["slurm-commands", "bin"]);
}
