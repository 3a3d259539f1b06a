//! The local side of an operation.

use farside::Foreign;
use pyo3::prelude::*;

use crate::buffer::{Export, Use};
use crate::error::Result;
use crate::region::{Region, RegionRange};

pub enum Local {
    Foreign(Foreign),
    /// A region is passed on as what it is, since adapters have it registered already.
    Range(farside::RegionRange),
}

impl Local {
    /// Returns the length in bytes too.
    #[inline]
    pub fn of(object: &Bound<'_, PyAny>, purpose: Use) -> Result<(Self, usize)> {
        let range = if let Ok(range) = object.cast_exact::<RegionRange>() {
            range.get().inner.clone()
        } else if let Ok(region) = object.cast_exact::<Region>() {
            region.get().inner.get()?.range(..)?
        } else {
            let export = Export::of(object, purpose)?;
            let len = export.len();
            return Ok((Self::Foreign(export.into_foreign()), len));
        };
        let len = range.len();
        Ok((Self::Range(range), len))
    }
}

/// Evaluates `$work` with `$local` bound to the bytes of `$object`, without the GIL if they are many,
/// and then `$then` with its value.
macro_rules! with_local {
    ($object:expr, $purpose:ident, |$local:pat_param| $work:expr, $then:expr) => {{
        let py = $object.py();
        let _sweep = $crate::buffer::Sweep(py);
        match $crate::local::Local::of($object, $crate::buffer::Use::$purpose)? {
            ($crate::local::Local::Foreign($local), len) => {
                $then($crate::wait::moving(py, len, move || $work))
            }
            ($crate::local::Local::Range($local), len) => {
                $then($crate::wait::moving(py, len, move || $work))
            }
        }
    }};
}
pub(crate) use with_local;
