//! Sizes, and the range of them that a caller accepts.

use std::fmt;

use super::{Error, Result};

/// A number of bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, serde::Serialize, serde::Deserialize)]
pub struct Size(pub u64);

impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const UNITS: [&str; 6] = ["KiB", "MiB", "GiB", "TiB", "PiB", "EiB"];
        let mut scales = UNITS.iter().zip(1..7).map(|(unit, power)| (unit, 1u64 << (10 * power)));
        match scales.rfind(|(_, bytes)| self.0 >= *bytes) {
            None => write!(f, "{} bytes", self.0),
            Some((unit, bytes)) if self.0.is_multiple_of(bytes) => write!(f, "{} {unit}", self.0 / bytes),
            Some((unit, bytes)) => write!(f, "{:.1} {unit} ({} bytes)", self.0 as f64 / bytes as f64, self.0),
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, serde::Serialize, serde::Deserialize)]
pub struct SizeRange {
    required: Option<Size>,
    limit: Option<Size>,
}

impl SizeRange {
    /// Zero leaves a bound open.
    pub fn new(required_bytes: i64, limit_bytes: i64) -> Result<Self> {
        let bad = |problem| Error::BadField { field: "capacity_range", problem };
        let bound = |bytes: i64| match u64::try_from(bytes) {
            Ok(bytes) => Ok((bytes > 0).then_some(Size(bytes))),
            Err(_) => Err(bad(format!("has the negative size {bytes}; give a positive one, or zero for any"))),
        };
        match (bound(required_bytes)?, bound(limit_bytes)?) {
            (Some(required), Some(limit)) if limit < required => {
                Err(bad(format!("requires {required} but is limited to {limit}; raise or remove the limit")))
            }
            (required, limit) => Ok(Self { required, limit }),
        }
    }

    pub fn required(self) -> Option<Size> {
        self.required
    }

    pub fn admits(self, size: Size) -> bool {
        self.required.is_none_or(|required| size >= required) && self.limit.is_none_or(|limit| size <= limit)
    }

    /// The size that an expansion ends at. A volume that is large enough stays as it is, whatever the limit.
    pub fn grow(self, present: Size, step: u64) -> Result<Size> {
        if self.required.is_none_or(|required| required <= present) {
            return Ok(present);
        }
        self.choose(present, step, (present, "its present size"))
    }

    /// Chooses a multiple of `step` bytes that is in the range and no less than `minimum`, which `reason` explains.
    /// With nothing required it is as near to `default` as the limit allows.
    pub fn choose(self, default: Size, step: u64, (minimum, reason): (Size, &'static str)) -> Result<Size> {
        let limit = self.limit.unwrap_or(Size(i64::MAX.unsigned_abs()));
        let wanted = self.required.unwrap_or(default.min(Size(limit.0 / step * step)));
        let size = Size(wanted.max(minimum).0.next_multiple_of(step));
        if size <= limit {
            return Ok(size);
        }
        let reason = if minimum > wanted { reason } else { "a whole number of blocks" };
        Err(Error::OverLimit { minimum: size, reason, limit })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::seeded;

    fn bytes() -> impl Strategy<Value = i64> {
        prop_oneof![Just(0), Just(i64::MAX), 0i64..20_000, any::<i64>()]
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn a_chosen_size_is_in_the_range(required in bytes(), limit in bytes(), minimum in 1u64..10_000) {
            let chosen = SizeRange::new(required, limit)
                .and_then(|range| Ok((range, range.choose(Size(16_384), 4096, (Size(minimum), ""))?)));
            match chosen {
                Ok((range, size)) => {
                    prop_assert!(range.admits(size) && size.0 >= minimum && size.0.is_multiple_of(4096));
                    prop_assert!(i64::try_from(size.0).is_ok());
                }
                Err(_) => {
                    let smallest = required.unsigned_abs().max(minimum).next_multiple_of(4096);
                    let largest = if limit == 0 { i64::MAX } else { limit };
                    prop_assert!(required < 0 || limit < 0 || smallest > largest.unsigned_abs());
                }
            }
        }
    }
}
