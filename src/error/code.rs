//! A number for each kind of error, for callers in other languages.

use super::Error;

macro_rules! codes {
    ($($variant:ident = $number:literal $name:literal,)*) => {
        /// The kind of an [`Error`]. Its number and its name never change, and no kind is 0.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        #[repr(i32)]
        pub enum ErrorCode {
            $(#[doc = concat!("[`Error::", stringify!($variant), "`].")] $variant = $number,)*
        }

        impl ErrorCode {
            /// Every code, in the order of their numbers.
            pub const ALL: &'static [Self] = &[$(Self::$variant),*];

            /// The name, such as `out_of_memory`.
            pub const fn name(self) -> &'static str {
                match self { $(Self::$variant => $name),* }
            }
        }

        impl Error {
            /// The kind of this error.
            pub const fn code(&self) -> ErrorCode {
                match self { $(Self::$variant { .. } => ErrorCode::$variant),* }
            }
        }
    };
}

codes! {
    Layout = 1 "layout",
    Config = 2 "config",
    Region = 3 "region",
    DType = 4 "dtype",
    Shape = 5 "shape",
    Parameter = 6 "parameter",
    Missing = 7 "missing",
    SelfOverlap = 8 "self_overlap",
    Overlap = 9 "overlap",
    OverlapUndecided = 10 "overlap_undecided",
    Misaligned = 11 "misaligned",
    ReadOnly = 12 "read_only",
    WrongDevice = 13 "wrong_device",
    WrongBackend = 14 "wrong_backend",
    Placeholder = 15 "placeholder",
    NotPrepared = 16 "not_prepared",
    Limit = 17 "limit",
    OutOfMemory = 18 "out_of_memory",
    Unavailable = 19 "unavailable",
    DeviceLost = 20 "device_lost",
    Driver = 21 "driver",
    UnknownName = 22 "unknown_name",
    Conflict = 23 "conflict",
    RowFault = 24 "row_fault",
}
