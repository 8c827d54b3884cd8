//! The names of operands.

macro_rules! roles {
    ($($role:ident = $name:literal),* $(,)?) => {
        /// An operand's part in its operation.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        pub(crate) enum Role { $($role),* }

        impl Role {
            pub const ALL: &'static [Self] = &[$(Self::$role),*];

            pub const fn name(self) -> &'static str {
                match self { $(Self::$role => $name),* }
            }
        }
    };
}

roles! {
    Base = "base", Src = "src", SrcNorm = "src_norm", Dst = "dst",
    Q = "q", QNorm = "q_norm", QOut = "q_out", QCopy = "q_copy",
    K = "k", KNorm = "k_norm", KOut = "k_out", KCache = "k_cache",
    V = "v", VNorm = "v_norm", VOut = "v_out", VCache = "v_cache",
    Cache = "cache", Positions = "positions", Deltas = "deltas", CosSin = "cos_sin",
    Rows = "rows", Pages = "pages", From = "from", To = "to",
    Out = "out", Lse = "lse", Lengths = "lengths", Starts = "starts", Mask = "mask", Sinks = "sinks",
    Scratch = "scratch", Remedies = "remedies",
    SrcBias = "src_bias", QBias = "q_bias", KBias = "k_bias", VBias = "v_bias",
    SrcScales = "src.scales", DstScales = "dst.scales", CacheScales = "cache.scales",
    QOutScales = "q_out.scales", QCopyScales = "q_copy.scales",
    KOutScales = "k_out.scales", KCacheScales = "k_cache.scales",
    VOutScales = "v_out.scales", VCacheScales = "v_cache.scales",
}

impl Role {
    /// The role of this operand's scales, if it can hold codes.
    pub const fn scales(self) -> Option<Self> {
        Some(match self {
            Self::Src => Self::SrcScales,
            Self::Dst => Self::DstScales,
            Self::Cache => Self::CacheScales,
            Self::QOut => Self::QOutScales,
            Self::QCopy => Self::QCopyScales,
            Self::KOut => Self::KOutScales,
            Self::KCache => Self::KCacheScales,
            Self::VOut => Self::VOutScales,
            Self::VCache => Self::VCacheScales,
            _ => return None,
        })
    }

    /// The roles of the weight and the bias in the lane that reads this operand.
    pub const fn norm_roles(self) -> [Self; 2] {
        match self {
            Self::Q => [Self::QNorm, Self::QBias],
            Self::K => [Self::KNorm, Self::KBias],
            Self::V => [Self::VNorm, Self::VBias],
            _ => [Self::SrcNorm, Self::SrcBias],
        }
    }
}
