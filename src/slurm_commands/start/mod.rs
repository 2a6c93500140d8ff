//! The commands that start work: `sbatch`, `srun` and `salloc`.

mod allocation;
mod batch_script;
mod children;
mod environment;
mod files;
mod needs;
mod ranks;
mod request;
mod sbatch;
mod srun;
mod step;
mod terms;

pub(super) use allocation::salloc;
pub(crate) use batch_script::BatchScript;
pub(crate) use environment::is_of_own_slurm_job;
pub(super) use files::FileNames;
pub(super) use request::priority;
pub(super) use sbatch::sbatch;
pub(super) use srun::srun;
