//! Detects pointers to GPU memory, which the CPU must not dereference.
//!
//! It queries whichever of CUDA, HIP and Level Zero the application has loaded, and loads none
//! itself.

use std::ffi::{c_int, c_uint, c_void};
use std::mem;
use std::path::Path;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{LazyLock, OnceLock};

use super::dynamic_symbols;

/// `cuPointerGetAttribute`.
type CudaQuery = unsafe extern "C" fn(*mut c_void, c_int, *const c_void) -> c_int;
/// `hipDrvPointerGetAttributes`. Unlike `hipPointerGetAttribute`, it succeeds on host memory. ROCm
/// 7 stores a failure as the thread's last error, which the application would then see.
type HipQuery = unsafe extern "C" fn(c_uint, *mut c_int, *mut *mut c_void, *const c_void) -> c_int;

/// The ID of the memory type attribute in both APIs.
const MEMORY_TYPE: c_int = 2;

static CUDA_QUERY: OnceLock<CudaQuery> = OnceLock::new();
static HIP_QUERY: OnceLock<HipQuery> = OnceLock::new();
static HAS_LEVEL_ZERO: AtomicBool = AtomicBool::new(false);
/// Whether a driver is loaded, or a device exists for which one may be loaded at any time.
static MAY_USE_GPU: AtomicBool = AtomicBool::new(false);
static LAST_LOAD_COUNT: AtomicU64 = AtomicU64::new(0);

/// Valid after the first call of [`is_device_pointer`], which precedes any cached dispatch.
#[inline(always)]
pub fn may_be_in_use() -> bool {
    MAY_USE_GPU.load(Relaxed)
}

pub fn has_driver() -> bool {
    find_drivers();
    is_driver_found()
}

fn is_driver_found() -> bool {
    CUDA_QUERY.get().is_some() || HIP_QUERY.get().is_some() || HAS_LEVEL_ZERO.load(Relaxed)
}

/// Whether `data` may be on a GPU.
pub fn is_device_pointer(data: *const c_void) -> bool {
    find_drivers();
    // Level Zero queries need a context, so every buffer is assumed to be device memory.
    HAS_LEVEL_ZERO.load(Relaxed) || is_cuda_pointer(data) || is_hip_pointer(data)
}

/// For pageable host memory, the query fails or returns zero. Pinned host memory counts as device
/// memory, since staging is correct for any memory.
fn is_cuda_pointer(data: *const c_void) -> bool {
    CUDA_QUERY.get().is_some_and(|query| {
        let mut memory_type: c_int = 0;
        // SAFETY: this attribute is one `int`, and the driver does not write to `data`.
        let error = unsafe { query((&raw mut memory_type).cast(), MEMORY_TYPE, data) };
        error == 0 && memory_type != 0
    })
}

/// Pageable host memory has type zero; the other values vary between HIP versions. A null pointer
/// (`MPI_BOTTOM`) would make the query fail.
fn is_hip_pointer(data: *const c_void) -> bool {
    HIP_QUERY
        .get()
        .filter(|_| !data.is_null())
        .is_some_and(|query| {
            let (mut attribute, mut memory_type): (c_int, c_int) = (MEMORY_TYPE, 0);
            let mut output = (&raw mut memory_type).cast();
            // SAFETY: each array has one entry, and this attribute is one `int`.
            let error = unsafe { query(1, &mut attribute, &mut output, data) };
            error == 0 && memory_type != 0
        })
}

/// Scans the loaded objects again whenever the process has loaded another library.
fn find_drivers() {
    static HAS_DEVICE: LazyLock<bool> = LazyLock::new(|| {
        ["/dev/nvidiactl", "/dev/kfd", "/dev/dri", "/dev/dxg"]
            .iter()
            .any(|device| Path::new(device).exists())
    });
    let load_count = dynamic_symbols::get_load_count();
    if LAST_LOAD_COUNT.load(Acquire) == load_count {
        return;
    }
    for object in dynamic_symbols::list_loaded_objects() {
        if CUDA_QUERY.get().is_none()
            && let Some(address) =
                dynamic_symbols::find_symbol_in_object(&object, c"cuPointerGetAttribute")
        {
            // SAFETY: `CudaQuery` matches CUDA's declaration.
            let _ = CUDA_QUERY.set(unsafe { mem::transmute::<*mut c_void, CudaQuery>(address) });
        }
        if HIP_QUERY.get().is_none()
            && let Some(address) =
                dynamic_symbols::find_symbol_in_object(&object, c"hipDrvPointerGetAttributes")
        {
            // SAFETY: `HipQuery` matches HIP's declaration.
            let _ = HIP_QUERY.set(unsafe { mem::transmute::<*mut c_void, HipQuery>(address) });
        }
        // MPI libraries load `libze_loader` on any machine, so look for the device driver instead.
        HAS_LEVEL_ZERO.fetch_or(
            object.to_string_lossy().contains("libze_intel_gpu"),
            Relaxed,
        );
    }
    MAY_USE_GPU.store(is_driver_found() || *HAS_DEVICE, Relaxed);
    LAST_LOAD_COUNT.store(load_count, Release);
}
