//! Macros that declare C items and list them, so that none can escape the check against the headers.

/// Declares C structures under their C names.
///
/// A field whose name starts with `_` stands for members that are never read. `[partial]` marks a
/// structure whose size may differ from the header's. `as "a.b"` gives a member's path in C.
macro_rules! structures {
    ($(struct $name:ident $([$partial:ident])? { $($field:ident $(as $path:literal)?: $type:ty,)* })*) => {
        $(
            #[repr(C)]
            #[derive(Clone, Copy)]
            pub struct $name { $(pub $field: $type,)* }

            impl Default for $name {
                #[inline]
                fn default() -> Self {
                    // SAFETY: every field is an integer, a raw pointer, an optional function or an
                    // aggregate of those, for all of which zero is a value.
                    unsafe { std::mem::zeroed() }
                }
            }
        )*

        /// C expressions, each with the value that these declarations assume.
        #[cfg(test)]
        pub fn assumptions() -> Vec<(String, i64)> {
            let mut all = Vec::new();
            $(
                let name = stringify!($name);
                if stringify!($($partial)?).is_empty() {
                    all.push((format!("sizeof(struct {name})"), size_of::<$name>() as i64));
                }
                $(
                    let path = [$($path,)? stringify!($field)][0];
                    if !path.starts_with('_') {
                        let offset = std::mem::offset_of!($name, $field) as i64;
                        all.push((format!("offsetof(struct {name}, {path})"), offset));
                        let size = size_of::<$type>() as i64;
                        all.push((format!("sizeof(((struct {name} *)0)->{path})"), size));
                    }
                )*
            )*
            all
        }
    };
}

/// Declares C constants under their C names.
macro_rules! constants {
    ($($type:ty { $($name:ident = $value:expr,)* })*) => {
        $($(pub const $name: $type = $value;)*)*

        /// C expressions, each with the value that these declarations assume.
        #[cfg(test)]
        pub fn assumptions() -> Vec<(String, i64)> {
            vec![$($((stringify!($name).to_owned(), $name as i64),)*)*]
        }
    };
}
