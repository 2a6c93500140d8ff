"""Slurm's real clients, unmodified, on gpufence's commands. They run as an ordinary user, and have only loopback."""

import textwrap
import unittest

from clusters import new_home, shell, start_gpufence
from testhost import ENGINES, SCRATCH, eventually, main, run, write

TORCH, LIGHTNING = SCRATCH / "torch", SCRATCH / "lightning"


def setUpModule():
    start_gpufence("slurm-clients")
    run("ip", "link", "delete", "eth0")
    write("/etc/hosts", "127.0.0.1 localhost testhost\n")
    # The folder of the engines may be one that the user cannot enter.
    for folder in (TORCH, LIGHTNING):
        folder.mkdir()
        run("mount", "--bind", ENGINES / folder.name, folder)


class Client(unittest.TestCase):
    def setUp(self):
        self.home = new_home()

    def tearDown(self):
        self.sh("scancel --me")
        eventually("the jobs to end", lambda: not self.sh("squeue -h"))

    def write(self, name, text):
        write(self.home / name, textwrap.dedent(text).lstrip())

    def sh(self, script, **variables):
        done = shell(f"set -e\n{script}", self.home, **variables)
        logs = [file for file in self.home.rglob("*") if file.suffix in (".out", ".err", ".log")]
        ends = "".join(f"\n-- {file}\n{file.read_text()[-2000:]}" for file in logs[:6]) if done.returncode else ""
        self.assertEqual(done.returncode, 0, done.stdout + ends)
        return done.stdout.strip()

    def python(self, program):
        """The last line that it prints."""
        self.write("program.py", program)
        return self.sh("python3 program.py").splitlines()[-1]

    def states(self, name):
        return self.sh(f"sacct -nXP -S now-1hour -o State --name {name}").split()


class Submitit(Client):
    def test_an_array_with_a_failure_and_a_job_with_ranks(self):
        program = """
            import subprocess, submitit

            def gpus_over(divisor):
                return len(subprocess.check_output("opens", text=True).strip().removeprefix("opens=")) // divisor

            executor = submitit.AutoExecutor("logs/%j")
            executor.update_parameters(name="array", timeout_min=10, gpus_per_node=2, slurm_array_parallelism=2)
            jobs = executor.map_array(gpus_over, [1, 2, 0])
            executor.update_parameters(name="ranks", tasks_per_node=2)
            ranks = executor.submit(lambda: submitit.JobEnvironment().global_rank)
            failure = "ZeroDivisionError" in str(jobs[2].exception())
            print(executor.cluster, jobs[0].result(), jobs[1].result(), failure, ranks.results())
        """
        self.assertEqual(self.python(program), "slurm 2 1 True [0, 1]")
        eventually("the array's end", lambda: self.states("array") == ["COMPLETED", "COMPLETED", "FAILED"])

    def test_a_checkpoint_and_a_requeue_at_the_time_limit(self):
        program = """
            import os, time, submitit

            class Training(submitit.helpers.Checkpointable):
                has_begun = False

                def __call__(self):
                    if not self.has_begun:
                        self.has_begun = True
                        time.sleep(600)
                    return os.environ["SLURM_JOB_ID"], os.environ["SLURM_RESTART_COUNT"]

            executor = submitit.AutoExecutor("logs", slurm_max_num_timeout=2)
            executor.update_parameters(timeout_min=2)
            job = executor.submit(Training())
            print(job.result() == (job.job_id, "1"))
        """
        self.assertEqual(self.python(program), "True")

    def test_hydras_launcher(self):
        program = """
            import os, pathlib, hydra

            @hydra.main(version_base=None)
            def train(settings):
                pathlib.Path(f"rate-{settings.rate}").write_text(os.environ["SLURM_GPUS_ON_NODE"])

            train()
        """
        self.write("train.py", program)
        self.sh("python3 train.py --multirun +rate=1,2,3 hydra/launcher=submitit_slurm hydra.launcher.gpus_per_node=1")
        self.assertEqual(self.sh("cat rate-1 rate-2 rate-3"), "111")


class Snakemake(Client):
    def test_a_workflow_whose_driver_is_itself_a_job(self):
        workflow = """
            rule all:
                input: "gpu.txt"

            rule plain:
                output: "plain.txt"
                shell: "opens > {output}"

            rule on_gpus:
                input: "plain.txt"
                output: "gpu.txt"
                threads: 2
                resources: gpu=2, runtime=10, slurm_account="lab", slurm_partition="gpu"
                shell: "(cat {input}; opens) > {output}"
        """
        self.write("Snakefile", workflow)
        quick = "--slurm-init-seconds-before-status-checks 2 --seconds-between-status-checks 2"
        self.sh(f"sbatch --wait --wrap 'snakemake --executor slurm --jobs 2 --scheduler greedy {quick}'")
        self.assertRegex(self.sh("cat gpu.txt"), r"^opens=\nopens=\d\d$")


class Dask(Client):
    def test_a_worker_in_a_job(self):
        program = """
            import subprocess
            from dask_jobqueue import SLURMCluster
            from distributed import Client

            if __name__ == "__main__":
                scheduler = {"host": "127.0.0.1", "dashboard_address": None}
                with SLURMCluster(cores=1, memory="1GB", queue="gpu", account="lab", log_directory="logs", nanny=False,
                                  job_extra_directives=["--gres=gpu:1"], scheduler_options=scheduler) as cluster:
                    cluster.scale(jobs=1)
                    with Client(cluster) as client:
                        opened = client.submit(subprocess.check_output, "opens", text=True).result()
                print(opened.strip())
        """
        self.assertRegex(self.python(program), r"^opens=\d$")
        eventually("the worker's end", lambda: self.states("dask-worker") in (["CANCELLED"], ["COMPLETED"]))


class Batchspawner(Client):
    def test_a_server_is_started_polled_and_stopped(self):
        # The spawner is the real one. The hub is only its records, and the server a shell.
        program = """
            import asyncio, os, pathlib, types
            from unittest import mock
            from batchspawner import SlurmSpawner
            from jupyterhub.objects import Hub, Server

            async def main():
                user = types.SimpleNamespace(name="nobody", escaped_name="nobody", url="/user/nobody/", server=Server())
                spawner = SlurmSpawner(user=user, hub=Hub(), db=mock.Mock(), exec_prefix="", req_homedir=os.getcwd(), req_gres="gpu:1",
                                       req_runtime="1:00:00", req_memory="1G", req_nprocs="2", batchspawner_singleuser_cmd="",
                                       cmd=["sh -c 'echo $JUPYTERHUB_USER $(opens) > ready; sleep 600'"], port=8888)
                spawner.server, spawner.env_keep = Server(), ["PATH"]
                spawner.environment = {"HOME": os.getcwd()}
                starting = asyncio.ensure_future(spawner.start())
                ready = pathlib.Path("ready")
                while not (ready.exists() and ready.read_text()):
                    assert not starting.done() or starting.result()
                    await asyncio.sleep(0.1)
                # A real server reports its port to the hub, which sets it.
                spawner.port = 8888
                host, _ = await starting
                while_running = await spawner.poll()
                await spawner.stop()
                print(host, ready.read_text().strip(), while_running, await spawner.poll())

            asyncio.run(main())
        """
        self.assertRegex(self.python(program), r"^testhost nobody opens=\d None 1$")


class Lightning(Client):
    def test_two_ranks_save_on_a_signal_and_go_on_after_the_requeue(self):
        program = """
            import os, pathlib, time, torch
            import pytorch_lightning as lightning

            class Model(lightning.LightningModule):
                def __init__(self):
                    super().__init__()
                    self.layer = torch.nn.Linear(1, 1)

                def training_step(self, batch):
                    run = os.environ.get("SLURM_RESTART_COUNT", "0")
                    file = pathlib.Path(f"run{run}-rank{self.global_rank}")
                    if (run == "1" or self.global_step >= 3) and not file.exists():
                        file.write_text(str(self.global_step))
                    self.trainer.should_stop = run == "1"
                    time.sleep(0.2)
                    return self.layer(batch).sum()

                def configure_optimizers(self):
                    return torch.optim.SGD(self.parameters(), lr=0.001)

            trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_epochs=1000, logger=False,
                                        enable_progress_bar=False, enable_checkpointing=False)
            trainer.fit(Model(), torch.utils.data.DataLoader(torch.ones(1000, 1)))
            # PyTorch's own teardown sometimes aborts in one of its threads.
            torch.distributed.barrier()
            os._exit(0)
        """
        self.write("train.py", program)
        script = f"""
            #!/bin/bash
            #SBATCH --job-name=lightning --ntasks-per-node=2 --time=30 --signal=SIGUSR1@90 --open-mode=append
            srun {TORCH}/bin/python train.py
        """
        self.write("job.sh", script)
        job = self.sh("sbatch --parsable job.sh", PYTHONPATH=str(LIGHTNING))
        wait = f'until [ -s run0-rank0 -a -s run0-rank1 ]; do squeue -h -j {job} | grep -q .; sleep 0.5; done'
        self.sh(f"{wait}; scancel --signal=USR1 {job}; while squeue -h -j {job} | grep -q .; do sleep 0.5; done")
        ending = self.sh(f"sacct -nXP -j {job} -o State,Restarts; ls hpc_ckpt_1.ckpt").split()[0]
        self.assertEqual(ending, "COMPLETED|1", self.sh(f"tail -60 slurm-{job}.out; gpufence logs --stderr {job}"))
        self.assertGreaterEqual(int(self.sh("cat run1-rank1")), 3, "the step that it has gone on from")


class Others(Client):
    def test_parsl_runs_a_function_on_a_worker_in_a_job(self):
        program = """
            import parsl
            from parsl.executors import HighThroughputExecutor
            from parsl.launchers import SrunLauncher
            from parsl.providers import SlurmProvider

            @parsl.python_app
            def opens():
                import subprocess
                return subprocess.check_output("opens", text=True)

            provider = SlurmProvider(launcher=SrunLauncher(), exclusive=False, scheduler_options="#SBATCH --gres=gpu:2")
            executor = HighThroughputExecutor(address="127.0.0.1", encrypted=False, max_workers_per_node=1, provider=provider)
            with parsl.load(parsl.Config(executors=[executor])):
                print(opens().result())
        """
        self.assertRegex(self.python(program), r"^opens=\d\d$")

    def test_psij_tells_a_success_a_failure_and_a_cancel_apart(self):
        program = """
            from psij import Job, JobExecutor, JobSpec

            executor = JobExecutor.get_instance("slurm")
            jobs = [Job(JobSpec("/bin/sh", ["-c", script], launcher="srun")) for script in ("true", "exit 3", "sleep 600")]
            for job in jobs:
                executor.submit(job)
            jobs[2].cancel()
            print(*(f"{job.wait().state}:{job.status.exit_code}" for job in jobs))
        """
        self.assertEqual(self.python(program), "COMPLETED:0 FAILED:3 CANCELED:None")

    def test_toil_picks_a_partition_and_runs_a_job_with_gpus(self):
        program = """
            import subprocess
            from toil.common import Toil
            from toil.job import Job

            def opens(job):
                return subprocess.check_output("opens", text=True)

            if __name__ == "__main__":
                options = Job.Runner.getDefaultOptions("./store")
                options.batchSystem, options.logLevel, options.slurm_time, options.retryCount = "slurm", "ERROR", 300, 0
                with Toil(options) as toil:
                    print(toil.start(Job.wrapJobFn(opens, memory="500M", cores=1, disk="1M", accelerators=2)))
        """
        self.assertRegex(self.python(program), r"^opens=\d\d$")

    def test_reportseff_reads_an_ended_job(self):
        job = self.sh("sbatch --parsable --wait --mem=1G --time=5 --wrap 'ulimit -t 2; yes > /dev/null; true'")
        # After the time come its efficiencies, of the time limit and of the CPU.
        self.assertRegex(self.sh(f"reportseff --no-color {job}"), rf"{job} +COMPLETED +00:00:\d\d +\S+% +[1-9]\S*%")


class CommandLines(Client):
    def test_nextflows(self):
        script = f"""
            #!/bin/bash
            #SBATCH -J nf-align_(1)
            #SBATCH -o {self.home}/.command.log
            #SBATCH --no-requeue
            #SBATCH --signal B:USR2@30
            #SBATCH -c 2
            #SBATCH -t 01:00:00
            #SBATCH --mem 1024M
            #SBATCH -p normal
            NXF_CHDIR={self.home}
            sleep 600
        """
        self.write(".command.run", script)
        job = self.sh("sbatch .command.run").removeprefix("Submitted batch job ")

        def is_listed_as(state):
            return f"{job} {state}" in self.sh("squeue --noheader -o '%i %t' -t all -p normal -u nobody").splitlines()

        eventually("the job to run", lambda: is_listed_as("R"))
        self.sh(f"scancel {job}")
        eventually("the job to be cancelled", lambda: is_listed_as("CA"))

    def test_turms(self):
        job = self.sh("sbatch --parsable --hold --array=4 --gres=gpu:1 --job-name=watched --wrap true")
        fields = "jobid name state username timeused timelimit starttime tres-alloc partition nodelist stdout stderr"
        fields += " command statecompact reason ArrayJobID ArrayTaskID NodeList WorkDir"
        columns = ",".join(f"{field}:###turm###" for field in fields.split())
        output = f"{self.home}/slurm-%A_%a.out"
        expected = [job, "watched", "PENDING", "nobody", "0:00", "UNLIMITED", "N/A", "cpu=1,node=1,billing=1,gres/gpu=1"]
        expected += ["main", "", output, output, "(null)", "PD", "JobHeldUser", job, "4", "", str(self.home), ""]
        self.assertEqual(self.sh(f"squeue --array --noheader --Format '{columns}'").split("###turm###"), expected)


main()
