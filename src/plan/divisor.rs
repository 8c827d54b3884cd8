//! Division by a value that is fixed for a launch, as a multiplication.

/// For `n` below 2³¹, `n / value` is `(mul_hi(n, multiplier) + n) >> shift`.
#[derive(Clone, Copy, Debug, Default, PartialEq, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub(crate) struct Divisor {
    pub value: u32,
    pub multiplier: u32,
    pub shift: u32,
}

impl Divisor {
    /// Dividends are below this.
    pub const LIMIT: u64 = 1 << 31;

    /// Values past the limit act as the limit, and so still give a quotient of 0.
    pub fn new(value: u64) -> Self {
        let value = value.clamp(1, Self::LIMIT);
        let shift = value.next_power_of_two().ilog2();
        let excess = (1 << shift) - value;
        let multiplier = if excess == 0 { 0 } else { (excess << 32) / value + 1 };
        Self { value: value as u32, multiplier: multiplier as u32, shift }
    }
}

#[cfg(test)]
mod tests {
    use super::Divisor;

    proptest::proptest! {
        #[test]
        fn divides_exactly(bits in 0..34_u32, seed: u64, n in 0..Divisor::LIMIT) {
            let value = (seed % (1 << bits)) + 1;
            let Divisor { multiplier, shift, .. } = Divisor::new(value);
            let multiple = n / value * value;
            for n in [n, multiple, multiple.saturating_sub(1), Divisor::LIMIT - 1] {
                let quotient = (((n * u64::from(multiplier)) >> 32) as u32 + n as u32) >> shift;
                assert_eq!(u64::from(quotient), n / value);
            }
        }
    }
}
