//! Requests to Nomad, through the Task API's socket.

use std::env;
use std::time::Duration;

use bytes::Bytes;
use reqwest::{Client, Method, StatusCode, Url};
use secrecy::{ExposeSecret, SecretString};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Deserializer};
use serde_json::Value;

use super::Task;
use super::error::Error;
use crate::host::files;
use crate::http;
use crate::volume;

const BASE: &str = "http://localhost/v1";
const TIMEOUT: Duration = Duration::from_secs(15);

pub type Result<T> = std::result::Result<T, Error>;

pub struct Call {
    /// For messages, such as "list the volumes".
    doing: String,
    method: Method,
    path: Vec<String>,
    query: Vec<(&'static str, String)>,
    body: Option<Value>,
}

impl Call {
    pub fn get(doing: impl Into<String>, path: &[&str]) -> Self {
        let path = path.iter().map(|&part| part.to_owned()).collect();
        Self { doing: doing.into(), method: Method::GET, path, query: Vec::new(), body: None }
    }

    pub fn put(doing: impl Into<String>, path: &[&str], body: Value) -> Self {
        Self { method: Method::PUT, body: Some(body), ..Self::get(doing, path) }
    }

    pub fn delete(doing: impl Into<String>, path: &[&str]) -> Self {
        Self { method: Method::DELETE, ..Self::get(doing, path) }
    }

    pub fn with(mut self, name: &'static str, value: &str) -> Self {
        self.query.push((name, value.into()));
        self
    }

    pub fn within(self, namespace: &str) -> Self {
        self.with("namespace", namespace)
    }

    fn failure(&self, cause: impl ToString) -> Error {
        Error::Api { doing: self.doing.clone(), cause: cause.to_string() }
    }

    fn body_of(&self, (status, body): (StatusCode, Bytes)) -> Result<Bytes> {
        match status.is_success() {
            true => Ok(body),
            false => Err(self.failure(format!("{status}: {:.500}", String::from_utf8_lossy(&body).trim()))),
        }
    }

    /// The parser's own message is left out, since it may quote a value from a job.
    fn parse<T: DeserializeOwned>(&self, answer: (StatusCode, Bytes)) -> Result<Option<T>> {
        serde_json::from_slice(&self.body_of(answer)?).map_err(|_| self.failure("the answer has an unknown form"))
    }

    fn url(&self) -> Result<Url> {
        if let Some(part) = self.path.iter().find(|part| part.chars().all(|c| c == '.')) {
            return Err(Error::BadId(part.clone()));
        }
        let mut url = Url::parse(BASE).map_err(|error| self.failure(error))?;
        url.path_segments_mut().map_err(|()| self.failure("its address takes no path"))?.extend(&self.path);
        Ok(url)
    }
}

pub struct Api {
    client: Client,
    token: SecretString,
}

impl Api {
    /// `None` if there is no such thing.
    pub async fn find<T: DeserializeOwned>(&self, call: Call) -> Result<Option<T>> {
        match self.send(&call).await? {
            (StatusCode::NOT_FOUND, _) => Ok(None),
            answer => call.parse(answer),
        }
    }

    pub async fn list<T: DeserializeOwned>(&self, call: Call) -> Result<Vec<T>> {
        Ok(call.parse(self.send(&call).await?)?.unwrap_or_default())
    }

    pub async fn run(&self, call: Call) -> Result<()> {
        call.body_of(self.send(&call).await?).map(drop)
    }

    /// Fails unless the call is permitted, whatever else Nomad has against it.
    pub async fn probe(&self, call: Call) -> Result<()> {
        self.send(&call).await.map(drop)
    }

    async fn send(&self, call: &Call) -> Result<(StatusCode, Bytes)> {
        let mut request = self.client.request(call.method.clone(), call.url()?).query(&call.query);
        if let Some(body) = &call.body {
            request = request.json(body);
        }
        let failure = |error| call.failure(http::explain(error));
        let response = request.bearer_auth(self.token.expose_secret()).send().await.map_err(failure)?;
        match response.status() {
            StatusCode::FORBIDDEN => Err(Error::Denied(call.doing.clone())),
            status => Ok((status, response.bytes().await.map_err(failure)?)),
        }
    }
}

impl Task {
    /// The inner error says why the task is not set up for it. The token is read each time, since Nomad may renew the file.
    pub(super) fn api(&self) -> volume::Result<std::result::Result<Api, &'static str>> {
        let in_file = files::read(&self.secrets.join("nomad_token"))?;
        let text = in_file.map(|bytes| String::from_utf8_lossy(&bytes).into()).or_else(|| env::var("NOMAD_TOKEN").ok());
        let Some(token) = text.map(|text| text.trim().into()).filter(http::is_token) else {
            return Ok(Err("its task has no identity"));
        };
        let socket = self.secrets.join("api.sock");
        if !files::exists(&socket)? {
            return Ok(Err("it has no Task API, as when the client's data_dir is a long path"));
        }
        // The socket has no TLS, and reading the system's certificates would cost more than the call.
        let client = http::client().tls_certs_only([]).unix_socket(socket).timeout(TIMEOUT).build();
        let client = client.map_err(|error| Error::Api { doing: "ask Nomad".into(), cause: http::explain(error) })?;
        Ok(Ok(Api { client, token }))
    }
}

/// Nomad writes an empty list or map as `null`.
pub fn nullable<'de, D, T>(from: D) -> std::result::Result<T, D::Error>
where
    D: Deserializer<'de>,
    T: Deserialize<'de> + Default,
{
    Ok(Option::deserialize(from)?.unwrap_or_default())
}
