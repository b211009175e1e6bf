//! Where the controllers are, and how to prove ourselves to them.

use std::time::Duration;

use reqwest::{Certificate, Client, Identity, RequestBuilder, Url};
use secrecy::{ExposeSecret, SecretString};

use super::error::{Error, Result};
use crate::http::{self, Secret};

/// A controller that died with its node sends no reset, and the next one should be tried soon.
const CONNECT_TIME: Duration = Duration::from_secs(2);
const UNACKED_TIME: Duration = Duration::from_secs(5);

pub struct Connection {
    pub controllers: Vec<Url>,
    pub user: Option<(String, SecretString)>,
    pub token: Option<Secret>,
    pub root_ca: Option<Secret>,
    /// A certificate and its key.
    pub identity: Option<(Secret, Secret)>,
    pub skips_verification: bool,
    pub rate_limit: Option<RateLimit>,
}

#[derive(Clone, Copy)]
pub struct RateLimit {
    pub interval: Duration,
    pub burst: u32,
}

fn read(secret: &Secret) -> Result<SecretString> {
    secret.read(|path, cause| Error::BadSetting(format!("cannot read {path:?}: {cause}; correct the path")))
}

/// Gives at least one URL. The error quotes nothing, since a URL may hold a password.
pub fn parse_controllers(list: &str, has_tls: bool) -> Result<Vec<Url>> {
    let given = list.split([',', '\n']).map(str::trim).filter(|text| !text.is_empty());
    let urls: Option<Vec<_>> = given.map(|text| parse_url(text, has_tls)).collect();
    let advice = "write the LINSTOR controllers as host, host:port or an http, https or linstor:// URL, with commas";
    urls.filter(|urls| !urls.is_empty()).ok_or_else(|| Error::BadSetting(advice.into()))
}

fn parse_url(text: &str, has_tls: bool) -> Option<Url> {
    let (scheme, rest) = text.split_once("://").unwrap_or(("linstor", text));
    let (scheme, usual_port) = match (scheme.to_lowercase().as_str(), has_tls) {
        ("http", _) | ("linstor", false) => ("http", 3370),
        ("https" | "linstor+ssl", _) | ("linstor", true) => ("https", 3371),
        _ => return None,
    };
    // Under a scheme that it knows, the parser would forget a port of 80 or 443.
    let port = Url::parse(&format!("linstor://{rest}")).ok()?.port().unwrap_or(usual_port);
    let mut url = Url::parse(&format!("{scheme}://{rest}")).ok()?;
    url.set_port(Some(port)).ok().map(|()| url)
}

pub struct Certificates {
    root_ca: Option<SecretString>,
    identity: Option<SecretString>,
}

impl PartialEq for Certificates {
    fn eq(&self, other: &Self) -> bool {
        let same = |one: &Option<SecretString>, other: &Option<SecretString>| {
            one.as_ref().map(ExposeSecret::expose_secret) == other.as_ref().map(ExposeSecret::expose_secret)
        };
        same(&self.root_ca, &other.root_ca) && same(&self.identity, &other.identity)
    }
}

impl Connection {
    pub fn certificates(&self) -> Result<Certificates> {
        let join = |(certificate, key): &(Secret, Secret)| {
            Ok(format!("{}\n{}\n", read(certificate)?.expose_secret(), read(key)?.expose_secret()).into())
        };
        let root_ca = self.root_ca.as_ref().map(read).transpose()?;
        Ok(Certificates { root_ca, identity: self.identity.as_ref().map(join).transpose()? })
    }

    pub fn client(&self, certificates: &Certificates) -> Result<Client> {
        let bad = |advice: &str| Error::BadSetting(advice.into());
        let mut client = http::client().connect_timeout(CONNECT_TIME).tcp_user_timeout(UNACKED_TIME);
        if let Some(pem) = &certificates.root_ca {
            let roots = Certificate::from_pem_bundle(pem.expose_secret().as_bytes()).unwrap_or_default();
            if roots.is_empty() {
                return Err(bad("LS_ROOT_CA holds no certificate; give it as PEM"));
            }
            client = client.tls_certs_only(roots);
        } else if self.controllers.iter().all(|url| url.scheme() == "http") {
            // The system's roots cost memory, and a machine may have none.
            client = client.tls_certs_only([]);
        }
        if let Some(pem) = &certificates.identity {
            let identity = Identity::from_pem(pem.expose_secret().as_bytes());
            let advice = "LS_USER_CERTIFICATE and LS_USER_KEY are not a certificate and its key; give both as PEM";
            client = client.identity(identity.map_err(|_| bad(advice))?);
        }
        let client = client.tls_danger_accept_invalid_certs(self.skips_verification).build();
        client.map_err(|error| bad(&format!("the LS_* TLS settings cannot be used: {}", http::explain(error))))
    }

    pub fn authorize(&self, request: RequestBuilder) -> Result<RequestBuilder> {
        Ok(match (self.bearer_token()?, &self.user) {
            (Some(token), _) => request.bearer_auth(token.expose_secret()),
            (None, Some((name, password))) => request.basic_auth(name, Some(password.expose_secret())),
            (None, None) => request,
        })
    }

    /// The file holds the token itself, or the JSON that a satellite is given.
    pub fn bearer_token(&self) -> Result<Option<SecretString>> {
        #[derive(serde::Deserialize)]
        struct Wrapped {
            token: String,
        }
        let Some(text) = self.token.as_ref().map(read).transpose()? else { return Ok(None) };
        let token = serde_json::from_str(text.expose_secret()).map_or(text, |Wrapped { token }| token.into());
        if !http::is_token(&token) {
            return Err(Error::BadSetting("the LINSTOR token is empty, or has a space in it; correct its file".into()));
        }
        Ok(Some(token))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn controllers_get_the_scheme_and_port_that_linbits_clients_give_them() {
        let urls = |list, has_tls| parse_controllers(list, has_tls).unwrap().into_iter().map(String::from);
        let plain = ["http://a:3370/", "http://b:9/", "https://c:3371/", "http://d/", "http://[::1]:3370/"];
        assert!(urls(" a, LINSTOR://b:9,linstor+ssl://c,http://d:80,[::1]\r\n", false).eq(plain));
        assert!(urls("a,http://b", true).eq(["https://a:3371/", "http://b:3370/"]));
        for bad in ["", " , ", "ftp://a", "a:port"] {
            assert!(parse_controllers(bad, false).is_err(), "{bad:?}");
        }
    }
}
