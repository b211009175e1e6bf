//! A repository on a REST server: <https://restic.readthedocs.io/en/stable/REST_backend.html>, version 2.

use std::ops::Range;

use bytes::Bytes;
use reqwest::blocking::{Client, RequestBuilder};
use reqwest::header::ACCEPT;
use reqwest::{Method, StatusCode, Url};
use rustic_core::Id;
use serde::Deserialize;

use super::http::{Answer, Http};
use super::{Kind, Storage};
use crate::settings::variable;
use crate::volume::Result;

pub struct Rest {
    http: Http,
    url: String,
    /// A user in the URL comes first.
    login: Option<(String, Option<String>)>,
}

impl Rest {
    pub fn new(http: Http, url: &str) -> Self {
        let has_user = Url::parse(url).is_ok_and(|url| !url.username().is_empty());
        let login =
            variable("RESTIC_REST_USERNAME").filter(|_| !has_user).map(|user| (user, variable("RESTIC_REST_PASSWORD")));
        Self { http, url: url.into(), login }
    }

    fn request(&self, method: Method, path: String) -> impl Fn(&Client) -> RequestBuilder {
        move |client| {
            let request = client.request(method.clone(), format!("{}{path}", self.url));
            let request = request.header(ACCEPT, "application/vnd.x.restic.rest.v2");
            self.login.iter().fold(request, |request, (user, password)| request.basic_auth(user, password.as_ref()))
        }
    }

    /// `None` if there is no such file.
    fn body(&self, Answer { status, body, .. }: Answer) -> Result<Option<Bytes>> {
        let fix = match status {
            _ if status.is_success() => return Ok(Some(body)),
            StatusCode::NOT_FOUND => return Ok(None),
            StatusCode::UNAUTHORIZED => "correct RESTIC_REST_USERNAME and RESTIC_REST_PASSWORD",
            StatusCode::FORBIDDEN => "an append-only server lets nothing be deleted, so prune on the server itself",
            _ => "check its address",
        };
        Err(self.http.refused(format!("it answers {status}; {fix}")))
    }

    fn done(&self, answer: Answer) -> Result<()> {
        self.body(answer)?.map(drop).ok_or_else(|| self.http.refused("it answers 404 Not Found; check its address"))
    }
}

fn path(kind: Kind, id: &Id) -> String {
    if kind == Kind::Config { kind.folder().into() } else { format!("{}/{}", kind.folder(), id.to_hex().as_str()) }
}

impl Storage for Rest {
    fn create(&self) -> Result<()> {
        self.done(self.http.send(self.request(Method::POST, "?create=true".into()))?)
    }

    fn list(&self, kind: Kind) -> Result<Vec<(Id, u32)>> {
        #[derive(Deserialize)]
        struct Listed {
            name: String,
            size: u32,
        }
        let answer = self.http.send(self.request(Method::GET, format!("{}/", kind.folder())))?;
        let Some(body) = self.body(answer)? else { return Ok(Vec::new()) };
        let listed: Option<Vec<Listed>> = serde_json::from_slice(&body)
            .map_err(|_| self.http.refused("its list is not that of a restic REST server; check its address"))?;
        Ok(listed.into_iter().flatten().filter_map(|it| Some((it.name.parse().ok()?, it.size))).collect())
    }

    fn read(&self, kind: Kind, id: &Id, range: Option<Range<u32>>) -> Result<Option<Bytes>> {
        self.body(self.http.get(range, self.request(Method::GET, path(kind, id)))?)
    }

    fn write(&self, kind: Kind, id: &Id, content: Bytes) -> Result<()> {
        let answer = self.http.upload(&content, self.request(Method::POST, path(kind, id)))?;
        // The server refuses to overwrite, and an earlier try may have arrived.
        let has_arrived = answer.status == StatusCode::FORBIDDEN && self.read(kind, id, None)? == Some(content);
        if has_arrived { Ok(()) } else { self.done(answer) }
    }

    fn remove(&self, kind: Kind, id: &Id) -> Result<()> {
        self.body(self.http.send(self.request(Method::DELETE, path(kind, id)))?).map(drop)
    }
}
