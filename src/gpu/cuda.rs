//! Allocating GPU memory through CUDA's driver library, which is how `doctor` proves a hard limit.

use std::ffi::{c_int, c_void};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use libloading::Library;

const OUT_OF_MEMORY: c_int = 2;

/// Allocates each size in turn on the first GPU that this process can open, and says of each whether it got it.
/// The memory stays taken until the process ends.
#[allow(unsafe_code)]
pub(crate) fn try_allocations(library: &Path, sizes_mib: &[u64]) -> Result<Vec<bool>> {
    let check = |call: &str, code: c_int| {
        ensure!(code == 0, "{call} fails with CUDA's error {code}");
        Ok(())
    };
    // SAFETY: the signatures are those of cuda.h, each pointer is to a live value, and the library stays loaded.
    unsafe {
        let cuda =
            Box::leak(Box::new(Library::new(library).with_context(|| format!("cannot load {}", library.display()))?));
        let (mut device, mut context) = (0, std::ptr::null_mut());
        check("cuInit", cuda.get::<unsafe extern "C" fn(u32) -> c_int>(b"cuInit")?(0))?;
        let first = cuda.get::<unsafe extern "C" fn(*mut c_int, c_int) -> c_int>(b"cuDeviceGet")?;
        check("cuDeviceGet", first(&mut device, 0))?;
        let retain = cuda.get::<unsafe extern "C" fn(*mut *mut c_void, c_int) -> c_int>(b"cuDevicePrimaryCtxRetain")?;
        check("cuDevicePrimaryCtxRetain", retain(&mut context, device))?;
        check("cuCtxSetCurrent", cuda.get::<unsafe extern "C" fn(*mut c_void) -> c_int>(b"cuCtxSetCurrent")?(context))?;
        let allocate = cuda.get::<unsafe extern "C" fn(*mut u64, usize) -> c_int>(b"cuMemAlloc_v2")?;
        let try_one = |mib: &u64| match allocate(&mut 0, usize::try_from(mib.saturating_mul(1 << 20))?) {
            OUT_OF_MEMORY => Ok(false),
            code => check("cuMemAlloc", code).map(|()| true),
        };
        sizes_mib.iter().map(try_one).collect()
    }
}
