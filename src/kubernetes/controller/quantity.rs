//! Kubernetes quantities, such as `1.5Gi`, as numbers of bytes.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::PersistentVolumeClaim;
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;

use super::{Error, Result};

pub const STORAGE: &str = "storage";
const BINARY: [&str; 7] = ["", "Ki", "Mi", "Gi", "Ti", "Pi", "Ei"];
const DECIMAL: [&str; 10] = ["n", "u", "m", "", "k", "M", "G", "T", "P", "E"];

/// Rounds up to a whole byte, as Kubernetes does.
pub fn bytes(quantity: &Quantity) -> Result<i64> {
    parse(&quantity.0)
        .ok_or_else(|| Error::unusable(format!("{:?} is not a usable size; write one like 10Gi", quantity.0)))
}

/// The `storage` entry of a list of requests, limits or capacities.
pub fn storage(resources: Option<&BTreeMap<String, Quantity>>) -> Result<Option<i64>> {
    resources.and_then(|resources| resources.get(STORAGE)).map(bytes).transpose()
}

pub fn requested(claim: &PersistentVolumeClaim) -> Result<i64> {
    let requests = claim.spec.as_ref().and_then(|spec| spec.resources.as_ref()?.requests.as_ref());
    storage(requests)?.ok_or_else(|| Error::unusable("the claim has no size; set resources.requests.storage"))
}

/// In the largest binary unit that is exact.
pub fn quantity(bytes: i64) -> Quantity {
    let steps = if bytes == 0 { 0 } else { bytes.trailing_zeros() as usize / 10 };
    Quantity(format!("{}{}", bytes >> (10 * steps), BINARY[steps]))
}

fn parse(text: &str) -> Option<i64> {
    let text = text.strip_prefix('+').unwrap_or(text);
    let (number, suffix) = text.split_at(text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len()));
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    let digits: u128 = format!("{whole}{fraction}").parse().ok()?;
    let position = |units: &[&str]| units.iter().position(|unit| *unit == suffix);
    let (factor, exponent) = match (position(&BINARY), position(&DECIMAL)) {
        (Some(steps), _) => (1 << (10 * steps), 0),
        (_, Some(steps)) => (1, 3 * steps as i32 - 9),
        _ => (1, suffix.strip_prefix(['e', 'E'])?.parse().ok()?),
    };
    let exponent = exponent.checked_sub(fraction.len().try_into().ok()?)?;
    let (scaled, power) = (digits.checked_mul(factor)?, 10u128.checked_pow(exponent.unsigned_abs())?);
    let bytes = if exponent < 0 { scaled.div_ceil(power) } else { scaled.checked_mul(power)? };
    bytes.try_into().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_notation_gives_its_bytes_rounded_up() {
        let sizes = [("1Gi", 1 << 30), ("1.5Ki", 1536), ("5G", 5_000_000_000), ("1e3", 1000), ("1E", 10i64.pow(18))];
        for (text, expected) in sizes.into_iter().chain([("1288490188800m", 1_288_490_189), ("0", 0)]) {
            assert_eq!(parse(text), Some(expected), "{text}");
        }
    }

    #[test]
    fn what_is_no_size_or_too_large_is_refused() {
        for text in ["", "Gi", "-1", "1GB", "8Ei", "1e99", "1.2.3"] {
            assert_eq!(parse(text), None, "{text}");
        }
    }

    proptest::proptest! {
        #![proptest_config(crate::seeded())]
        #[test]
        fn a_written_size_reads_back(number in 0..i64::MAX, shift in 0..63) {
            let size = number >> shift << shift;
            assert_eq!(parse(&quantity(size).0), Some(size));
        }
    }
}
