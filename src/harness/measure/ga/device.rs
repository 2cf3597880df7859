//! Finds OpenCL devices, compiles the fitness function and launches its kernel.

use std::collections::hash_map::{Entry, HashMap};
use std::ptr;

use anyhow::{Context as _, Result, anyhow, ensure};
use opencl3::command_queue::CommandQueue;
use opencl3::context::Context;
use opencl3::device::{CL_DEVICE_TYPE_ALL, CL_DEVICE_TYPE_CPU, Device as Handle};
use opencl3::error_codes::ClError;
use opencl3::kernel::Kernel;
use opencl3::memory::{Buffer, CL_MEM_READ_ONLY, CL_MEM_WRITE_ONLY, ClMem};
use opencl3::platform::get_platforms;
use opencl3::program::Program;
use opencl3::types::CL_BLOCKING;

use crate::model::workloads::{FitnessFunction, Granularity};

/// Used with one work-item per individual. Fixed, because drivers may recompile for each size.
const DEFAULT_WORK_GROUP_SIZE: usize = 64;

const MAX_BUILD_LOG_LINES: usize = 12;

const NO_DEVICE_MESSAGE: &str = "no OpenCL device with double precision was found; install the \
                                 GPU's OpenCL driver, or one for CPUs (Debian: pocl-opencl-icd)";

fn convert_cl_error(error: ClError) -> anyhow::Error {
    anyhow!("OpenCL failed with {error}")
}

pub struct OpenClDevice {
    pub name: String,
    handle: Handle,
    /// Created lazily, because a context uses a large amount of GPU memory.
    context: Option<Context>,
    /// Compiled programs, keyed by source text.
    programs: HashMap<String, Program>,
}

impl OpenClDevice {
    /// Returns the node's GPUs and other accelerators, or its CPUs if it has none. Never empty.
    pub fn find_all() -> Result<Vec<Self>> {
        let platforms = get_platforms()
            .map_err(convert_cl_error)
            .context(NO_DEVICE_MESSAGE)?;
        let ids = (platforms.iter()).flat_map(|platform| platform.get_devices(CL_DEVICE_TYPE_ALL));
        let has_doubles =
            |handle: &Handle| handle.double_fp_config().is_ok_and(|config| config != 0);
        let is_cpu =
            |handle: &Handle| (handle.dev_type()).is_ok_and(|bits| bits & CL_DEVICE_TYPE_CPU != 0);
        let handles = ids.flatten().map(Handle::new).filter(has_doubles);
        let (cpus, accelerators): (Vec<_>, Vec<_>) = handles.partition(is_cpu);
        let handles = if accelerators.is_empty() {
            cpus
        } else {
            accelerators
        };
        ensure!(!handles.is_empty(), NO_DEVICE_MESSAGE);
        let create_device = |handle: Handle| {
            Ok(Self {
                name: handle.name().map_err(convert_cl_error)?,
                handle,
                context: None,
                programs: HashMap::new(),
            })
        };
        handles.into_iter().map(create_device).collect()
    }

    pub(super) fn create_queue(
        &mut self,
        function: &FitnessFunction,
        gene_count: usize,
        granularity: Granularity,
    ) -> Result<DeviceQueue> {
        let Granularity {
            work_item_count,
            batch_size,
            ..
        } = granularity;
        let context = match &mut self.context {
            Some(context) => context,
            none => none.insert(Context::from_device(&self.handle).map_err(convert_cl_error)?),
        };
        let program =
            match self
                .programs
                .entry(build_program_source(function, gene_count, work_item_count))
            {
                Entry::Occupied(cached) => cached.into_mut(),
                Entry::Vacant(slot) => {
                    let program = compile_program(context, slot.key()).with_context(|| {
                        format!("{} does not compile for {}", function.file, self.name)
                    })?;
                    slot.insert(program)
                }
            };
        let kernel = Kernel::create(program, "colltune_batch").map_err(convert_cl_error)?;
        let max_work_group_size =
            (kernel.get_work_group_size(self.handle.id())).map_err(convert_cl_error)?;
        ensure!(
            work_item_count <= max_work_group_size,
            "work_items = {work_item_count} exceeds the maximum work-group size of {}, which is {max_work_group_size}",
            self.name
        );
        // SAFETY: the host pointer is null, so the buffer does not alias host memory.
        let create_buffer =
            |flags, count| unsafe { Buffer::create(context, flags, count, ptr::null_mut()) };
        Ok(DeviceQueue {
            queue: CommandQueue::create_default(context, 0).map_err(convert_cl_error)?,
            genomes: create_buffer(CL_MEM_READ_ONLY, batch_size * gene_count)
                .map_err(convert_cl_error)?,
            fitness: create_buffer(CL_MEM_WRITE_ONLY, batch_size).map_err(convert_cl_error)?,
            kernel,
            gene_count,
            granularity,
            work_group_size: match work_item_count {
                1 => DEFAULT_WORK_GROUP_SIZE.min(max_work_group_size),
                _ => work_item_count,
            },
        })
    }
}

/// `#line` directives make compiler diagnostics refer to the user's file and line numbers.
fn build_program_source(
    function: &FitnessFunction,
    gene_count: usize,
    work_item_count: usize,
) -> String {
    let is_special = |c: char| c.is_control() || c == '"' || c == '\\';
    format!(
        "#define GENES {gene_count}\n#define WORK_ITEMS {work_item_count}\n{}\n#line 1 \"{}\"\n{}\n\n\
         #line 1 \"the framework, which calls double evaluate(genome x)\"\n{}",
        include_str!("before.cl"),
        function.file.replace(is_special, "_"),
        function.source,
        include_str!("after.cl"),
    )
}

fn compile_program(context: &Context, source: &str) -> Result<Program> {
    let mut program = Program::create_from_source(context, source).map_err(convert_cl_error)?;
    if let Err(error) = program.build(context.devices(), "") {
        let log = (program.get_build_log(context.default_device())).map_err(convert_cl_error)?;
        let lines: Vec<_> = log.lines().take(MAX_BUILD_LOG_LINES).collect();
        return Err(anyhow!("{error}\n{}", lines.join("\n")));
    }
    Ok(program)
}

/// A command queue, kernel and buffers for evaluating batches on one device.
pub(super) struct DeviceQueue {
    queue: CommandQueue,
    kernel: Kernel,
    genomes: Buffer<f64>,
    fitness: Buffer<f64>,
    gene_count: usize,
    granularity: Granularity,
    work_group_size: usize,
}

impl DeviceQueue {
    /// `genomes` holds one genome per element of `fitness`, concatenated.
    pub fn evaluate(&mut self, genomes: &[f64], fitness: &mut [f64]) -> Result<()> {
        let batch_size = self.granularity.batch_size;
        let mut batches =
            (genomes.chunks(batch_size * self.gene_count)).zip(fitness.chunks_mut(batch_size));
        (batches.try_for_each(|(genomes, fitness)| self.evaluate_batch(genomes, fitness)))
            .map_err(convert_cl_error)
    }

    fn evaluate_batch(&mut self, genomes: &[f64], fitness: &mut [f64]) -> Result<(), ClError> {
        let global_size = (fitness.len() * self.granularity.work_item_count)
            .next_multiple_of(self.work_group_size);
        let (queue, kernel) = (&self.queue, &self.kernel);
        // SAFETY: the arguments match the signature of `colltune_batch`, the buffers hold
        // `batch_size` individuals, and both transfers are blocking.
        unsafe {
            queue.enqueue_write_buffer(&mut self.genomes, CL_BLOCKING, 0, genomes, &[])?;
            kernel.set_arg(0, &self.genomes.get())?;
            kernel.set_arg(1, &self.fitness.get())?;
            kernel.set_arg(2, &(fitness.len() as u32))?;
            queue.enqueue_nd_range_kernel(
                kernel.get(),
                1,
                ptr::null(),
                &global_size,
                &self.work_group_size,
                &[],
            )?;
            queue.enqueue_read_buffer(&self.fitness, CL_BLOCKING, 0, fitness, &[])?;
        }
        Ok(())
    }
}
