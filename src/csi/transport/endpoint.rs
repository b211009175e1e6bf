//! The socket's address, in each way that people and orchestrators spell it.

use std::fmt;
use std::path::Path;
use std::str::FromStr;

use super::Error;

/// The path of a Unix socket: `unix:///a/b`, `unix:/a/b` or `/a/b`; relative, `unix://a/b`, `unix:a/b` or `a/b`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Endpoint(String);

impl Endpoint {
    /// The one that was given, or else the orchestrator's `CSI_ENDPOINT`, or else the default.
    pub fn or_default(given: Option<Self>) -> Result<Self, String> {
        let named = crate::settings::variable("CSI_ENDPOINT").unwrap_or("/run/stowage/csi.sock".into());
        given.map_or_else(|| named.parse().map_err(|error| format!("CSI_ENDPOINT: {error}")), Ok)
    }

    pub fn path(&self) -> &Path {
        Path::new(&self.0)
    }

    pub(super) fn folder_and_name(&self) -> (&Path, &str) {
        let (folder, name) = self.0.split_at(self.0.rfind('/').map_or(0, |slash| slash + 1));
        (Path::new(if folder.is_empty() { "." } else { folder }), name)
    }
}

impl FromStr for Endpoint {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let text = text.trim();
        let refuse = |problem| Err(Error::Endpoint { endpoint: text.to_owned(), problem });
        let path = match text.split_once(':') {
            Some((scheme, rest)) if scheme.eq_ignore_ascii_case("unix") => rest.strip_prefix("//").unwrap_or(rest),
            // As in a URL, a colon before any slash ends a scheme. That also catches `localhost:9000`.
            Some((scheme, _)) if !scheme.contains('/') => return refuse("is not a Unix socket"),
            _ => text,
        };
        let endpoint = Self(path.trim_start().to_owned());
        match endpoint.folder_and_name() {
            _ if endpoint.0.is_empty() => refuse("has no path"),
            _ if endpoint.0.contains(char::is_control) => refuse("contains a control character"),
            (_, "" | "." | "..") => refuse("names a folder"),
            _ => Ok(endpoint),
        }
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "unix://{}", self.0)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn what_is_not_a_socket_path_is_refused_with_the_cause_and_the_fix() {
        for (problem, texts) in [
            ("has no path", &["", " \r\n", "unix:", "unix://"][..]),
            ("is not a Unix socket", &["tcp://127.0.0.1:9000", "localhost:9000", ":9000", "unix-abstract:csi"]),
            ("names a folder", &["/", "unix:///run/", ".", "a/.."]),
            ("contains a control character", &["/a\0b", "/a\nb"]),
        ] {
            for text in texts {
                let message = text.parse::<Endpoint>().unwrap_err().to_string();
                assert!(message.contains(problem) && message.contains("such as unix:///"), "{text:?}: {message}");
            }
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn every_spelling_gives_the_same_path(
            scheme in "([uU][nN][iI][xX]:(//)?)?",
            path in "/?([a-z.é]{1,5}/){0,3}[a-z@%][a-z .]{0,5}k",
            before in "[ \t]{0,2}",
            after in "[ \t\r\n]{0,3}",
        ) {
            let endpoint: Endpoint = format!("{before}{scheme}{path}{after}").parse()?;
            prop_assert_eq!(endpoint.path(), Path::new(&path));
        }

        #[test]
        fn whatever_is_accepted_prints_as_the_same_endpoint(text in "(unix|tcp|[:/. \n\u{0}aé]){0,8}") {
            if let Ok(endpoint) = text.parse::<Endpoint>() {
                prop_assert_eq!(endpoint.to_string().parse::<Endpoint>()?, endpoint);
            }
        }
    }
}
