//! Finds where a cache's tensors share their memory, so that a move takes each byte once.

use arrayvec::ArrayVec;

use super::Cache;
use crate::format::DType;
use crate::tensor::overlap::{overlap, self_overlap};
use crate::tensor::{Layout, Tensor};

/// A page of bytes is viewed as heads of at most this size.
const WIDEST_HEAD: u64 = 1024;

impl<'m> Cache<'m> {
    /// Whether `v` is some of the columns of `k`, as in latent attention.
    pub(super) fn values_lie_in_keys(&self) -> bool {
        self.v.as_ref().is_some_and(|v| is_columns_of(v, &self.k))
    }

    /// Views the pages of this cache and of `dst` as plain bytes, if each is one run of them that is
    /// laid out alike in both. Engines keep a page's codes and scales together like that.
    pub(super) fn pages_as_bytes(&self, dst: &Self) -> Option<[Tensor<'m>; 2]> {
        let bytes = [self.page_bytes()?, dst.page_bytes()?];
        let [own, other] = [(self, &bytes[0]), (dst, &bytes[1])].map(|(cache, bytes)| {
            cache.tensors().map(|tensor| {
                let (layout, offset) = (tensor.layout(), tensor.address() - bytes.address());
                let encoding = (layout.dtype(), layout.scale(), tensor.scales().is_some());
                (encoding, offset, layout.run(), &layout.sizes[1..], &layout.steps[1..])
            })
        });
        let is_alike = own.eq(other);
        is_alike.then_some(bytes)
    }

    fn page_bytes(&self) -> Option<Tensor<'m>> {
        let tensors = ArrayVec::<_, 4>::from_iter(self.tensors());
        let first = tensors.iter().min_by_key(|tensor| tensor.address())?;
        let (pages, pitch) = (first.layout().sizes[0], first.layout().steps[0]);
        let (mut len, mut reach) = (0_u64, 0);
        for (index, tensor) in tensors.iter().enumerate() {
            let (layout, address) = (tensor.layout(), tensor.address());
            let is_apart = |other: &&Tensor<'_>| {
                overlap(layout, address, other.layout(), other.address()) == Some(false)
            };
            let fits = tensor.shape().len() == 4
                && (layout.sizes[0], layout.steps[0]) == (pages, pitch)
                && tensor.buffer().shares_addresses_with(first.buffer())
                && self_overlap(layout) == Some(false)
                && tensors[..index].iter().all(is_apart);
            if !fits || layout.is_empty() {
                return None;
            }
            len += tensor.dense_bytes() / pages;
            reach = reach.max(address - first.address() + layout.narrow(0, 0, 1).ok()?.extent());
        }
        if len != reach {
            return None;
        }
        let width = 1 << (len | WIDEST_HEAD).trailing_zeros();
        let (shape, strides) = ([pages, 1, len / width, width], [pitch, len, width, 1]);
        let layout = Layout::strided(DType::I8, &shape, &strides, first.layout().offset()).ok()?;
        Tensor::new(first.buffer().clone(), layout).ok()
    }
}

fn is_columns_of(part: &Tensor<'_>, whole: &Tensor<'_>) -> bool {
    let (own, other) = (part.layout(), whole.layout());
    let end = |tensor: &Tensor<'_>| tensor.address() + tensor.layout().extent();
    part.buffer().shares_addresses_with(whole.buffer())
        && (own.dtype(), own.run()) == (other.dtype(), other.run())
        && own.sizes[..3] == other.sizes[..3]
        && own.steps_equal(&other.steps)
        && (whole.address() <= part.address() && end(part) <= end(whole))
        && (part.address() - whole.address()).is_multiple_of(other.steps[3].max(1))
        && part.scales().is_none_or(|own| whole.scales().is_some_and(|all| is_columns_of(own, all)))
}
