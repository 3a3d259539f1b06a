//! C enums as integer newtypes, so that a code newer than this crate is still a value.

/// Declares a newtype. Each constant has its value, its name in C and the words that it displays as.
macro_rules! code {
    ($(#[$doc:meta])* $name:ident($type:ty) { $($constant:ident = $value:literal, $c:ident, $words:literal;)* }) => {
        $(#[$doc])*
        ///
        /// A code that this crate does not know is kept, and displays as `unknown (N)`.
        #[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub struct $name($type);

        impl $name {
            $(
                #[doc = concat!("`", stringify!($c), "`: ", $words, ".")]
                pub const $constant: Self = Self($value);
            )*

            /// The value with this number in C.
            #[inline]
            pub const fn from_code(code: $type) -> Self {
                Self(code)
            }

            /// Its number in C.
            #[inline]
            pub const fn code(self) -> $type {
                self.0
            }

            /// What it is called, if this crate knows it.
            pub const fn name(self) -> Option<&'static str> {
                match self.0 {
                    $($value => Some($words),)*
                    _ => None,
                }
            }

            #[cfg(test)]
            pub(crate) fn assumptions() -> Vec<(String, i64)> {
                vec![$((stringify!($c).to_owned(), $value),)*]
            }
        }

        impl std::fmt::Display for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                match self.name() {
                    Some(name) => f.pad(name),
                    None => f.pad(&format!("unknown ({})", self.0)),
                }
            }
        }

        impl std::fmt::Debug for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                std::fmt::Display::fmt(self, f)
            }
        }
    };
}

mod device;
mod queue;

pub use device::{Atomicity, GidType, LinkLayer, Mtu, NodeType, PortState, TransportType};
pub use queue::{EventKind, QueuePairState, Status};
