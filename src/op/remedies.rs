//! What a cache keeps beside its codes to lose less: the balance of its keys, and exact copies of
//! the first and the latest tokens of each sequence. Both lie in one plane, whose dtype is `i32`:
//!
//! ```text
//! balance       f32 [H, 2, D]: each head's means and then its scales, where 0 stands for 1
//! sequence 0    u32 start, u32 tags[48], padding; bf16 keys [H, 48, D]; bf16 values [H, 48, Dv]
//! sequence 1    ...
//! ```
//!
//! A sequence is a page, and its copies are a direct-mapped cache of that page. Entry `n` can only
//! be in the line [`line_of`] gives, and is there if that line's tag is `n + 1`. A copy holds what
//! was quantised, after the balance and the Hadamard transform. The codes have every entry too, so a
//! line that another token has taken costs only precision.

use super::check::Accepts;
use super::heads::check_head_size;
use super::{Addressing, Memory, Operand, Role, Scale};
use crate::error::{Error, Result};
use crate::format::{DType, Quantiser};
use crate::tensor::{Layout, Tensor};

/// The lines for a sequence's first tokens, on which models rest their spare attention.
pub(crate) const FIRST_LINES: u32 = 4;
/// With those of the ring of latest tokens.
pub(crate) const LINES: u32 = 48;
const HEADER_BYTES: u64 = 256;
/// Kernels load eight elements at a time.
const ALIGNMENT: u64 = 16;

/// The line of an entry, in a sequence whose first token is entry `start`.
pub(crate) fn line_of(entry: u32, start: u32) -> u32 {
    match entry.wrapping_sub(start) < FIRST_LINES {
        true => entry % FIRST_LINES,
        false => FIRST_LINES + entry % (LINES - FIRST_LINES),
    }
}

/// K or V.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Half {
    Keys,
    Values,
}

/// What a plane holds.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct RemedyLayout {
    pub heads: u64,
    /// Of a key and of a value.
    pub sizes: [u64; 2],
    pub is_balanced: bool,
    /// Those that have copies.
    pub sequences: Option<u64>,
}

impl RemedyLayout {
    fn head_bytes(&self, rows: u64, size: u64) -> u64 {
        self.heads.saturating_mul(rows).saturating_mul(size)
    }

    pub fn balance_bytes(&self) -> u64 {
        if self.is_balanced { self.head_bytes(8, self.sizes[0]) } else { 0 }
    }

    pub fn sequence_bytes(&self) -> u64 {
        let both = self.sizes[0].saturating_add(self.sizes[1]);
        self.head_bytes(2 * u64::from(LINES), both).saturating_add(HEADER_BYTES)
    }

    pub fn plane(&self) -> Result<Layout> {
        if let Some(&size) = self.sizes.iter().find(|size| !size.is_multiple_of(8)) {
            let expected = "a multiple of 8, for a format that is balanced or exact";
            return Err(Error::parameter("the head size", size as f64, expected));
        }
        let copies = self.sequences.unwrap_or(0).saturating_mul(self.sequence_bytes());
        Layout::contiguous(DType::I32, &[self.balance_bytes().saturating_add(copies) / 4])
    }

    /// The same with the values that a plane of so many bytes has room for.
    pub fn with_values_in(self, bytes: u64) -> Self {
        let each =
            bytes.saturating_sub(self.balance_bytes()).checked_div(self.sequences.unwrap_or(0));
        let spare = each.unwrap_or(0).saturating_sub(self.sequence_bytes());
        let size = spare.checked_div(self.head_bytes(2 * u64::from(LINES), 1)).unwrap_or(0);
        Self { sizes: [self.sizes[0], self.sizes[1] + size], ..self }
    }
}

/// A cache's plane.
#[derive(Clone, Debug)]
pub(crate) struct RemedyPlane<'m> {
    pub tensor: Tensor<'m>,
    pub layout: RemedyLayout,
}

impl<'m> RemedyPlane<'m> {
    pub fn new(tensor: Tensor<'m>, layout: RemedyLayout) -> Result<Self> {
        let (plane, operand, address) = (layout.plane()?, Role::Remedies.name(), tensor.address());
        if tensor.dtype() != DType::I32 {
            return Err(Error::dtype(operand, tensor.dtype(), [DType::I32]));
        }
        if tensor.shape() != plane.shape() || tensor.layout().extent() != plane.extent() {
            let expected = format!("be {:?}, and dense", plane.shape());
            return Err(Error::Shape { operand, found: tensor.shape().into(), expected });
        }
        match address.is_multiple_of(ALIGNMENT) {
            true => Ok(Self { tensor, layout }),
            false => Err(Error::Misaligned { operand, address, alignment: ALIGNMENT }),
        }
    }
}

/// Where in the plane those of K or of V lie. At least one is there.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Remedies {
    /// The address of the first head's.
    pub balance: Option<u64>,
    pub copies: Option<Copies>,
    pub head_size: u64,
    /// The whole plane's address and bytes.
    pub(super) plane: (u64, u64),
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Copies {
    /// The addresses of the first sequence's header, and of its first head's first line.
    pub header: u64,
    pub lines: u64,
    /// The bytes from sequence to sequence.
    pub pitch: u64,
    /// The entries of a sequence. All sequences together have fewer than 2³¹.
    pub entries: u64,
    /// Whether a token that is written takes its line. Otherwise it only renews a copy that it has.
    /// A sequence's tokens are neighbours, padding aside, and the last of those that share a line takes it.
    pub claims: bool,
}

impl Copies {
    /// As a dense cache whose entries are lines, where `cache` is what they are copies of.
    pub fn view(&self, cache: &Operand) -> Operand {
        let ([sequences, _, heads, size], lines) = (cache.shape, u64::from(LINES));
        let strides = [self.pitch, 2 * size, 2 * size * lines, 2];
        bf16_view(self.lines, [sequences, lines, heads, size], strides)
    }
}

fn bf16_view(address: u64, shape: [u64; 4], strides: [u64; 4]) -> Operand {
    Operand {
        role: Role::Remedies,
        dtype: DType::Bf16,
        scale: Scale::None,
        addressing: Addressing::Direct,
        address,
        shape,
        strides,
        run: 1,
        scales: None,
        quantiser: Quantiser::new(),
    }
}

impl Remedies {
    /// Those of the heads from `first` on.
    pub fn of_heads(self, first: u64) -> Self {
        let skipped = first * self.head_size;
        let lines = |copies: Copies| copies.lines + skipped * 2 * u64::from(LINES);
        Self {
            balance: self.balance.map(|address| address + skipped * 8),
            copies: self.copies.map(|copies| Copies { lines: lines(copies), ..copies }),
            ..self
        }
    }

    /// The whole plane, as one row of bf16.
    pub fn plane(&self) -> Operand {
        bf16_view(self.plane.0, [1, 1, 1, self.plane.1 / 2], [0, 0, 0, 2])
    }

    pub fn only_balance(self) -> Option<Self> {
        self.balance.map(|_| Self { copies: None, ..self })
    }

    pub fn only_copies(self) -> Option<Self> {
        self.copies.map(|_| Self { balance: None, ..self })
    }

    pub fn claiming(self, claims: bool) -> Self {
        Self { copies: self.copies.map(|copies| Copies { claims, ..copies }), ..self }
    }
}

impl<'t, 'm> Memory<'t, 'm> {
    /// Takes what `plane` holds for `cache`.
    #[inline]
    pub(super) fn add_remedies(
        &mut self,
        plane: Option<&'t RemedyPlane<'m>>,
        half: Half,
        cache: &Operand,
    ) -> Result<Option<Remedies>> {
        let Some(RemedyPlane { tensor, layout }) = plane else { return Ok(None) };
        let ([pages, entries, heads, head_size], size) = (cache.shape, layout.sizes[half as usize]);
        let sequences = layout.sequences.unwrap_or(pages);
        if [pages, heads, head_size] != [sequences, layout.heads, size] {
            let expected = format!("be [{sequences}, N, {}, {size}], like its cache", layout.heads);
            return Err(self.wrong_shape(cache.role, expected));
        }
        check_head_size(head_size)?;
        let address = self.add(Role::Remedies, tensor, Accepts::Any)?.address;
        let (header, is_keys) = (address + layout.balance_bytes(), half == Half::Keys);
        let earlier = if is_keys { 0 } else { layout.sizes[0] };
        let copies = layout.sequences.map(|_| Copies {
            header,
            lines: header + HEADER_BYTES + layout.head_bytes(2 * u64::from(LINES), earlier),
            pitch: layout.sequence_bytes(),
            entries,
            claims: false,
        });
        if copies.is_some() {
            let slots = cache.addressed(Addressing::Slots).rows().count;
            Error::check_limit("the number of slots in an exact cache", slots, i32::MAX as u64)?;
        }
        let balance = (is_keys && layout.is_balanced).then_some(address);
        let plane = (address, tensor.layout().extent());
        let is_any = balance.is_some() || copies.is_some();
        Ok(is_any.then_some(Remedies { balance, copies, head_size, plane }))
    }
}
