//! Sizes as people type and read them.

use bytesize::ByteSize;

use crate::volume::Size;

/// A smaller number without a unit was probably meant as megabytes or gigabytes.
const SMALLEST_WITHOUT_UNIT: u64 = 1 << 20;

/// As in Kubernetes, `G` is 1000³ bytes and `Gi` is 1024³. Letter case, spaces and a final `B` do not matter.
pub fn parse(text: &str) -> Result<Size, String> {
    let text = text.trim();
    match text.parse() {
        Ok(ByteSize(1..SMALLEST_WITHOUT_UNIT)) if text.parse::<u64>().is_ok() => {
            Err(format!("add a unit, as in {text}G or {text}MiB"))
        }
        Ok(ByteSize(bytes @ 1..)) if i64::try_from(bytes).is_ok() => Ok(Size(bytes)),
        _ => Err("write a size above zero and below 8EiB, such as 10G, 512MiB or 1.5T".into()),
    }
}

pub fn show(size: Size) -> String {
    ByteSize(size.0).display().iec().to_string()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::seeded;

    #[test]
    fn the_usual_spellings_have_their_usual_values() {
        let spellings = [
            ("10G", 10_000_000_000),
            ("10GiB", 10_737_418_240),
            ("10 gi", 10_737_418_240),
            ("1.5T\n", 1_500_000_000_000),
            ("1048576", 1_048_576),
            ("10B", 10),
        ];
        for (text, bytes) in spellings {
            assert_eq!(parse(text), Ok(Size(bytes)), "{text:?}");
        }
    }

    #[test]
    fn what_is_no_size_is_refused() {
        for text in ["", "G", "0", "0G", "-1G", "1.5", "1,5G", "1e9", "10GG", "10 gigs", "8Ei", "99999999999999999999G"]
        {
            assert!(parse(text).is_err_and(|error| error.contains("such as 10G")), "{text:?}");
        }
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn case_and_spaces_do_not_change_a_size(
            quarters in 1u64..20_000,
            unit in "[kmgtKMGT][iI]?[bB]?",
            (before, between, after) in ("[ \t]?", " {0,2}", "( |\r?\n)?"),
        ) {
            let lower = unit.to_lowercase();
            let base: u64 = if lower.contains('i') { 1024 } else { 1000 };
            let power = "kmgt".find(&lower[..1]).unwrap() as u32 + 1;
            let text = format!("{before}{}{between}{unit}{after}", quarters as f64 / 4.0);
            prop_assert_eq!(parse(&text), Ok(Size(quarters * base.pow(power) / 4)));
        }

        #[test]
        fn a_small_number_needs_a_unit(number in 1..SMALLEST_WITHOUT_UNIT) {
            let advice = format!("add a unit, as in {number}G or {number}MiB");
            prop_assert_eq!(parse(&format!("{number}\n")), Err(advice));
        }

        #[test]
        fn a_size_that_is_shown_can_be_typed_back(bytes in (10u32..60).prop_flat_map(|bits| 1..1u64 << bits)) {
            prop_assert!(parse(&show(Size(bytes))).unwrap().0.abs_diff(bytes) <= bytes / 19);
        }
    }
}
