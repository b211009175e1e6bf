//! Shows an error with all that caused it. Libraries often keep the telling part in an error's source.

use std::error::Error;

/// A cause that an earlier text already quotes is left out.
pub fn explain(error: &(dyn Error + 'static)) -> String {
    let causes = std::iter::successors(error.source(), |&cause| cause.source()).map(ToString::to_string);
    causes.fold(error.to_string(), |text, cause| if text.contains(&cause) { text } else { format!("{text}: {cause}") })
}
