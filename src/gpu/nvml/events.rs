//! The open library, and the events that it delivers.

use std::cell::{Cell, RefCell};
use std::ffi::c_void;
use std::{mem, ptr};

use nvml_wrapper::error::{NvmlError, nvml_sym, nvml_try};
use nvml_wrapper::{Device, Nvml};

use crate::model::PciAddress;

const NO_INSTANCE: u32 = u32::MAX;

pub(super) struct Event {
    pub address: PciAddress,
    /// Bits, as in `health::event`.
    pub kind: u64,
    /// For an XID, its number.
    pub data: u64,
    /// The GPU instance that it is confined to.
    pub instance: Option<u32>,
}

/// The open library with its event set. The wrapper's set frees itself when one GPU refuses to
/// join, knows none of the newer events, and does not say which MIG instance one is of.
pub(super) struct Library {
    nvml: Nvml,
    /// Null until a GPU is watched.
    set: Cell<*mut c_void>,
    watched: RefCell<Vec<(*mut c_void, PciAddress)>>,
}

impl Library {
    pub(super) fn new(nvml: Nvml) -> Self {
        Self { nvml, set: Cell::new(ptr::null_mut()), watched: RefCell::default() }
    }

    pub(super) fn device(&self, address: PciAddress) -> Result<Device<'_>, NvmlError> {
        self.nvml.device_by_pci_bus_id(address.to_string())
    }

    /// Subscribes to those of `kinds` that the GPU supports, unless that is done already.
    pub(super) fn watch(&self, device: &Device, address: PciAddress, kinds: u64) -> Result<(), NvmlError> {
        let library = self.nvml.lib();
        // SAFETY: the handle is only compared, and passed back to the library while it is open.
        let handle = unsafe { device.handle() };
        if self.watched.borrow().contains(&(handle.cast(), address)) {
            return Ok(());
        }
        if self.set.get().is_null() {
            let create = nvml_sym(library.nvmlEventSetCreate.as_ref())?;
            let mut set = ptr::null_mut();
            // SAFETY: the library is open, and the call writes one pointer.
            nvml_try(unsafe { create(&mut set) })?;
            self.set.set(set.cast());
        }
        let supported_kinds = nvml_sym(library.nvmlDeviceGetSupportedEventTypes.as_ref())?;
        let mut supported = 0;
        // SAFETY: the handle is one of this library's, and the call writes one integer.
        nvml_try(unsafe { supported_kinds(handle, &mut supported) })?;
        let register = nvml_sym(library.nvmlDeviceRegisterEvents.as_ref())?;
        // SAFETY: the handle and the set are this library's, and the set is freed only on drop.
        nvml_try(unsafe { register(handle, kinds & supported, self.set.get().cast()) })?;
        self.watched.borrow_mut().push((handle.cast(), address));
        Ok(())
    }

    /// An event that is waiting.
    pub(super) fn next_event(&self) -> Option<Event> {
        let wait = self.nvml.lib().nvmlEventSetWait_v2.as_ref().ok().filter(|_| !self.set.get().is_null())?;
        // SAFETY: the set is live, and the struct is a pointer and integers, for which zero is valid.
        let data = unsafe {
            let mut data = mem::zeroed();
            nvml_try(wait(self.set.get().cast(), &mut data, 0)).ok()?;
            data
        };
        Some(Event {
            address: self.watched.borrow().iter().find(|(handle, _)| *handle == data.device.cast())?.1,
            kind: data.eventType,
            data: data.eventData,
            instance: Some(data.gpuInstanceId).filter(|id| *id != NO_INSTANCE),
        })
    }
}

impl Drop for Library {
    fn drop(&mut self) {
        if let Ok(free) = &self.nvml.lib().nvmlEventSetFree
            && !self.set.get().is_null()
        {
            // SAFETY: the set is live and not used again, and `nvml` shuts down only after this.
            unsafe { free(self.set.get().cast()) };
        }
    }
}
