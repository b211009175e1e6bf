//! The project's API token.

use secrecy::SecretString;

use super::error::{Error, Result};
use crate::backend::http::{self, Secret, Unreadable};

pub fn read(token: &Secret) -> Result<SecretString> {
    let unreadable = |Unreadable { path, cause }| Error::NoToken(format!("cannot be read from {path:?} ({cause})"));
    let token = token.read().map_err(unreadable)?;
    if !http::is_token(&token) {
        return Err(Error::NoToken("is empty, or has a space or a control character in it".into()));
    }
    Ok(token)
}
