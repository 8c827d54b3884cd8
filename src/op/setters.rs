//! The builder methods of the operations.

/// Declares methods that each set the fields that their arguments are named after.
macro_rules! setters {
    ($($(#[$doc:meta])* $method:ident($($field:ident: $type:ty),+);)*) => {$(
        $(#[$doc])*
        $(#[doc = concat!("Sets [`", stringify!($field), "`](#structfield.", stringify!($field), ").")])+
        pub fn $method(mut self, $($field: $type),+) -> Self {
            $(self.$field = $field.into();)+
            self
        }
    )*};
}

pub(super) use setters;
