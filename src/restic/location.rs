//! Where a repository lies, written as for restic.

use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;

use reqwest::Url;
use serde::{Deserialize, Serialize};

const FORMS: &str = "write a folder's absolute path, s3:https://HOST/BUCKET/PREFIX or rest:https://HOST/PATH";
const LOGIN_APART: &str = "give the login in restic's variables, such as RESTIC_REST_PASSWORD or AWS_SECRET_ACCESS_KEY";

/// It may hold a password, and shows none.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub enum Location {
    Folder(PathBuf),
    /// The prefix is empty or ends in a slash.
    S3 {
        endpoint: String,
        bucket: String,
        prefix: String,
    },
    /// The URL ends in a slash.
    Rest(String),
}

impl FromStr for Location {
    /// It never quotes the text.
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let text = text.trim().trim_matches(['"', '\'']);
        let (scheme, rest) = text.split_once(':').filter(|_| !text.starts_with('/')).unwrap_or(("local", text));
        match scheme.to_ascii_lowercase().as_str() {
            "local" if rest.starts_with('/') => Ok(Self::Folder(PathBuf::from(rest).components().collect())),
            "s3" => s3(rest),
            "rest" => Ok(Self::Rest(format!("{}/", url(rest)?.as_str().trim_end_matches('/')))),
            _ => Err(FORMS),
        }
    }
}

fn url(text: &str) -> Result<Url, &'static str> {
    let is_plain = |url: &Url| matches!(url.scheme(), "http" | "https") && url.query().or(url.fragment()).is_none();
    let url = Url::parse(text).ok().filter(is_plain).ok_or(FORMS)?;
    // A slash in a password would make a path of it, which messages show.
    if url.path().contains('@') { Err(LOGIN_APART) } else { Ok(url) }
}

fn s3(text: &str) -> Result<Location, &'static str> {
    let (scheme, rest) = text.split_once("://").unwrap_or(("https", text.trim_start_matches('/')));
    if rest.contains('@') {
        return Err(LOGIN_APART);
    }
    let mut parts = rest.split('/').filter(|part| !part.is_empty());
    let endpoint = url(&format!("{scheme}://{}", parts.next().unwrap_or_default()))?;
    let is_name = |name: &&str| name.chars().all(|c| c.is_ascii_alphanumeric() || "-._".contains(c));
    let bucket =
        parts.next().filter(is_name).ok_or("name the host and then the bucket, as in s3:https://HOST/BUCKET")?;
    if parts.clone().chain([bucket]).any(|part| part.chars().all(|c| c == '.')) {
        return Err(FORMS);
    }
    Ok(Location::S3 {
        endpoint: endpoint.into(),
        bucket: bucket.into(),
        prefix: parts.flat_map(|part| [part, "/"]).collect(),
    })
}

impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Folder(path) => path.display().fmt(f),
            Self::S3 { endpoint, bucket, prefix } => {
                write!(f, "s3:{}", format!("{endpoint}{bucket}/{prefix}").trim_end_matches('/'))
            }
            Self::Rest(url) => {
                let url = Url::parse(url).map_err(|_| fmt::Error)?;
                write!(f, "rest:{}{}", url.origin().ascii_serialization(), url.path())
            }
        }
    }
}

impl fmt::Debug for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn shown(text: &str) -> Result<String, &'static str> {
        text.parse::<Location>().map(|location| location.to_string())
    }

    #[test]
    fn the_forms_of_restic_are_read() {
        for text in ["s3:example.test/b/p", "s3://example.test/b/p/", " S3:https://example.test//b/p\n"] {
            assert_eq!(shown(text).unwrap(), "s3:https://example.test/b/p", "{text}");
        }
        assert_eq!(shown("s3:http://127.0.0.1:9000/b").unwrap(), "s3:http://127.0.0.1:9000/b");
        assert_eq!(shown("local:/srv/a:b/").unwrap(), "/srv/a:b");
        assert_eq!(shown("rest:https://me:secret@example.test:8000/r").unwrap(), "rest:https://example.test:8000/r/");
    }

    #[test]
    fn anything_else_is_refused() {
        for text in
            ["", "backups", "s3://bucket", "s3:https://k:s@example.test/b", "s3:h/b/..", "sftp:h:/p", "https://h/p"]
        {
            assert!(shown(text).is_err(), "{text}");
        }
        for text in ["rest:https://me:/secret@host/r", "rest:https://me:12/x@host", "s3:https://k:1/s@host/b"] {
            assert_eq!(shown(text), Err(LOGIN_APART), "{text}");
        }
    }
}
