//! Memory on a device, owned or borrowed.

use std::fmt;
use std::sync::Arc;

use crate::backend::Shared;
use crate::backend::host::HostBytes;
use crate::device::Device;
use crate::error::{Error, LayoutError, Result};

/// Bytes on a [`Device`]. Clones share the memory.
///
/// `'m` is how long the memory is lent: `'static` where the buffer owns it. Dropping a buffer
/// while work on it is in flight is safe; the memory is freed after that work.
#[derive(Clone)]
pub struct Buffer<'m> {
    pub(crate) device: Device,
    /// Where byte 0 lies: a pointer, or an offset in the storage where there are no pointers.
    pub(crate) address: u64,
    pub(crate) len: u64,
    pub(crate) writable: bool,
    pub(crate) storage: Storage<'m>,
}

#[derive(Clone)]
pub(crate) enum Storage<'m> {
    /// No memory, only an identity.
    Placeholder(Arc<()>),
    Host(HostBytes<'m>),
    /// Device memory at the buffer's address, and whatever keeps it alive.
    Pointer(#[allow(dead_code, reason = "held to be dropped")] Option<Arc<dyn Shared + 'm>>),
    #[cfg(feature = "wgpu")]
    Wgpu(crate::backend::wgpu::Allocation),
}

impl<'m> Storage<'m> {
    #[inline]
    pub fn host(&self) -> Option<&HostBytes<'m>> {
        if let Self::Host(memory) = self { Some(memory) } else { None }
    }
}

impl Buffer<'_> {
    /// The length in bytes.
    pub fn len(&self) -> u64 {
        self.len
    }

    /// Whether the length is 0.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The device that the buffer belongs to.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// Overwrites the bytes from `offset` on, after all work launched so far.
    pub fn write<T: bytemuck::NoUninit>(&self, offset: u64, data: &[T]) -> Result<()> {
        let bytes = self.bytes_to_write(offset, data)?;
        if bytes.is_empty() { Ok(()) } else { self.device.engine().write(self, offset, bytes) }
    }

    /// [`write`](Self::write), in the order of the device's own stream but without waiting for it.
    /// `data` is copied before this returns. It suits a step's positions and slots.
    pub fn enqueue_write<T: bytemuck::NoUninit>(&self, offset: u64, data: &[T]) -> Result<()> {
        let bytes = self.bytes_to_write(offset, data)?;
        if bytes.is_empty() {
            Ok(())
        } else {
            self.device.engine().enqueue_write(self, offset, bytes)
        }
    }

    /// Reads `len` bytes from `offset` on, after all work launched so far. A pending row fault
    /// is [`Error::RowFault`], and reading again then gives the bytes.
    pub async fn read_async(&self, offset: u64, len: u64) -> Result<Vec<u8>> {
        self.check_range(offset, len)?;
        if len == 0 {
            return Ok(Vec::new());
        }
        let bytes = self.device.engine().read(self, offset, len).await?;
        self.device.check_row_fault().map(|()| bytes)
    }

    /// [`read_async`](Self::read_async), blocking.
    #[cfg(not(target_arch = "wasm32"))]
    pub fn read(&self, offset: u64, len: u64) -> Result<Vec<u8>> {
        pollster::block_on(self.read_async(offset, len))
    }

    pub(crate) fn is_placeholder(&self) -> bool {
        matches!(self.storage, Storage::Placeholder(_))
    }

    /// Whether addresses in the two buffers, which are of one device, can be compared.
    pub(crate) fn shares_addresses_with(&self, other: &Buffer<'_>) -> bool {
        match (&self.storage, &other.storage) {
            (Storage::Host(_), Storage::Host(_)) | (Storage::Pointer(_), Storage::Pointer(_)) => {
                true
            }
            (Storage::Placeholder(a), Storage::Placeholder(b)) => Arc::ptr_eq(a, b),
            #[cfg(feature = "wgpu")]
            (Storage::Wgpu(a), Storage::Wgpu(b)) => a.buffer == b.buffer,
            _ => false,
        }
    }

    pub(crate) fn require_memory(&self) -> Result<()> {
        if self.is_placeholder() { Err(Error::Placeholder { operand: "buffer" }) } else { Ok(()) }
    }

    fn bytes_to_write<'d, T: bytemuck::NoUninit>(
        &self,
        offset: u64,
        data: &'d [T],
    ) -> Result<&'d [u8]> {
        let bytes: &[u8] = bytemuck::try_cast_slice(data).unwrap_or_default();
        self.check_range(offset, bytes.len() as u64)?;
        if self.writable { Ok(bytes) } else { Err(Error::ReadOnly { operand: "buffer" }) }
    }

    fn check_range(&self, offset: u64, len: u64) -> Result<()> {
        self.require_memory()?;
        let end = offset.saturating_add(len);
        if end > self.len {
            return Err(LayoutError::OutOfBounds { end, available: self.len }.into());
        }
        Ok(())
    }
}

impl fmt::Debug for Buffer<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Buffer")
            .field("backend", &self.device.backend())
            .field("len", &self.len)
            .field("writable", &self.writable)
            .finish_non_exhaustive()
    }
}

/// `len` zeroed values on the host, or an error where `vec!` would abort.
pub(crate) fn zeroed_vec<T: bytemuck::Zeroable>(len: u64) -> Result<Vec<T>> {
    let values = usize::try_from(len).ok().and_then(|len| bytemuck::try_zeroed_vec(len).ok());
    values.ok_or(Error::OutOfMemory { bytes: len.saturating_mul(size_of::<T>() as u64) })
}
