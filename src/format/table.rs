//! The one table of formats. Layouts, validation, the planners, and the constants of the C++ and
//! WGSL kernels all follow from it.

/// What a dtype's values are good for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Class {
    /// Activations and caches.
    Float,
    /// Caches, as codes that stand for a value only with their scale.
    Quantised,
    /// Positions and row indices.
    Integer,
    /// Bits that mean nothing here, and only move.
    Opaque,
}

/// Where a dtype's scale is kept.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ScaleHome {
    Nowhere,
    /// Outside the codes: [`Layout::scale`](crate::Layout::scale), and perhaps a tensor of scales.
    Layout,
    /// In this many bytes at the start of each block.
    Header(u64),
}

/// One row of the table. A dtype that is stored element by element has blocks of one.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Encoding {
    pub name: &'static str,
    pub class: Class,
    /// Elements in a block.
    pub len: u64,
    /// Bits in each element's code.
    pub bits: u64,
    /// What offsets and strides must be a multiple of: always a power of two.
    pub alignment: u64,
    pub scale: ScaleHome,
    /// It follows from the others, but every call asks for it many times.
    block_bytes: u64,
}

macro_rules! formats {
    ($($(#[$doc:meta])* $dtype:ident:
        $name:literal, $class:ident, $len:literal x $bits:literal, $alignment:literal, $scale:expr;
    )*) => {
        /// How a tensor's elements are stored.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum DType { $($(#[$doc])* $dtype),* }

        impl DType {
            /// Every dtype.
            pub const ALL: &'static [Self] = &[$(Self::$dtype),*];

            pub(crate) const fn format(self) -> &'static Encoding {
                use ScaleHome::*;
                const TABLE: &[Encoding] = &[$(Encoding {
                    name: $name,
                    class: Class::$class,
                    len: $len,
                    bits: $bits,
                    alignment: $alignment,
                    scale: $scale,
                    block_bytes: $scale.header_bytes() + $len * $bits / 8,
                }),*];
                &TABLE[self as usize]
            }
        }
    };
}

// Kernels and the C interface know a dtype by its row's number, so new rows go at the end.
formats! {
    //      name,     class,     elements x bits, alignment, scale
    /// IEEE single precision.
    F32:    "f32",    Float,      1 x 32, 4, Nowhere;
    /// IEEE half precision.
    F16:    "f16",    Float,      1 x 16, 2, Nowhere;
    /// bfloat16.
    Bf16:   "bf16",   Float,      1 x 16, 2, Nowhere;
    /// OCP 8-bit float without infinities, up to ±448, times the tensor's scale.
    F8E4M3: "f8e4m3", Quantised,  1 x 8,  1, Layout;
    /// 8-bit float up to ±57344, times the tensor's scale.
    F8E5M2: "f8e5m2", Quantised,  1 x 8,  1, Layout;
    /// ggml's blocks of 32 signed bytes and a scale.
    Q8_0:   "q8_0",   Quantised, 32 x 8,  2, Header(2);
    /// ggml's blocks of 32 4-bit codes and a scale.
    Q4_0:   "q4_0",   Quantised, 32 x 4,  2, Header(2);
    /// ggml's blocks of 32 4-bit codes, a scale and a minimum.
    Q4_1:   "q4_1",   Quantised, 32 x 4,  2, Header(4);
    /// ggml's blocks of 32 5-bit codes and a scale.
    Q5_0:   "q5_0",   Quantised, 32 x 5,  2, Header(2);
    /// ggml's blocks of 32 5-bit codes, a scale and a minimum.
    Q5_1:   "q5_1",   Quantised, 32 x 5,  2, Header(4);
    /// ggml's blocks of 32 indices into 16 uneven levels, and a scale.
    Iq4Nl:  "iq4_nl", Quantised, 32 x 4,  2, Header(2);
    /// Data, positions or row indices.
    I32:    "i32",    Integer,    1 x 32, 4, Nowhere;
    /// Positions or row indices.
    U32:    "u32",    Integer,    1 x 32, 4, Nowhere;
    /// Positions or row indices.
    I64:    "i64",    Integer,    1 x 64, 8, Nowhere;
    /// Bytes that are only copied. View a format that has no codec here, such as a k-quant, so.
    U8:     "u8",     Opaque,     1 x 8,  1, Nowhere;
    /// Pairs of bytes that are only copied.
    U16:    "u16",    Opaque,     1 x 16, 2, Nowhere;
    /// Signed bytes, times the tensor's scale.
    I8:     "i8",     Quantised,  1 x 8,  1, Layout;
    /// 4-bit floats up to ±6, times the tensor's scale. Byte `j` holds elements `2j` and `2j + 1`.
    E2M1:   "e2m1",   Quantised, 32 x 4,  2, Layout;
}

impl ScaleHome {
    const fn header_bytes(self) -> u64 {
        match self {
            Self::Header(bytes) => bytes,
            Self::Nowhere | Self::Layout => 0,
        }
    }
}

impl Encoding {
    /// Bytes of a block that come before its codes.
    pub const fn header_bytes(&self) -> u64 {
        self.scale.header_bytes()
    }

    pub const fn block_bytes(&self) -> u64 {
        self.block_bytes
    }
}
