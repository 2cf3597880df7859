//! Redirects a function that one shared object imports, by rewriting its global offset table.
//!
//! Unlike symbol interposition, this affects only the calls made by that object.

use std::ffi::{CStr, c_char, c_void};
use std::sync::{Mutex, PoisonError};
use std::{io, mem, slice};

use libc::{Elf64_Ehdr, Elf64_Phdr, Elf64_Sym, PROT_READ, PROT_WRITE};

const DT_NULL: i64 = 0;
const DT_PLTRELSZ: i64 = 2;
const DT_STRTAB: i64 = 5;
const DT_SYMTAB: i64 = 6;
const DT_RELA: i64 = 7;
const DT_RELASZ: i64 = 8;
const DT_JMPREL: i64 = 23;

/// `Elf64_Dyn`.
#[repr(C)]
struct DynamicEntry {
    tag: i64,
    value: usize,
}

/// `Elf64_Rela`, the relocation format of x86-64, AArch64 and POWER.
#[repr(C)]
struct Relocation {
    offset: usize,
    info: u64,
    addend: i64,
}

/// A shared object that is never unloaded.
pub struct LoadedObject {
    /// The difference between run-time and link-time addresses.
    load_bias: usize,
    segments: &'static [Elf64_Phdr],
}

impl LoadedObject {
    /// # Safety
    /// `address` lies in a shared object that stays loaded.
    pub unsafe fn from_address(address: *const c_void) -> io::Result<Self> {
        // SAFETY: all-zero bytes are a valid `Dl_info`. An object's first segment maps its ELF
        // header and its program headers at `dli_fbase`.
        unsafe {
            let mut info: libc::Dl_info = mem::zeroed();
            if libc::dladdr(address, &mut info) == 0 {
                return Err(io::Error::other("dladdr found no shared object"));
            }
            let header = &*info.dli_fbase.cast::<Elf64_Ehdr>();
            let first_segment = info.dli_fbase.byte_add(header.e_phoff as usize).cast();
            let segments: &[Elf64_Phdr] =
                slice::from_raw_parts(first_segment, header.e_phnum.into());
            let first_load = segments
                .iter()
                .find(|segment| segment.p_type == libc::PT_LOAD);
            let link_address =
                first_load.map_or(0, |segment| (segment.p_vaddr - segment.p_offset) as usize);
            Ok(Self {
                load_bias: info.dli_fbase as usize - link_address,
                segments,
            })
        }
    }

    /// Makes the object call `replacement` instead of `symbol`, if it imports `symbol`.
    ///
    /// # Safety
    /// `replacement` is a function with the signature of `symbol`.
    pub unsafe fn redirect_import(&self, symbol: &str, replacement: usize) -> io::Result<()> {
        let (Some(symbols), Some(strings)) =
            (self.find_table(DT_SYMTAB), self.find_table(DT_STRTAB))
        else {
            return Err(io::Error::other("the object has no dynamic symbol table"));
        };
        for relocation in self.list_relocations() {
            // SAFETY: the upper half of `info` indexes the symbol table, whose names are offsets
            // of C strings in the string table.
            let name = unsafe {
                let entry = &*(symbols as *const Elf64_Sym).add((relocation.info >> 32) as usize);
                CStr::from_ptr((strings + entry.st_name as usize) as *const c_char)
            };
            if name.to_bytes() == symbol.as_bytes() && relocation.addend == 0 {
                // SAFETY: the loader stores the address of `symbol` in this word.
                unsafe { self.write_word(self.load_bias + relocation.offset, replacement) }?;
            }
        }
        Ok(())
    }

    fn list_relocations(&self) -> impl Iterator<Item = &'static Relocation> {
        let tables = [(DT_JMPREL, DT_PLTRELSZ), (DT_RELA, DT_RELASZ)].into_iter();
        let read_table = |(table_tag, size_tag)| {
            let start = self.find_table(table_tag)? as *const Relocation;
            let count = self.find_dynamic_value(size_tag)? / size_of::<Relocation>();
            // SAFETY: the dynamic section gives the address and size of a mapped table.
            Some(unsafe { slice::from_raw_parts(start, count) })
        };
        tables.filter_map(read_table).flatten()
    }

    fn find_segment(&self, segment_type: u32) -> Option<&Elf64_Phdr> {
        self.segments
            .iter()
            .find(|segment| segment.p_type == segment_type)
    }

    fn find_dynamic_value(&self, tag: i64) -> Option<usize> {
        let segment = self.find_segment(libc::PT_DYNAMIC)?;
        let start = (self.load_bias + segment.p_vaddr as usize) as *const DynamicEntry;
        let count = segment.p_memsz as usize / size_of::<DynamicEntry>();
        // SAFETY: the segment is mapped, and is an array of these entries.
        let entries = unsafe { slice::from_raw_parts(start, count) };
        let mut entries = entries.iter().take_while(|entry| entry.tag != DT_NULL);
        entries
            .find(|entry| entry.tag == tag)
            .map(|entry| entry.value)
    }

    /// glibc relocates these addresses in place, unless the dynamic section is read-only.
    fn find_table(&self, tag: i64) -> Option<usize> {
        let address = self.find_dynamic_value(tag)?;
        Some(
            address
                + if address < self.load_bias {
                    self.load_bias
                } else {
                    0
                },
        )
    }

    /// # Safety
    /// `address` is the target of one of the object's relocations, and `value` is valid there.
    unsafe fn write_word(&self, address: usize, value: usize) -> io::Result<()> {
        // Prevents another thread from write-protecting the page before the store below.
        static PROTECTION_LOCK: Mutex<()> = Mutex::new(());
        let _guard = PROTECTION_LOCK
            .lock()
            .unwrap_or_else(PoisonError::into_inner);
        // SAFETY: `sysconf` has no preconditions.
        let page_size = unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize;
        let round_down = |address: usize| address - address % page_size;
        // After relocation, the loader makes this segment read-only, except for a trailing partial
        // page.
        let is_read_only = self
            .find_segment(libc::PT_GNU_RELRO)
            .is_some_and(|segment| {
                let start = self.load_bias + segment.p_vaddr as usize;
                (round_down(start)..round_down(start + segment.p_memsz as usize)).contains(&address)
            });
        let protect_page = |protection| {
            let page = round_down(address) as *mut c_void;
            // SAFETY: the page holds relocated data only, and stays readable.
            if is_read_only && unsafe { libc::mprotect(page, page_size, protection) } != 0 {
                return Err(io::Error::last_os_error());
            }
            Ok(())
        };
        protect_page(PROT_READ | PROT_WRITE)?;
        // SAFETY: the caller guarantees `address` and `value`; the word is aligned and now
        // writable.
        unsafe { (address as *mut usize).write_volatile(value) };
        protect_page(PROT_READ)
    }
}
