//! Reads and writes control variables (cvars) through the MPI tool information interface, MPI_T.

use std::ffi::{CStr, CString, c_char, c_int};
use std::ptr::null_mut;
use std::sync::OnceLock;

use anyhow::{Context, Result, ensure};
use mpi::ffi;

const MAX_STRING_BYTES: usize = 8192;

fn check_error_code(code: c_int) -> Result<()> {
    ensure!(code == 0, "an MPI_T call returned error code {code}");
    Ok(())
}

fn decode_c_string(buffer: &[u8]) -> String {
    let text = CStr::from_bytes_until_nul(buffer).unwrap_or_default();
    text.to_string_lossy().into_owned()
}

#[derive(Clone, Debug)]
pub struct ControlVariable {
    name: String,
    index: c_int,
}

impl ControlVariable {
    /// Looks up a cvar by name. Valid before `MPI_Init`.
    pub fn find(name: &str) -> Result<Self> {
        static INIT_CODE: OnceLock<c_int> = OnceLock::new();
        // MPI_T is never finalized, because MPICH cannot initialize it a second time.
        // SAFETY: the `provided` argument points to a valid integer.
        let initialize = || unsafe { ffi::MPI_T_init_thread(ffi::RSMPI_THREAD_SERIALIZED, &mut 0) };
        check_error_code(*INIT_CODE.get_or_init(initialize))?;
        let (c_name, mut index) = (CString::new(name)?, 0);
        // SAFETY: `c_name` is NUL-terminated, and `index` is a valid integer.
        check_error_code(unsafe { ffi::MPI_T_cvar_get_index(c_name.as_ptr(), &mut index) })
            .with_context(|| format!("the MPI library has no control variable {name}"))?;
        let name = name.to_owned();
        Ok(Self { name, index })
    }

    /// Returns the description and, for an enumerated cvar, the name and value of each item.
    pub fn query_info(&self) -> Result<(String, Vec<(String, i32)>)> {
        let mut help = vec![0u8; MAX_STRING_BYTES];
        let mut enumeration = null_mut();
        // SAFETY: `help` has the stated length, the name buffer is null with length 0, and every
        // other argument points to a valid output value.
        check_error_code(unsafe {
            ffi::MPI_T_cvar_get_info(
                self.index,
                null_mut(),
                &mut 0,
                &mut 0,
                &mut std::mem::zeroed(),
                &mut enumeration,
                help.as_mut_ptr().cast(),
                &mut (MAX_STRING_BYTES as c_int),
                &mut 0,
                &mut 0,
            )
        })?;
        let mut count = 0;
        if !enumeration.is_null() {
            // SAFETY: `enumeration` is a handle from the library, and the name buffer is null with
            // length 0.
            check_error_code(unsafe {
                ffi::MPI_T_enum_get_info(enumeration, &mut count, null_mut(), &mut 0)
            })?;
        }
        let items = (0..count).map(|item| {
            let (mut name, mut value) = (vec![0u8; MAX_STRING_BYTES], 0);
            let buffer: *mut c_char = name.as_mut_ptr().cast();
            let length = &mut (MAX_STRING_BYTES as c_int);
            // SAFETY: `item < count`, and `buffer` has the stated length.
            check_error_code(unsafe {
                ffi::MPI_T_enum_get_item(enumeration, item, &mut value, buffer, length)
            })?;
            Ok((decode_c_string(&name), value))
        });
        Ok((decode_c_string(&help), items.collect::<Result<_>>()?))
    }

    /// Reads a variable that holds one integer or Boolean.
    pub fn read(&self) -> Result<i32> {
        (self.read_and_write(None)).with_context(|| format!("cannot read {}", self.name))
    }

    /// Writes a variable that holds one integer, and returns the previous value.
    pub fn replace(&self, value: i32) -> Result<i32> {
        (self.read_and_write(Some(value)))
            .with_context(|| format!("cannot set {} to {value}", self.name))
    }

    fn read_and_write(&self, new_value: Option<i32>) -> Result<i32> {
        let (mut handle, mut count) = (null_mut(), 0);
        // The buffers have 8 bytes, in case the library declares the variable as `long`.
        let (mut old_buffer, new_buffer) = ([0; 2], new_value.map(|value| [value, 0]));
        // SAFETY: the cvars used here are bound to no MPI object. The buffers are accessed only if
        // `count` is 1, and `handle` is freed after its last use.
        let result = unsafe {
            check_error_code(ffi::MPI_T_cvar_handle_alloc(
                self.index,
                null_mut(),
                &mut handle,
                &mut count,
            ))?;
            let result = check_error_code(count - 1)
                .and_then(|()| {
                    check_error_code(ffi::MPI_T_cvar_read(handle, old_buffer.as_mut_ptr().cast()))
                })
                .and_then(|()| match &new_buffer {
                    Some(new_buffer) => {
                        check_error_code(ffi::MPI_T_cvar_write(handle, new_buffer.as_ptr().cast()))
                    }
                    None => Ok(()),
                });
            ffi::MPI_T_cvar_handle_free(&mut handle);
            result
        };
        result.map(|()| old_buffer[0])
    }
}
